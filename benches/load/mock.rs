//! A provider of the Messages protocol, in a process of its own. The prompt says what to stream.
//! Each event is its own HTTP chunk, as real providers send them.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep_until};

use crate::shared::workload::{Workload, bursty_gap_ms};

pub const MODEL: &str = "bench";
const EVEN_GAP: Duration = Duration::from_micros(12_500);
const WRITE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// As fast as it can be written.
    Fast,
    /// 80 deltas a second, each holding the time at which it was sent.
    Even,
    /// With the gaps of real streams.
    Bursty,
    /// The same, but a gap of 1 ms is taken for the recorder's clock ticking within one burst.
    Clumped,
}

pub fn prompt(pace: Pace, deltas: usize) -> String {
    format!("@@{pace:?}:{deltas}:")
}

pub fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}

pub async fn serve() -> anyhow::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let listener = socket.listen(4096)?;
    println!("http://{}", listener.local_addr()?);
    // Starting a stream must be cheap, or the mock would be what is measured.
    let mut workload = Workload::new(1);
    let tokens: &[String] =
        Vec::from_iter((0..1 << 16).map(|_| json!(workload.token()).to_string())).leak();
    loop {
        let (connection, _) = listener.accept().await?;
        connection.set_nodelay(true)?;
        tokio::spawn(async move {
            let mut connection = BufReader::new(connection);
            while let Ok(body) = read_request(&mut connection).await
                && answer(connection.get_mut(), &body, tokens).await.is_ok()
            {}
        });
    }
}

async fn read_request(connection: &mut BufReader<TcpStream>) -> anyhow::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        anyhow::ensure!(connection.read_line(&mut head).await? > 0, "closed");
    }
    let length = head
        .lines()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let mut body = vec![0; length.context("no length")?];
    connection.read_exact(&mut body).await?;
    Ok(String::from_utf8(body)?)
}

fn instruction(body: &str) -> Option<(Pace, usize)> {
    // Upstream also asks for a title, in a request that quotes the prompt but has no tools.
    let is_turn = body.contains(r#""tools":"#) || body.contains(&format!(r#""model":"{MODEL}""#));
    let mut parts = body.rsplit_once("@@").filter(|_| is_turn)?.1.split(':');
    let name = parts.next()?;
    let pace = [Pace::Fast, Pace::Even, Pace::Bursty, Pace::Clumped]
        .into_iter()
        .find(|pace| format!("{pace:?}") == name)?;
    Some((pace, parts.next()?.parse().ok()?))
}

fn add_event(out: &mut String, kind: &str, rest: std::fmt::Arguments<'_>) {
    let event = format!("event: {kind}\ndata: {{\"type\":\"{kind}\"{rest}}}\n\n");
    write!(out, "{:x}\r\n{event}\r\n", event.len()).ok();
}

async fn answer(connection: &mut TcpStream, body: &str, tokens: &[String]) -> std::io::Result<()> {
    let (pace, deltas) = instruction(body).unwrap_or((Pace::Fast, 3));
    let mut out =
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
            .to_owned();
    add_event(
        &mut out,
        "message_start",
        format_args!(r#","message":{{"usage":{{"input_tokens":9,"output_tokens":0}}}}"#),
    );
    add_event(
        &mut out,
        "content_block_start",
        format_args!(r#","index":0,"content_block":{{"type":"text","text":""}}"#),
    );
    let (mut due, mut rng) = (Instant::now(), fastrand::Rng::with_seed(deltas as u64));
    for token in tokens.iter().cycle().take(deltas) {
        let gap = match pace {
            Pace::Fast => Duration::ZERO,
            Pace::Even => EVEN_GAP,
            Pace::Bursty => Duration::from_millis(bursty_gap_ms(&mut rng)),
            Pace::Clumped => Duration::from_millis(bursty_gap_ms(&mut rng).saturating_sub(1)),
        };
        if !gap.is_zero() || out.len() >= WRITE_BYTES {
            connection.write_all(out.as_bytes()).await?;
            out.clear();
        }
        if !gap.is_zero() {
            due += gap;
            sleep_until(due).await;
        }
        let text = if pace == Pace::Even { &format!("\"@{}\"", now_micros()) } else { token };
        add_event(
            &mut out,
            "content_block_delta",
            format_args!(r#","index":0,"delta":{{"type":"text_delta","text":{text}}}"#),
        );
    }
    add_event(&mut out, "content_block_stop", format_args!(r#","index":0"#));
    add_event(
        &mut out,
        "message_delta",
        format_args!(
            r#","delta":{{"stop_reason":"end_turn"}},"usage":{{"output_tokens":{deltas}}}"#
        ),
    );
    add_event(&mut out, "message_stop", format_args!(""));
    connection.write_all((out + "0\r\n\r\n").as_bytes()).await
}
