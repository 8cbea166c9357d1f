//! The key of each kind of row.

use super::keys::{Key, Kind};
use crate::ContentId;
use crate::backend::{GrantKey, PackId, Part, StrandId};
use crate::view::Label;

pub(super) fn session(id: &str) -> Key {
    Kind::Session.key().last(id)
}

pub(super) fn recent(time: i64, id: &str) -> Key {
    Kind::Recent.key().time(time).last(id)
}

pub(super) fn children(parent: &str) -> Key {
    Kind::Child.key().text(parent)
}

pub(super) fn labelled(label: Label<'_>) -> Key {
    match label {
        Label::User(user) => Kind::User.key().text(user),
        Label::Metadata { name, value } => Kind::Metadata.key().text(name).text(value),
    }
}

pub(super) fn active(id: &str) -> Key {
    Kind::Active.key().last(id)
}

pub(super) fn strand(strand: StrandId) -> Key {
    Kind::Strand.key().number(strand)
}

pub(super) fn branch(base: Part, strand: StrandId) -> Key {
    Kind::Branch.key().number(base.strand).number(base.end).number(strand)
}

pub(super) fn segments(strand: StrandId) -> Key {
    Kind::Segment.key().number(strand)
}

pub(super) fn unsealed(strand: StrandId) -> Key {
    Kind::Unsealed.key().number(strand)
}

pub(super) fn scratch(strand: StrandId) -> Key {
    Kind::Scratch.key().number(strand)
}

pub(super) fn checkpoints(strand: StrandId) -> Key {
    Kind::Checkpoint.key().number(strand)
}

pub(super) fn tally(strand: StrandId) -> Key {
    Kind::Tally.key().number(strand)
}

pub(super) fn fingerprinted(fingerprint: u128) -> Key {
    Kind::Fingerprint.key().last(fingerprint.to_be_bytes())
}

pub(super) fn fingerprints(strand: StrandId) -> Key {
    Kind::FingerprintOfStrand.key().number(strand)
}

pub(super) fn pack(id: PackId) -> Key {
    Kind::Pack.key().number(id)
}

pub(super) fn pack_info(id: PackId) -> Key {
    Kind::PackInfo.key().number(id)
}

pub(super) fn blob(id: ContentId) -> Key {
    Kind::Blob.key().hash(id)
}

pub(super) fn blob_uses(strand: StrandId) -> Key {
    Kind::BlobUse.key().number(strand)
}

pub(super) fn blob_users(id: ContentId) -> Key {
    Kind::BlobUser.key().hash(id)
}

pub(super) fn ledger(day: u64) -> Key {
    Kind::Ledger.key().number(day)
}

pub(super) fn ledger_of(user: Option<&str>, day: u64) -> Key {
    Kind::LedgerOfUser.key().text(user.unwrap_or_default()).number(day)
}

pub(super) fn grants(user: &str) -> Key {
    Kind::Grant.key().text(user)
}

pub(super) fn grant(key: &GrantKey) -> Key {
    grants(&key.user).time(key.expires_at).hash(key.digest)
}

pub(super) fn tombstone(fingerprint: u128) -> Key {
    Kind::Tombstone.key().last(fingerprint.to_be_bytes())
}

pub(super) fn stamp(file: u64) -> Key {
    Kind::Stamp.key().number(file)
}
