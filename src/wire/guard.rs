//! Stands between a response body and `eventsource-stream`, which panics on a byte-order mark,
//! buffers without limit after invalid UTF-8, takes quadratic time on large input, and hides the
//! comments that keep a request alive. It gets only a few whole, valid lines at a time.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use dsh_storage::json;
use dsh_storage::model::Failure;
use futures_util::{Stream, StreamExt};
use memchr::memmem::Finder;
use serde_json::Value;
use tokio::task::coop;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::failure;
use crate::limits;

/// The parser copies what is left of its input after each line.
const HANDOVER_BYTES: usize = 1024;
/// The watchdog looks this often in each idle period, which costs less than a restart for each read.
const CHECKS: u32 = 16;
/// Comments and blank lines are counted by their bytes, but each handover as at least this many.
const LEAST_FILLER_BYTES: usize = 64;
/// Each event pays off this much filler, so that padding between tokens never adds up.
const FILLER_PER_EVENT: usize = 256;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(crate) fn silent_for(idle: Duration) -> Failure {
    Failure::new(failure::TIMEOUT, format!("the provider was silent for {} s", idle.as_secs_f64()))
}

fn is_utf8(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}

fn has_data(lines: &[u8]) -> bool {
    static DATA_LINE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("\ndata:"));
    lines.starts_with(b"data:") || DATA_LINE.find(lines).is_some()
}

#[derive(PartialEq)]
enum Phase {
    /// Nothing but white space has come.
    Opening,
    Events,
    /// The body is a JSON document, whatever its headers say.
    Json,
    Done,
}

pub(super) struct Guard<Body> {
    body: Body,
    phase: Phase,
    buffer: BytesMut,
    /// No line ends in the buffer before this.
    searched: usize,
    event_bytes: usize,
    /// The last line ended in CR, so a coming LF belongs to it.
    after_cr: bool,
    idle: Duration,
    /// It ticks only while we wait, so time spent on our consumer does not count.
    watchdog: Interval,
    silent_checks: u32,
    filler_bytes: usize,
}

impl<Body: Stream<Item = Result<Bytes, Failure>> + Unpin> Guard<Body> {
    pub fn new(body: Body, idle: Duration) -> Self {
        let (buffer, mut watchdog) =
            (BytesMut::new(), interval_at(Instant::now() + idle / CHECKS, idle / CHECKS));
        watchdog.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            body,
            phase: Phase::Opening,
            buffer,
            searched: 0,
            event_bytes: 0,
            after_cr: false,
            idle,
            watchdog,
            silent_checks: 0,
            filler_bytes: 0,
        }
    }

    fn open(&mut self) {
        while self.buffer.starts_with(BYTE_ORDER_MARK)
            || self.buffer.first().is_some_and(u8::is_ascii_whitespace)
        {
            self.buffer.advance(if self.buffer[0].is_ascii() { 1 } else { BYTE_ORDER_MARK.len() });
            self.filler_bytes += LEAST_FILLER_BYTES;
        }
        if !BYTE_ORDER_MARK.starts_with(&self.buffer) {
            let is_json = matches!(self.buffer[0], b'{' | b'[');
            self.phase = if is_json { Phase::Json } else { Phase::Events };
        }
    }

    /// Whole lines, up to the end of one event, each ending in LF.
    fn take_lines(&mut self) -> Option<BytesMut> {
        if !self.buffer.is_empty() && std::mem::take(&mut self.after_cr) && self.buffer[0] == b'\n'
        {
            self.buffer.advance(1);
        }
        let mut taken = 0;
        while taken < HANDOVER_BYTES && !self.after_cr {
            let Some(offset) = memchr::memchr2(b'\n', b'\r', &self.buffer[self.searched..]) else {
                self.searched = self.buffer.len();
                break;
            };
            let end = self.searched + offset;
            let is_error_line = self.buffer[taken..].starts_with(b"error:");
            if is_error_line && taken > 0 {
                break;
            }
            self.after_cr = std::mem::replace(&mut self.buffer[end], b'\n') == b'\r';
            let is_blank = end == taken;
            self.event_bytes = if is_blank { 0 } else { self.event_bytes + end - taken };
            taken = end + 1;
            self.searched = taken;
            if is_blank || is_error_line {
                break;
            }
        }
        self.searched -= taken;
        if taken == 0 {
            return None;
        }
        let lines = self.buffer.split_to(taken);
        // Some servers report on an `error:` line, which is no field of the standard.
        Some(match lines.strip_prefix(b"error:") {
            Some(report) => [b"\nevent: error\ndata:", report, b"\n"].concat()[..].into(),
            None => lines,
        })
    }

    fn poll_lines(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        loop {
            match self.phase {
                Phase::Done => return Poll::Ready(Ok(None)),
                _ if self.filler_bytes > limits::FILLER_BYTES => {
                    return Poll::Ready(Err(failure::only_filler()));
                }
                Phase::Json if self.buffer.len() > failure::BODY_BYTES => {
                    return Poll::Ready(Err(self.json_failure()));
                }
                Phase::Events => {
                    let lines = self.take_lines();
                    if self.event_bytes + if lines.is_some() { 0 } else { self.buffer.len() }
                        > limits::SSE_EVENT_BYTES
                    {
                        let limit = limits::SSE_EVENT_BYTES >> 20;
                        return Poll::Ready(Err(failure::malformed(format_args!(
                            "an event is larger than {limit} MiB"
                        ))));
                    }
                    if let Some(lines) = lines {
                        return Poll::Ready(if is_utf8(&lines) {
                            Ok(Some(lines.freeze()))
                        } else {
                            Err(failure::malformed("invalid UTF-8"))
                        });
                    }
                }
                Phase::Opening | Phase::Json => {}
            }
            match ready!(self.poll_body(context))? {
                Some(bytes) if self.can_pass(&bytes) => return Poll::Ready(Ok(Some(bytes))),
                Some(bytes) => self.buffer.extend_from_slice(&bytes),
                None if self.phase == Phase::Json => return Poll::Ready(Err(self.json_failure())),
                None => {
                    // Ends a last event whose lines are whole. A line cut short is dropped.
                    self.phase = Phase::Done;
                    return Poll::Ready(Ok(Some("\n".into())));
                }
            }
            if self.phase == Phase::Opening {
                self.open();
            }
        }
    }

    fn poll_body(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        if let Poll::Ready(read) = self.body.poll_next_unpin(context) {
            self.silent_checks = 0;
            return Poll::Ready(read.transpose());
        }
        while self.silent_checks <= CHECKS {
            ready!(self.watchdog.poll_tick(context));
            self.silent_checks += 1;
        }
        Poll::Ready(Err(silent_for(self.idle)))
    }

    /// True for a read that needs no work: whole events, and nothing before them. Most are.
    fn can_pass(&self, read: &[u8]) -> bool {
        static ERROR_LINE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("error:"));
        (self.phase == Phase::Events
            && self.buffer.is_empty()
            && self.event_bytes == 0
            && !self.after_cr)
            && (read.len() <= HANDOVER_BYTES && read.ends_with(b"\n\n"))
            && (memchr::memchr(b'\r', read).is_none()
                && ERROR_LINE.find(read).is_none()
                && is_utf8(read))
    }

    fn json_failure(&self) -> Failure {
        let body =
            String::from_utf8_lossy(&self.buffer[..self.buffer.len().min(failure::BODY_BYTES)]);
        let is_answer = |whole: Value| {
            whole["error"].is_null()
                && ["choices", "stop_reason", "output"].iter().any(|key| whole.get(key).is_some())
        };
        // An answer may be longer than the part that was read.
        let is_cut_answer =
            |_| !body.contains(r#""error":{"#) && self.buffer.len() > failure::BODY_BYTES;
        if json::parse(&body).map_or_else(is_cut_answer, is_answer) {
            return failure::malformed("it sent one JSON answer instead of a stream");
        }
        failure::classify(None, &body)
    }
}

impl<Body: Stream<Item = Result<Bytes, Failure>> + Unpin> Stream for Guard<Body> {
    type Item = Result<Bytes, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // The parser swallows filler without returning, so this is where other streams get a turn.
        let turn = ready!(coop::poll_proceed(context));
        let lines = ready!(self.poll_lines(context));
        match &lines {
            Ok(Some(lines)) if has_data(lines) => {
                self.filler_bytes = self.filler_bytes.saturating_sub(FILLER_PER_EVENT);
            }
            Ok(Some(filler)) => {
                self.filler_bytes += filler.len().max(LEAST_FILLER_BYTES);
                turn.made_progress();
            }
            Ok(None) => {}
            Err(_) => self.phase = Phase::Done,
        }
        Poll::Ready(lines.transpose())
    }
}
