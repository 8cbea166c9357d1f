use serde_json::{Value, json};

use crate::support::*;

fn result(call_id: &str, said: &str) -> Value {
    json!({"sessionId": "s", "callId": call_id, "content": text(said)})
}

#[tokio::test]
async fn parallel_calls_wait_for_their_results_and_a_reconnecting_viewer_sees_which() {
    for protocol in [Messages, Chat, Responses] {
        let (dsh, mut viewer) = start(protocol, "").await;
        dsh.mock
            .script([Answer::calling(protocol, &[("a", "ls", r#"{"dir":1}"#), ("b", "ls", "")])]);
        dsh.prompt("s", "List both.").await;
        viewer.until(|frame| frame["type"] == "session/waiting").await;
        dsh.ok("session.toolResult", result("b", "second")).await;
        assert_eq!(
            dsh.refusal("session.toolResult", result("b", "again")).await,
            "409 call-not-waiting"
        );
        assert_eq!(
            dsh.refusal(
                "session.approve",
                json!({"sessionId": "s", "callId": "a", "approved": true})
            )
            .await,
            "409 call-not-waiting"
        );

        let expected =
            json!([{"callId": "a", "name": "ls", "arguments": r#"{"dir":1}"#, "needs": "result"}]);
        assert_eq!(dsh.follow_with(json!({"sessionId": "s"})).await.waiting["calls"], expected);
        dsh.ok("session.toolResult", result("a", "first")).await;
        assert_eq!(viewer.turn_end().await["kind"], "completed");
        let sent = dsh.mock.last_body().to_string();
        assert!(sent.find("first").unwrap() < sent.find("second").unwrap());
    }
}

#[tokio::test]
async fn each_way_for_a_call_to_go_wrong_ends_in_a_result_that_explains_itself() {
    let (dsh, mut viewer) = start(Messages, "timeouts.client = 1").await;
    let calls = [
        ("unknown", "rm", "{}"),
        ("broken", "ls", "{oops"),
        ("huge", "ls", "{}"),
        ("ignored", "ls", "{}"),
    ];
    dsh.mock.script([Answer::calling(Messages, &calls)]);
    dsh.prompt("s", "Go.").await;
    viewer.event("tool/result").await;
    dsh.ok("session.toolResult", result("huge", &"世".repeat(200_000))).await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");

    let results = of_type(&viewer.events, "tool/result");
    let codes: Vec<_> = results.iter().map(|result| result["error"]["code"].as_str()).collect();
    assert_eq!(
        codes,
        [Some("UNKNOWN_TOOL"), Some("INVALID_ARGUMENTS"), None, Some("TOOL_TIMEOUT")]
    );
    for (result, explanation) in results.iter().zip([
        "no tool named",
        "not a valid JSON object",
        "truncated at 256 KiB",
        "No result came",
    ]) {
        assert!(result.to_string().contains(explanation) && result.to_string().len() < 270_000);
    }
    assert_eq!(dsh.mock.last_body()["messages"][1]["content"][1]["input"], json!({}));
}

#[tokio::test]
async fn a_call_cut_off_by_the_output_cap_or_a_broken_stream_never_runs() {
    for protocol in [Messages, Chat, Responses] {
        let (dsh, mut viewer) = start(protocol, "limits.retries = 0").await;
        let calls =
            || Answer::new(protocol).call("whole", "ls", "{}").call("cut", "ls", r#"{"dir":"#);
        dsh.mock.script([calls().end("max_tokens", "length"), calls().unfinished()]);
        for expected in ["max-tokens", "error"] {
            dsh.prompt("s", "Go.").await;
            assert_eq!(viewer.turn_end().await["kind"], expected);
        }
        assert!(of_type(&viewer.events, "tool/call").is_empty());
    }
}

#[tokio::test]
async fn a_model_that_never_stops_calling_meets_the_step_limit() {
    let (dsh, mut viewer) = start(Chat, "limits.steps_per_turn = 3").await;
    dsh.mock.improvise(|protocol, _| Answer::calling(protocol, &[("", "missing", "{}")]));
    dsh.prompt("s", "Go.").await;
    assert_eq!(viewer.turn_end().await["error"]["code"], "STEP_LIMIT");
    let calls = of_type(&viewer.events, "tool/call");
    assert!(calls.len() == 3 && calls.iter().all(|call| call["callId"] != ""));
}

#[tokio::test]
async fn a_cancel_or_ctrl_c_closes_waiting_calls_and_the_next_turn_is_valid() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script(["a", "b"].map(|id| Answer::calling(Chat, &[(id, "ls", "{}")])));
    dsh.prompt("s", "One.").await;
    viewer.event("tool/call").await;
    dsh.ok("session.cancel", json!({"sessionId": "s"})).await;
    assert_eq!(viewer.turn_end().await["kind"], "aborted");
    dsh.prompt("s", "Two.").await;
    viewer.event("tool/call").await;
    dsh.stop("INT").await;
    dsh.serve().await;

    assert_eq!(
        dsh.refusal("session.toolResult", result("b", "late")).await,
        "409 call-not-waiting"
    );
    let mut viewer = dsh.follow("s").await;
    dsh.prompt("s", "Three.").await;
    viewer.turn_end().await;
    let codes: Vec<_> = of_type(&viewer.events, "tool/result")
        .iter()
        .map(|result| &result["error"]["code"])
        .collect();
    assert_eq!(codes, ["TOOL_OUTCOME_UNKNOWN"; 2]);
    crate::history::check(Chat, &dsh.mock.last_body());
}

/// The id of each call in a request, in any protocol.
fn sent_call_ids(body: &Value) -> Vec<&str> {
    if let Some(items) = body["input"].as_array() {
        let calls = items.iter().filter(|item| item["type"] == "function_call");
        return calls.filter_map(|call| call["call_id"].as_str()).collect();
    }
    let messages = body["messages"].as_array().unwrap().iter();
    let parts = messages.flat_map(|message| [&message["tool_calls"], &message["content"]]);
    parts.filter_map(Value::as_array).flatten().filter_map(|part| part["id"].as_str()).collect()
}

#[tokio::test]
async fn a_repeated_result_never_lands_on_a_later_call_with_the_providers_same_id() {
    for protocol in [Messages, Chat, Responses] {
        let (mut dsh, mut viewer) = start(protocol, "").await;
        let call = || Answer::calling(protocol, &[("call_0", "ls", "{}")]);
        dsh.mock.script([call(), call(), Answer::saying(protocol, "Done."), call()]);
        dsh.prompt("s", "Go.").await;
        assert_eq!(viewer.event("tool/call").await["callId"], "call_0");
        dsh.ok("session.toolResult", result("call_0", "first")).await;
        let second = viewer.event("tool/call").await["callId"].as_str().unwrap().to_owned();
        let repeat = || result("call_0", "first");
        assert_eq!(dsh.refusal("session.toolResult", repeat()).await, "409 call-not-waiting");
        dsh.ok("session.toolResult", result(&second, "second")).await;
        viewer.turn_end().await;
        assert_eq!(sent_call_ids(&dsh.mock.last_body()), ["call_0", "call_0"]);
        let streamed = of_type(&viewer.events, "assistant/message")[1]["stream"].to_string();
        assert!(streamed.contains(&format!(r#""id":"{second}""#)));

        dsh.stop("KILL").await;
        dsh.serve().await;
        let mut viewer = dsh.follow("s").await;
        dsh.ok("session.configure", json!({"sessionId": "s", "model": "another"})).await;
        dsh.prompt("s", "Again.").await;
        viewer.event("tool/call").await;
        assert_eq!(dsh.refusal("session.toolResult", repeat()).await, "409 call-not-waiting");
        assert_eq!(sent_call_ids(&dsh.mock.last_body()), ["call_0", &second]);
    }
}
