//! [`Write`] on the tables of `schema.sql`. Locks are advisory, since most are for rows that may not exist.

use std::ops::RangeInclusive;

use serde::Serialize;

use super::read::hash_of;
use super::txn::{Param, Txn};
use crate::ContentId;
use crate::backend::session_row::SessionRow;
use crate::backend::{
    GrantKey, NodeId, PackId, PackInfo, Part, Placement, Read, Result, SessionInfo, StoreError,
    StoredSession, Strand, StrandId, Write,
};
use crate::view::{Claim, LedgerRow, TurnProgress};

/// Things of one kind share so many locks, since Postgres has room for only some thousands at once.
const LOCKS_OF_A_KIND: u64 = 512;

#[derive(Clone, Copy)]
enum Lock {
    Session,
    Strand,
    Blob,
    Ledger,
    Deletions,
}

fn encoded(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| StoreError::Internal(error.to_string()))
}

impl Txn<'_> {
    /// Each later statement takes a new snapshot, and so sees what the last holder of the lock wrote.
    fn lock(&mut self, kind: Lock, name: &[u8]) -> Result<()> {
        let key =
            kind as u64 * LOCKS_OF_A_KIND + u64::from(crc32fast::hash(name)) % LOCKS_OF_A_KIND;
        if self.locks.insert(key) {
            self.send(
                "SELECT pg_advisory_xact_lock(($1::bigint << 16) + $2)",
                &[&self.schema, &key],
            );
        }
        Ok(())
    }

    fn write(&mut self, sql: &'static str, params: &[&dyn Param]) -> Result<()> {
        self.has_written = true;
        self.send(sql, params);
        Ok(())
    }

    fn set_labels(&mut self, info: &SessionInfo, are_present: bool) -> Result<()> {
        let sql = if are_present {
            "INSERT INTO dsh_labels VALUES ($1, $2) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM dsh_labels WHERE label = $1 AND id = $2"
        };
        info.labels.iter().try_for_each(|label| self.write(sql, &[&hash_of(label), &&info.id[..]]))
    }
}

impl Write for Txn<'_> {
    fn lock_session(&mut self, id: &str) -> Result<StoredSession> {
        self.lock(Lock::Session, id.as_bytes())?;
        self.session(id)
    }

    fn lock_strand(&mut self, strand: StrandId) -> Result<()> {
        self.lock(Lock::Strand, &strand.to_le_bytes())
    }

    fn lock_blob(&mut self, id: ContentId) -> Result<()> {
        self.lock(Lock::Blob, id.as_bytes())
    }

    fn put_claim(&mut self, id: &str, node: NodeId) -> Result<Option<Claim>> {
        self.has_written = true;
        let sql = "INSERT INTO dsh_claims SELECT $1, id, nextval('dsh_numbers') FROM dsh_nodes WHERE id = $2 AND expires > clock_timestamp()
            ON CONFLICT (id) DO UPDATE SET node = excluded.node, epoch = excluded.epoch RETURNING epoch";
        Ok(self.number(sql, &[&id, &node])?.map(|epoch| Claim { epoch }))
    }

    fn remove_claim(&mut self, id: &str, claim: Claim) -> Result<()> {
        self.write("DELETE FROM dsh_claims WHERE id = $1 AND epoch = $2", &[&id, &claim.epoch])
    }

    fn put_session(
        &mut self,
        session: &StoredSession,
        previous: Option<&SessionInfo>,
    ) -> Result<()> {
        let info = &session.info;
        if previous.is_none_or(|previous| previous.labels != info.labels) {
            previous.map_or(Ok(()), |previous| self.set_labels(previous, false))?;
            self.set_labels(info, true)?;
        }
        let sql = "INSERT INTO dsh_sessions VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET updated_at = $2, value = $3";
        self.write(sql, &[&&info.id[..], &info.updated_at, &encoded(&SessionRow::new(session))?])
    }

    fn remove_session(&mut self, id: &str, info: Option<&SessionInfo>) -> Result<()> {
        if let Some(info) = info {
            self.set_labels(info, false)?;
            info.parent.iter().try_for_each(|parent| self.set_child(parent, id, false))?;
        } else {
            self.write("DELETE FROM dsh_labels WHERE id = $1", &[&id])?;
            self.write("DELETE FROM dsh_children WHERE id = $1", &[&id])?;
        }
        self.write("DELETE FROM dsh_sessions WHERE id = $1", &[&id])
    }

    fn set_child(&mut self, parent: &str, child: &str, is_child: bool) -> Result<()> {
        let sql = if is_child {
            "INSERT INTO dsh_children VALUES ($1, $2) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM dsh_children WHERE parent = $1 AND id = $2"
        };
        self.write(sql, &[&parent, &child])
    }

    fn remove_children(&mut self, parent: &str) -> Result<()> {
        self.write("DELETE FROM dsh_children WHERE parent = $1", &[&parent])
    }

    fn set_active(&mut self, id: &str, is_active: bool) -> Result<()> {
        let sql = if is_active {
            "INSERT INTO dsh_active VALUES ($1) ON CONFLICT (id) DO UPDATE SET value = NULL"
        } else {
            "DELETE FROM dsh_active WHERE id = $1"
        };
        self.write(sql, &[&id])
    }

    fn put_turn_progress(&mut self, id: &str, progress: &TurnProgress) -> Result<()> {
        let sql =
            "INSERT INTO dsh_active VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET value = $2";
        self.write(sql, &[&id, &encoded(progress)?])
    }

    fn note_deletion(&mut self, _: Option<StrandId>) -> Result<()> {
        // The lock makes notes appear in the order of their times.
        self.lock(Lock::Deletions, &[])?;
        let sql = "INSERT INTO dsh_deletions SELECT greatest(max(at) + 1, (extract(epoch FROM clock_timestamp()) * 1000)::bigint) FROM dsh_deletions";
        self.write(sql, &[])
    }

    fn put_strand(&mut self, id: StrandId, Strand { base, session }: &Strand) -> Result<()> {
        let sql = "INSERT INTO dsh_strands VALUES ($1, $2, $3, $4) ON CONFLICT (id) DO UPDATE SET session = $4";
        self.write(
            sql,
            &[&id, &base.map(|it| it.strand), &base.map(|it| it.end), &session.as_deref()],
        )
    }

    fn remove_strand(&mut self, id: StrandId, _: Option<Part>) -> Result<()> {
        self.write("DELETE FROM dsh_strands WHERE id = $1", &[&id])
    }

    fn set_staged(&mut self, strand: StrandId, is_staged: bool) -> Result<()> {
        let sql = if is_staged {
            "INSERT INTO dsh_staged VALUES ($1) ON CONFLICT (strand) DO UPDATE SET at = now()"
        } else {
            "DELETE FROM dsh_staged WHERE strand = $1"
        };
        self.write(sql, &[&strand])
    }

    fn put_segment(&mut self, strand: StrandId, first_seq: u64, bytes: &[u8]) -> Result<()> {
        self.write(
            "INSERT INTO dsh_segments (strand, first_seq, bytes) VALUES ($1, $2, $3)",
            &[&strand, &first_seq, &bytes],
        )
    }

    fn put_placement(&mut self, strand: StrandId, first_seq: u64, place: Placement) -> Result<()> {
        let Placement { pack, end, plain_len } = place;
        self.write(
            "INSERT INTO dsh_segments VALUES ($1, $2, $3, $4, $5)",
            &[&strand, &first_seq, &pack, &end, &plain_len],
        )
    }

    fn remove_segments(&mut self, strand: StrandId, first_seqs: RangeInclusive<u64>) -> Result<()> {
        let sql = "DELETE FROM dsh_segments WHERE strand = $1 AND first_seq BETWEEN $2 AND $3";
        self.write(sql, &[&strand, first_seqs.start(), first_seqs.end()])
    }

    fn set_first_unsealed(&mut self, strand: StrandId, seq: Option<u64>) -> Result<()> {
        match seq {
            Some(seq) => self.write("INSERT INTO dsh_unsealed VALUES ($1, $2) ON CONFLICT (strand) DO UPDATE SET seq = $2, at = now()", &[&strand, &seq]),
            None => self.write("DELETE FROM dsh_unsealed WHERE strand = $1", &[&strand]),
        }
    }

    fn put_scratch(&mut self, strand: StrandId, number: u64, bytes: &[u8]) -> Result<()> {
        let sql = "INSERT INTO dsh_scratch VALUES ($1, $2, $3) ON CONFLICT (strand, number) DO UPDATE SET bytes = $3";
        self.write(sql, &[&strand, &number, &bytes])
    }

    fn clear_scratch(&mut self, strand: StrandId) -> Result<()> {
        self.write("DELETE FROM dsh_scratch WHERE strand = $1", &[&strand])
    }

    fn put_checkpoint(&mut self, strand: StrandId, events: u64, bytes: &[u8]) -> Result<()> {
        self.write("INSERT INTO dsh_checkpoints VALUES ($1, $2, $3)", &[&strand, &events, &bytes])
    }

    fn remove_checkpoint(&mut self, strand: StrandId) -> Result<()> {
        self.write("DELETE FROM dsh_checkpoints WHERE strand = $1", &[&strand])
    }

    fn set_tally(&mut self, strand: StrandId, bytes: Option<&[u8]>) -> Result<()> {
        match bytes {
            Some(bytes) => self.write("INSERT INTO dsh_tallies VALUES ($1, $2) ON CONFLICT (strand) DO UPDATE SET bytes = $2", &[&strand, &bytes]),
            None => self.write("DELETE FROM dsh_tallies WHERE strand = $1", &[&strand]),
        }
    }

    fn put_pack(&mut self, id: PackId, info: &PackInfo, bytes: &[u8]) -> Result<()> {
        self.write("INSERT INTO dsh_packs VALUES ($1, $2, $3)", &[&id, &encoded(info)?, &bytes])
    }

    fn remove_pack(&mut self, id: PackId) -> Result<()> {
        self.write("DELETE FROM dsh_packs WHERE id = $1", &[&id])
    }

    fn put_fingerprint(&mut self, strand: StrandId, seq: u64, fingerprint: u128) -> Result<()> {
        self.write(
            "INSERT INTO dsh_fingerprints VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            &[&strand, &seq, &fingerprint],
        )
    }

    fn remove_fingerprints(&mut self, strand: StrandId, from_seq: u64) -> Result<()> {
        self.write(
            "DELETE FROM dsh_fingerprints WHERE strand = $1 AND seq >= $2",
            &[&strand, &from_seq],
        )
    }

    fn lock_ledger(&mut self, user: Option<&str>) -> Result<()> {
        self.lock(Lock::Ledger, user.unwrap_or_default().as_bytes())
    }

    fn put_ledger_row(&mut self, row: &LedgerRow, _: Option<&LedgerRow>) -> Result<()> {
        let owner = row.user.as_deref().or(row.is_open.then_some(""));
        let sql = "INSERT INTO dsh_ledger VALUES ($1, $2, $3, $4) ON CONFLICT (day, id) DO UPDATE SET owner = $3, value = $4";
        self.write(sql, &[&row.charge.day, &row.id.cast_signed(), &owner, &encoded(row)?])
    }

    fn put_tombstone(&mut self, fingerprint: u128) -> Result<()> {
        self.write("INSERT INTO dsh_tombstones VALUES ($1) ON CONFLICT DO NOTHING", &[&fingerprint])
    }

    fn put_stamp(&mut self, file: u64, stamp: u64) -> Result<()> {
        let sql =
            "INSERT INTO dsh_stamps VALUES ($1, $2) ON CONFLICT (file) DO UPDATE SET stamp = $2";
        self.write(sql, &[&file.cast_signed(), &stamp.cast_signed()])
    }

    fn put_grant(&mut self, key: &GrantKey, bytes: &[u8]) -> Result<()> {
        self.write(
            "INSERT INTO dsh_grants VALUES ($1, $2, $3, $4)",
            &[&&key.user[..], &key.digest, &key.expires_at, &bytes],
        )
    }

    fn remove_grants(&mut self, user: &str) -> Result<()> {
        self.write("DELETE FROM dsh_grants WHERE owner = $1", &[&user])
    }

    fn remove_expired_grants(&mut self, now: i64) -> Result<()> {
        self.write("DELETE FROM dsh_grants WHERE expires_at <= $1", &[&now])
    }

    fn put_blob(&mut self, id: ContentId, bytes: &[u8]) -> Result<()> {
        self.write(
            "INSERT INTO dsh_blobs VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET bytes = $2",
            &[&id, &bytes],
        )
    }

    fn remove_blob(&mut self, id: ContentId) -> Result<()> {
        self.write("DELETE FROM dsh_blobs WHERE id = $1", &[&id])
    }

    fn put_use(&mut self, strand: StrandId, id: ContentId, first_seq: u64) -> Result<()> {
        let sql = "INSERT INTO dsh_uses VALUES ($1, $2, $3) ON CONFLICT (strand, blob) DO UPDATE SET first_seq = $3";
        self.write(sql, &[&strand, &id, &first_seq])
    }

    fn remove_use(&mut self, strand: StrandId, id: ContentId) -> Result<()> {
        self.write("DELETE FROM dsh_uses WHERE strand = $1 AND blob = $2", &[&strand, &id])
    }
}
