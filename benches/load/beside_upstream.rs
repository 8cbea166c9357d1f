//! What `dsh` and upstream can both be asked to do.

use std::time::Duration;

use anyhow::ensure;
use futures_util::future::try_join_all;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::server::{Product, Server};
use crate::shared::mock::Mock;
use crate::shared::script::{self, Pace};
use crate::shared::workload::Workload;
use crate::shared::{median_of, milliseconds, percentile};
use crate::viewer::{Watched, watch_apart};
use crate::{EVEN_DELTAS, RAMP, SETTLE, report, report_delays};

pub struct Bench<'a> {
    pub product: Product,
    pub mock: &'a Mock,
    pub runs: usize,
}

impl Bench<'_> {
    /// Runs `work` on a new server that has answered one prompt.
    pub async fn warm<T>(
        &self,
        work: impl AsyncFnOnce(&Server) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let dir = self.product.directory([])?;
        let server = Server::start(&self.product, dir.path(), self.mock).await?;
        Self::stream(&server, Pace::Fast, 2000, false).await?.await??;
        let value = work(&server).await;
        server.process.stop().await.and(value)
    }

    /// Starts one answer in a new session, with one viewer.
    pub async fn stream(
        server: &Server,
        pace: Pace,
        deltas: usize,
        packed: bool,
    ) -> anyhow::Result<JoinHandle<anyhow::Result<Watched>>> {
        let id = server.create().await?;
        let watcher = watch_apart(server.follow(&id, packed).await?);
        server.prompt(&id, &script::prompt(pace, deltas)).await.map(|_| watcher)
    }

    pub async fn start(&self) -> anyhow::Result<()> {
        let (dir, mut memory) = (self.product.directory([])?, 0.0);
        let once = async || {
            let started = std::time::Instant::now();
            let server = Server::start(&self.product, dir.path(), self.mock).await?;
            let ready = started.elapsed().as_secs_f64() * 1000.0;
            sleep(Duration::from_secs(1)).await;
            memory = server.process.mebibytes("VmRSS")?;
            server.process.stop().await.map(|()| ready)
        };
        report("start to ready", median_of(3, once).await?, "ms");
        report("idle memory", memory, "MiB");
        Ok(())
    }

    pub async fn fast_stream(&self) -> anyhow::Result<()> {
        const ANSWERS: usize = 20;
        const DELTAS: usize = 20_000;
        let (mut costs, mut streamed, mut speeds) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.runs {
            self.warm(async |server| {
                let (before, started) = (server.process.cpu_seconds()?, std::time::Instant::now());
                for _ in 0..ANSWERS {
                    let frames =
                        Self::stream(server, Pace::Fast, DELTAS, false).await?.await??.frames;
                    ensure!(frames == DELTAS, "{frames} of {DELTAS} deltas came as frames");
                }
                speeds.push((ANSWERS * DELTAS) as f64 / started.elapsed().as_secs_f64() / 1000.0);
                let cost = || {
                    let seconds = server.process.cpu_seconds()? - before;
                    anyhow::Ok(seconds * 1e6 / (ANSWERS * DELTAS) as f64)
                };
                streamed.push(cost()?);
                sleep(SETTLE).await;
                costs.push(cost()?);
                Ok(())
            })
            .await?;
        }
        report("fast stream: CPU a delta", percentile(&mut costs, 0.5), "µs");
        report("fast stream: of that, while streaming", percentile(&mut streamed, 0.5), "µs");
        report("fast stream: speed", percentile(&mut speeds, 0.5), "thousand deltas/s");
        Ok(())
    }

    pub async fn many_streams(&self, counts: &[usize]) -> anyhow::Result<()> {
        for &count in counts {
            let run = async |server: &Server| {
                let (mut ids, mut watchers) = (Vec::new(), Vec::new());
                for _ in 0..count {
                    ids.push(server.create().await?);
                    watchers.push(watch_apart(server.follow(&ids[ids.len() - 1], false).await?));
                }
                let prompt = async |(position, id): (u32, &String)| {
                    sleep(RAMP * position).await;
                    server.prompt(id, &script::prompt(Pace::Stamped, EVEN_DELTAS)).await
                };
                try_join_all((0..).zip(&ids).map(prompt)).await?;
                let p99 = report_delays(&format!("{count} streams"), watchers, EVEN_DELTAS).await?;
                report(
                    &format!("{count} streams: peak memory"),
                    server.process.mebibytes("VmHWM")?,
                    "MiB",
                );
                Ok(p99)
            };
            if self.warm(run).await? > 1000.0 {
                break;
            }
        }
        Ok(())
    }

    pub async fn socket_bytes(&self) -> anyhow::Result<()> {
        const DELTAS: usize = 2000;
        self.warm(async |server| {
            let paces =
                [(Pace::Bursty, "1 ms gaps kept"), (Pace::Clumped, "1 ms gaps within a burst")];
            for (pace, name) in paces {
                let bytes = Self::stream(server, pace, DELTAS, true).await?.await??.bytes;
                report(&format!("socket bytes a delta, {name}"), bytes as f64 / DELTAS as f64, "B");
            }
            Ok(())
        })
        .await
    }

    /// Each figure is the first such call of a fresh process.
    pub async fn stored_sessions(&self) -> anyhow::Result<()> {
        const SESSIONS: usize = 1000;
        let mut workload = Workload::new(8);
        let large = self.product.directory([workload.log("large", 2000, 500)])?;
        let many = self.product.directory(
            (0..SESSIONS).map(|number| workload.log(&format!("small-{number}"), 2, 100)),
        )?;
        let fresh = async |dir: &tempfile::TempDir,
                           work: &mut dyn FnMut(
            &Server,
        )
            -> futures_util::future::LocalBoxFuture<
            '_,
            anyhow::Result<()>,
        >| {
            let once = async || {
                let server = Server::start(&self.product, dir.path(), self.mock).await?;
                let elapsed = milliseconds(work(&server)).await;
                server.process.stop().await.and(elapsed)
            };
            median_of(3, once).await
        };
        report(
            "last page of 2,000 steps",
            fresh(&large, &mut |server| Box::pin(server.last_page("large"))).await?,
            "ms",
        );
        report(
            "its export as ZIP",
            fresh(&large, &mut |server| {
                Box::pin(async { server.export_zip("large").await.map(drop) })
            })
            .await?,
            "ms",
        );
        report(
            "its fork",
            fresh(&large, &mut |server| Box::pin(async { server.fork("large").await.map(drop) }))
                .await?,
            "ms",
        );
        report(
            "list of 1,000 sessions",
            fresh(&many, &mut |server| Box::pin(server.list(SESSIONS))).await?,
            "ms",
        );
        Ok(())
    }
}
