//! redb's errors, sorted by what the caller does next.

use crate::backend::StoreError;

impl StoreError {
    fn from_database(error: redb::Error) -> Self {
        use std::io::ErrorKind::{InvalidData, UnexpectedEof};
        match error {
            // A damaged page number points past the end of the file.
            redb::Error::Io(io) if matches!(io.kind(), InvalidData | UnexpectedEof) => {
                Self::FileDamaged(io.to_string())
            }
            redb::Error::Io(io) => io.into(),
            redb::Error::PreviousIo
            | redb::Error::Backend(_)
            | redb::Error::DatabaseClosed
            | redb::Error::DatabaseAlreadyOpen => Self::Unavailable(error.to_string()),
            redb::Error::TableAlreadyOpen(..)
            | redb::Error::TransactionInProgress
            | redb::Error::TransactionPoisoned
            | redb::Error::LockPoisoned(_)
            | redb::Error::ValueTooLarge(_) => Self::Internal(error.to_string()),
            _ => Self::FileDamaged(error.to_string()),
        }
    }
}

macro_rules! from_database {
    ($($error:ident),*) => {$(
        #[doc(hidden)]
        impl From<redb::$error> for StoreError {
            fn from(error: redb::$error) -> Self {
                Self::from_database(error.into())
            }
        }
    )*};
}
from_database!(
    StorageError,
    TableError,
    TransactionError,
    CommitError,
    DatabaseError,
    CompactionError
);
