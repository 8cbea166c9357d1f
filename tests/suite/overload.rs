//! One caller must not be able to stop the rest. `benches/overload` measures the delays; these
//! check what is refused, dropped and held in memory.
#![cfg(target_os = "linux")]

use serde_json::{Value, json};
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
async fn bodies_that_would_take_far_more_memory_than_their_size_are_refused() {
    let (dsh, _viewer) = start(Chat, "").await;
    let list = |item: &str, count| format!("[{}{item}]", format!("{item},").repeat(count));
    let zeros = list("0", 20_000_000);
    let part = r#"{"type":"text","text":"a"}"#;
    let prompt =
        |parts| format!(r#"{{"payload":{{"sessionId":"s","content":{}}}}}"#, list(part, parts));
    let render = |texts| format!(r#"{{"payload":{{"texts":{}}}}}"#, list(r#""a""#, texts));
    for (method, body) in [
        ("session.configure", format!(r#"{{"payload":{{"sessionId":"s","tools":{zeros}}}}}"#)),
        ("session.list", format!(r#"{{"rpcId":{zeros},"payload":{{}}}}"#)),
        ("session.prompt", prompt(1_000_000)),
        ("session.prompt", prompt(20_000)),
        ("markdown.render", render(5_000_000)),
        ("markdown.render", render(20_000)),
    ] {
        let response = dsh.post(&format!("/api/{method}")).body(body).send().await.unwrap();
        assert_eq!(response.status(), 413, "{method}");
    }
    let long = "x".repeat(4 << 20);
    for body in [json!({"rpcId": long, "payload": {}}), json!({"payload": {"limit": long}})] {
        let response = dsh.post("/api/session.list").json(&body).send().await.unwrap();
        assert!(response.status() == 400 && response.content_length().unwrap() < 8000);
    }
    assert!(dsh.memory("VmHWM") < 400 << 10, "{} KiB", dsh.memory("VmHWM"));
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

#[tokio::test]
async fn scans_of_the_store_whose_callers_have_left_are_dropped() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::saying(Chat, &"word ".repeat(50_000))]);
    dsh.prompt("s", "Go on at length.").await;
    viewer.turn_end().await;
    for _ in 0..50 {
        dsh.ok("session.fork", json!({"sessionId": "s"})).await;
    }
    let (body, mut callers) = (r#"{"payload":{}}"#, Vec::new());
    for _ in 0..36 {
        let mut caller =
            begin_call(&dsh, "store.stats", &format!("content-length: {}", body.len())).await;
        caller.write_all(body.as_bytes()).await.unwrap();
        callers.push(caller);
    }
    dsh.ok("session.list", json!({})).await;
    drop(callers);
    assert_eq!(dsh.ok("store.stats", json!({})).await["sessions"], 51);
    let finished = dsh.metric(r#"dsh_calls_total{method="store.stats",outcome="ok"}"#).await;
    assert!((1.0..12.0).contains(&finished), "{finished} scans ran");
}

/// Gives session `s` a prompt of the largest size, and returns that many forks of it.
async fn large_sessions(dsh: &Dsh, viewer: &mut Viewer, forks: usize) -> Vec<Value> {
    dsh.prompt("s", &"x".repeat(dsh::limits::PROMPT_BYTES)).await;
    viewer.turn_end().await;
    let mut ids = Vec::new();
    for _ in 0..forks {
        ids.push(dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"].take());
    }
    ids
}

/// A socket that asks for everything in these sessions, and reads none of it.
async fn stalled_viewer(dsh: &Dsh, ids: &[Value]) -> Viewer {
    let mut viewer = Viewer::connect(&dsh.url, "mux").await.unwrap();
    for id in ids {
        viewer.subscribe(json!({"sessionId": id, "afterSeq": -1})).await;
    }
    viewer
}

#[tokio::test]
async fn viewers_who_do_not_read_share_one_budget_and_lose_nothing() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let idle = dsh.memory("VmRSS");
    let forks = large_sessions(&dsh, &mut viewer, 16).await;
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(stalled_viewer(&dsh, &[json!("s")]).await);
    }
    for _ in 0..5 {
        stalled.push(stalled_viewer(&dsh, &forks).await);
    }
    assert!(dsh.follow("s").await.events == viewer.events);
    stalled[50].turn_end().await;
    assert!(stalled[50].events == viewer.events);
    assert!(dsh.memory("VmHWM") < 500 << 10, "{} KiB", dsh.memory("VmHWM"));
    drop(stalled);
    eventually("memory to go back", async || dsh.memory("VmRSS") < idle + (50 << 10)).await;
}

#[tokio::test]
async fn viewers_who_hold_the_whole_budget_and_do_not_read_make_way() {
    let (dsh, mut viewer) = start(Chat, "timeouts.heartbeat = 3600").await;
    let filling = dsh::limits::CATCH_UP_BYTES / dsh::limits::PROMPT_BYTES;
    let mut stalled = Vec::new();
    for fork in large_sessions(&dsh, &mut viewer, filling + 4).await {
        stalled.push(stalled_viewer(&dsh, &[fork]).await);
    }
    assert!(dsh.follow("s").await.events == viewer.events);
    assert!(dsh.metric("dsh_sockets").await < stalled.len() as f64);
}

#[tokio::test]
async fn replies_that_nobody_reads_share_one_budget_and_make_way() {
    let (dsh, mut viewer) = start(Chat, "").await;
    large_sessions(&dsh, &mut viewer, 0).await;
    let call = json!({"payload": {"sessionId": "s", "afterSeq": -1}});
    let (body, mut unread) = (call.to_string(), Vec::new());
    for _ in 0..160 {
        let mut caller =
            begin_call(&dsh, "session.history", &format!("content-length: {}", body.len())).await;
        caller.write_all(body.as_bytes()).await.unwrap();
        caller.readable().await.unwrap();
        unread.push(caller);
    }
    eventually("a whole page", async || {
        let (_, result) = dsh.send("session.history", call.clone()).await;
        result["value"]["events"].to_string().len() > dsh::limits::PROMPT_BYTES
    })
    .await;
    // The replies come to 1,280 MiB. What the allocator keeps on top of the budget varies with load.
    assert!(dsh.memory("VmHWM") < 700 << 10, "{} KiB", dsh.memory("VmHWM"));
}
