use futures_util::SinkExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::support::*;

#[tokio::test]
async fn past_each_configured_limit_comes_a_refusal() {
    let (dsh, mut viewer) = start(
        Chat,
        "limits = { running_turns = 1, queued_prompts = 2, sockets = 1, subscriptions = 1 }",
    )
    .await;
    dsh.ok("session.create", json!({"sessionId": "other"})).await;
    dsh.mock.script([Answer::stalling(Chat, "Hm")]);
    for _ in 0..3 {
        dsh.prompt("s", "Go.").await;
    }
    for id in ["s", "other"] {
        assert_eq!(
            dsh.refusal("session.prompt", json!({"sessionId": id, "content": text("Go.")})).await,
            "429 limit-reached"
        );
    }
    assert!(
        matches!(Viewer::connect(&dsh.url, "mux").await, Err(Error::Http(response)) if response.status() == 429)
    );
    viewer.subscribe(json!({"sessionId": "other"})).await;
    assert_eq!(
        viewer.until(|frame| frame["type"] == "stream/error").await["error"]["code"],
        "limit-reached"
    );

    viewer
        .socket
        .send(Message::text("x".repeat(dsh::limits::CLIENT_FRAME_BYTES + 1)))
        .await
        .unwrap();
    while viewer.next().await.is_some() {}
    eventually("a free socket", async || Viewer::connect(&dsh.url, "mux").await.is_ok()).await;
}

#[tokio::test]
async fn malformed_calls_get_clear_errors_and_change_nothing() {
    let (dsh, _viewer) = start(Chat, "").await;
    for (method, payload, expected) in [
        ("session.nothing", json!({}), "404 method-not-found"),
        ("session.create", json!({"sessionId": "s"}), "409 session-exists"),
        ("session.create", json!({"sessionId": ""}), "400 bad-request"),
        (
            "session.prompt",
            json!({"sessionId": "none", "content": text("Hi.")}),
            "404 session-not-found",
        ),
        ("session.prompt", json!({"sessionId": "s", "content": text(" ")}), "400 bad-request"),
        (
            "session.prompt",
            json!({"sessionId": "s", "content": text("Hi."), "mode": "shout"}),
            "400 bad-request",
        ),
        ("session.fork", json!({"sessionId": "s", "atSeq": 0}), "400 bad-request"),
        ("session.list", json!({"cursor": "nonsense"}), "400 bad-request"),
    ] {
        assert_eq!(dsh.refusal(method, payload).await, expected, "{method}");
    }
    for body in [&b"{"[..], b"{}", b"\xff", br#"{"method":"session.delete","payload":{}}"#] {
        assert_eq!(dsh.post("/api/session.list").body(body).send().await.unwrap().status(), 400);
    }
    assert_eq!((dsh.events("s").await.len(), dsh.stdout(&["list"]).await.lines().count()), (0, 1));
}

#[tokio::test]
async fn an_upload_that_breaks_off_imports_nothing() {
    let dsh = Dsh::start(Chat, "").await;
    let log = crate::generate::write_log("s", 4, &[]);
    let mut connection = tokio::net::TcpStream::connect(&dsh.url[7..]).await.unwrap();
    let head = format!(
        "POST /api/session.import HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: 99999\r\n\r\n"
    );
    connection.write_all((head + &log).as_bytes()).await.unwrap();
    connection.shutdown().await.unwrap();
    let mut response = String::new();
    timeout(PATIENCE, connection.read_to_string(&mut response)).await.unwrap().unwrap();
    assert!(response.starts_with("HTTP/1.1 422"), "{response:?}");
    let body: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    let error = &body["result"]["error"];
    assert_eq!(error["code"], "import-failed");
    assert_eq!(error["details"]["sessions"][0]["status"], "failed");
    assert_eq!(dsh.stdout(&["list"]).await, "");

    // The same bytes import when they are all that was promised, so only the break was at fault.
    assert_eq!(dsh.post("/api/session.import").body(log).send().await.unwrap().status(), 200);
    assert_eq!(dsh.stdout(&["list"]).await.lines().count(), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn oversized_input_is_refused_under_a_memory_cap() {
    const CAP: u64 = 1536 << 20;
    let (dsh, mut viewer) = start(Chat, "").await;
    rlimit::prlimit(dsh.pid().cast_signed(), rlimit::Resource::DATA, Some((CAP, CAP)), None)
        .unwrap();

    // Refused on its stated length, before any of it is sent.
    let mut connection = tokio::net::TcpStream::connect(&dsh.url[7..]).await.unwrap();
    let head = format!(
        "POST /api/session.prompt HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: 9999999999\r\n\r\n"
    );
    connection.write_all(head.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    connection.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    let huge = "A".repeat(40 << 20);
    let body = |content| {
        bytes::Bytes::from(json!({"payload": {"sessionId": "s", "content": content}}).to_string())
    };
    let bodies = [
        body(text(&huge)),
        body(json!([{"type": "image", "mediaType": "image/png", "data": huge}])),
    ];
    let uploads =
        (0..48).map(|n| dsh.post("/api/session.prompt").body(bodies[n % 2].clone()).send());
    assert!(
        futures_util::future::join_all(uploads)
            .await
            .into_iter()
            .all(|response| response.unwrap().status() == 413)
    );

    let bomb = zstd::encode_all(std::io::Read::take(std::io::repeat(b'a'), 1 << 30), 1).unwrap();
    assert_eq!(dsh.post("/api/session.import").body(bomb).send().await.unwrap().status(), 422);
    dsh.prompt("s", "Still there?").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    assert!(dsh.memory("VmHWM") < 768 << 10, "{} KiB", dsh.memory("VmHWM"));
}
