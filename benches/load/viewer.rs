//! Watches a stream to its end, as cheaply as it can: it shares the cores with what it measures.

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use memchr::memmem;
use serde_json::json;
use tokio::task::JoinHandle;

use crate::server::Socket;
use crate::shared::script::{self, MODEL, Pace, now_micros};

/// Says in its first bytes what a frame is.
const HEAD_BYTES: usize = 200;

#[derive(Default)]
pub struct Watched {
    /// From the mock's sending each stamped delta to its arrival here.
    pub delays_ms: Vec<f64>,
    /// Frames that hold deltas, and their bytes with WebSocket headers.
    pub frames: usize,
    pub bytes: usize,
}

impl Watched {
    fn note_stamps(&mut self, bytes: &[u8]) {
        let now = now_micros();
        for at in memchr::memchr_iter(b'@', bytes) {
            let sent = bytes
                .get(at + 1..at + 17)
                .and_then(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok());
            self.delays_ms.extend(sent.map(|sent| now.saturating_sub(sent) as f64 / 1000.0));
        }
    }
}

pub fn watch_apart(mut socket: Socket) -> JoinHandle<anyhow::Result<Watched>> {
    tokio::spawn(async move { watch(&mut socket).await })
}

/// Until the turn ends, or waits for a tool's result.
pub async fn watch(socket: &mut Socket) -> anyhow::Result<Watched> {
    let [delta, run, event, turn_end, call] =
        [r#""text-delta""#, r#""type":"chunks""#, r#""event":"#, r#""turn/end""#, r#""calls":[{"#]
            .map(memmem::Finder::new);
    let mut watched = Watched::default();
    loop {
        let frame = socket.next().await.context("the socket closed")??.into_data();
        let head = &frame[..frame.len().min(HEAD_BYTES)];
        if event.find(head).is_some() {
            if turn_end.find(head).is_some() {
                ensure!(
                    memmem::find(&frame, b"completed").is_some(),
                    "{}",
                    String::from_utf8_lossy(&frame)
                );
                return Ok(watched);
            }
        } else if run.find(head).is_some() || delta.find(&frame).is_some() {
            watched.note_stamps(&frame);
            watched.frames += 1;
            watched.bytes += frame.len() + if frame.len() < 126 { 2 } else { 4 };
        } else if call.find(head).is_some() {
            return Ok(watched);
        }
    }
}

/// Reads the mock with no server between, which is the floor.
pub async fn watch_directly(
    http: reqwest::Client,
    mock_url: String,
    deltas: usize,
) -> anyhow::Result<Watched> {
    let body = json!({"model": MODEL, "prompt": script::prompt(Pace::Stamped, deltas)});
    watch_body(http.post(mock_url).json(&body).send().await?, deltas).await
}

pub async fn watch_body(mut response: reqwest::Response, deltas: usize) -> anyhow::Result<Watched> {
    let mut watched = Watched::default();
    while watched.delays_ms.len() < deltas
        && let Some(bytes) = response.chunk().await?
    {
        watched.note_stamps(&bytes);
    }
    watched.delays_ms.truncate(deltas);
    Ok(watched)
}
