//! What is stored of a session besides its events. These types are part of the file format.

use serde::{Deserialize, Serialize};

use crate::ContentId;
use crate::log::Header;

/// The number of a strand, which is a run of stored events that sessions can share.
pub(crate) type StrandId = u64;

/// The claim of the session that appends to a strand, and so needs all that it will ever hold.
pub(crate) const WHOLE_STRAND: u64 = u64::MAX;

/// What a listing shows of a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionInfo {
    pub id: String,
    /// The log format that it arrived in, and leaves in.
    pub version: u8,
    pub parent: Option<String>,
    pub title: Option<String>,
    pub created_at: i64,
    /// The time of its last event.
    pub updated_at: i64,
    /// The number of events, which is also the next seq.
    pub events: u64,
    /// Its info cannot be read, so only the id is known.
    #[serde(skip)]
    pub damaged: bool,
}

/// A session reads `strand` from where the previous part ended, up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub strand: StrandId,
    pub end: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredSession {
    pub info: SessionInfo,
    pub header_line: String,
    /// Parts of other strands, which hold the first events.
    pub inherited: Vec<Part>,
    /// The strand that takes new events.
    pub strand: StrandId,
    pub settings: Option<ContentId>,
}

impl StoredSession {
    pub fn new(header: &Header, strand: StrandId) -> Self {
        let info = SessionInfo {
            id: header.id.clone(),
            version: header.version,
            parent: header.parent.clone(),
            created_at: header.created_at,
            updated_at: header.created_at,
            ..SessionInfo::default()
        };
        Self {
            info,
            header_line: header.line().to_owned(),
            inherited: Vec::new(),
            strand,
            settings: None,
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.inherited.iter().copied().chain([Part { strand: self.strand, end: self.info.events }])
    }

    /// The parts that hold the events before `end`.
    pub fn parts_before(&self, end: u64) -> Vec<Part> {
        let mut start = 0;
        let clipped = self.parts().map(|part| Part { end: part.end.min(end), ..part });
        clipped.filter(|part| std::mem::replace(&mut start, part.end) < part.end).collect()
    }
}
