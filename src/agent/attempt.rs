//! One call to a provider. Each chunk goes to the feed, which packs it and shows it to
//! viewers; nothing on this path waits for the disk or for a viewer.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use dsh_storage::model::{Chunk, DeltaKind, Failure, TimedChunk};
use dsh_storage::view::Position;
use dsh_storage::{json, now_ms};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::live::Feed;
use crate::provider::{LoggedIds, Request, failure};
use crate::runtime::ChunkStream;
use crate::{ApiError, Service, limits};

/// With the commit itself, this keeps what a crash can lose under a second.
const SAVE_EVERY: Duration = Duration::from_millis(700);
/// Bound one batch, and so what a stalled viewer can pin.
const BATCH_CHUNKS: usize = 256;
const BATCH_BYTES: usize = 64 << 10;

fn overdue(allowed: Duration) -> Failure {
    let seconds = allowed.as_secs_f64();
    let message =
        format!("the answer did not end within {seconds} s; timeouts.attempt raises that limit");
    Failure::new(failure::DEADLINE_EXCEEDED, message)
}

/// Leaves the chunks in the feed, with no `finish` if the attempt was cancelled.
/// Fails only if the tokens so far cannot be saved, since the answer could not be either.
pub(super) async fn run(
    service: Arc<Service>,
    feed: Arc<Feed>,
    request: Request,
    at: Position,
    call_ids: LoggedIds,
    cancel: CancellationToken,
) -> Result<(), ApiError> {
    let (session_id, checkpoint) = (request.session_id.clone(), request.checkpoint.0.clone());
    let allowed = service.config.timeouts.attempt;
    let deadline = Instant::now() + allowed;
    let opening = timeout_at(deadline, service.runtime.open(request));
    let opened = cancel.run_until_cancelled(opening).await;
    if let Some(checkpoint) = checkpoint {
        checkpoint.await?;
    }
    feed.start_attempt(at);
    let mut reader = Reader { call_ids, ..Reader::default() };
    if let Some(Ok(mut chunks)) = opened {
        // The set polls what it holds only when that is woken, and not for every token.
        let saving = timeout_at(deadline, keep_saving(&service, &feed, &session_id));
        let mut ended = FuturesUnordered::from_iter([cancel.run_until_cancelled(saving)]);
        tokio::select! {
            biased;
            ended = ended.next() => if let Some(Some(Ok(unsaved))) = ended {
                return Err(unsaved);
            },
            () = reader.read(&mut chunks, &feed, &service) => {}
        }
    }
    if !reader.finished && !cancel.is_cancelled() {
        reader.batch.push(TimedChunk { time: now_ms(), chunk: Chunk::failed(overdue(allowed)) });
    }
    reader.pass_on(&feed, &service);
    Ok(())
}

/// Saves what is new at fixed instants, which all attempts share, as they then share a commit.
async fn keep_saving(service: &Service, feed: &Feed, session_id: &str) -> ApiError {
    let (mut saves, mut saved_chunks) = (0, 0);
    loop {
        let into_period = Duration::from_nanos(
            (service.started.elapsed().as_nanos() % SAVE_EVERY.as_nanos()) as u64,
        );
        tokio::time::sleep_until(Instant::now() + SAVE_EVERY - into_period).await;
        let (news, chunks) = feed.stream_from(saved_chunks);
        if !news.is_empty() {
            if let Err(error) = service.store.save_in_flight(session_id, saves, &news).await {
                return error.into();
            }
            (saves, saved_chunks) = (saves + 1, chunks);
        }
    }
}

#[derive(Default)]
struct Reader {
    /// Kept here, so that a cancel loses no chunk that has been read.
    batch: Vec<TimedChunk>,
    size: Size,
    call_ids: LoggedIds,
    finished: bool,
}

impl Reader {
    async fn read(&mut self, chunks: &mut ChunkStream, feed: &Feed, service: &Service) {
        while !self.finished {
            self.fill_batch(chunks).await;
            let is_flood = self.batch.len() == BATCH_CHUNKS;
            self.pass_on(feed, service);
            if is_flood {
                // Has the runtime look at other streams' sockets before this one goes on.
                tokio::task::yield_now().await;
            } else {
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    fn pass_on(&mut self, feed: &Feed, service: &Service) {
        if !self.batch.is_empty() {
            service.metrics.chunks.inc_by(self.batch.len() as u64);
            feed.add_chunks(std::mem::take(&mut self.batch));
        }
    }

    /// Reads the chunks that are ready together. No timer holds any back.
    async fn fill_batch(&mut self, chunks: &mut ChunkStream) {
        let (batch, full_at, mut yielded) = (&mut self.batch, self.size.bytes + BATCH_BYTES, false);
        poll_fn(|context| {
            while let Poll::Ready(next) = chunks.poll_next_unpin(context) {
                let mut chunk = next.unwrap_or_else(|| Chunk::failed(failure::closed()));
                self.call_ids.make_unique(&mut chunk);
                let chunk = if self.size.add(&chunk) > limits::ATTEMPT_BYTES {
                    Chunk::failed(failure::too_large())
                } else {
                    chunk
                };
                self.finished = matches!(chunk, Chunk::Finish { .. });
                batch.push(TimedChunk { time: now_ms(), chunk });
                if self.finished || batch.len() == BATCH_CHUNKS || self.size.bytes >= full_at {
                    return Poll::Ready(());
                }
                yielded = false;
            }
            if batch.is_empty() {
                return Poll::Pending;
            }
            // The connection's task hands over one piece of its buffer at a time, so it gets one
            // turn to show that it has more.
            if std::mem::replace(&mut yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

/// An upper estimate of the attempt's event, cheap enough to keep for every token.
#[derive(Default)]
struct Size {
    bytes: usize,
    /// The block of the previous chunk if that was a delta, whose run the next may continue.
    run: Option<u64>,
}

impl Size {
    fn add(&mut self, chunk: &Chunk) -> usize {
        const PER_DELTA: usize = 8;
        const PER_RECORD: usize = 64;
        let escaped = |text: &str| {
            text.bytes()
                .map(|byte| if byte < b' ' || byte == b'"' || byte == b'\\' { 6 } else { 1 })
                .sum::<usize>()
        };
        let delta =
            chunk.delta().filter(|delta| !matches!(delta.kind, DeltaKind::ToolCall { id: "", .. }));
        let previous = std::mem::replace(&mut self.run, delta.map(|delta| delta.index));
        self.bytes += match delta {
            // Text is written again in the message.
            Some(delta) if previous == self.run => 2 * escaped(delta.text) + PER_DELTA,
            _ => json::to_string(chunk).len() + PER_RECORD,
        };
        self.bytes
    }
}
