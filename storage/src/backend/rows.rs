//! What is stored besides events. The types that can be serialised are part of the file format.

use serde::{Deserialize, Serialize};

use crate::ContentId;
use crate::codec::Effort;
use crate::log::{Header, SessionKind};
use crate::view::Labels;

/// The number of a strand, which is a run of stored events that sessions can share.
pub(crate) type StrandId = u64;

/// What a listing shows of a session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SessionInfo {
    pub id: String,
    /// The log format that it arrived in, and leaves in.
    pub version: u8,
    pub parent: Option<String>,
    pub kind: SessionKind,
    /// The project's folder.
    pub cwd: Option<String>,
    pub title: Option<String>,
    /// The title was given here, and a sync has since put upstream's events where it was logged.
    pub has_unlogged_title: bool,
    /// Those that it has asked, the latest last.
    pub models: Vec<String>,
    pub created_at: i64,
    /// The time of its last event.
    pub updated_at: i64,
    /// When it was created in this store, or last gained events from an import.
    pub arrived_at: i64,
    pub labels: Labels,
    /// The number of events, which is also the next seq.
    pub events: u64,
    /// How many of them it took over from its parent.
    pub inherited: u64,
    /// Its info cannot be read, so only the id is known.
    pub damaged: bool,
}

/// The events of `strand`, from where it starts up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Part {
    pub strand: StrandId,
    pub end: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Strand {
    /// Where its earlier events are. It is a *branch* of that strand, and starts at that `end`.
    pub base: Option<Part>,
    /// The session that appends to it. Without one, it is kept only for its branches.
    pub session: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct StoredSession {
    pub info: SessionInfo,
    pub header_line: String,
    /// Never changes and is never reused, so it tells this session from a later one of the same id.
    pub first_strand: StrandId,
    /// The strand that takes new events, and that strand's base.
    pub strand: StrandId,
    pub base: Option<Part>,
    /// It was forked here, so its strand opens by ending whatever its base left open or waiting.
    pub opens_idle: bool,
    /// Some of it came by import, so a sync could bring it back once it is deleted.
    pub was_imported: bool,
    pub settings: Option<ContentId>,
    /// That of the latest lease under which it has been written.
    pub epoch: u64,
}

impl StoredSession {
    pub fn new(header: &Header, strand: StrandId) -> Self {
        let info = SessionInfo {
            id: header.id.clone(),
            version: header.version,
            parent: header.parent.clone(),
            kind: header.kind,
            cwd: header.cwd.clone(),
            created_at: header.created_at,
            updated_at: header.created_at,
            arrived_at: crate::now_ms(),
            ..SessionInfo::default()
        };
        Self {
            info,
            header_line: header.line().to_owned(),
            first_strand: strand,
            strand,
            base: None,
            opens_idle: false,
            was_imported: false,
            settings: None,
            epoch: 0,
        }
    }
}

/// Packs are numbered by the same count as strands.
pub(crate) type PackId = u64;

pub(crate) enum StoredSegment {
    /// Its own bytes.
    Loose(Vec<u8>),
    Packed(Placement),
}

/// Stands in for a segment that is a member of a pack.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub pack: PackId,
    /// The seq after its last event.
    pub end: u64,
    pub plain_len: u64,
}

/// What is known of a pack without reading it. A pack never changes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PackInfo {
    pub effort: Effort,
    pub members: u64,
    /// The sum of its members' [`Placement::plain_len`].
    pub members_len: u64,
    /// As [`crate::codec::PackBuilder::weight`] gives it.
    pub weight: u64,
    pub stored_len: u64,
}

/// Names what a user's token allows. The token itself is not stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantKey {
    pub user: String,
    pub expires_at: i64,
    /// Of the token.
    pub digest: ContentId,
}
