//! Logs shaped like those of a coding agent's sub-agents, in format v0. Each is given the same tools
//! and context, and reads parts of the same few files, which change a little as the work goes on.

use dsh::storage::model::{Block, Chunk, TimedChunk, ToolCall, assemble, pack};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::material::Material;

const LOGS: usize = 74;
const STEPS: usize = 10;
const FILES: usize = 40;
const LINES_PER_FILE: usize = 230;
/// Upstream writes a row for the deltas of this long.
const ROW_MS: i64 = 200;

struct Project<'a> {
    material: &'a Material,
    rng: &'a mut Rng,
    files: Vec<Vec<String>>,
    request_header: Value,
    context: String,
    time: i64,
}

pub fn logs(material: &Material, rng: &mut Rng) -> Vec<String> {
    let files =
        material.output_lines.chunks(LINES_PER_FILE).take(FILES).map(<[_]>::to_vec).collect();
    let mut tool = |number| {
        let property = json!({"type": "string", "description": material.text(rng, 60)});
        json!({"name": format!("tool_{number}"), "description": material.text(rng, 150),
            "parameters": {"type": "object", "properties": {"path": property}}})
    };
    let tools: Vec<_> = (0..20).map(&mut tool).collect();
    let request_header = json!({"config": {"provider": "p", "model": "m"}, "system": material.text(rng, 1200), "tools": tools});
    let context = material.text(rng, 3000);
    let mut project =
        Project { material, rng, files, request_header, context, time: 1_800_000_000_000 };
    (0..LOGS).map(|_| project.log()).collect()
}

#[derive(Default)]
struct Log {
    text: String,
    seq: usize,
}

impl Log {
    fn event(&mut self, event_type: &str, time: i64, data: Value) {
        self.line(1, json!({"type": event_type, "seq": self.seq, "time": time, "data": data}));
    }

    fn message(&mut self, event_type: &str, time: i64, data: Value, sources: Vec<usize>) {
        self.line(
            1,
            json!({"type": event_type, "seq": self.seq, "time": time, "data": data,
            "sourceEventSeqs": sources, "surfaceOp": "append"}),
        );
    }

    fn line(&mut self, events: usize, line: Value) {
        self.text += &format!("{line}\n");
        self.seq += events;
    }

    fn chunks(&mut self, step: usize, chunks: &[TimedChunk]) {
        let text_of = |timed: &TimedChunk| match &timed.chunk {
            Chunk::TextDelta { text, .. } => Some(text.clone()),
            _ => None,
        };
        let share_a_row = |a: &TimedChunk, b: &TimedChunk| {
            text_of(a).and(text_of(b)).is_some() && a.time / ROW_MS == b.time / ROW_MS
        };
        for row in chunks.chunk_by(share_a_row) {
            if let [TimedChunk { time, chunk }] = row {
                self.event(
                    "assistant/chunk",
                    *time,
                    json!({"turn": 1, "step": step, "chunk": chunk}),
                );
                continue;
            }
            let gaps: Vec<_> = row.windows(2).map(|pair| pair[1].time - pair[0].time).collect();
            let texts: Vec<_> = row.iter().filter_map(text_of).collect();
            let data = json!({"turn": 1, "step": step, "index": 0, "dt": gaps, "texts": texts});
            self.line(row.len(), json!({"type": "text-chunks", "seq0": self.seq, "time0": row[0].time, "data": data}));
        }
    }
}

impl Project<'_> {
    fn uuid(&mut self) -> String {
        uuid::Builder::from_random_bytes(self.rng.u128(..).to_le_bytes()).into_uuid().to_string()
    }

    fn log(&mut self) -> String {
        let mut log = Log::default();
        log.line(
            0,
            json!({"type": "session", "version": 0, "id": self.uuid(), "createdAt": self.time,
            "cwd": "/srv/project", "parentSession": "session-main", "delegationDepth": 1}),
        );
        log.event("turn/start", self.time, json!({"turn": 1}));
        for text in [self.material.text(self.rng, 150), self.context.clone()] {
            let message = json!({"content": [Block::text(text)], "source": {"kind": "user"}, "role": "user", "id": self.uuid()});
            log.message("user/message", self.time, message, Vec::new());
        }
        (1..=STEPS).for_each(|step| self.step(&mut log, step));
        log.event("turn/end", self.time, json!({"turn": 1, "reason": {"kind": "completed"}}));
        log.text
    }

    fn step(&mut self, log: &mut Log, step: usize) {
        log.event("step/start", self.time, json!({"turn": 1, "step": step}));
        if step == 1 {
            log.event(
                "request/header",
                self.time,
                json!({"header": self.request_header, "reason": "initial"}),
            );
        }
        let file = self.rng.usize(..self.files.len());
        let id: String = (0..24).map(|_| self.rng.alphanumeric()).collect();
        let arguments = json!({"path": format!("src/file_{file}.py")}).to_string();
        let call = ToolCall { id: format!("call_00_{id}"), name: "read".to_owned(), arguments };
        let (deltas, started) = (self.rng.usize(20..110), self.time + self.rng.i64(400..1500));
        let chunks = self.material.answer(self.rng, deltas, started, Some(call.clone()));
        self.time = chunks.last().map_or(started, |last| last.time);

        let first_chunk = log.seq;
        log.chunks(step, &chunks);
        let message = json!({"role": "assistant", "content": assemble(&pack(&chunks)).blocks(),
            "source": {"kind": "model", "provider": "p", "model": "m"}, "id": self.uuid()});
        let data = json!({"turn": 1, "step": step, "message": message});
        log.message("assistant/message", self.time, data, (first_chunk..log.seq).collect());

        let ToolCall { id, name, arguments } = call;
        log.event(
            "tool/call",
            self.time,
            json!({"turn": 1, "step": step, "callId": id, "name": name, "arguments": arguments}),
        );
        self.time += self.rng.i64(5..400);
        let result = json!({"type": "tool-result", "toolCallId": id, "content": [Block::text(self.read(file))]});
        let message = json!({"role": "user", "content": [result], "source": {"kind": "tool", "callId": id}, "id": self.uuid()});
        log.message(
            "tool/result",
            self.time,
            json!({"turn": 1, "step": step, "message": message}),
            vec![log.seq - 1],
        );
        log.event("step/end", self.time, json!({"turn": 1, "step": step}));
    }

    /// One half of a file, which has perhaps been edited since it was last read.
    fn read(&mut self, file: usize) -> String {
        let lines = &mut self.files[file];
        if self.rng.u8(..10) < 3 {
            let edited = self.rng.usize(..lines.len());
            lines[edited] += &format!("  # {}", self.material.text(self.rng, 6));
        }
        let (first, second) = lines.split_at(lines.len() / 2);
        (if self.rng.bool() { first } else { second }).join("\n")
    }
}
