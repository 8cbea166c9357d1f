//! The lines of a session log: one header, then rows. A row is one event or, in formats v0 and
//! v1, a packed run of them. Whatever is appended or imported passes [`Row::parse`], and so can be
//! read again. [`Event`] is what a row says, for writing and for reading.

mod attempt;
mod data;
mod event;
mod exchange;
mod header;
mod notice;
mod row;
mod schema;
mod summary;
pub(crate) mod tolerant;
mod turn_end;
mod version;

pub use attempt::{ANSWERED_BY, Attempt, AttemptOutcome, REQUEST_ID};
pub use data::*;
pub use event::{Event, EventType, LoggedEvent};
pub use exchange::{
    Escaping, OwnRequest, Part, Pieces, RequestSent, ResponseReceived, Stencil, without_exchange,
};
pub use header::{CURRENT_VERSION, Header, SessionKind, short_id};
pub use notice::{Adjustment, ImagePlace, Notice};
pub(crate) use row::{Envelope, unpack};
pub use row::{Row, RowClass, SurfaceOp};
pub use summary::{ShadowedRange, Summary, SummaryEdge};
pub use turn_end::TurnEnd;
pub use version::Version;

/// Why a line cannot be part of a log.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct LineError(pub(crate) String);

impl From<serde_json::Error> for LineError {
    fn from(error: serde_json::Error) -> Self {
        // Callers name the line in the file; serde only ever sees line 1.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        Self(if error.is_data() { cause } else { format!("not valid JSON: {cause}") })
    }
}

impl From<&str> for LineError {
    fn from(cause: &str) -> Self {
        Self(cause.to_owned())
    }
}
