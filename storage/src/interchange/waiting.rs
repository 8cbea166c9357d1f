//! Logs that wait for the end of their input. The store has a session under their parent's id, and
//! only the rest of the input can show whether that session is really their parent.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::input::Origin;
use super::lineage::{key, parents_first};
use super::lines::Line;
use super::spool::Spool;
use crate::ContentId;

/// With this many waiting, they are imported as things stand, which bounds their memory.
const MOST_WAITING: usize = 10_000;

pub(super) struct WaitingLog {
    pub origin: Origin,
    /// The changes that salvage made to it.
    pub notes: Vec<String>,
    /// Its input ended inside a zstd frame.
    pub torn: bool,
    pub first_line: u64,
    next_line: u64,
    id: ContentId,
    parent: ContentId,
    bytes: Range<u64>,
}

#[derive(Default)]
pub(super) struct WaitingRoom {
    spool: Spool,
    logs: Vec<WaitingLog>,
}

impl WaitingRoom {
    /// Starts a log whose header is at `first_line`. It waits only once it is given to [`Self::admit`].
    pub fn start(&self, origin: &Origin, first_line: u64, id: &str, parent: &str) -> WaitingLog {
        WaitingLog {
            origin: origin.clone(),
            notes: Vec::new(),
            torn: false,
            first_line,
            next_line: first_line,
            id: key(id),
            parent: key(parent),
            bytes: self.spool.len()..self.spool.len(),
        }
    }

    pub fn add_line(&mut self, log: &mut WaitingLog, line: &Line<'_>) -> io::Result<()> {
        // Blank lines are put back, so that reports give the line numbers of the input.
        for _ in log.next_line..line.number {
            self.spool.write_all(b"\n")?;
        }
        self.spool.write_all(line.bytes)?;
        if !line.unterminated {
            self.spool.write_all(b"\n")?;
        }
        log.next_line = line.number + 1;
        log.bytes.end = self.spool.len();
        Ok(())
    }

    pub fn admit(&mut self, log: WaitingLog) {
        self.logs.push(log);
    }

    pub fn is_full(&self) -> bool {
        self.logs.len() >= MOST_WAITING
    }

    /// Gives up the logs, parents first. [`Self::text`] still has their lines.
    pub fn take_logs(&mut self) -> Vec<WaitingLog> {
        let logs = std::mem::take(&mut self.logs);
        let positions: HashMap<_, _> = logs.iter().map(|log| log.id).zip(0..).collect();
        let parents: Vec<_> = logs.iter().map(|log| positions.get(&log.parent).copied()).collect();
        parents_first(logs, &parents)
    }

    pub fn text(&mut self, log: &WaitingLog) -> io::Result<impl Read + use<'_>> {
        self.spool.read(log.bytes.clone())
    }
}
