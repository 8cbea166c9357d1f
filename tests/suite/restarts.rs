//! Turns that a stop or a crash meets.

use serde_json::{Value, json};

use crate::mcp::scripted;
use crate::support::*;

async fn ending(dsh: &Dsh) -> Value {
    let mut viewer = dsh.follow("s").await;
    match of_type(&viewer.events, "turn/end").pop() {
        Some(end) => end["reason"]["kind"].clone(),
        None => viewer.turn_end().await["kind"].take(),
    }
}

async fn stalled(config: &str, stalls: usize) -> Dsh {
    let (dsh, mut viewer) = start(Chat, config).await;
    dsh.mock.script(vec![Answer::stalling(Chat, "Half"); stalls]);
    dsh.prompt("s", "Hello.").await;
    viewer.until_deltas(1).await;
    dsh
}

async fn start_draining(dsh: &Dsh) {
    Dsh::signal(dsh.pid(), "TERM").await;
    eventually("the drain", async || dsh.get("/healthz").send().await.unwrap().status() == 503)
        .await;
}

#[tokio::test]
async fn sigterm_lets_an_answer_finish_and_leaves_its_tools_and_next_step_to_the_next_process() {
    let (mut dsh, mut viewer) = start(Chat, &scripted("ON_CALL = 'echo >> calls'")).await;
    let answer = Answer::new(Chat).text(["On it."]).call("c", "mcp__sh__run", "{}").finish();
    let (answer, gate) = answer.held_at(2);
    dsh.mock.script([answer]);
    dsh.prompt("s", "Run it.").await;
    viewer.until_deltas(1).await;
    start_draining(&dsh).await;
    let prompt = json!({"sessionId": "s", "content": text("More.")});
    assert_eq!(dsh.refusal("session.prompt", prompt).await, "503 shutting-down");
    gate.notify_one();
    viewer.event("tool/call").await;
    assert_eq!(dsh.exited().await, Some(0));
    assert!(!dsh.path("calls").exists() && dsh.mock.received().len() == 1);

    dsh.serve().await;
    assert_eq!(ending(&dsh).await, "completed");
    assert_eq!(std::fs::read(dsh.path("calls")).unwrap(), b"\n");
    assert!(of_type(&dsh.events("s").await, "assistant/attempt").is_empty());
}

#[tokio::test]
async fn a_cut_step_is_tried_again_once_in_the_same_turn() {
    for signal in ["TERM", "KILL"] {
        for (cuts, expected) in [(1, "completed"), (2, "interrupted")] {
            let mut dsh = stalled("timeouts.drain = 0.1", cuts).await;
            for cut in 1..=cuts {
                eventually("the request", async || dsh.mock.received().len() == cut).await;
                dsh.stop(signal).await;
                // No such command may end the turn.
                dsh.stdout(&["list"]).await;
                dsh.stdout(&["compact"]).await;
                dsh.stdout(&["rename", "s", "Renamed"]).await;
                dsh.serve().await;
            }
            assert_eq!(ending(&dsh).await, expected, "{signal}");
            let events = dsh.events("s").await;
            assert_eq!((of_type(&events, "step/start").len(), dsh.mock.received().len()), (1, 2));
            assert!(!of_type(&events, "assistant/attempt").is_empty());
            assert_eq!(said(&dsh.mock.last_body()), "user: Hello.");
        }
    }
}

#[tokio::test]
async fn ctrl_c_a_second_signal_and_a_restore_lead_to_no_later_call() {
    for is_second in [false, true] {
        let mut dsh = stalled("", 1).await;
        dsh.prompt("s", "Queued.").await;
        let restored = Dsh::start(Chat, "").await;
        restored
            .run_with_input(&["import", "-"], dsh.stdout(&["export", "--all"]).await.as_bytes())
            .await;
        if is_second {
            start_draining(&dsh).await;
        }
        assert_eq!(dsh.stop(if is_second { "TERM" } else { "INT" }).await, Some(0));
        for mut dsh in [dsh, restored] {
            dsh.restart().await;
            let (calls, row) =
                (dsh.mock.received().len(), dsh.ok("session.get", json!({"sessionId": "s"})).await);
            assert!(row["running"] == false && calls <= 1);
            assert!(of_type(&dsh.events("s").await, "assistant/message").is_empty());

            let prompt = json!({"sessionId": "s", "content": text("Go on."), "wait": true});
            dsh.ok("session.prompt", prompt).await;
            let sent = said(&dsh.mock.last_body());
            assert!(sent.contains("Queued.") && sent.ends_with("Go on."), "{sent}");
        }
    }
}

#[tokio::test]
async fn waiting_calls_outlast_restarts_and_one_that_may_have_run_is_not_run_again() {
    let config = scripted("ON_CALL = 'echo >> calls; [ -e quick ] || sleep 100'")
        .replace("allow = ['*']", "");
    let (mut dsh, _) = start(Chat, &config).await;
    let calls =
        [("own", "ls", "{}"), ("ran", "mcp__sh__run", "{}"), ("held", "mcp__sh__run", "{}")];
    dsh.mock.script([Answer::calling(Chat, &calls)]);
    dsh.ask("s", "Go.").await;
    let approval = |call| json!({"sessionId": "s", "callId": call, "approved": true});
    dsh.ok("session.approve", approval("ran")).await;
    eventually("the call", async || dsh.path("calls").exists()).await;
    std::fs::write(dsh.path("quick"), "").unwrap();
    let waiting = dsh.ok("session.pending", json!({"sessionId": "s"})).await;
    for signal in ["KILL", "TERM", "KILL"] {
        dsh.stop(signal).await;
        dsh.serve().await;
        assert_eq!(dsh.ok("session.pending", json!({"sessionId": "s"})).await, waiting);
    }
    dsh.ok("session.approve", approval("held")).await;
    dsh.ok(
        "session.toolResult",
        json!({"sessionId": "s", "callId": "own", "content": text("a.txt")}),
    )
    .await;
    assert_eq!(ending(&dsh).await, "completed");
    assert_eq!(std::fs::read(dsh.path("calls")).unwrap(), b"\n\n");
    let sent = said(&dsh.mock.last_body());
    assert!(
        sent.contains("tool: a.txt | tool: This call was cut off") && sent.ends_with("tool: ran"),
        "{sent}"
    );
}

#[tokio::test]
async fn an_approved_call_waits_for_a_server_that_is_slow_to_come_back() {
    let config = scripted("ON_START = '[ -e started ] && sleep 6; touch started'")
        + "[mcp.hung]\ncommand = 'sleep'\nargs = ['100']";
    let (mut dsh, _) = start(Chat, &config.replace("allow = ['*']", "")).await;
    dsh.mock.script([Answer::calling(Chat, &[("held", "mcp__sh__run", "{}")])]);
    dsh.ask("s", "Go.").await;
    dsh.stop("TERM").await;
    dsh.serve().await;
    dsh.ok("session.approve", json!({"sessionId": "s", "callId": "held", "approved": true})).await;
    assert_eq!(ending(&dsh).await, "completed");
    assert!(said(&dsh.mock.last_body()).ends_with("tool: ran"));
}
