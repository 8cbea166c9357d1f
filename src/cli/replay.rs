use std::time::{Duration, Instant};

use dsh_storage::model::{Chunk, TimedChunk, expand};
use serde_json::json;

use super::args::{Global, Replay as Args};
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note};
use crate::ops::{Replay, SessionStats};

/// A longer gap is a clock that was set, as no provider is waited for so long.
const LONGEST_GAP_MS: i64 = 600_000;

pub async fn run(global: &Global, args: Args, out: &mut Terminal) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Read).await?;
    let session_id = backend.find(&args.id).await?.session_id;
    let seqs = match args.seq {
        Some(seq) => vec![seq],
        None => {
            let figures = backend
                .call(SessionStats {
                    session_id: session_id.clone(),
                    from_seq: Some(0),
                    before_seq: None,
                })
                .await?;
            figures.stats.attempts.iter().map(|attempt| attempt.seq).collect()
        }
    };
    let mut attempts = Vec::new();
    for seq in seqs {
        attempts.push((seq, backend.call(Replay { session_id: session_id.clone(), seq }).await?));
    }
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
