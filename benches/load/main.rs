//! `dsh` under load, beside DeepSeek Harness if `--upstream` names its command.
//!
//! The mock provider, the server and the viewers are separate processes on loopback, and
//! durability stays on. `docs/performance.md` says what each figure means.

mod cluster;
mod mock;
mod server;
#[path = "../shared/mod.rs"]
mod shared;
mod viewer;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use futures_util::future::try_join_all;
use mock::Pace;
use server::{Product, Server};
use shared::process::Running;
use shared::workload::Workload;
use shared::{median_of, milliseconds, percentile, rounded};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use viewer::{Watched, watch, watch_directly};

#[derive(Parser)]
struct Args {
    /// The `dsh` command of DeepSeek Harness
    #[arg(long, value_name = "PATH")]
    upstream: Option<PathBuf>,
    /// Run only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How many streams to run at once. A server gets no more once it is a second behind
    #[arg(long, value_delimiter = ',', default_value = "1,25,50,100,500,1000")]
    streams: Vec<usize>,
    #[arg(long, hide = true)]
    mock: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    Start,
    Fast,
    Streams,
    Viewers,
    Bytes,
    Sessions,
    /// It needs Postgres, so it runs only when named.
    Cluster,
}

/// Ten seconds of an evenly paced stream.
const EVEN_DELTAS: usize = 800;
/// Between the starts of two streams.
const RAMP: Duration = Duration::from_millis(2);
/// Long enough for background work, such as sealing, to be counted.
const SETTLE: Duration = Duration::from_secs(4);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(1 << 16)?;
    if args.mock {
        return mock::serve().await;
    }
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command.arg("--mock");
    let mock = Running::start(command).await?;
    let scenarios = if args.only.is_empty() { Scenario::value_variants() } else { &args.only };
    if scenarios.contains(&Scenario::Streams) {
        println!("\nthe mock, read directly");
        floor(&mock.origin(), &args.streams).await?;
    }
    if args.only.contains(&Scenario::Cluster) {
        println!("\nredb and Postgres");
        cluster::run(&mock.origin()).await?;
    }
    let upstream = args
        .upstream
        .map(std::path::absolute)
        .transpose()?
        .map(|path| ("upstream", Product::Upstream(path)));
    for (name, product) in [("dsh", Product::Dsh)].into_iter().chain(upstream) {
        println!("\n{name}");
        let bench = Bench { product, mock_url: mock.origin() };
        for scenario in scenarios {
            match scenario {
                Scenario::Start => bench.start().await?,
                Scenario::Fast => bench.fast_stream().await?,
                Scenario::Streams => bench.many_streams(&args.streams).await?,
                Scenario::Viewers => bench.many_viewers().await?,
                Scenario::Bytes => bench.socket_bytes().await?,
                Scenario::Sessions => bench.stored_sessions().await?,
                Scenario::Cluster => {}
            }
        }
    }
    Ok(())
}

fn report(measure: &str, value: f64, unit: &str) {
    println!("  {measure:52}{:>8} {unit}", rounded(value));
}

/// Reports the delays that the watchers saw, and returns their 99th percentile.
async fn report_delays(
    measure: &str,
    watchers: Vec<JoinHandle<anyhow::Result<Watched>>>,
    deltas: usize,
) -> anyhow::Result<f64> {
    let (expected, mut delays) = (watchers.len() * deltas, Vec::new());
    for watched in try_join_all(watchers).await? {
        delays.extend(watched?.delays_ms);
    }
    let [p50, p99] = [0.5, 0.99].map(|share| percentile(&mut delays, share));
    let missed = if delays.len() == expected {
        String::new()
    } else {
        format!("; {} of {expected} came live", delays.len())
    };
    report(&format!("{measure}: delay p50"), p50, &format!("ms, p99 {} ms{missed}", rounded(p99)));
    Ok(p99)
}

async fn floor(mock_url: &str, counts: &[usize]) -> anyhow::Result<()> {
    for &count in counts {
        let (http, mut watchers) = (server::http_client()?, Vec::new());
        for _ in 0..count {
            watchers.push(tokio::spawn(watch_directly(
                http.clone(),
                mock_url.to_owned(),
                EVEN_DELTAS,
            )));
            sleep(RAMP).await;
        }
        report_delays(&format!("{count} streams"), watchers, EVEN_DELTAS).await?;
    }
    Ok(())
}

struct Bench {
    product: Product,
    mock_url: String,
}

impl Bench {
    /// Runs `work` on a new server that has answered one prompt.
    async fn warm<T>(
        &self,
        work: impl AsyncFnOnce(&Server) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let dir = self.product.directory([])?;
        let server = Server::start(&self.product, dir.path(), &self.mock_url).await?;
        Self::stream(&server, Pace::Fast, 2000, false).await?.await??;
        let value = work(&server).await;
        server.process.stop().await.and(value)
    }

    /// Starts one answer in a new session, with one viewer.
    async fn stream(
        server: &Server,
        pace: Pace,
        deltas: usize,
        packed: bool,
    ) -> anyhow::Result<JoinHandle<anyhow::Result<Watched>>> {
        let id = server.create().await?;
        let watcher = tokio::spawn(watch(server.follow(&id, packed).await?));
        server.prompt(&id, &mock::prompt(pace, deltas)).await.map(|_| watcher)
    }

    async fn start(&self) -> anyhow::Result<()> {
        let (dir, mut memory) = (self.product.directory([])?, 0.0);
        let once = async || {
            let started = std::time::Instant::now();
            let server = Server::start(&self.product, dir.path(), &self.mock_url).await?;
            let ready = started.elapsed().as_secs_f64() * 1000.0;
            sleep(Duration::from_secs(1)).await;
            memory = server.process.mebibytes("VmRSS")?;
            server.process.stop().await.map(|()| ready)
        };
        report("start to ready", median_of(3, once).await?, "ms");
        report("idle memory", memory, "MiB");
        Ok(())
    }

    async fn fast_stream(&self) -> anyhow::Result<()> {
        const ANSWERS: usize = 20;
        const DELTAS: usize = 20_000;
        self.warm(async |server| {
            let (before, started) = (server.process.cpu_seconds()?, std::time::Instant::now());
            for _ in 0..ANSWERS {
                let frames = Self::stream(server, Pace::Fast, DELTAS, false).await?.await??.frames;
                ensure!(frames == DELTAS, "{frames} of {DELTAS} deltas came as frames");
            }
            let speed = (ANSWERS * DELTAS) as f64 / started.elapsed().as_secs_f64();
            sleep(SETTLE).await;
            report(
                "fast stream: CPU a delta",
                (server.process.cpu_seconds()? - before) * 1e6 / (ANSWERS * DELTAS) as f64,
                "µs",
            );
            report("fast stream: speed", speed / 1000.0, "thousand deltas/s");
            Ok(())
        })
        .await
    }

    async fn many_streams(&self, counts: &[usize]) -> anyhow::Result<()> {
        for &count in counts {
            let run = async |server: &Server| {
                let (mut ids, mut watchers) = (Vec::new(), Vec::new());
                for _ in 0..count {
                    ids.push(server.create().await?);
                    watchers.push(tokio::spawn(watch(
                        server.follow(&ids[ids.len() - 1], false).await?,
                    )));
                }
                let prompt = async |(position, id): (u32, &String)| {
                    sleep(RAMP * position).await;
                    server.prompt(id, &mock::prompt(Pace::Even, EVEN_DELTAS)).await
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

    async fn many_viewers(&self) -> anyhow::Result<()> {
        const VIEWERS: usize = 1000;
        const DELTAS: usize = 400;
        self.warm(async |server| {
            let (id, mut watchers) = (server.create().await?, Vec::new());
            for _ in 0..VIEWERS {
                watchers.push(tokio::spawn(watch(server.follow(&id, false).await?)));
            }
            server.prompt(&id, &mock::prompt(Pace::Even, DELTAS)).await?;
            report_delays(&format!("one stream to {VIEWERS} viewers"), watchers, DELTAS)
                .await
                .map(drop)
        })
        .await
    }

    async fn socket_bytes(&self) -> anyhow::Result<()> {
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
    async fn stored_sessions(&self) -> anyhow::Result<()> {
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
                let server = Server::start(&self.product, dir.path(), &self.mock_url).await?;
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
