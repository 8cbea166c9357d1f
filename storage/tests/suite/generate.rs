//! Generators of streams and logs, well-formed and not. The service's tests use them too.
#![allow(dead_code)]

use dsh_storage::model::{
    Block, Chunk, Failure, FinishReason, Record, TimedChunk, ToolCall, Usage, assemble, pack,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, contextualize_config};
use serde_json::{Value, json};

/// The same few cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
pub fn seeded(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(0xd5);
    contextualize_config(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

pub fn text() -> impl Strategy<Value = String> {
    prop_oneof![
        1 => Just(String::new()),
        6 => " ?[a-z]{1,7}",
        2 => "[世界你好😀👩‍👧é]{1,3}",
        2 => r#"["\\\n\t\x00\x01\x02,:\[\]{} ]{1,4}"#,
        1 => "[a-z ]{40,90}",
    ]
}

fn block() -> impl Strategy<Value = Block> {
    prop_oneof![
        text().prop_map(Block::text),
        text().prop_map(|text| Block::Reasoning { text }),
        ("c[12]", text()).prop_map(|(id, arguments)| Block::ToolCall(ToolCall {
            id,
            name: "ls".into(),
            arguments
        })),
        Just(Block::Other(json!({"type": "plugin:chart", "points": [1, 2.5]}))),
    ]
}

/// Any chunk, for one of a few blocks, so that sequences of them collide in every way.
pub fn chunk() -> impl Strategy<Value = Chunk> {
    let index = || 0..3u64;
    let reason = prop_oneof![
        Just(FinishReason::Stop),
        Just(FinishReason::ToolCalls),
        Just(FinishReason::MaxTokens),
        Just(FinishReason::Error { failure: Failure::new("SERVER", "no").into() }),
    ];
    let replay_state = proptest::option::of(
        (0..4usize).prop_map(|len| json!({"blocks": (0..len).collect::<Vec<_>>()})),
    );
    prop_oneof![
        2 => (index(), "text|reasoning|tool-call|image").prop_map(|(index, block_type)| Chunk::BlockStart { index, block_type }),
        6 => (index(), text()).prop_map(|(index, text)| Chunk::TextDelta { index, text }),
        4 => (index(), text()).prop_map(|(index, text)| Chunk::ReasoningDelta { index, text }),
        4 => (index(), "c1|c1|c2|", proptest::option::of("ls|ls|"), text())
            .prop_map(|(index, id, name, arguments_delta)| Chunk::ToolCallDelta { index, id, name, arguments_delta }),
        2 => (index(), block()).prop_map(|(index, block)| Chunk::BlockEnd { index, block: block.into() }),
        1 => (0..999u64).prop_map(|tokens| Chunk::Usage { usage: Usage { output_tokens: Some(tokens), ..Usage::default() }.into() }),
        1 => (reason, replay_state).prop_map(|(reason, state)| Chunk::Finish { reason, replay_state: state.map(Box::new) }),
    ]
}

/// Chunks in any order, in bursts of one kind, under a clock that stalls and steps back.
pub fn timed_chunks() -> impl Strategy<Value = Vec<TimedChunk>> {
    let gap =
        prop_oneof![4 => 0..2i64, 2 => 0..400i64, 1 => -5000..0i64, 1 => -(1i64 << 40)..1 << 40];
    vec((chunk(), vec((gap, text()), 1..5)), 0..16).prop_map(|bursts| {
        let (mut time, mut chunks) = (1_800_000_000_000, Vec::new());
        for (first, members) in bursts {
            for (gap, text) in
                members.iter().take(if first.delta().is_some() { usize::MAX } else { 1 })
            {
                time += gap;
                let chunk =
                    first.delta().map(|delta| dsh_storage::model::Delta { text, ..delta }.into());
                chunks.push(TimedChunk { time, chunk: chunk.unwrap_or(first.clone()) });
            }
        }
        chunks
    })
}

/// JSON that a parser would not print the same way again, or could not hold at all.
fn odd_json() -> impl Strategy<Value = &'static str> {
    proptest::sample::select(
        &[
            r#"{"b":1.0,"a":1E3,"c":-0,"d":12345678901234567890123,"a":"again"}"#,
            r#"{"text":"half \ud83d of a pair, \u00e9, \/ and \uD83D\uDE00"}"#,
            r#"{ "time" : 5 , "dt" : [ 1 , 2 ] , "texts" : [ "a" , "b" ] , "stream" : [ ] }"#,
            r#"{"time":-0,"time0":1.5,"dt":[1,-0],"seq":0,"texts":["a",1],"args":[],"index":1e0}"#,
            r#"{"dt":[9007199254740993,-9007199254740993],"time":99999999999999999,"sourceEventSeqs":[3,2,-1]}"#,
            r#"{"type":"text-delta","index":0,"text":"loose","more":[{"stream":[1]}],"tools":[[],{}]}"#,
            "null",
        ][..],
    )
}

#[derive(Clone, Debug)]
pub enum Happening {
    Prompt(String),
    Answer(Vec<TimedChunk>),
    ToolResult(String, String),
    /// A message that replaces the surface from this position on.
    Summary(usize),
    Plugin(&'static str),
    NextTurn,
}

pub fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let happening = prop_oneof![
        3 => text().prop_map(Happening::Prompt),
        4 => timed_chunks().prop_map(Happening::Answer),
        3 => ("c[123]", text()).prop_map(|(id, text)| Happening::ToolResult(id, text)),
        1 => (0..5usize).prop_map(Happening::Summary),
        2 => odd_json().prop_map(Happening::Plugin),
        1 => Just(Happening::NextTurn),
    ];
    vec(happening, 0..12)
}

/// A log of any format, with its version. Its envelopes are valid; its story need not be.
pub fn log() -> impl Strategy<Value = (u8, String)> {
    (0..=4u8, happenings())
        .prop_map(|(version, happenings)| (version, write_log("s", version, &happenings)))
}

pub fn write_log(id: &str, version: u8, happenings: &[Happening]) -> String {
    let header = json!({"type": "session", "version": version, "id": id, "createdAt": 1, "delegationDepth": 0});
    let mut log =
        LogWriter { version, text: format!("{header}\n"), seq: 0, turn: 1, surface: Vec::new() };
    log.event("turn/start", &json!({"turn": 1}).to_string(), "");
    log.event("step/start", &json!({"turn": 1, "step": 1}).to_string(), "");
    happenings.iter().for_each(|happening| log.add(happening));
    log.text
}

struct LogWriter {
    version: u8,
    text: String,
    seq: u64,
    turn: u64,
    surface: Vec<u64>,
}

impl LogWriter {
    fn event(&mut self, kind: &str, data: &str, rest: &str) {
        let (seq, time) = (self.seq, 1_800_000_000_000 + self.seq % 7);
        self.text += &match seq % 3 {
            0 => format!(
                "{{\"type\":\"{kind}\",\"data\":{data}{rest},\"seq\":{seq},\"time\":{time}}}\n"
            ),
            _ => format!(
                "{{\"type\":\"{kind}\",\"seq\":{seq},\"time\":{time},\"data\":{data}{rest}}}\n"
            ),
        };
        self.seq += 1;
    }

    fn message(&mut self, kind: &str, data: &Value, cites: &str) {
        self.surface.push(self.seq);
        self.event(kind, &data.to_string(), &format!(r#"{cites},"surfaceOp":"append""#));
    }

    fn add(&mut self, happening: &Happening) {
        let turn = self.turn;
        let prompt = |text: &str| json!({"id": "u", "role": "user", "content": [Block::text(text)], "source": {"kind": "user"}});
        match happening {
            Happening::Prompt(text) => self.message("user/message", &prompt(text), ""),
            Happening::Answer(chunks) => self.answer(chunks),
            Happening::ToolResult(id, text) => {
                let (content, source) =
                    ([Block::text(text)], json!({"kind": "tool", "callId": id}));
                let message = match self.version {
                    4 => {
                        json!({"id": "t", "role": "tool", "toolCallId": id, "content": content, "source": source})
                    }
                    _ => json!({"id": "t", "role": "user", "source": source,
                        "content": [{"type": "tool-result", "toolCallId": id, "content": content}]}),
                };
                self.message(
                    "tool/result",
                    &json!({"turn": turn, "step": 1, "message": message}),
                    "",
                );
            }
            Happening::Summary(from) if *from < self.surface.len() => {
                let replaced = self.surface.split_off(*from);
                let keys = if self.version < 3 { ["start", "end"] } else { ["startSeq", "endSeq"] };
                let op = json!({"op": "replace", keys[0]: replaced[0], keys[1]: replaced.last()});
                self.surface.push(self.seq);
                let rest = format!(r#","sourceEventSeqs":{},"surfaceOp":{op}"#, json!(replaced));
                self.event("user/message", &prompt("In short.").to_string(), &rest);
            }
            Happening::Summary(_) => {}
            Happening::Plugin(data) => self.event("plugin:acme/note", data, r#","ignorable":true"#),
            Happening::NextTurn => {
                self.turn += 1;
                self.event("step/end", &json!({"turn": turn, "step": 1}).to_string(), "");
                self.event(
                    "turn/end",
                    &json!({"turn": turn, "reason": {"kind": "completed"}}).to_string(),
                    "",
                );
                self.event("turn/start", &json!({"turn": turn + 1}).to_string(), "");
                self.event("step/start", &json!({"turn": turn + 1, "step": 1}).to_string(), "");
            }
        }
    }

    fn answer(&mut self, chunks: &[TimedChunk]) {
        let (stream, first) = (pack(chunks), self.seq);
        let source = json!({"kind": "model", "provider": "p", "model": "m"});
        let message = json!({"id": "a", "role": "assistant", "content": assemble(&stream).blocks(), "source": source});
        let mut data = json!({"turn": self.turn, "step": 1, "message": message});
        if self.version >= 2 {
            data["stream"] = json!(stream);
            return self.message("assistant/message", &data, "");
        }
        for record in &stream {
            let (seq, mut fields) = (self.seq, json!(record));
            let fields = fields.as_object_mut().unwrap();
            let (kind, time) = (
                fields.shift_remove("type"),
                fields.shift_remove("time").or(fields.shift_remove("time0")),
            );
            let mut data = json!({"turn": self.turn, "step": 1});
            data.as_object_mut().unwrap().append(fields);
            let (row, span) = match record {
                Record::Run(run) => (
                    json!({"type": kind, "seq0": seq, "time0": time, "data": data}),
                    run.times().len(),
                ),
                Record::Chunk(_) => {
                    (json!({"type": "assistant/chunk", "seq": seq, "time": time, "data": data}), 1)
                }
            };
            self.text += &format!("{row}\n");
            self.seq += span as u64;
        }
        self.message(
            "assistant/message",
            &data,
            &format!(r#","sourceEventSeqs":{}"#, json!((first..self.seq).collect::<Vec<_>>())),
        );
    }
}
