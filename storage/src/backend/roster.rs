//! What a database that several processes share also keeps: who they are, and who is doing what.

use std::time::Duration;

use super::Result;

/// Never reused. A process that has lost its lease joins again under a new one.
pub type NodeId = u64;

/// A process whose lease has not run out, by the database's clock.
#[derive(Clone, PartialEq)]
pub struct Member {
    pub id: NodeId,
    /// Where the others reach it.
    pub url: String,
    /// What they show it. Only those who can read the database know it.
    pub secret: String,
    /// It serves for the length of one command.
    pub is_temporary: bool,
}

/// None of this waits behind a change.
pub trait Roster: Send + Sync {
    /// Gives the member's id, whatever it has in `id`.
    fn join(&self, member: &Member, lease: Duration) -> Result<NodeId>;
    /// False if the lease has run out, which is for good.
    fn renew(&self, node: NodeId, lease: Duration) -> Result<bool>;
    /// Ends its lease, and so its claims.
    fn leave(&self, node: NodeId) -> Result<()>;
    fn members(&self) -> Result<Vec<Member>>;
    /// The sessions that have work, and that no other member holds.
    fn unattended(&self, node: NodeId) -> Result<Vec<String>>;
    /// Whether this process is to do some upkeep that need only be done once. No other is told so
    /// for `lasts`, or until [`Self::end_duty`]. The work must be safe if two do it all the same.
    fn take_duty(&self, name: &str, lasts: Duration) -> Result<bool>;
    fn end_duty(&self, name: &str) -> Result<()>;
}
