//! The well-behaved callers. They have a thread of their own, so making a load does not delay them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::sleep;

use crate::shared::script::{self, Pace, now_micros};
use crate::target::{Api, read_until};

const NEW_TURN_EVERY: Duration = Duration::from_millis(200);
/// An hour of the paced stream.
const DELTAS: usize = 80 * 3600;

/// The longest waits so far, in microseconds.
#[derive(Default)]
struct Worst {
    delta: AtomicU64,
    turn: AtomicU64,
}

pub struct Witnesses {
    worst: Arc<Worst>,
    thread: JoinHandle<()>,
}

impl Witnesses {
    pub async fn start(api: &Api) -> anyhow::Result<Self> {
        let (api, worst) = (Api::new(api.origin.clone())?, Arc::<Worst>::default());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let noted = worst.clone();
        let thread = std::thread::spawn(move || {
            let both =
                async { tokio::try_join!(watch_stream(&api, &noted), start_turns(&api, &noted)) };
            if let Err(error) = runtime.block_on(both) {
                eprintln!("{error:#}");
            }
        });
        Ok(Self { worst, thread })
    }

    /// The longest delay of a delta and of a new turn's first token, in ms, since the last call.
    pub async fn take_worst(&self) -> anyhow::Result<(f64, f64)> {
        // Lets what was held up arrive, so that it counts for the load that caused it.
        sleep(Duration::from_secs(1)).await;
        let take = |worst: &AtomicU64| worst.swap(0, Ordering::Relaxed) as f64 / 1000.0;
        let (delta, turn) = (take(&self.worst.delta), take(&self.worst.turn));
        ensure!(!self.thread.is_finished() && delta > 0.0 && turn > 0.0, "a witness has stopped");
        Ok((delta, turn))
    }
}

async fn watch_stream(api: &Api, worst: &Worst) -> anyhow::Result<()> {
    let (id, mut socket) = api.create(json!({})).await?;
    api.prompt(&id, &script::prompt(Pace::Stamped, DELTAS)).await?;
    loop {
        let frame = socket.next().await.context("the stream's socket closed")??.into_data();
        let stamp =
            memchr::memmem::find(&frame, br#""text":"@"#).and_then(|at| frame.get(at + 9..at + 25));
        if let Some(sent) =
            stamp.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok())
        {
            worst.delta.fetch_max(now_micros().saturating_sub(sent), Ordering::Relaxed);
        }
    }
}

async fn start_turns(api: &Api, worst: &Worst) -> anyhow::Result<()> {
    loop {
        let started = now_micros();
        let (id, mut socket) = api.create(json!({})).await?;
        api.prompt(&id, "Hello.").await?;
        read_until(&mut socket, "text-delta").await?;
        worst.turn.fetch_max(now_micros() - started, Ordering::Relaxed);
        sleep(NEW_TURN_EVERY).await;
    }
}
