//! The size of sessions in layouts other than our store's.

use dsh::storage::codec::{Effort, Encoder, Streams};
use dsh::storage::log::Row;
use dsh::storage::model::{Record, expand};
use dsh::storage::{Store, json};
use serde_json::{Value, json};

/// Upstream writes a frame for the events of this long.
const BATCH_MS: u64 = 200;

#[derive(Default)]
pub struct Sizes {
    pub deltas: u64,
    pub jsonl: u64,
    pub upstream_frames: u64,
    event_per_chunk: u64,
    each_file: u64,
    whole_export: u64,
    postcard: u64,
}

impl Sizes {
    pub fn rows(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("one JSON event per chunk", self.event_per_chunk),
            ("packed JSONL", self.jsonl),
            ("postcard records, uncompressed", self.postcard),
            ("upstream's zstd framing", self.upstream_frames),
            ("zstd 19 of each log", self.each_file),
            ("zstd 19 of the whole export", self.whole_export),
        ]
    }
}

pub fn measure(store: &Store, ids: &[String]) -> anyhow::Result<Sizes> {
    let (mut sizes, mut frames) = (Sizes::default(), zstd::bulk::Compressor::new(3)?);
    frames.include_checksum(true)?;
    let mut export = String::new();
    for id in ids {
        let session = store.session(id)?;
        let (mut cursor, mut log) =
            (session.cursor(Streams::Include), format!("{}\n", session.header_line()));
        let (mut seq, mut batch_start, mut batch_time) = (0, 0, i64::MIN);
        while seq < session.info().events {
            let row = Row::parse(cursor.line(seq)?.text)?;
            if row.time.abs_diff(batch_time) > BATCH_MS {
                sizes.upstream_frames +=
                    frames.compress(&log.as_bytes()[batch_start..])?.len() as u64;
                (batch_start, batch_time) = (log.len(), row.time);
            }
            let mut record = Encoder::default();
            record.push(&row)?;
            let record = record.finish(Effort::Plain)?;
            sizes.postcard += record.segment.to_bytes().len() as u64;
            log.extend([row.line, "\n"]);
            seq = row.end();
        }
        sizes.upstream_frames += frames.compress(&log.as_bytes()[batch_start..])?.len() as u64;
        sizes.jsonl += log.len() as u64;
        sizes.each_file += zstd::bulk::compress(log.as_bytes(), 19)?.len() as u64;
        export += &log;
        sizes.deltas += session.stats_of(0..u64::MAX)?.totals.deltas;
        for event in session.page_from(0..u64::MAX, Streams::Include, usize::MAX)?.events {
            sizes.event_per_chunk += as_chunk_events(json::parse(&event)?);
        }
    }
    sizes.whole_export = zstd::bulk::compress(export.as_bytes(), 19)?.len() as u64;
    Ok(sizes)
}

/// The bytes of an event, with each chunk of its stream as an event of its own.
fn as_chunk_events(mut event: Value) -> u64 {
    let stream = event["data"].as_object_mut().and_then(|data| data.shift_remove("stream"));
    let stream: Vec<Record> =
        stream.and_then(|stream| serde_json::from_value(stream).ok()).unwrap_or_default();
    let (seq, data) = (&event["seq"], &event["data"]);
    let chunks = expand(&stream).into_iter().map(|timed| {
        json!({"type": "assistant/chunk", "seq": seq, "time": timed.time, "data": {"turn": data["turn"], "step": data["step"], "chunk": timed.chunk}})
    });
    chunks.chain([event.clone()]).map(|event| event.to_string().len() as u64 + 1).sum()
}
