//! One stream to a thousand viewers.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use tempfile::TempDir;
use tokio::task::JoinHandle;

use crate::peers::Peer;
use crate::server::Server;
use crate::shared::process::Running;
use crate::shared::script::{self, EVEN_GAP, Pace};
use crate::shared::{http_client, median_of};
use crate::viewer::{Watched, watch_apart, watch_body};
use crate::{report, report_delays};

const VIEWERS: usize = 1000;
const DELTAS: usize = 400;
/// What one of our frames holds besides its text.
const ENVELOPE_BYTES: usize = 200;

async fn measure(
    name: &str,
    process: &Running,
    watchers: Vec<JoinHandle<anyhow::Result<Watched>>>,
    send: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<f64> {
    tokio::time::sleep(Duration::from_millis(500)).await;
    let (name, before) = (format!("{VIEWERS} viewers, {name}"), process.cpu_seconds()?);
    tokio::try_join!(send, report_delays(&name, watchers, DELTAS))?;
    Ok((process.cpu_seconds()? - before) * 1e6 / (VIEWERS * DELTAS) as f64)
}

/// `once` is one of the functions below, each of which gives the CPU of a delivery.
pub async fn report_median(
    name: &str,
    runs: usize,
    once: impl AsyncFnMut() -> anyhow::Result<f64>,
) -> anyhow::Result<()> {
    let cpu = median_of(runs, once).await?;
    report(&format!("{VIEWERS} viewers, {name}: CPU a delivery"), cpu, "µs");
    Ok(())
}

pub async fn on_sockets(server: &Server) -> anyhow::Result<f64> {
    let (id, mut watchers) = (server.create().await?, Vec::new());
    for _ in 0..VIEWERS {
        watchers.push(watch_apart(server.follow(&id, false).await?));
    }
    let prompt = script::prompt(Pace::Stamped, DELTAS);
    let send = async { server.prompt(&id, &prompt).await.map(drop) };
    measure("WebSocket", &server.process, watchers, send).await
}

async fn event_readers(url: &str) -> anyhow::Result<Vec<JoinHandle<anyhow::Result<Watched>>>> {
    let (http, mut watchers) = (http_client()?, Vec::new());
    for _ in 0..VIEWERS {
        let response = http.get(url).send().await?.error_for_status()?;
        watchers.push(tokio::spawn(watch_body(response, DELTAS)));
    }
    Ok(watchers)
}

pub async fn on_events(server: &Server) -> anyhow::Result<f64> {
    let (id, process) = (server.create().await?, &server.process);
    let query = format!("sessionId={id}&token={}", process.token()?);
    let watchers =
        event_readers(&format!("{}/api/session.events?{query}", process.origin())).await?;
    let prompt = script::prompt(Pace::Stamped, DELTAS);
    measure("SSE", process, watchers, async { server.prompt(&id, &prompt).await.map(drop) }).await
}

/// Each append is on disk before it is delivered, and those that wait are delivered together.
pub async fn on_durable_streams() -> anyhow::Result<f64> {
    let (dir, http) = (TempDir::new()?, http_client()?);
    let process = Peer::DurableStreams.start(dir.path(), "").await?;
    let url = process.url.join("stream").context("no URL")?;
    let send = async |request: reqwest::RequestBuilder| {
        anyhow::Ok(request.header("content-type", "text/plain").send().await?.error_for_status()?)
    };
    send(http.put(url.clone())).await?;
    let watchers = event_readers(&format!("{url}?offset=now&live=sse")).await?;
    let append = async |position: u32| {
        tokio::time::sleep(EVEN_GAP * position).await;
        send(http.post(url.clone()).body(script::stamp() + &"x".repeat(ENVELOPE_BYTES))).await
    };
    let appends = async { try_join_all((0..DELTAS as u32).map(append)).await.map(drop) };
    let cpu = measure("SSE", &process, watchers, appends).await?;
    process.kill().await.map(|()| cpu)
}
