//! A disk that stops taking writes, by way of a limit on the running server's file size.
#![cfg(target_os = "linux")]

use rlimit::{INFINITY, Resource, prlimit};
use serde_json::json;

use crate::support::*;

fn limit_files_to(dsh: &Dsh, bytes: u64) {
    prlimit(dsh.pid().cast_signed(), Resource::FSIZE, Some((bytes, INFINITY)), None).unwrap();
}

#[tokio::test]
async fn a_failing_disk_refuses_writes_calls_no_model_and_recovers_by_itself() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let health =
        async || dsh.http.get(format!("{}/healthz", dsh.url)).send().await.unwrap().status();
    dsh.ok("session.create", json!({"sessionId": "other"})).await;
    dsh.mock.script([Answer::saying(Chat, &"word ".repeat(3000)).paced(10)]);
    dsh.prompt("s", "Go on for long.").await;
    dsh.prompt("s", "And then this.").await;
    viewer.until_deltas(120).await;

    limit_files_to(&dsh, 4096);
    let end = viewer.until(|frame| frame["frame"]["type"] == "end").await;
    assert_eq!(
        (&end["frame"]["outcome"], health().await.as_u16()),
        (&json!({"kind": "abandoned"}), 503)
    );
    for (method, id) in
        [("session.prompt", "s"), ("session.prompt", "other"), ("session.create", "new")]
    {
        assert_eq!(
            dsh.refusal(method, json!({"sessionId": id, "content": text("Refused.")})).await,
            "503 storage-unavailable"
        );
    }
    assert_eq!((dsh.mock.received().len(), dsh.metric("dsh_store_writable").await), (1, 0.0));

    limit_files_to(&dsh, INFINITY);
    assert!(viewer.event("assistant/attempt").await.to_string().contains("word "));
    assert_eq!(
        [viewer.turn_end().await, viewer.turn_end().await],
        ["interrupted", "completed"].map(|kind| json!({"kind": kind}))
    );
    assert_eq!(health().await, 200);
    assert!(!dsh.stdout(&["export", "--all"]).await.contains("Refused."));
    dsh.stdout(&["verify"]).await;
}

#[tokio::test]
async fn a_request_that_cannot_be_recorded_is_never_sent() {
    let (dsh, mut viewer) = start(Chat, "").await;
    limit_files_to(&dsh, 4096);
    assert_eq!(
        dsh.refusal("session.prompt", json!({"sessionId": "s", "content": text("Lost.")})).await,
        "503 storage-unavailable"
    );
    limit_files_to(&dsh, INFINITY);
    eventually("recovery", async || dsh.metric("dsh_store_writable").await == 1.0).await;
    dsh.prompt("s", "Kept.").await;
    viewer.turn_end().await;
    assert_eq!(
        (dsh.mock.received().len(), &dsh.mock.last_body()["messages"]),
        (1, &json!([{"role": "user", "content": "Kept."}]))
    );
}
