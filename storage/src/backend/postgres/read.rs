//! [`Read`] on the tables of `schema.sql`.

use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow, RangeBounds, RangeInclusive};

use serde::de::DeserializeOwned;
use tokio_postgres::Row;

use super::roster::member_in;
use super::txn::{Txn, number, text};
use crate::ContentId;
use crate::backend::session_row::SessionRow;
use crate::backend::{
    GrantKey, Member, PackId, PackInfo, Part, Placement, Query, Read, Result, SessionInfo,
    StoreError, StoredSegment, StoredSession, Strand, StrandId,
};
use crate::view::{Claim, Label, LedgerRow, TurnProgress};

/// A scan reads this many rows first, since it is often stopped there, and then more at a time.
const FIRST_ROWS: u64 = 128;
const MOST_ROWS: u64 = 8192;
const AHEAD_BYTES: u64 = 256 << 10;

fn decoded<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(StoreError::damaged)
}

pub(super) fn hash_of(label: Label<'_>) -> u128 {
    let spelled = match label {
        Label::User(user) => format!("user {user}"),
        Label::Metadata { name, value } => format!("{} {name}{value}", name.len()),
    };
    ContentId::of(spelled.as_bytes()).fingerprint()
}

/// Past every id that starts with `prefix`, since no UTF-8 has this byte.
fn end_of(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

fn optional(row: &Row, column: usize) -> Option<u64> {
    row.get::<_, Option<i64>>(column).map(|_| number(row, column))
}

/// From the columns `base`, `base_end` and `session`.
fn strand_in(row: &Row) -> Strand {
    let base = optional(row, 0).map(|strand| Part { strand, end: number(row, 1) });
    Strand { base, session: row.get::<_, Option<&[u8]>>(2).map(|_| text(row, 2)) }
}

/// From the columns `pack`, `end_seq` and `plain_len`.
fn placement_in(row: &Row) -> Option<Placement> {
    optional(row, 0).map(|pack| Placement { pack, end: number(row, 1), plain_len: number(row, 2) })
}

/// From the same, and `bytes`.
fn segment_in(row: &Row) -> StoredSegment {
    match placement_in(row) {
        Some(place) => StoredSegment::Packed(place),
        None => StoredSegment::Loose(row.get::<_, Option<_>>(3).unwrap_or_default()),
    }
}

/// Visits rows a page at a time. `page` is given the last row so far, and how many to read.
fn scan(
    page: impl Fn(Option<&Row>, u64) -> Result<Vec<Row>>,
    mut visit: impl FnMut(&Row) -> ControlFlow<()>,
) -> Result<()> {
    let (mut last, mut limit) = (None, FIRST_ROWS);
    loop {
        let mut rows = page(last.as_ref(), limit)?;
        if rows.iter().try_for_each(&mut visit).is_break() || (rows.len() as u64) < limit {
            return Ok(());
        }
        (last, limit) = (rows.pop(), MOST_ROWS.min(4 * limit));
    }
}

fn session_in(value: Option<&[u8]>, id: &str) -> Result<StoredSession> {
    let row = decoded::<SessionRow>(value.ok_or_else(|| StoreError::NotFound(id.to_owned()))?);
    Ok(row.map_err(|error| error.at(id, None))?.into_session(id.to_owned()))
}

fn ledger_rows(rows: &[Row]) -> Result<Vec<LedgerRow>> {
    rows.iter().map(|row| decoded(row.get(0))).collect()
}

impl Read for Txn<'_> {
    fn session(&self, id: &str) -> Result<StoredSession> {
        let value = self.bytes("SELECT value FROM dsh_sessions WHERE id = $1", &[&id])?;
        session_in(value.as_deref(), id)
    }

    fn sessions(&self, ids: &[&str]) -> Result<Vec<Result<StoredSession>>> {
        let sql = "SELECT (SELECT value FROM dsh_sessions WHERE id = wanted) FROM unnest($1) WITH ORDINALITY AS list (wanted, place) ORDER BY place";
        let rows = self.rows(sql, &[&ids])?;
        Ok(rows.iter().zip(ids).map(|(row, id)| session_in(row.get(0), id)).collect())
    }

    fn session_count(&self) -> Result<u64> {
        Ok(self.number("SELECT count(*) FROM dsh_sessions", &[])?.unwrap_or(0))
    }

    fn session_ids(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        let sql = "SELECT id FROM dsh_sessions WHERE id >= $1 AND id < $2 ORDER BY id LIMIT $3";
        self.texts(sql, &[&prefix, &end_of(prefix), &(limit as u64)])
    }

    fn list(
        &self,
        query: Query<'_>,
        visit: &mut dyn FnMut(SessionInfo) -> ControlFlow<()>,
    ) -> Result<()> {
        let page = |last: Option<&Row>, limit: u64| match query {
            Query::Recent { after } => {
                let start =
                    after.map_or((i64::MAX, &[0xff][..]), |(time, id)| (time, id.as_bytes()));
                let (time, id): (i64, &[u8]) = last.map_or(start, |row| (row.get(1), row.get(0)));
                let sql = "SELECT id, updated_at, value FROM dsh_sessions WHERE (updated_at, id) < ($1, $2) ORDER BY updated_at DESC, id DESC LIMIT $3";
                self.rows(sql, &[&time, &id, &limit])
            }
            Query::ById { prefix, after } => {
                let after: &[u8] =
                    last.map_or(after.unwrap_or_default().as_bytes(), |row| row.get(0));
                let sql = "SELECT id, updated_at, value FROM dsh_sessions WHERE id >= $1 AND id > $2 AND id < $3 ORDER BY id LIMIT $4";
                self.rows(sql, &[&prefix, &after, &end_of(prefix), &limit])
            }
        };
        scan(page, |row| {
            let (id, updated_at) = (text(row, 0), row.get(1));
            visit(match decoded::<SessionRow>(row.get(2)) {
                Ok(stored) => stored.info(id),
                Err(_) => SessionInfo { id, updated_at, damaged: true, ..SessionInfo::default() },
            })
        })
    }

    fn is_listed(&self, info: &SessionInfo) -> Result<bool> {
        self.has(
            "SELECT 1 FROM dsh_sessions WHERE id = $1 AND updated_at = $2",
            &[&&info.id[..], &info.updated_at],
        )
    }

    fn children(&self, parent: &str) -> Result<Vec<String>> {
        self.texts("SELECT id FROM dsh_children WHERE parent = $1 ORDER BY id", &[&parent])
    }

    fn labelled(&self, label: Label<'_>) -> Result<Vec<String>> {
        self.texts("SELECT id FROM dsh_labels WHERE label = $1 ORDER BY id", &[&hash_of(label)])
    }

    fn is_active(&self, id: &str) -> Result<bool> {
        self.has("SELECT 1 FROM dsh_active WHERE id = $1", &[&id])
    }

    fn turn_progress(&self, id: &str) -> Result<Option<TurnProgress>> {
        Ok(self
            .bytes("SELECT value FROM dsh_active WHERE id = $1", &[&id])?
            .and_then(|value| decoded(&value).ok()))
    }

    fn active_sessions(&self) -> Result<Vec<String>> {
        self.texts("SELECT id FROM dsh_active ORDER BY id", &[])
    }

    fn claim_on(&self, id: &str) -> Result<Option<(Member, Claim)>> {
        let sql = "SELECT n.id, url, secret, is_temporary, epoch FROM dsh_claims c JOIN dsh_nodes n ON n.id = node WHERE c.id = $1 AND expires > clock_timestamp()";
        Ok(self.row(sql, &[&id])?.map(|row| (member_in(&row), Claim { epoch: number(&row, 4) })))
    }

    fn deletions(&self) -> Result<Option<RangeInclusive<i64>>> {
        let row = self.row("SELECT min(at), max(at) FROM dsh_deletions", &[])?;
        Ok(row.and_then(|row| Some(row.get::<_, Option<i64>>(0)?..=row.get(1))))
    }

    fn strand(&self, strand: StrandId) -> Result<Option<Strand>> {
        Ok(self
            .row("SELECT base, base_end, session FROM dsh_strands WHERE id = $1", &[&strand])?
            .as_ref()
            .map(strand_in))
    }

    fn strands(&self, visit: &mut dyn FnMut(StrandId, Strand)) -> Result<()> {
        let sql = "SELECT base, base_end, session, id FROM dsh_strands WHERE id > $1 ORDER BY id LIMIT $2";
        scan(
            |last, limit| self.rows(sql, &[&last.map_or(-1_i64, |row| row.get(3)), &limit]),
            |row| {
                visit(number(row, 3), strand_in(row));
                ControlFlow::Continue(())
            },
        )
    }

    fn is_staged(&self, strand: StrandId) -> Result<bool> {
        self.has("SELECT 1 FROM dsh_staged WHERE strand = $1", &[&strand])
    }

    fn last_branch(&self, strand: StrandId) -> Result<Option<u64>> {
        self.number("SELECT max(base_end) FROM dsh_strands WHERE base = $1", &[&strand])
    }

    fn has_branch(&self, base: Part, strand: StrandId) -> Result<bool> {
        Ok(self.strand(strand)?.is_some_and(|strand| strand.base == Some(base)))
    }

    fn segment(&self, strand: StrandId, first_seq: u64) -> Result<Option<StoredSegment>> {
        let sql = "SELECT pack, end_seq, plain_len, bytes FROM dsh_segments WHERE strand = $1 AND first_seq = $2";
        Ok(self.row(sql, &[&strand, &first_seq])?.as_ref().map(segment_in))
    }

    fn segments_at(
        &self,
        strand: StrandId,
        seq: u64,
        ahead: u64,
    ) -> Result<Vec<(u64, StoredSegment)>> {
        let sql = "SELECT pack, end_seq, plain_len, bytes, first_seq FROM (
                SELECT *, sum(length(bytes)) OVER (ORDER BY first_seq) AS so_far FROM dsh_segments WHERE strand = $1
                AND first_seq >= (SELECT max(first_seq) FROM dsh_segments WHERE strand = $1 AND first_seq <= $2)
                ORDER BY first_seq LIMIT 1 + $3
            ) run WHERE first_seq <= $2 OR coalesce(so_far, 0) < $4 ORDER BY first_seq";
        let rows = self.rows(sql, &[&strand, &seq, &ahead, &AHEAD_BYTES])?;
        Ok(rows.iter().map(|row| (number(row, 4), segment_in(row))).collect())
    }

    fn placements(&self, strands: &[StrandId]) -> Result<BTreeMap<(StrandId, u64), Placement>> {
        let sql = "SELECT pack, end_seq, plain_len, strand, first_seq FROM dsh_segments WHERE strand = ANY ($1) AND pack IS NOT NULL";
        let entry = |row: &Row| Some(((number(row, 3), number(row, 4)), placement_in(row)?));
        Ok(self.rows(sql, &[&strands])?.iter().filter_map(entry).collect())
    }

    fn next_segment_start(&self, strand: StrandId, seq: u64) -> Result<Option<u64>> {
        self.number("SELECT first_seq FROM dsh_segments WHERE strand = $1 AND first_seq >= $2 ORDER BY 1 LIMIT 1", &[&strand, &seq])
    }

    fn segments(&self, visit: &mut dyn FnMut(StrandId, u64, Option<Placement>)) -> Result<()> {
        let page = |last: Option<&Row>, limit: u64| {
            let (strand, seq): (i64, i64) = last.map_or((-1, 0), |row| (row.get(3), row.get(4)));
            let sql = "SELECT pack, end_seq, plain_len, strand, first_seq FROM dsh_segments WHERE (strand, first_seq) > ($1, $2) ORDER BY strand, first_seq LIMIT $3";
            self.rows(sql, &[&strand, &seq, &limit])
        };
        scan(page, |row| {
            visit(number(row, 3), number(row, 4), placement_in(row));
            ControlFlow::Continue(())
        })
    }

    fn first_unsealed(&self, strand: StrandId) -> Result<Option<u64>> {
        self.number("SELECT seq FROM dsh_unsealed WHERE strand = $1", &[&strand])
    }

    fn scratch(&self, strand: StrandId, number: u64) -> Result<Option<Vec<u8>>> {
        self.bytes(
            "SELECT bytes FROM dsh_scratch WHERE strand = $1 AND number = $2",
            &[&strand, &number],
        )
    }

    fn checkpoint(&self, strand: StrandId, end: u64) -> Result<Option<Vec<u8>>> {
        self.bytes(
            "SELECT bytes FROM dsh_checkpoints WHERE strand = $1 AND events <= $2",
            &[&strand, &end],
        )
    }

    fn tallies(&self, strands: &[StrandId]) -> Result<Vec<Option<Vec<u8>>>> {
        let sql = "SELECT (SELECT bytes FROM dsh_tallies WHERE strand = wanted) FROM unnest($1) WITH ORDINALITY AS list (wanted, place) ORDER BY place";
        Ok(self.rows(sql, &[&strands])?.iter().map(|row| row.get(0)).collect())
    }

    fn pack(&self, id: PackId) -> Result<Option<Vec<u8>>> {
        self.bytes("SELECT bytes FROM dsh_packs WHERE id = $1", &[&id])
    }

    fn packs(&self) -> Result<Vec<(PackId, Option<PackInfo>)>> {
        let rows = self.rows("SELECT id, value FROM dsh_packs ORDER BY id", &[])?;
        Ok(rows.iter().map(|row| (number(row, 0), decoded(row.get(1)).ok())).collect())
    }

    fn fingerprinted(&self, fingerprint: u128) -> Result<Vec<(StrandId, u64)>> {
        let rows = self.rows(
            "SELECT strand, seq FROM dsh_fingerprints WHERE fingerprint = $1 ORDER BY 1, 2",
            &[&fingerprint],
        )?;
        Ok(rows.iter().map(|row| (number(row, 0), number(row, 1))).collect())
    }

    fn ledger_row(&self, day: u64, id: u64) -> Result<Option<LedgerRow>> {
        let rows = self.rows(
            "SELECT value FROM dsh_ledger WHERE day = $1 AND id = $2",
            &[&day, &id.cast_signed()],
        )?;
        Ok(ledger_rows(&rows)?.pop())
    }

    fn ledger(&self, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>> {
        let sql =
            "SELECT value FROM dsh_ledger WHERE day BETWEEN $1 AND $2 ORDER BY day, id < 0, id";
        ledger_rows(&self.rows(sql, &[days.start(), days.end()])?)
    }

    fn ledger_of(&self, user: Option<&str>, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>> {
        let sql = "SELECT value FROM dsh_ledger WHERE owner = $1 AND day BETWEEN $2 AND $3 ORDER BY day, id < 0, id";
        ledger_rows(&self.rows(sql, &[&user.unwrap_or_default(), days.start(), days.end()])?)
    }

    fn has_tombstone(&self, fingerprint: u128) -> Result<bool> {
        self.has("SELECT 1 FROM dsh_tombstones WHERE fingerprint = $1", &[&fingerprint])
    }

    fn stamps(&self, files: &[u64]) -> Result<Vec<Option<u64>>> {
        let sql = "SELECT (SELECT stamp FROM dsh_stamps WHERE file = wanted) FROM unnest($1) WITH ORDINALITY AS list (wanted, place) ORDER BY place";
        let rows = self.rows(sql, &[&Vec::from_iter(files.iter().map(|it| it.cast_signed()))])?;
        Ok(rows.iter().map(|row| row.get::<_, Option<i64>>(0).map(i64::cast_unsigned)).collect())
    }

    fn grant(&self, key: &GrantKey) -> Result<Option<Vec<u8>>> {
        self.bytes(
            "SELECT bytes FROM dsh_grants WHERE owner = $1 AND digest = $2 AND expires_at = $3",
            &[&&key.user[..], &key.digest, &key.expires_at],
        )
    }

    fn blob(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        self.bytes("SELECT bytes FROM dsh_blobs WHERE id = $1", &[&id])
    }

    fn blob_len(&self, id: ContentId) -> Result<u64> {
        Ok(self
            .number("SELECT length(bytes)::bigint FROM dsh_blobs WHERE id = $1", &[&id])?
            .unwrap_or(0))
    }

    fn has_stray_blob(&self) -> Result<bool> {
        self.has("SELECT 1 FROM dsh_blobs WHERE NOT EXISTS (SELECT FROM dsh_uses WHERE blob = id) LIMIT 1", &[])
    }

    fn total_blob_len(&self) -> Result<u64> {
        Ok(self.number("SELECT sum(length(bytes)) FROM dsh_blobs", &[])?.unwrap_or(0))
    }

    fn first_use(&self, strand: StrandId, id: ContentId) -> Result<Option<u64>> {
        self.number(
            "SELECT first_seq FROM dsh_uses WHERE strand = $1 AND blob = $2",
            &[&strand, &id],
        )
    }

    fn blobs_first_used(
        &self,
        strand: StrandId,
        seqs: (Bound<u64>, Bound<u64>),
    ) -> Result<Vec<ContentId>> {
        let rows = self.rows(
            "SELECT blob, first_seq FROM dsh_uses WHERE strand = $1 ORDER BY blob",
            &[&strand],
        )?;
        let id = |row: &Row| {
            row.get::<_, &[u8]>(0).try_into().map(ContentId).map_err(StoreError::damaged)
        };
        rows.iter().filter(|row| seqs.contains(&number(row, 1))).map(id).collect()
    }

    fn users_of(&self, id: ContentId, limit: usize) -> Result<Vec<StrandId>> {
        let rows = self.rows(
            "SELECT strand FROM dsh_uses WHERE blob = $1 LIMIT $2",
            &[&id, &(limit as u64)],
        )?;
        Ok(rows.iter().map(|row| number(row, 0)).collect())
    }
}
