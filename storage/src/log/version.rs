//! What each format of the log has. The reader hides these differences from everything that only
//! looks at events; they matter to code that edits a log in its own format.

use super::CURRENT_VERSION;

/// A log's format, from v0 to [`CURRENT_VERSION`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u8);

impl Version {
    /// We write no other format, so only such a log can be continued.
    pub fn is_current(self) -> bool {
        self.0 == CURRENT_VERSION
    }

    /// Before v2, each chunk is an event of its own, and a message cites its chunks.
    pub fn has_chunk_events(self) -> bool {
        self.0 < 2
    }

    /// From v3 on, the system prompt is the first message. Before, it is in the request header.
    pub fn has_system_messages(self) -> bool {
        self.0 >= 3
    }
}
