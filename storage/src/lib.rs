//! Conversations with language models, kept down to the boundary and arrival time of each token.
//!
//! | module | its job |
//! |---|---|
//! | [`model`] | stream chunks, their compact records, and assembly into messages |
//! | [`log`] | the lines of a session log, in formats v0 to v4 |
//! | [`view`] | any format as turns, messages and attempts; the writing of v4 events |
//! | [`codec`] | lines as columns, plain or compressed |
//! | [`store`] | the rules of storage, over a private backend that holds the rows |
//! | [`interchange`] | import and export |
//!
//! The crate has no async runtime. A write returns a [`Commit`] to block on or to await.
//!
//! ```
//! use dsh_storage::model::{Chunk, Message, TimedChunk, assemble, expand, pack};
//! use dsh_storage::view::{Settled, TurnEnd};
//! use dsh_storage::{Store, log::Header};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let dir = tempfile::tempdir()?;
//! let store = Store::open(dir.path())?;
//! store.create(Header::new("greeting", 0), None).wait()?;
//!
//! let chunks = [(10, "Hel"), (12, "lo")]
//!     .map(|(time, text)| TimedChunk { time, chunk: Chunk::text(0, text) });
//! let stream = pack(&chunks);
//! let message = Message::assistant(assemble(&stream).blocks(), "local", "small", None);
//!
//! let mut journal = store.session("greeting")?.journal()?;
//! journal.start_turn();
//! journal.start_step();
//! let seq = journal.settle(&Settled { message: Some(&message), ..Settled::failed(&stream) });
//! journal.end_turn(&TurnEnd::Completed);
//! store.append(journal.take()).wait()?;
//!
//! let attempt = store.session("greeting")?.attempt(seq)?;
//! assert_eq!(expand(&attempt.stream), chunks);
//! # Ok(())
//! # }
//! ```

// A module uses only those of earlier groups, which the service's `tests/suite/layers.rs` checks.
mod content_id;
pub mod json;
pub mod limits;
pub mod stop;

pub mod model;

pub mod log;

pub mod codec;

pub mod view;

mod backend;

pub mod store;

pub mod interchange;

pub use content_id::ContentId;
pub use store::{Commit, Session, SessionInfo, Store, StoreError};

/// The wall clock in Unix milliseconds, the unit of every time in a log.
pub fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}
