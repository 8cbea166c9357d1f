//! `dsh` under load, beside its peers and DeepSeek Harness.
//!
//! The mock provider, the server and the viewers are separate processes on loopback, and
//! durability stays on. `docs/performance.md` says what each figure means.

mod beside_upstream;
mod cluster;
mod conversation;
mod crowd;
mod limits;
mod paced;
mod peers;
mod server;
#[path = "../shared/mod.rs"]
mod shared;
mod viewer;

use std::path::PathBuf;
use std::time::Duration;

use beside_upstream::Bench;
use clap::{Parser, ValueEnum};
use futures_util::future::try_join_all;
use paced::{Relay, Shape};
use peers::Peer;
use server::Product;
use shared::mock::{self, Mock};
use shared::{percentile, rounded};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use viewer::{Watched, watch_directly};

#[derive(Parser)]
struct Args {
    /// The `dsh` command of DeepSeek Harness
    #[arg(long, value_name = "PATH")]
    upstream: Option<PathBuf>,
    /// Which of these to run too
    #[arg(long, value_delimiter = ',')]
    peers: Vec<Peer>,
    /// How many runs a median is taken of
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The kinds of paced stream; all unless given
    #[arg(long, value_delimiter = ',')]
    shapes: Vec<Shape>,
    /// Run only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How many streams to run at once. A server gets no more once it is a second behind
    #[arg(long, value_delimiter = ',', default_value = "1,25,50,100,500,1000")]
    streams: Vec<usize>,
    #[arg(long, hide = true)]
    mock: bool,
    #[arg(long, hide = true)]
    authority: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    Paced,
    FirstByte,
    Threads,
    LateTurn,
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
/// Long enough for sealing and packing to be counted.
const SETTLE: Duration = Duration::from_secs(7);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(1 << 16)?;
    if args.mock {
        return mock::serve(args.authority.as_deref()).await;
    }
    let mock = &Mock::start(None).await?;
    let wants = |scenario| args.only.is_empty() || args.only.contains(&scenario);
    let upstream = args.upstream.map(std::path::absolute).transpose()?.map(Product::Upstream);
    let mut relays = vec![Relay::Api(Product::Dsh), Relay::Proxy];
    relays.extend(
        args.peers.iter().copied().map(Relay::Peer).chain(upstream.clone().map(Relay::Api)),
    );
    if wants(Scenario::Paced) {
        println!("\nCPU a delta at a real pace");
        let shapes = if args.shapes.is_empty() { Shape::value_variants() } else { &args.shapes };
        paced::compare(&relays, shapes, args.runs).await?;
    }
    if wants(Scenario::FirstByte) {
        println!("\ntime to the first byte");
        paced::first_byte(&relays, mock).await?;
    }
    if wants(Scenario::Streams) {
        println!("\nthe mock, read directly");
        floor(&mock.url(), &args.streams).await?;
    }
    if wants(Scenario::Viewers) && args.peers.contains(&Peer::DurableStreams) {
        println!("\ndurable-streams");
        crowd::report_median("SSE", args.runs, crowd::on_durable_streams).await?;
    }
    if args.only.contains(&Scenario::Cluster) {
        println!("\nredb and Postgres");
        cluster::run(mock).await?;
    }
    for product in [Product::Dsh].into_iter().chain(upstream) {
        let is_ours = matches!(product, Product::Dsh);
        let name = if is_ours { "dsh" } else { "upstream" };
        let bench = Bench { product, mock, runs: args.runs };
        for &scenario in Scenario::value_variants().iter().filter(|it| wants(**it)) {
            if matches!(scenario, Scenario::Paced | Scenario::FirstByte | Scenario::Cluster) {
                continue;
            }
            println!("\n{name}: {scenario:?}");
            match scenario {
                Scenario::Threads if is_ours => limits::threads(mock, args.runs).await?,
                Scenario::LateTurn if is_ours => limits::late_turn(mock).await?,
                Scenario::Start => bench.start().await?,
                Scenario::Fast => bench.fast_stream().await?,
                Scenario::Streams => bench.many_streams(&args.streams).await?,
                Scenario::Viewers => {
                    let on_sockets = async || bench.warm(crowd::on_sockets).await;
                    crowd::report_median("WebSocket", args.runs, on_sockets).await?;
                    if is_ours {
                        let on_events = async || bench.warm(crowd::on_events).await;
                        crowd::report_median("SSE", args.runs, on_events).await?;
                    }
                }
                Scenario::Bytes => bench.socket_bytes().await?,
                Scenario::Sessions => bench.stored_sessions().await?,
                _ => {}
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
        let (http, mut watchers) = (shared::http_client()?, Vec::new());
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
