//! Making and migrating the tables, in the first schema of the connection's `search_path`.

use super::pools::{Pools, Use};
use super::txn::{Txn, text};
use crate::backend::{Result, StoreError};

/// The schema's version is how many of these have been run.
const MIGRATIONS: [&str; 1] = [include_str!("schema.sql")];

/// Reading `pg_tables` takes a new snapshot, so it shows a table that another node has just made.
fn version(txn: &Txn<'_>) -> Result<usize> {
    if !txn.has(
        "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'dsh_schema'",
        &[],
    )? {
        return Ok(0);
    }
    let found = txn.number("SELECT max(version) FROM dsh_schema", &[])?.unwrap_or(0);
    if found > MIGRATIONS.len() as u64 {
        return Err(StoreError::NewerFormat(found.try_into().unwrap_or(u32::MAX)));
    }
    Ok(found as usize)
}

/// Gives a number for the schema, since advisory locks are shared by the whole database.
pub(super) fn prepare(pools: &Pools) -> Result<i64> {
    let txn = Txn::begin(
        pools,
        // The connection then serves the first read, and a command that only reads opens no other.
        Use::Reading,
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'",
    )?;
    if version(&txn)? < MIGRATIONS.len() {
        txn.send_script("SELECT pg_advisory_xact_lock(hashtext('dsh_schema')); CREATE TABLE IF NOT EXISTS dsh_schema (version bigint PRIMARY KEY)");
        for (done, migration) in MIGRATIONS.iter().enumerate().skip(version(&txn)?) {
            txn.send_script(migration);
            txn.send("INSERT INTO dsh_schema VALUES ($1)", &[&(done as u64 + 1)]);
        }
    }
    let number = txn.number("SELECT 'dsh_schema'::regclass::oid::bigint", &[])?.unwrap_or(0);
    txn.commit().map(|()| number.cast_signed())
}

/// Each table's name, and the bytes that it takes with its indexes.
pub(super) fn tables(txn: &Txn<'_>) -> Result<Vec<(String, u64)>> {
    let sql = r"SELECT convert_to(relname, 'UTF8'), coalesce(pg_total_relation_size(oid), 0) FROM pg_class
        WHERE relkind = 'r' AND relname ~ '^dsh_[a-z]+$' AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'dsh_schema'::regclass)";
    Ok(txn.rows(sql, &[])?.iter().map(|row| (text(row, 0), super::txn::number(row, 1))).collect())
}
