//! Prints the attempts of one turn, so that a failed one is never taken for part of the answer.

use std::io;

use dsh_storage::log::TurnEnd;
use dsh_storage::model::{Record, expand};
use serde_json::json;

use crate::cli::terminal::{Style, Terminal};

pub struct Printer<'a> {
    out: &'a mut Terminal,
    session_id: &'a str,
    /// The number of the current attempt, from 1.
    attempt: u64,
    /// How many of its chunks have been printed.
    printed: usize,
}

impl<'a> Printer<'a> {
    pub fn new(out: &'a mut Terminal, session_id: &'a str) -> Self {
        Self { out, session_id, attempt: 1, printed: 0 }
    }

    /// Takes chunks of an attempt that may yet fail; `stream` starts at chunk `index`. Plain text
    /// in a pipe cannot be taken back, so there they wait for `keep`.
    pub fn live(&mut self, index: usize, stream: &[Record]) -> io::Result<()> {
        if self.out.json || self.out.is_interactive() {
            self.print_new(index, stream)?;
        }
        Ok(())
    }

    /// Ends an attempt that became a message. `stream` is the whole of it.
    pub fn keep(&mut self, stream: &[Record]) -> io::Result<()> {
        self.print_new(0, stream)?;
        self.next_attempt()
    }

    /// Ends an attempt that is no part of the answer.
    pub fn discard(&mut self, stream: &[Record]) -> io::Result<()> {
        self.live(0, stream)?;
        if self.out.json {
            self.out.json_line(
                &json!({"sessionId": self.session_id, "attempt": self.attempt, "dropped": true}),
            )?;
        } else if self.out.is_mid_answer() {
            self.out.end_line()?;
            self.out.styled(Style::Bold, "[dropped: that attempt is not part of the answer]")?;
        }
        self.next_attempt()
    }

    pub fn end_turn(&mut self, reason: &TurnEnd) -> io::Result<()> {
        if self.out.json {
            self.out.json_line(&json!({"sessionId": self.session_id, "reason": reason}))?;
        }
        self.out.flush()
    }

    /// A snapshot, or an attempt's final event, repeats chunks that have been printed already.
    fn print_new(&mut self, index: usize, stream: &[Record]) -> io::Result<()> {
        for timed in expand(stream).iter().skip(self.printed.saturating_sub(index)) {
            self.printed += 1;
            if self.out.json {
                self.out.json_line(&json!({
                    "sessionId": self.session_id,
                    "attempt": self.attempt,
                    "time": timed.time,
                    "chunk": timed.chunk,
                }))?;
            } else {
                self.out.chunk(&timed.chunk, false)?;
            }
        }
        self.out.flush()
    }

    fn next_attempt(&mut self) -> io::Result<()> {
        self.attempt += 1;
        self.printed = 0;
        self.out.end_line()?;
        self.out.flush()
    }
}
