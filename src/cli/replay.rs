use std::time::{Duration, Instant};

use dsh_storage::codec::Streams;
use dsh_storage::log::Row;
use dsh_storage::model::{Chunk, TimedChunk, expand};
use dsh_storage::view::{Attempt, Entry, Reader};
use serde_json::json;

use super::args::{Global, Replay as Args};
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note};
use crate::ops::{History, Replay, Replayed};

/// A longer gap is a clock that was set, as no provider is waited for so long.
const LONGEST_GAP_MS: i64 = 600_000;

pub async fn run(global: &Global, args: Args, out: &mut Terminal) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Read).await?;
    let session_id = backend.find(&args.id).await?.session_id;
    let attempts = match args.seq {
        Some(seq) => vec![(seq, backend.call(Replay { session_id, seq }).await?)],
        None => all_attempts(&backend, session_id).await?,
    };
    // Playing takes as long as the answers did, and must not keep others from the store.
    drop(backend);
    for (seq, attempt) in attempts {
        if !out.json {
            note(format_args!("── turn {}, step {}, seq {seq}", attempt.turn, attempt.step));
        }
        play(seq, &expand(&attempt.stream), args.speed, out)?;
    }
    Ok(())
}

/// Asking for each would decode the segment that holds it again and again.
async fn all_attempts(
    backend: &Backend,
    session_id: String,
) -> anyhow::Result<Vec<(u64, Replayed)>> {
    let (mut reader, mut found, mut after_seq) =
        (Reader::new(Streams::Include), Vec::new(), Some(-1));
    let mut keep =
        |entry: Entry| found.extend(entry.event.into_attempt().map(|it| (entry.seq, it)));
    while after_seq.is_some() {
        let (session_id, streams) = (session_id.clone(), Some(true));
        let page =
            backend.call(History { session_id, after_seq, streams, ..History::default() }).await?;
        for item in &page.events {
            reader.push(&Row::parse(item.event.get())?, &mut keep);
        }
        after_seq = page.has_more.then_some(page.last_seq);
    }
    reader.flush(keep);
    let replayed = |(seq, attempt): (u64, Attempt)| {
        let Attempt { at, stream, .. } =
            attempt.with_whole_stream(seq).map_err(anyhow::Error::msg)?;
        Ok((seq, Replayed { turn: at.turn, step: at.step, stream }))
    };
    found.into_iter().map(replayed).collect()
}

fn play(seq: u64, chunks: &[TimedChunk], speed: f64, out: &mut Terminal) -> std::io::Result<()> {
    let (started, mut due_ms, mut previous, mut failure) = (Instant::now(), 0, None, None);
    for TimedChunk { time, chunk } in chunks {
        let gap = time.saturating_sub(previous.replace(*time).unwrap_or(*time));
        if speed > 0.0 && (1..=LONGEST_GAP_MS).contains(&gap) {
            due_ms += gap;
            out.flush()?;
            std::thread::sleep(
                Duration::from_secs_f64(due_ms as f64 / 1000.0 / speed)
                    .saturating_sub(started.elapsed()),
            );
        }
        if out.json {
            out.json_line(&json!({"seq": seq, "time": time, "chunk": chunk}))?;
        } else {
            out.chunk(chunk, true)?;
        }
        if let Chunk::Finish { reason, .. } = chunk {
            failure = reason.failure();
        }
    }
    out.end_line()?;
    out.flush()?;
    failure
        .filter(|_| !out.json)
        .into_iter()
        .for_each(|failure| note(format_args!("[{}: {}]", failure.code, failure.message)));
    Ok(())
}
