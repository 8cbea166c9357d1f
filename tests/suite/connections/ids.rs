//! The start of an id, given to a command that changes a session.

use serde_json::json;

use super::terminal::Terminal;
use crate::support::*;

async fn with_sessions(ids: &[&str]) -> Dsh {
    let dsh = Dsh::start(Chat, "").await;
    for id in ids {
        dsh.ok("session.create", json!({"sessionId": id})).await;
    }
    dsh
}

#[tokio::test]
async fn a_script_that_names_a_deleted_session_leaves_its_namesake_alone() {
    let dsh = with_sessions(&["ticket-1", "ticket-12"]).await;
    dsh.stdout(&["delete", "-y", "ticket-1"]).await;
    let before = dsh.stdout(&["export", "ticket-1"]).await;
    for args in [
        &["delete", "-y", "ticket-1"][..],
        &["delete", "ticket-12", "ticket-1"],
        &["rename", "ticket-1", "Title"],
        &["chat", "--session", "ticket-1", "Hello."],
    ] {
        let output = dsh.run_with_input(args, b"y\n").await;
        assert_eq!(output.code, 1, "{args:?}");
        assert!(output.stderr.contains(r#""ticket-12""#), "{args:?}: {}", output.stderr);
    }
    for args in ["delete -y ticket-1", "delete ticket-1 2>/dev/null"] {
        assert_eq!(Terminal::run(&dsh, args).finish().await.0, 1, "{args}");
    }
    assert_eq!(dsh.stdout(&["export", "ticket-12"]).await, before);
}

#[tokio::test]
async fn a_terminal_shows_the_whole_id_and_asks() {
    let dsh = with_sessions(&["ticket-12"]).await;
    for args in ["rename tick Title", "chat --session tick Hello.", "delete tick"] {
        for (answer, expected_code) in [("n", 1), ("y", 0)] {
            let before = dsh.stdout(&["export", "--all"]).await;
            let mut terminal = Terminal::run(&dsh, args);
            terminal.answer(answer).await;
            let (code, screen) = terminal.finish().await;
            assert!(code == expected_code && screen.starts_with("ticket-12"), "{args}: {screen}");
            assert_eq!(dsh.stdout(&["export", "--all"]).await != before, answer == "y", "{args}");
        }
    }
}
