//! Two nodes on a Postgres server of the benchmark's own, beside one process on redb.

use std::time::{Duration, Instant};

use anyhow::Context;
use dsh::storage::Store;
use dsh::storage::codec::Effort;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::server::{Product, Server};
use crate::shared::mock::Mock;
use crate::shared::postgres::Postgres;
use crate::shared::script::{self, Pace};
use crate::shared::workload::Workload;
use crate::shared::{disk_bytes, import, median_of, milliseconds, process};
use crate::viewer::{watch, watch_apart};
use crate::{EVEN_DELTAS, SETTLE, report, report_delays};

impl Postgres {
    /// So far: commits that wrote, milliseconds of CPU in all its processes, and kB of write-ahead log.
    fn spent(&self) -> anyhow::Result<[f64; 3]> {
        let pid_file = std::fs::read_to_string(self.dir.path().join("data/postmaster.pid"))?;
        let pid = pid_file.lines().next().context("no process id")?;
        Ok([
            self.number("SELECT txid_current()")?,
            1000.0 * process::family_cpu_seconds(pid.parse()?)?,
            self.number("SELECT (pg_current_wal_lsn() - '0/0') / 1000")?,
        ])
    }

    async fn report_cost(
        &self,
        measure: &str,
        units: f64,
        work: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let before = self.spent()?;
        work.await?;
        sleep(SETTLE).await;
        let costs = self.spent()?.into_iter().zip(before).map(|(now, then)| (now - then) / units);
        for (cost, unit) in costs.zip(["commits", "ms of CPU", "kB of WAL"]) {
            report(measure, cost, unit);
        }
        Ok(())
    }
}

async fn first_token_ms(prompted: &Server, watched: &Server) -> anyhow::Result<f64> {
    let id = prompted.create().await?;
    let mut socket = watched.follow(&id, false).await?;
    let (prompt, first_delta) = (script::prompt(Pace::Fast, 5), async {
        while !socket.next().await.context("closed")??.to_text()?.contains("text-delta") {}
        Ok(())
    });
    let (elapsed, _) = tokio::try_join!(milliseconds(first_delta), prompted.prompt(&id, &prompt))?;
    watch(&mut socket).await?;
    sleep(Duration::from_millis(20)).await;
    Ok(elapsed)
}

/// Each has `turns` answers, one after another.
async fn conversations(
    server: &Server,
    count: usize,
    turns: usize,
    prompt: &str,
) -> anyhow::Result<()> {
    let converse = async |position: usize| {
        sleep(Duration::from_secs(1).mul_f64(position as f64 / count as f64)).await;
        let id = server.create().await?;
        for _ in 0..turns {
            let mut socket = server.follow(&id, false).await?;
            tokio::try_join!(server.prompt(&id, prompt), watch(&mut socket))?;
        }
        Ok(())
    };
    try_join_all((0..count).map(converse)).await.map(drop)
}

fn sizes() -> anyhow::Result<()> {
    let (dir, postgres) = (TempDir::new()?, Postgres::start()?);
    let stores = [Store::open(dir.path())?, Store::connect(&postgres.url)?];
    report("Postgres: an empty store", postgres.table_bytes()? / 1e6, "MB");
    for store in &stores {
        let (mut workload, started) = (Workload::new(19), Instant::now());
        import(store, (0..40).map(|number| workload.log(&format!("long-{number}"), 200, 500)));
        let name = if store.roster().is_some() { "Postgres" } else { "redb" };
        report(&format!("{name}: making and importing them"), started.elapsed().as_secs_f64(), "s");
    }
    for state in ["imported", "compacted"] {
        report(
            &format!("redb: 40 long sessions, {state}"),
            disk_bytes(dir.path())? as f64 / 1e6,
            "MB",
        );
        report(
            &format!("Postgres: 40 long sessions, {state}"),
            postgres.table_bytes()? / 1e6,
            "MB",
        );
        stores.iter().try_for_each(|store| store.compact(Effort::Quick).map(drop))?;
    }
    Ok(())
}

pub async fn run(mock: &Mock) -> anyhow::Result<()> {
    const STREAMS: usize = 200;
    let (dir, postgres) = (TempDir::new()?, Postgres::start()?);
    let node = Product::Node(postgres.url.clone());
    let start = |product| Server::start(product, dir.path(), mock);
    let (alone, holder, other) =
        (start(&Product::Dsh).await?, start(&node).await?, start(&node).await?);
    let idle = async {
        sleep(2 * SETTLE).await;
        Ok(())
    };
    postgres
        .report_cost("an idle node, each second", 2.0 * 3.0 * SETTLE.as_secs_f64(), idle)
        .await?;
    for (name, prompted, watched) in [
        ("redb", &alone, &alone),
        ("Postgres", &holder, &holder),
        ("Postgres, on another node", &holder, &other),
    ] {
        let first_token = median_of(101, async || first_token_ms(prompted, watched).await).await?;
        report(&format!("{name}: prompt to first token"), first_token, "ms");
        let mut watchers = Vec::new();
        for _ in 0..25 {
            let id = prompted.create().await?;
            watchers.push(watch_apart(watched.follow(&id, false).await?));
            prompted.prompt(&id, &script::prompt(Pace::Stamped, EVEN_DELTAS)).await?;
        }
        report_delays(&format!("{name}: 25 streams"), watchers, EVEN_DELTAS).await?;
    }
    for (name, turns, pace, deltas) in [
        ("an instant answer", 5, Pace::Fast, 20),
        ("an answer of 10 s", 2, Pace::Stamped, EVEN_DELTAS),
    ] {
        let prompt = script::prompt(pace, deltas);
        let work = conversations(&holder, STREAMS, turns, &prompt);
        postgres.report_cost(name, (STREAMS * turns) as f64, work).await?;
    }
    tokio::task::spawn_blocking(sizes).await?
}
