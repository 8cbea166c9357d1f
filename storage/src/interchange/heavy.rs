//! Imports and exports run side by side in a few megabytes each. The steps that may need far more take turns
//! across the whole process, so that its memory does not grow with their number.

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

/// Reentrant, since one such step may lie within another: a long line in a log being salvaged.
static HEAVY_WORK: ReentrantMutex<()> = ReentrantMutex::new(());

pub(super) type Permit = ReentrantMutexGuard<'static, ()>;

/// Waits until no other is doing heavy work. The holder must not wait for its client, or
/// one slow client would hold up the rest: it spools what it needs first.
pub(super) fn permit() -> Permit {
    HEAVY_WORK.lock()
}
