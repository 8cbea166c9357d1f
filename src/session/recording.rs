//! Reads one attempt's chunks on a token thread: stamps them, keeps them, shows them to viewers, and
//! saves them now and then. No token waits for the disk or for a viewer.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dsh_storage::model::{Chunk, DeltaKind, TimedChunk};
use dsh_storage::view::{Claim, Position};
use dsh_storage::{json, now_ms};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Hub;
use super::feed::{Feed, epoch_of};
use super::tokens::Tokens;
use crate::burst::read_burst;
use crate::dormant::dormant;
use crate::wire::{ChunkStream, LoggedIds, failure};
use crate::{ApiError, limits};

/// With the commit itself, this keeps what a crash can lose under a second.
const SAVE_EVERY: Duration = Duration::from_millis(700);
/// Bound one batch, and so what a stalled viewer can pin.
const BATCH_CHUNKS: usize = 256;
const BATCH_BYTES: usize = 64 << 10;

pub type Annex = Arc<OnceLock<String>>;

/// Where an attempt's chunks go.
pub(super) struct Recording {
    pub hub: Arc<Hub>,
    pub feed: Arc<Feed>,
    pub tokens: Arc<Tokens>,
    pub annex: Annex,
    pub at: Position,
    pub claim: Option<Claim>,
}

impl Recording {
    /// The tokens end with a `finish` unless the attempt was cancelled. This fails only if those so far
    /// cannot be saved, since the answer could not be either.
    pub async fn run(
        self,
        opening: impl Future<Output = ChunkStream>,
        call_ids: LoggedIds,
        allowed: Duration,
        cancel: CancellationToken,
    ) -> Result<(), ApiError> {
        let deadline = Instant::now() + allowed;
        let opened = cancel.run_until_cancelled(timeout_at(deadline, opening)).await;
        self.feed.start_attempt(epoch_of(self.claim), self.at, self.tokens.clone());
        let mut reader = Reader { call_ids, ..Reader::default() };
        if let Some(Ok(mut chunks)) = opened {
            let interruption = dormant(async {
                tokio::select! {
                    unsaved = self.keep_saving() => Err(unsaved),
                    () = sleep_until(deadline) => Ok(()),
                    () = cancel.cancelled() => Ok(()),
                }
            });
            tokio::select! {
                biased;
                outcome = interruption => outcome?,
                () = reader.read(&mut chunks, &self) => {}
            }
        }
        if !reader.finished && !cancel.is_cancelled() {
            reader.batch.push(TimedChunk {
                time: now_ms(),
                chunk: Chunk::failed(failure::overdue(allowed)),
            });
        }
        self.pass_on(reader.batch);
        Ok(())
    }

    fn pass_on(&self, batch: Vec<TimedChunk>) {
        if !batch.is_empty() {
            self.hub.metrics.chunks.inc_by(batch.len() as u64);
            self.feed.show_chunks(epoch_of(self.claim), batch, Some(&self.tokens));
        }
    }

    /// Returns only if a save fails.
    async fn keep_saving(&self) -> ApiError {
        let (mut saves, mut saved_chunks, mut is_annex_saved) = (0, 0, false);
        loop {
            let into_period = self.hub.started.elapsed().as_nanos() % SAVE_EVERY.as_nanos();
            tokio::time::sleep(SAVE_EVERY - Duration::from_nanos(into_period as u64)).await;
            if let Some(annex) = self.annex.get().filter(|_| !is_annex_saved) {
                is_annex_saved = true;
                // It shares a commit with the tokens, which report a failure.
                drop(self.hub.store.save_annex_in_flight(
                    self.feed.session_id(),
                    self.claim,
                    annex.clone(),
                ));
            }
            let (news, chunks) = self.tokens.since(saved_chunks);
            if news.is_empty() {
                continue;
            }
            if let Err(error) = self
                .hub
                .store
                .save_in_flight(self.feed.session_id(), self.claim, saves, &news)
                .await
            {
                return error.into();
            }
            saves += 1;
            saved_chunks = chunks;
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
    async fn read(&mut self, chunks: &mut ChunkStream, recording: &Recording) {
        while !self.finished {
            self.fill_batch(chunks).await;
            let is_flood = self.batch.len() == BATCH_CHUNKS;
            recording.pass_on(std::mem::take(&mut self.batch));
            if is_flood {
                // Has the runtime look at other streams' sockets before this one goes on.
                tokio::task::yield_now().await;
            } else {
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    async fn fill_batch(&mut self, chunks: &mut ChunkStream) {
        let full_at = self.size.bytes + BATCH_BYTES;
        let take = |next: Option<Chunk>| {
            let mut chunk = next.unwrap_or_else(|| Chunk::failed(failure::closed()));
            self.call_ids.make_unique(&mut chunk);
            if self.size.add(&chunk) > limits::ATTEMPT_BYTES {
                chunk = Chunk::failed(failure::too_large());
            }
            self.finished = matches!(chunk, Chunk::Finish { .. });
            self.batch.push(TimedChunk { time: now_ms(), chunk });
            let is_full = self.batch.len() == BATCH_CHUNKS || self.size.bytes >= full_at;
            if self.finished || is_full { Break(()) } else { Continue(()) }
        };
        read_burst(chunks, take).await;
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
