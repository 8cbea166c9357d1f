//! One caller must not be able to stop the rest. `benches/overload` measures the delays; these
//! check what is refused, dropped and held in memory.
#![cfg(target_os = "linux")]

use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

/// A connection on which the head of a call has been sent. `framing` is its last header.
async fn begin_call(dsh: &Dsh, method: &str, framing: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&dsh.url["http://".len()..]).await.unwrap();
    let head = format!(
        "POST /api/{method} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n{framing}\r\n\r\n"
    );
    connection.write_all(head.as_bytes()).await.unwrap();
    connection
}

#[tokio::test]
async fn the_prompts_that_wait_in_a_session_are_limited_in_size_too() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::stalling(Chat, "Hm")]);
    dsh.prompt("s", "Go.").await;
    viewer.until_deltas(1).await;
    let large = "x".repeat(dsh::limits::PROMPT_BYTES);
    for _ in 0..dsh::limits::WAITING_PROMPT_BYTES / large.len() {
        dsh.prompt("s", &large).await;
    }
    let one_more = json!({"sessionId": "s", "content": text("x")});
    assert_eq!(dsh.refusal("session.prompt", one_more).await, "429 limit-reached");
}

#[tokio::test]
async fn unfinished_bodies_hold_up_no_other_call() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let mut unfinished = Vec::new();
    for _ in 0..6 {
        let mut chunked = begin_call(&dsh, "session.prompt", "transfer-encoding: chunked").await;
        chunked
            .write_all(format!("20000\r\n{}\r\n", " ".repeat(0x20000)).as_bytes())
            .await
            .unwrap();
        unfinished.extend([
            chunked,
            begin_call(&dsh, "session.prompt", "content-length: 50000000").await,
        ]);
    }
    dsh.mock.script([Answer::stalling(Chat, "Hm")]);
    dsh.prompt("s", &"large ".repeat(200_000)).await;
    viewer.until_deltas(1).await;
    let cancel = json!({"payload": {"sessionId": "s"}}).to_string();
    let chunked =
        reqwest::Body::wrap_stream(futures_util::stream::iter([std::io::Result::Ok(cancel)]));
    assert_eq!(dsh.post("/api/session.cancel").body(chunked).send().await.unwrap().status(), 200);
    assert_eq!(viewer.turn_end().await["kind"], "aborted");
    // None of them had to be timed out first.
    assert!(unfinished.iter().all(|connection| connection.try_read(&mut [0]).is_err()));
}
