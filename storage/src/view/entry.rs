//! What a log says, whichever format says it.

use std::sync::Arc;

use crate::log::{Event, SurfaceOp};
use crate::model::Message;

/// An event as the reader gives it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub seq: u64,
    pub time: i64,
    /// Where the event's message goes, if it has one.
    pub op: SurfaceOp,
    pub event: Event,
}

impl Entry {
    /// For a retry that takes messages back, the seq of the first of them.
    pub fn rewinds_to(&self) -> Option<u64> {
        let SurfaceOp::Replace { start, .. } = self.op else { return None };
        let message = self.event.message()?;
        (message.is_prompt() || message.is_retry_mark()).then_some(start)
    }

    /// Whether all up to here was inherited. Older formats give the length of that, and newer ones mark its end.
    pub(crate) fn ends_inheritance(&self, seed_length: u64) -> bool {
        self.seq < seed_length || matches!(self.event, Event::EndSeed(end) if end.inherited)
    }

    /// The message, if it is part of what was said. Other replacements change only what the model sees.
    pub fn said(&self) -> Option<&Arc<Message>> {
        self.event.message().filter(|message| self.op == SurfaceOp::Append || message.is_prompt())
    }
}
