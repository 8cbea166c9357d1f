//! Conversations that outlive the model's window.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

/// In bytes of the request's messages.
const WINDOW: usize = 8000;

/// What a model with a small window has been asked.
#[derive(Default)]
pub struct Asked {
    pub refusals: usize,
    pub summaries: usize,
    pub last: String,
}

fn full() -> Reply {
    Reply::raw(400, r#"{"error":{"code":"context_length_exceeded"}}"#)
}

fn is_for_summary(body: &Value) -> bool {
    body.to_string().contains("<conversation>")
}

/// Its summaries keep the word `zebra`, and it answers `Call.` with a call.
pub fn small_model(dsh: &Dsh) -> Arc<Mutex<Asked>> {
    let asked = Arc::<Mutex<Asked>>::default();
    let noted = asked.clone();
    dsh.mock.improvise(move |protocol, body| {
        let (mut asked, sent) = (noted.lock(), body["messages"].to_string());
        crate::history::check(protocol, body);
        if sent.len() > WINDOW {
            asked.refusals += 1;
            return full();
        }
        if is_for_summary(body) {
            asked.summaries += 1;
            return Answer::saying(
                protocol,
                if sent.contains("zebra") { "Notes: zebra." } else { "Notes." },
            );
        }
        asked.last = sent;
        if asked.last.ends_with(r#""Call."}]"#) {
            return Answer::calling(protocol, &[("", "ls", "{}")]);
        }
        Answer::saying(protocol, "Fine.")
    });
    asked
}

async fn with_context(context: Value) -> (Dsh, Arc<Mutex<Asked>>) {
    let (dsh, _) = start(Chat, "").await;
    dsh.ok("session.configure", json!({"sessionId": "s", "context": context})).await;
    let asked = small_model(&dsh);
    assert_eq!(dsh.ask("s", "Remember the zebra.").await["text"], "Fine.");
    (dsh, asked)
}

async fn call_with_result(dsh: &Dsh, result: &str) -> Value {
    let call = dsh.ask("s", "Call.").await["calls"][0]["callId"].take();
    dsh.ok(
        "session.toolResult",
        json!({"sessionId": "s", "callId": call, "content": text(result), "wait": true}),
    )
    .await
}

#[tokio::test]
async fn a_conversation_goes_on_for_many_windows_by_each_rule() {
    for (context, is_refused, remembers) in [
        (json!({}), true, true),
        (json!({"windowTokens": WINDOW / 5}), false, true),
        (json!({"overflow": "drop-oldest"}), true, false),
    ] {
        let (dsh, asked) = with_context(context.clone()).await;
        for n in 0..20 {
            assert_eq!(
                dsh.ask("s", &format!("{n} {}", "word ".repeat(150))).await["text"],
                "Fine."
            );
            assert_eq!(call_with_result(&dsh, &"file ".repeat(150)).await["text"], "Fine.");
        }
        let Asked { refusals, summaries, last } = std::mem::take(&mut *asked.lock());
        assert_eq!(
            (refusals > 0, last.contains("zebra"), summaries > 0),
            (is_refused, remembers, remembers),
            "{context}"
        );
        assert!(
            refusals <= 10 && summaries <= 20 && last.contains("19 word"),
            "{refusals}, {summaries}"
        );
        let billed = dsh.ok("usage.list", json!({})).await["items"][0]["attempts"].take();
        assert_eq!(billed, 61 + refusals + summaries);

        assert!(dsh.stdout(&["show", "s"]).await.contains("Remember the zebra."));
        let first = &seqs_of(&dsh.events("s").await, "user/message")[0];
        assert_eq!(
            dsh.refusal("session.retry", json!({"sessionId": "s", "seq": first})).await,
            "409 session-needs-fork"
        );
    }
}

#[tokio::test]
async fn what_is_too_long_to_summarise_at_once_takes_a_bounded_number_of_calls() {
    let (dsh, asked) = with_context(json!({})).await;
    assert_eq!(call_with_result(&dsh, &"file ".repeat(50_000)).await["text"], "Fine.");
    assert!(["zebra", "Call."].iter().all(|kept| asked.lock().last.contains(kept)));

    // No summary can stand in for the prompt that is to be answered, but it fails only its own turn.
    let end = dsh.ask("s", &"word ".repeat(20_000)).await;
    assert_eq!(end["reason"]["error"]["code"], "CONTEXT_WINDOW_EXCEEDED");
    assert_eq!(of_type(&dsh.events("s").await, "compaction/summary").len(), 1);
    assert_eq!(dsh.ask("s", "Hello.").await["text"], "Fine.");

    let seed = |n: usize| json!({"role": (["user", "assistant"][n % 2]), "content": format!("{n} zebra ").repeat(40)});
    dsh.ok(
        "session.create",
        json!({"sessionId": "long", "messages": (0..2000).map(seed).collect::<Value>()}),
    )
    .await;
    *asked.lock() = Asked::default();
    assert_eq!(dsh.ask("long", "Hello.").await["text"], "Fine.");
    let asked = asked.lock();
    assert!(
        asked.refusals + asked.summaries <= 28 && asked.last.contains("Notes: zebra."),
        "{}",
        asked.last
    );
}

#[tokio::test]
async fn a_summary_can_be_asked_for_or_forbidden() {
    let (dsh, asked) = with_context(json!({"overflow": "fail"})).await;
    let long = "word ".repeat(1000);
    assert_eq!(dsh.ask("s", &long).await["text"], "Fine.");
    assert_eq!(dsh.ask("s", &long).await["reason"]["error"]["code"], "CONTEXT_WINDOW_EXCEEDED");
    dsh.ok("session.summarise", json!({"sessionId": "s"})).await;
    assert_eq!(
        dsh.ok("session.retry", json!({"sessionId": "s", "wait": true})).await["text"],
        "Fine."
    );
    assert!(asked.lock().last.contains("Notes: zebra."));
}

#[tokio::test]
async fn a_summary_that_fails_is_retried_and_one_that_is_refused_does_not_stop_the_session() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", "First.").await;
    dsh.mock.script([
        full(),
        Reply::raw(503, "").header("retry-after", "0"),
        full(),
        Answer::saying(Chat, "Notes."),
    ]);
    dsh.ask("s", "Second.").await;
    assert!(said(&dsh.mock.last_body()).ends_with("Notes. | user: Second."));
    dsh.mock.script([full(), Reply::raw(400, r#"{"error":{"code":"content_filter"}}"#)]);
    assert_eq!(dsh.ask("s", "Third.").await["text"], "Fine.");
    assert_eq!(of_type(&dsh.events("s").await, "request/notice")[0]["code"], "LEFT_OUT");
}

#[tokio::test]
async fn a_turn_that_drops_its_own_steps_keeps_its_prompt_and_knows_what_it_called() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ok("session.configure", json!({"sessionId": "s", "context": {"overflow": "drop-oldest"}}))
        .await;
    for _ in 0..2 {
        dsh.mock.script([Answer::calling(Chat, &[("", "ls", "{}")]), full()]);
    }
    let mut waiting = dsh.ask("s", "Call.").await;
    dsh.ok(
        "session.prompt",
        json!({"sessionId": "s", "content": text("Briefly."), "mode": "steer"}),
    )
    .await;
    for _ in 0..2 {
        let (call, content) = (&waiting["calls"][0]["callId"], text(&"file ".repeat(5000)));
        let result = json!({"sessionId": "s", "callId": call, "content": content, "wait": true});
        waiting = dsh.ok("session.toolResult", result).await;
    }
    let last = said(&dsh.mock.last_body());
    assert!(
        last.contains("called ls with {}. It gave:\nfile") && last.ends_with("Call.\n\nBriefly."),
        "{last}"
    );
}

#[tokio::test]
async fn a_history_is_not_dropped_for_a_failure_that_it_did_not_cause() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", &"word ".repeat(1000)).await;
    let settings = json!({"sessionId": "s", "context": {"windowTokens": 1500}, "maxTokens": 1500, "extraBody": {"parallel_tool_calls": false}});
    dsh.ok("session.configure", settings).await;
    dsh.mock.script([Reply::raw(400, "not a valid model ID"), Reply::raw(401, "No.")]);
    dsh.ask("s", "Second.").await;
    assert!(said(&dsh.mock.last_body()).starts_with("user: word"));

    dsh.mock.script([Reply::raw(400, "use max_completion_tokens"), Answer::saying(Chat, "")]);
    dsh.ask("s", "Third.").await;
    assert!(said(&dsh.mock.last_body()).contains("conversation.\n\nFine."));
    for request in &dsh.mock.received()[1..] {
        assert_eq!(
            request.body.get("parallel_tool_calls").is_none(),
            is_for_summary(&request.body)
        );
    }
}

#[tokio::test]
async fn a_step_that_a_summary_has_replaced_cannot_be_tried_again() {
    let (dsh, _) = with_context(json!({})).await;
    dsh.ok("session.summarise", json!({"sessionId": "s"})).await;
    assert_eq!(
        dsh.refusal("session.retry", json!({"sessionId": "s"})).await,
        "409 session-needs-fork"
    );
}

#[tokio::test]
async fn a_prompt_that_is_too_long_by_itself_costs_no_history() {
    let (dsh, asked) = with_context(json!({"windowTokens": 2000, "overflow": "drop-oldest"})).await;
    dsh.ask("s", &"word ".repeat(300)).await;
    assert_eq!(dsh.ask("s", &"word ".repeat(5000)).await["reason"]["kind"], "error");
    let seq = seqs_of(&dsh.events("s").await, "user/message").pop();
    let edit = json!({"sessionId": "s", "seq": seq, "content": text("Short."), "wait": true});
    dsh.ok("session.retry", edit).await;
    assert!(asked.lock().last.contains("Remember the zebra."));
}
