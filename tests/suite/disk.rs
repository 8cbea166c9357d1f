//! A disk that stops taking writes, and a database file that is damaged or taken away.
//!
//! A limit on a process's file size stands in for a full disk or a read-only one. Unlike
//! permissions it binds root too, and unlike a mount it needs no privilege.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::PathBuf;

use rlimit::{INFINITY, Resource, prlimit};
use serde_json::json;

use crate::support::*;

fn limit_files_to(dsh: &Dsh, bytes: u64) {
    prlimit(dsh.pid().cast_signed(), Resource::FSIZE, Some((bytes, INFINITY)), None).unwrap();
}

fn database(dsh: &Dsh) -> PathBuf {
    dsh.path("data/sessions.v2.redb")
}

/// The status and body of `/healthz`.
async fn health(dsh: &Dsh) -> (u16, String) {
    let response = dsh.get("/healthz").send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// A command for which every write to a file fails.
pub fn unable_to_write(dsh: &Dsh, args: &str) -> tokio::process::Command {
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell.args(["-c", &format!("trap '' XFSZ; ulimit -f 0; exec \"$0\" {args}")]);
    shell.arg(env!("CARGO_BIN_EXE_dsh")).env_clear().stderr(std::process::Stdio::piped());
    shell.env("DSH_DATA_DIR", dsh.path("data")).env("DSH_CONFIG", dsh.path("config.toml"));
    shell
}

async fn stdout_without_writing(dsh: &Dsh, args: &str) -> String {
    let output = unable_to_write(dsh, args).output().await.unwrap();
    assert!(output.status.success(), "dsh {args}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_failing_disk_refuses_writes_calls_no_model_and_recovers_by_itself() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "other"})).await;
    dsh.mock.script([Answer::saying(Chat, &"word ".repeat(3000)).paced(10)]);
    dsh.prompt("s", "Go on for long.").await;
    dsh.prompt("s", "And then this.").await;
    viewer.until_deltas(120).await;

    limit_files_to(&dsh, 4096);
    let end = viewer.until(|frame| frame["frame"]["type"] == "end").await;
    assert_eq!(
        (&end["frame"]["outcome"], health(&dsh).await.0),
        (&json!({"kind": "abandoned"}), 503)
    );
    let prompt = |id| ("session.prompt", json!({"sessionId": id, "content": text("Refused.")}));
    for (method, payload) in [prompt("s"), prompt("other"), ("session.create", json!({}))] {
        assert_eq!(dsh.refusal(method, payload).await, "503 storage-unavailable");
    }
    assert_eq!((dsh.mock.received().len(), dsh.metric("dsh_store_writable").await), (1, 0.0));

    limit_files_to(&dsh, INFINITY);
    assert!(viewer.event("assistant/attempt").await.to_string().contains("word "));
    assert_eq!(
        [viewer.turn_end().await, viewer.turn_end().await],
        ["interrupted", "completed"].map(|kind| json!({"kind": kind}))
    );
    assert_eq!(health(&dsh).await.0, 200);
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

#[tokio::test]
async fn a_store_that_has_filled_its_disk_takes_deletes_and_then_writes_again() {
    let dsh = Dsh::start(Chat, "").await;
    limit_files_to(&dsh, 4 << 20);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut ids = Vec::new();
    loop {
        let id = format!("s{}", ids.len());
        let noise: String = (0..40_000).map(|_| rng.alphanumeric()).collect();
        let payload = json!({"sessionId": id, "system": noise});
        match &dsh.refusal("session.create", payload).await[..] {
            "200 accepted" => ids.push(id),
            refusal => break assert_eq!(refusal, "503 storage-unavailable"),
        }
    }
    assert!(ids.len() > 20);

    let kept = ids.pop().unwrap();
    for id in ids {
        dsh.ok("session.delete", json!({"sessionId": id})).await;
    }
    eventually("recovery", async || health(&dsh).await.0 == 200).await;
    dsh.prompt(&kept, "Is there room now?").await;
    dsh.stdout(&["verify"]).await;
}

#[tokio::test]
async fn a_session_can_be_deleted_from_a_file_that_has_no_free_page_and_cannot_double() {
    let (dsh, _viewer) = start(Chat, "").await;
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: String = (0..2_000_000).map(|_| rng.alphanumeric()).collect();
    dsh.ok("session.create", json!({"sessionId": "large", "system": noise})).await;
    dsh.stdout(&["compact"]).await;
    limit_files_to(&dsh, fs::metadata(database(&dsh)).unwrap().len() * 3 / 2);

    dsh.ok("session.delete", json!({"sessionId": "large"})).await;
    eventually("recovery", async || health(&dsh).await.0 == 200).await;
    dsh.prompt("s", "Is there room now?").await;
}

#[tokio::test]
async fn a_file_too_damaged_to_write_to_is_reported_everywhere_and_compact_mends_it() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    dsh.prompt("s", "Hello.").await;
    viewer.turn_end().await;
    dsh.stop("TERM").await;
    dsh.stdout(&["compact"]).await;
    let log = dsh.stdout(&["export", "s"]).await;
    // redb's list of the pages that it has freed. Only a write reads it.
    let mut bytes = fs::read(database(&dsh)).unwrap();
    let last_page = bytes.len() - 4096;
    bytes[last_page..].fill(0);
    fs::write(database(&dsh), bytes).unwrap();

    let advises_compact = async |dsh: &Dsh| {
        let Output { code, stderr, .. } = dsh.run(&["verify"]).await;
        assert!(code == 1 && stderr.contains("`dsh compact`"), "{stderr}");
        assert!(!stderr.contains("delete"), "{stderr}");
    };
    advises_compact(&dsh).await;
    dsh.serve().await;
    advises_compact(&dsh).await;
    let (status, report) = health(&dsh).await;
    assert!(status == 503 && report.contains("`dsh compact`"), "{report}");
    eventually("a line in the log", async || dsh.log().contains("`dsh compact`")).await;
    assert_eq!(dsh.refusal("session.create", json!({})).await, "503 storage-unavailable");

    dsh.stdout(&["compact"]).await;
    assert_eq!(health(&dsh).await.0, 200);
    assert_eq!(dsh.stdout(&["export", "s"]).await, log);
    dsh.prompt("s", "Better?").await;
    dsh.stdout(&["verify"]).await;
}

#[tokio::test]
async fn a_killed_servers_store_is_read_untouched_where_nothing_can_be_written() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::saying(Chat, &"word ".repeat(3000)).paced(10)]);
    dsh.prompt("s", "Go on for long.").await;
    viewer.until_deltas(5).await;
    dsh.stop("KILL").await;
    let before = fs::read(database(&dsh)).unwrap();

    assert!(stdout_without_writing(&dsh, "list").await.contains("Go on for long."));
    assert!(stdout_without_writing(&dsh, "show s").await.contains("Go on for long."));
    let log = stdout_without_writing(&dsh, "export s").await;
    assert!(log.contains("step/start") && !log.contains("interrupted"), "{log}");
    stdout_without_writing(&dsh, "verify").await;
    assert!(fs::read(database(&dsh)).unwrap() == before);
}

#[tokio::test]
async fn a_store_removed_under_a_server_accepts_no_prompt_and_can_still_be_exported() {
    let (dsh, _viewer) = start(Chat, "").await;
    fs::remove_file(database(&dsh)).unwrap();

    eventually("a failing health check", async || health(&dsh).await.0 == 503).await;
    assert!(health(&dsh).await.1.contains("removed or replaced"));
    assert_eq!(
        dsh.refusal("session.prompt", json!({"sessionId": "s", "content": text("Lost.")})).await,
        "503 storage-unavailable"
    );
    assert!(dsh.mock.received().is_empty());
    assert!(dsh.stdout(&["export", "s"]).await.contains(r#""id":"s""#));
}
