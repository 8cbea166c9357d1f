//! DeepSeek Harness itself as the judge of what we write. `DSH_TEST_PYTHON` has it installed.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::*;

/// Has upstream resume a session in `home` and take one turn, and returns what it sent the model.
async fn resume(dsh: &Dsh, home: &Path, id: &str) -> String {
    let mut command = tokio::process::Command::new(provided("DSH_TEST_PYTHON"));
    command
        .arg(in_repository("tests/tools/resume_upstream.py"))
        .arg(home)
        .args([id, &dsh.mock.url]);
    let output = command
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap())
        .env("HOME", dsh.path(""))
        .output()
        .await
        .unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "Fine.\n",
        "{id}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    dsh.mock.last_body()["messages"].to_string()
}

/// The profile that upstream resumes with reads plain logs, so the home starts with one.
fn plain_home(dsh: &Dsh, name: &str) -> std::path::PathBuf {
    let home = dsh.path(name);
    fs::create_dir_all(home.join("sessions/_no-cwd/first")).unwrap();
    fs::write(
        home.join("sessions/_no-cwd/first/session.v4.jsonl"),
        format!("{}\n", dsh::storage::log::Header::new("first", 0).line()),
    )
    .unwrap();
    home
}

#[tokio::test]
#[ignore = "needs upstream"]
async fn upstream_resumes_what_the_proxy_recorded() {
    use crate::proxy::{exchange, history, proxied, sessions};
    let dsh = Dsh::start(Messages, "").await;
    dsh.mock.script([Reply::raw(500, "Down.")]);
    let first = ["<some-context>Here.</some-context>", "Seen elsewhere.", "One."];
    for said in [&first[..], &first, &[&first[..], &["Fine.", "Two."]].concat()] {
        exchange(proxied(&dsh, &history(said)).header("x-dsh-session", "s")).await;
    }
    assert_eq!(sessions(&dsh).await.len(), 1);
    let home = plain_home(&dsh, "home");
    dsh.stdout(&["export", "s", "-o", home.to_str().unwrap()]).await;
    let sent = resume(&dsh, &home, "s").await;
    assert!(first.iter().chain(&["Two."]).all(|said| sent.contains(said)), "{sent}");
}

#[tokio::test]
#[ignore = "needs upstream, npm ci and Chromium"]
async fn upstream_resumes_a_log_that_the_page_exported() {
    let (dsh, _) = start(Messages, "").await;
    dsh.mock.script(["Taken back.", "Regenerated."].map(|text| Answer::saying(Messages, text)));
    dsh.ask("s", "你好").await;
    let home = plain_home(&dsh, "home");
    let mut browser = tokio::process::Command::new("node");
    browser.arg(in_repository("tests/browser/export.js"));
    browser.arg(format!("{}/?token={TOKEN}#session=s", dsh.url));
    browser.arg(home.join("sessions/_no-cwd/s/session.v4.jsonl"));
    assert!(browser.status().await.unwrap().success());
    let sent = resume(&dsh, &home, "s").await;
    assert!(
        sent.contains("你好") && sent.contains("Regenerated.") && !sent.contains("Taken back."),
        "{sent}"
    );
}

/// Session `s`, with a tool call, a notice, a retry, a cancel, changed settings and two crash repairs.
async fn eventful_session() -> Dsh {
    let (mut dsh, mut viewer) = start(Messages, "").await;
    dsh.mock.script([
        Answer::new(Messages)
            .reasoning(["Look first."])
            .call("c1", "ls", "{}")
            .call("c2", "missing", "{}")
            .finish(),
        Reply::raw(400, "This image is not taken."),
        Reply::raw(529, "").header("retry-after-ms", "5"),
        Answer::saying(Messages, "After a retry."),
        Answer::stalling(Messages, "Until cancelled"),
        Answer::calling(Messages, &[("c3", "ls", "{}")]),
        Answer::saying(Messages, &"lost ".repeat(999)).paced(10),
    ]);
    let image = json!({"type": "image", "mediaType": "image/png", "data": PIXEL});
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image, text("Use a tool.")[0]], "clientTimeZone": "Europe/Paris"})).await;
    viewer.event("tool/result").await;
    dsh.ok(
        "session.toolResult",
        json!({"sessionId": "s", "callId": "c1", "content": text("a.txt")}),
    )
    .await;
    viewer.turn_end().await;
    dsh.ok(
        "session.configure",
        json!({"sessionId": "s", "system": "Be brief.", "temperature": 0.5}),
    )
    .await;
    dsh.ok("session.rename", json!({"sessionId": "s", "title": "Eventful"})).await;
    dsh.prompt("s", "Be cancelled.").await;
    viewer.until_deltas(2).await;
    dsh.ok("session.cancel", json!({"sessionId": "s"})).await;
    dsh.prompt("s", "Crash in a tool.").await;
    viewer.event("tool/call").await;
    dsh.stop("KILL").await;
    dsh.serve().await;
    dsh.ok("session.cancel", json!({"sessionId": "s"})).await;
    let mut viewer = dsh.follow("s").await;
    dsh.prompt("s", "Crash in an answer.").await;
    viewer.until_deltas(100).await;
    dsh.stop("INT").await;
    dsh
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs DSH_TEST_PYTHON"]
async fn upstream_resumes_our_sessions_twice_and_we_import_what_it_added() {
    let mut dsh = eventful_session().await;
    // No turn uses this, so the export puts a file of ours beside the log.
    dsh.serve().await;
    dsh.ok("session.configure", json!({"sessionId": "s", "temperature": 1.5})).await;
    dsh.stop("TERM").await;
    let call_seq = dsh
        .events("s")
        .await
        .iter()
        .position(|event| event["type"] == "assistant/message")
        .unwrap();
    let fork =
        dsh.stdout(&["fork", "s", "--at-seq", &call_seq.to_string()]).await.trim().to_owned();
    let home = plain_home(&dsh, "home");
    dsh.stdout(&["export", "--all", "-o", "home"]).await;
    assert!(home.join("sessions/_no-cwd/s/extras.ndjson").exists());
    for (id, heard) in [
        ("s", &["a.txt", "After a retry.", "Until cancelled", "Crash in an answer."][..]),
        (&fork, &["Use a tool.", "c2"]),
    ] {
        for round in 0..2 {
            let history = resume(&dsh, &home, id).await;
            assert!(
                heard.iter().all(|text| history.contains(text)) && !history.contains("lost"),
                "{history}"
            );
            assert_eq!(history.matches("Fine.").count(), round);
        }
    }
    let report = dsh.stdout(&["import", "home"]).await;
    assert_eq!(report.matches("extended").count(), 2, "{report}");
    assert!(dsh.stdout(&["export", "s"]).await.starts_with(
        &fs::read_to_string(home.join("sessions/_no-cwd/s/session.v4.jsonl")).unwrap()
    ));
    assert_eq!(
        dsh.stdout(&[&["chat", "--session", "s", "Back again."][..], &dsh.model_args()].concat())
            .await,
        "Fine.\n"
    );
    crate::history::check(Messages, &dsh.mock.last_body());

    let home = plain_home(&dsh, "again");
    dsh.stdout(&["export", "s", "-o", "again"]).await;
    assert!(resume(&dsh, &home, "s").await.contains("Back again."));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs DSH_TEST_PYTHON"]
async fn upstream_derives_our_history_from_retries_summaries_fallbacks_and_restarts() {
    let mut dsh = Dsh::start(
        Messages,
        "providers.other = { base_url = 'MOCK', protocol = 'messages', models = ['o'] }",
    )
    .await;
    let create = json!({
        "sessionId": "s", "user": "a", "title": "T", "fallbacks": [{"provider": "other"}],
        "tools": [{"name": "ls", "strict": true}],
        "messages": [{"role": "user", "content": "gone 1"}, {"role": "assistant", "content": "gone 2"}],
    });
    dsh.ok("session.create", create).await;
    let say = |text| Answer::saying(Messages, text);
    let busy = || Reply::raw(529, "").header("retry-after", "0");
    let retry = async |dsh: &Dsh, mut payload: serde_json::Value| {
        (payload["sessionId"], payload["wait"]) = ("s".into(), true.into());
        assert_eq!(dsh.ok("session.retry", payload).await["reason"]["kind"], "completed");
    };
    dsh.mock.script([
        say("gone 4"),
        say("gone 5"),
        Reply::raw(400, "prompt is too long"),
        say("kept 1"),
        say("gone 6"),
    ]);
    dsh.ask("s", "gone 3").await;
    dsh.ok("session.summarise", json!({"sessionId": "s"})).await;
    dsh.ask("s", &"gone 7 ".repeat(99)).await;
    let prompt = seqs_of(&dsh.events("s").await, "user/message").into_iter().nth_back(1);
    dsh.mock.script([say("gone 8"), Reply::raw(401, ""), Reply::raw(401, ""), say("kept 3")]);
    let file = json!({"type": "file", "mediaType": "text/plain", "name": "a.txt", "data": "YQ=="});
    retry(&dsh, json!({"seq": prompt, "content": [text("kept 2")[0], file]})).await;
    dsh.ok("session.retry", json!({"sessionId": "s", "wait": true})).await;
    retry(&dsh, json!({})).await;
    dsh.mock.script([
        busy(),
        busy(),
        Answer::stalling(Messages, "gone 9"),
        busy(),
        busy(),
        say("kept 5"),
    ]);
    let mut viewer = dsh.follow("s").await;
    dsh.prompt("s", "kept 4").await;
    viewer.event("llm/retry-started").await;
    viewer.until_deltas(1).await;
    dsh.restart().await;
    let ended = async || dsh.ok("session.get", json!({"sessionId": "s"})).await["running"] == false;
    eventually("the turn's end", ended).await;

    let home = plain_home(&dsh, "home");
    dsh.stdout(&["export", "--all", "-o", "home"]).await;
    for _ in 0..2 {
        let history = resume(&dsh, &home, "s").await;
        let kept: Vec<_> =
            history.match_indices("kept ").map(|(at, _)| &history[at + 5..][..1]).collect();
        assert!(kept.concat() == "12345" && !history.contains("gone"), "{history}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs DSH_TEST_PYTHON and DSH_TEST_DATA"]
async fn upstream_resumes_salvaged_logs_and_forks_of_older_formats() {
    let (source, dsh) = (eventful_session().await, Dsh::new(Messages, "").await);
    let log = source.stdout(&["export", "s"]).await;
    let mut ids = Vec::new();
    for (n, lost) in [
        "turn/start",
        "system/message",
        "assistant/message",
        "tool/call",
        "tool/result",
        "llm/retry",
        "turn/end",
    ]
    .iter()
    .enumerate()
    {
        let damaged = log.replacen(&format!(r#"{{"type":"{lost}""#), "oops", 1).replacen(
            r#""id":"s""#,
            &format!(r#""id":"lost{n}""#),
            1,
        );
        assert_eq!(
            dsh.run_with_input(&["import", "--salvage", "-"], damaged.as_bytes()).await.code,
            0
        );
        ids.push(format!("lost{n}"));
    }
    for old in [
        "v0/sdk/sessions/--srv-demo--/tools/session.jsonl.zstd",
        "v3/sdk/sessions/--srv-demo--/killed/session.v3.jsonl.zstd",
    ] {
        let text = zstd::decode_all(
            fs::File::open(provided("DSH_TEST_DATA").join("logs").join(old)).unwrap(),
        )
        .unwrap();
        // Upstream wants the working directory to exist.
        let text = String::from_utf8(text).unwrap().replacen(r#""cwd":"/srv/demo","#, "", 1);
        dsh.run_with_input(&["import", "-"], text.as_bytes()).await;
        ids.push(dsh.stdout(&["fork", old.split('/').nth(4).unwrap()]).await.trim().to_owned());
    }
    let home = plain_home(&dsh, "home");
    for id in ids {
        dsh.stdout(&["export", &id, "-o", "home"]).await;
        assert!(resume(&dsh, &home, &id).await.contains("assistant"));
    }
}
