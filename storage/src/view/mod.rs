//! A log of any format as turns, messages and attempts, and the writing of new events as v4.

mod append;
mod charge;
mod checkpoint;
mod entry;
pub mod estimate;
pub(crate) mod fork;
mod journal;
mod labels;
mod reader;
pub(crate) mod repair;
mod replace;
pub mod settings;
mod state;
mod stats;
mod transcript;
mod upgrade;

pub use crate::log::{Attempt, Event, Inbox, Position, Splice, TurnEnd};
pub use append::{Append, Fence};
pub use charge::{Charge, LedgerRow, Used, today};
pub use entry::Entry;
pub use journal::{Journal, Settled};
pub use labels::{Label, Labels};
pub use reader::{Reader, upgraded_message};
pub use repair::{Hold, TurnProgress};
pub use state::{EarlierPrompt, OpenCall, State};
pub use stats::{AttemptStats, Stats, Totals};
pub use transcript::Transcript;
pub(crate) use upgrade::retell;
pub use upgrade::{tell, tell_next};
