//! Choosing sessions, to list them or to delete them.

use serde_json::{Value, json};

use crate::proxy::{exchange, history, proxied, sessions};
use crate::support::*;

/// A log of DeepSeek Harness with no events.
fn log(id: &str, time: i64, more: Value) -> String {
    let mut header = json!({"type": "session", "version": 4, "id": id, "createdAt": time});
    header.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    format!("{header}\n")
}

async fn with_family() -> Dsh {
    let dsh = Dsh::start(Chat, "").await;
    let logs = [
        log("root", 1000, json!({"cwd": "/a"})),
        log("other", 2000, json!({"cwd": "/a/b"})),
        log("agent", 3000, json!({"cwd": "/a", "parentSession": "root", "origin": "subagent"})),
        log("branch", 4000, json!({"parentSession": "agent"})),
    ];
    dsh.run_with_input(&["import", "-"], logs.concat().as_bytes()).await;
    dsh.ok("session.create", json!({"sessionId": "own", "user": "u", "model": "big"})).await;
    dsh.ask("own", "Hello.").await;
    dsh
}

async fn listed(dsh: &Dsh, options: &str) -> String {
    let args = Vec::from_iter(["list"].into_iter().chain(options.split_whitespace()));
    let id = |line: &str| line.split_whitespace().next().unwrap().to_owned();
    dsh.stdout(&args).await.lines().map(id).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn each_filter_chooses_its_sessions_and_an_empty_one_is_refused() {
    let dsh = with_family().await;
    for (options, expected) in [
        ("--user u", "own"),
        ("--project /a/", "agent root"),
        ("--model big --since 1h", "own"),
        ("--model m", ""),
        ("--since 1970-01-01T00:00:02Z --before 1970-01-01T00:00:04Z", "agent other"),
        ("--kind subagent", "agent"),
        ("--kind fork", "branch"),
        ("--parent root", "agent"),
        ("--tree", "own root agent branch other"),
    ] {
        assert_eq!(listed(&dsh, options).await, expected, "{options}");
    }
    assert!(dsh.stdout(&["list", "--tree"]).await.contains("\n    branch "));
    for option in ["--user", "--project", "--model", "--since", "--kind", "--parent"] {
        assert_ne!(dsh.run(&["delete", "--yes", option, ""]).await.code, 0, "{option}");
    }
    for name in ["user", "cwd", "model", "parentSessionId", "kind", "unknown"] {
        assert_eq!(dsh.refusal("session.list", json!({name: ""})).await, "400 bad-request");
    }
    exchange(proxied(&dsh, &history(&["Hi."]))).await;
    assert_eq!(sessions(&dsh).await.pop().unwrap()["kind"], "recorded");
}

#[tokio::test]
async fn a_header_whose_tools_cannot_be_read_still_names_its_model() {
    let (dsh, header) = (
        Dsh::new(Chat, "").await,
        json!({"config": {"provider": "p", "model": "big"}, "tools": "left out"}),
    );
    let event = json!({"type": "request/header", "seq": 0, "time": 1, "data": {"header": header, "reason": "initial"}});
    dsh.run_with_input(&["import", "-"], format!("{}{event}\n", log("s", 1, json!({}))).as_bytes())
        .await;
    assert_eq!(listed(&dsh, "--model big").await, "s");
}

#[tokio::test]
async fn a_forks_title_says_so_until_it_gets_its_own_also_after_a_restore() {
    let (dsh, restored) = (with_family().await, Dsh::start(Chat, "").await);
    let first = dsh.stdout(&["fork", "own"]).await;
    let second = dsh.stdout(&["fork", first.trim()]).await;
    dsh.stdout(&["rename", first.trim(), "Mine"]).await;
    restored
        .run_with_input(&["import", "-"], dsh.stdout(&["export", "--all"]).await.as_bytes())
        .await;
    for dsh in [dsh, restored] {
        for (id, title) in [(&first, "Mine"), (&second, "Hello. (fork)")] {
            let row = dsh.ok("session.get", json!({"sessionId": id.trim()})).await;
            assert_eq!(
                json!([row["title"], row["kind"], row["models"]]),
                json!([title, "fork", ["big"]])
            );
        }
    }
}

#[tokio::test]
async fn deleting_by_a_filter_needs_consent_and_can_take_the_descendants() {
    let dsh = with_family().await;
    let refused = dsh.run(&["delete", "--project", "/a"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("2 sessions"), "{}", refused.stderr);
    let planned = dsh.stdout(&["delete", "--project", "/a", "--descendants", "--dry-run"]).await;
    assert_eq!((planned.lines().count(), sessions(&dsh).await.len()), (3, 5));
    dsh.stdout(&["delete", "--project", "/a/b", "--yes"]).await;
    dsh.ok("session.delete", json!({"sessionId": "root", "descendants": true})).await;
    assert_eq!(listed(&dsh, "").await, "own");
}
