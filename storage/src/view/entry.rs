//! What a log says, whichever format says it.

use crate::log::{Event, SurfaceOp};

/// An event as the reader gives it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub seq: u64,
    pub time: i64,
    /// Where the event's message goes, if it has one.
    pub op: SurfaceOp,
    pub event: Event,
}
