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
