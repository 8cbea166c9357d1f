//! A page loads a chat's messages, and then asks for the answer under way. If that answer ends between
//! the two, neither would give it. So such loads are remembered for a moment.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// By session: how many loads have met a running turn and not been followed up, and when the last did.
#[derive(Default)]
pub struct Reloads(Mutex<HashMap<String, (u32, Instant)>>);

impl Reloads {
    pub(super) fn note(&self, session_id: String) {
        let mut loads = self.0.lock();
        loads.retain(|_, (count, at)| *count > 0 && at.elapsed() < REMEMBERED_FOR);
        let count = loads.get(&session_id).map_or(0, |(count, _)| *count);
        loads.insert(session_id, (count.saturating_add(1), Instant::now()));
    }

    /// Whether some page may lack the end of the session's last answer.
    pub(super) fn follow_up(&self, session_id: &str) -> bool {
        let mut loads = self.0.lock();
        let load = loads
            .get_mut(session_id)
            .filter(|(count, at)| *count > 0 && at.elapsed() < REMEMBERED_FOR);
        load.map(|(count, _)| *count -= 1).is_some()
    }
}
