//! [`Roster`] on the tables of `schema.sql`. Each statement is a transaction by itself, so a node that
//! is paused holds no lock here.

use std::time::Duration;

use tokio_postgres::Row;

use super::Postgres;
use super::pools::Use;
use super::txn::{Txn, number, text};
use crate::backend::{Member, NodeId, Result, Roster};

/// From the columns `id`, `url`, `secret` and `is_temporary`.
pub(super) fn member_in(row: &Row) -> Member {
    Member { id: number(row, 0), url: text(row, 1), secret: text(row, 2), is_temporary: row.get(3) }
}

impl Postgres {
    fn alone(&self) -> Result<Txn<'_>> {
        Txn::none(&self.shared.pools, Use::Roster)
    }
}

impl Roster for Postgres {
    fn join(&self, member: &Member, lease: Duration) -> Result<NodeId> {
        let Member { url, secret, is_temporary, .. } = member;
        let sql = "INSERT INTO dsh_nodes VALUES (nextval('dsh_numbers'), $1, $2, $3, now() + make_interval(secs => $4)) RETURNING id";
        Ok(self
            .alone()?
            .number(sql, &[&&url[..], &&secret[..], is_temporary, &lease])?
            .unwrap_or_default())
    }

    fn renew(&self, node: NodeId, lease: Duration) -> Result<bool> {
        let sql = "UPDATE dsh_nodes SET expires = clock_timestamp() + make_interval(secs => $2) WHERE id = $1 AND expires > clock_timestamp() RETURNING 1";
        self.alone()?.has(sql, &[&node, &lease])
    }

    fn leave(&self, node: NodeId) -> Result<()> {
        self.alone()?.rows("DELETE FROM dsh_nodes WHERE id = $1", &[&node]).map(drop)
    }

    fn members(&self) -> Result<Vec<Member>> {
        let sql =
            "SELECT id, url, secret, is_temporary FROM dsh_nodes WHERE expires > now() ORDER BY id";
        Ok(self.alone()?.rows(sql, &[])?.iter().map(member_in).collect())
    }

    fn unattended(&self, node: NodeId) -> Result<Vec<String>> {
        let sql = "SELECT id FROM dsh_active a WHERE NOT EXISTS (
            SELECT FROM dsh_claims c JOIN dsh_nodes n ON n.id = node WHERE c.id = a.id AND node <> $1 AND expires > now())";
        self.alone()?.texts(sql, &[&node])
    }

    fn take_duty(&self, name: &str, lasts: Duration) -> Result<bool> {
        let sql = "INSERT INTO dsh_duties AS d VALUES ($1, $2, now() + make_interval(secs => $3))
            ON CONFLICT (name) DO UPDATE SET process = $2, expires = excluded.expires WHERE d.process = $2 OR d.expires <= now() RETURNING 1";
        self.alone()?.has(sql, &[&name, &self.process, &lasts])
    }

    fn end_duty(&self, name: &str) -> Result<()> {
        self.alone()?
            .rows(
                "DELETE FROM dsh_duties WHERE name = $1 AND process = $2",
                &[&name, &self.process],
            )
            .map(drop)
    }
}
