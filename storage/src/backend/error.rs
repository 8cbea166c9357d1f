//! The ways in which the store can fail, whatever its backend.

use std::path::PathBuf;

use crate::codec::Undecodable;
use crate::log::LineError;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Grouped by what the caller does next.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("there is no session {0:?}")]
    NotFound(String),
    #[error("session {0:?} exists already")]
    Exists(String),
    /// Someone else got there first. Read the session again and retry.
    #[error("{0}")]
    Conflict(String),
    /// The request itself is wrong, and nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// Other sessions are not affected, and this one can still be deleted.
    #[error("{}: {cause}", place(.session, .seq))]
    Damaged { session: Option<String>, seq: Option<u64>, cause: String },
    /// The database's own pages or indexes are damaged. A write that meets this stops all writes.
    #[error("the database file is damaged ({0}); `dsh compact` rewrites all that can be read")]
    FileDamaged(String),
    #[error("this store has format {0}, from a newer dsh; upgrade dsh to open it")]
    NewerFormat(u32),
    /// The store has an older format, and is as it was. The message says what to do.
    #[error("{0}")]
    CannotMigrate(String),
    #[error("another dsh process is using {}", .0.display())]
    Locked(PathBuf),
    /// The disk is full or failing, or the database is away. Try again later.
    #[error("the store cannot be used: {0}")]
    Unavailable(String),
    /// A bug in this program. Nothing was changed, and nothing stored is at fault.
    #[error("internal error, which is a bug in dsh: {0}")]
    Internal(String),
}

fn place(session: &Option<String>, seq: &Option<u64>) -> String {
    match (session, seq) {
        (Some(session), Some(seq)) => format!("session {session:?} is damaged at seq {seq}"),
        (Some(session), None) => format!("session {session:?} is damaged"),
        (None, _) => "the store is damaged".to_owned(),
    }
}

impl StoreError {
    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged { session: None, seq: None, cause: cause.to_string() }
    }

    /// Whether the store failed, as opposed to turning a request down.
    pub(crate) fn is_failure(&self) -> bool {
        matches!(
            self,
            Self::Damaged { .. } | Self::FileDamaged(_) | Self::Unavailable(_) | Self::Internal(_)
        )
    }

    /// Says where a read met damage. Other errors stay as they are.
    pub(crate) fn at(self, session: &str, seq: Option<u64>) -> Self {
        match self {
            Self::Damaged { cause, .. } | Self::FileDamaged(cause) => {
                Self::Damaged { session: Some(session.to_owned()), seq, cause }
            }
            other => other,
        }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<LineError> for StoreError {
    fn from(error: LineError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<Undecodable> for StoreError {
    fn from(error: Undecodable) -> Self {
        Self::damaged(error)
    }
}
