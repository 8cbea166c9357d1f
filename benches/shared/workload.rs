//! Seeded conversations in a made-up language, shaped like real coding sessions: mostly reasoning,
//! about four bytes a delta, arriving in bursts, with a tool call in most steps.

use dsh::storage::log::{Header, ModelConfig, RequestSetup};
use dsh::storage::model::{
    Block, Chunk, FinishReason, Message, TimedChunk, ToolCall, Usage, assemble, pack,
};
use dsh::storage::view::{Inbox, Journal, Settled, State, TurnEnd};
use fastrand::Rng;
use serde_json::json;

/// The name of the provider too.
pub const MODEL: &str = "generated";
const VOCABULARY: usize = 6000;
const STEPS_PER_TURN: usize = 10;

pub struct Workload {
    rng: Rng,
    vocabulary: Vec<String>,
    last_token: usize,
    time: i64,
}

/// Two gaps in three are 0 ms and one in four is 1 ms, for about 200 deltas a second.
pub fn bursty_gap_ms(rng: &mut Rng) -> u64 {
    match rng.u8(..100) {
        ..66 => 0,
        66..91 => 1,
        _ => rng.u64(20..90),
    }
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut token = |rank: usize| {
            let mut token = if rng.u8(..4) > 0 { " ".to_owned() } else { String::new() };
            for position in 0..1 + rank.max(1).ilog(6) as usize + rng.usize(..2) {
                let letters: &[u8] = if position % 2 == 0 { b"tnsrhldcmfpgwb" } else { b"eeaoiu" };
                token.push(letters[rng.usize(..letters.len())].into());
            }
            [".", ",", ".\n"].get(rank.wrapping_sub(2)).map_or(token, |mark| (*mark).to_owned())
        };
        Self {
            vocabulary: (0..VOCABULARY).map(&mut token).collect(),
            rng,
            last_token: 0,
            time: 1_800_000_000_000,
        }
    }

    /// Frequencies follow Zipf's law, and each token has a few likely successors.
    pub fn token(&mut self) -> &str {
        let is_usual = self.rng.u8(..10) < 7;
        let chance = if is_usual {
            Rng::with_seed((2 * self.last_token + self.rng.usize(..2)) as u64).f64()
        } else {
            self.rng.f64()
        };
        self.last_token = (VOCABULARY as f64).powf(chance) as usize - 1;
        &self.vocabulary[self.last_token]
    }

    pub fn text(&mut self, tokens: usize) -> String {
        (0..tokens).fold(String::new(), |text, _| text + self.token())
    }

    /// The chunks of one answer of this many deltas, perhaps ending in a call.
    pub fn answer(&mut self, deltas: usize, call: Option<ToolCall>) -> Vec<TimedChunk> {
        let mut chunks = Vec::new();
        let reasoning = deltas * 73 / 100;
        for (index, count) in [(0, reasoning), (1, deltas - reasoning)] {
            let (block_type, mut whole) =
                (["reasoning", "text"][index as usize].to_owned(), String::new());
            chunks.push(Chunk::BlockStart { index, block_type });
            for _ in 0..count {
                let text = self.token().to_owned();
                whole += &text;
                chunks.push(if index == 0 {
                    Chunk::ReasoningDelta { index, text }
                } else {
                    Chunk::TextDelta { index, text }
                });
            }
            let block =
                if index == 0 { Block::Reasoning { text: whole } } else { Block::text(whole) };
            chunks.push(Chunk::BlockEnd { index, block: block.into() });
        }
        let reason = if call.is_some() { FinishReason::ToolCalls } else { FinishReason::Stop };
        chunks.extend(
            call.map(|call| Chunk::BlockEnd { index: 2, block: Block::ToolCall(call).into() }),
        );
        let usage = Usage {
            input_tokens: Some(self.rng.u64(..9999)),
            output_tokens: Some(deltas as u64),
            ..Usage::default()
        };
        chunks.extend([
            Chunk::Usage { usage: usage.into() },
            Chunk::Finish { reason, replay_state: None },
        ]);
        self.time += self.rng.i64(300..1200);
        let timed = |chunk| {
            self.time += bursty_gap_ms(&mut self.rng) as i64;
            TimedChunk { time: self.time, chunk }
        };
        chunks.into_iter().map(timed).collect()
    }

    /// Message ids are random in real logs too; here they follow the seed.
    fn with_id(&mut self, message: Message) -> Message {
        Message {
            id: uuid::Builder::from_random_bytes(self.rng.u128(..).to_le_bytes())
                .into_uuid()
                .to_string(),
            ..message
        }
    }

    /// A v4 log. Upstream lists only sessions with a working directory, so it has one.
    pub fn log(&mut self, id: &str, steps: usize, deltas_per_step: usize) -> String {
        self.log_in_turns_of(STEPS_PER_TURN, id, steps, deltas_per_step)
    }

    pub fn log_in_turns_of(
        &mut self,
        steps_per_turn: usize,
        id: &str,
        steps: usize,
        deltas_per_step: usize,
    ) -> String {
        let mut journal = Journal::new(id, State::default());
        let header = Header::new(id, self.time)
            .line()
            .replace(r#""isSeeded""#, r#""cwd":"/tmp","isSeeded""#);
        for step in 0..steps {
            journal.freeze_time(Some(self.time));
            let ends_turn = (step + 1) % steps_per_turn == 0 || step + 1 == steps;
            self.begin_step(&mut journal);
            let call = ToolCall {
                id: format!("call_{:x}", self.rng.u64(..)),
                name: "read".to_owned(),
                arguments: json!({"path": self.text(4)}).to_string(),
            };
            let stream = pack(&self.answer(deltas_per_step, (!ends_turn).then(|| call.clone())));
            let answer = assemble(&stream);
            let message = self.with_id(Message::assistant(answer.blocks(), MODEL, MODEL, None));
            journal.freeze_time(Some(self.time));
            journal.settle(&Settled {
                message: Some(&message),
                interrupted: false,
                usage: answer.usage(),
                stream: &stream,
            });
            if ends_turn {
                journal.end_turn(&TurnEnd::Completed);
                continue;
            }
            journal.tool_call(&call, Default::default());
            self.time += self.rng.i64(5..400);
            journal.freeze_time(Some(self.time));
            let tokens = self.rng.usize(20..600);
            let output =
                Message::tool_result(&call.id, vec![Block::text(self.text(tokens))], false);
            journal.tool_result(&self.with_id(output), None);
            journal.end_step();
        }
        [header].into_iter().chain(journal.take().lines).map(|line| line + "\n").collect()
    }

    fn begin_step(&mut self, journal: &mut Journal) {
        if journal.state().turn_open {
            return journal.start_step();
        }
        let prompt = Message::user(vec![Block::text(self.text(30))]);
        let prompt = self.with_id(prompt);
        journal.enqueue(Inbox::NextTurn, prompt.clone());
        journal.start_turn();
        journal.dequeue(Inbox::NextTurn, 1);
        journal.start_step();
        journal.set_system_prompt("Be helpful.");
        let seq = journal.user_message(&prompt);
        let (provider, model) = (MODEL.to_owned(), MODEL.to_owned());
        let config = ModelConfig { provider, model, ..ModelConfig::default() };
        journal.set_request_header(RequestSetup { config, ..RequestSetup::default() }, None, false);
        if let (None, Some(title)) = (&journal.state().title, prompt.title()) {
            journal.title(&title, Some(seq));
        }
    }
}
