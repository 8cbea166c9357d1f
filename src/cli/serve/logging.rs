//! The server's log. A thread of its own writes it to standard error, so that a reader who stops
//! reading costs lines and never holds up the service.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Enough for every running turn to end at once. Lines past this are dropped.
const QUEUED_LINES: usize = 8192;
/// How long a stopping server waits for its last lines to be read.
const LAST_LINES_WITHIN: Duration = Duration::from_secs(3);

/// What has become of the lines so far.
#[derive(Default)]
struct Tally {
    logged: AtomicUsize,
    written: AtomicUsize,
    dropped: OnceLock<ErrorCounter>,
}

impl Tally {
    fn dropped(&self) -> usize {
        self.dropped.get().map_or(0, ErrorCounter::dropped_lines)
    }

    fn is_settled(&self) -> bool {
        self.written.load(Ordering::SeqCst) + self.dropped() >= self.logged.load(Ordering::SeqCst)
    }
}

/// Standard error, as the log's thread uses it.
struct Sink {
    tally: Arc<Tally>,
    reported_drops: usize,
}

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // There is nowhere to report a failure of the log itself.
        io::stderr().write_all(line).ok();
        self.tally.written.fetch_add(1, Ordering::SeqCst);
        Ok(line.len())
    }

    /// Called whenever the queue has emptied, which is when a report of drops will fit in it.
    fn flush(&mut self) -> io::Result<()> {
        let lines = self.tally.dropped() - self.reported_drops;
        if lines > 0 {
            self.reported_drops += lines;
            tracing::warn!(lines, "log lines were dropped, as standard error was not being read");
        }
        Ok(())
    }
}

/// Dropping it waits for the lines that are still queued.
pub struct Logging(Arc<Tally>);

impl Logging {
    /// JSON lines, or plain ones on a terminal. Libraries' own events stay off, whatever `DSH_LOG`
    /// says, since they may quote conversations and headers.
    pub fn start() -> Self {
        let tally = Arc::new(Tally::default());
        let (queue, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(QUEUED_LINES)
            .lossy(true)
            .finish(Sink { tally: tally.clone(), reported_drops: 0 });
        // With a full queue, the library's guard complains on standard output, which may be the
        // same unread pipe. `Logging` does the waiting instead.
        std::mem::forget(guard);
        tally.dropped.get_or_init(|| queue.error_counter());
        let logging = Self(tally.clone());
        let writer_for_a_line = move || {
            tally.logged.fetch_add(1, Ordering::SeqCst);
            queue.clone()
        };

        let level = std::env::var("DSH_LOG")
            .ok()
            .and_then(|level| level.parse().ok())
            .unwrap_or(LevelFilter::INFO);
        let ours = Targets::new().with_target("dsh", level);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(writer_for_a_line)
            .with_target(false)
            .log_internal_errors(false);
        let lines = if io::stderr().is_terminal() {
            lines.boxed()
        } else {
            lines.json().flatten_event(true).boxed()
        };
        tracing_subscriber::registry().with(lines).with(ours).init();
        logging
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        let started = Instant::now();
        while !self.0.is_settled() && started.elapsed() < LAST_LINES_WITHIN {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
