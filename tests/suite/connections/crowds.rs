//! Connections that are silent, slow, idle or many.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::support::*;

async fn connect(dsh: &Dsh, sending: &str) -> TcpStream {
    let mut stream = TcpStream::connect(dsh.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(sending.as_bytes()).await.unwrap();
    stream
}

fn get(path: &str, host: &str, token: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {token}\r\n\r\n")
}

/// All that the server sends before it closes the connection, which it must.
async fn until_closed(mut stream: TcpStream) -> String {
    let mut received = Vec::new();
    let reading = timeout(PATIENCE, stream.read_to_end(&mut received));
    // A reset closes it too.
    reading.await.expect("the connection was left open").ok();
    String::from_utf8(received).unwrap()
}

#[tokio::test]
async fn silent_dribbling_and_idle_connections_are_closed_and_those_in_use_are_not() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let call = r#"{"payload":{}}"#;
    let head = format!(
        "POST /api/session.list HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n\
         connection: close\r\ncontent-length: {}\r\n\r\n",
        call.len()
    );
    let mut slow_upload = connect(&dsh, &head).await;
    let silent = connect(&dsh, "").await;
    let idle = connect(&dsh, &get("/metrics", "localhost", TOKEN).repeat(2)).await;
    let mut dribbling = connect(&dsh, "GET /healthz HTTP/1.1\r\nfiller: ").await;
    let dribble = timeout(PATIENCE, async {
        while dribbling.write_all(b"x").await.is_ok() {
            sleep(Duration::from_millis(200)).await;
        }
    });

    let (silent, idle, dribble) = tokio::join!(until_closed(silent), until_closed(idle), dribble);
    assert_eq!((&silent[..], idle.matches("200 OK").count(), dribble), ("", 2, Ok(())));

    slow_upload.write_all(call.as_bytes()).await.unwrap();
    assert!(until_closed(slow_upload).await.starts_with("HTTP/1.1 200"));
    dsh.prompt("s", "Still there?").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
}

#[tokio::test]
async fn a_request_without_the_token_is_the_last_on_its_connection() {
    let dsh = Dsh::start(Chat, "").await;
    for (request, status) in [
        (get("/metrics", "localhost", "wrong"), "401"),
        (get("/metrics", "evil.example", TOKEN), "403"),
        (get("/healthz", "localhost", "wrong"), "200"),
    ] {
        let received = until_closed(connect(&dsh, &request.repeat(2)).await).await;
        assert!(received.starts_with(&format!("HTTP/1.1 {status}")), "{received}");
        assert_eq!(received.matches("HTTP/1.1").count(), 1, "{received}");
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_crowd_without_the_token_keeps_out_neither_callers_nor_providers() {
    let (dsh, mut viewer) = start(Chat, "limits.retries = 0").await;
    rlimit::prlimit(dsh.pid().cast_signed(), rlimit::Resource::NOFILE, Some((64, 64)), None)
        .unwrap();
    let mut crowd = join_all((0..300).map(|_| connect(&dsh, "GET /"))).await;
    let mut youngest = connect(&dsh, "GET /healthz HTTP/1.1\r\n").await;

    let newcomer = timeout(PATIENCE, dsh.follow("s")).await;
    assert!(newcomer.is_ok(), "a caller with the token was kept out");
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await, json!({"kind": "completed"}));

    // The oldest made way. No timeout did that, or the youngest would be gone as well.
    assert_eq!(until_closed(crowd.remove(0)).await, "");
    youngest.write_all(b"host: localhost\r\n\r\n").await.unwrap();
    assert!(until_closed(youngest).await.starts_with("HTTP/1.1 200"));
}
