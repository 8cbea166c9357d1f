//! Inputs modelled on public bug reports. They are not ours to ship; `DSH_TEST_DATA` says where.

use serde_json::{Value, json};

use crate::support::*;

fn input(name: &str) -> Vec<u8> {
    std::fs::read(provided("DSH_TEST_DATA").join("faults").join(name)).unwrap()
}

/// Has the model answer a prompt with this input. Returns the events, and the next request's answer.
async fn play(name: &str, status: u16) -> (Vec<Value>, Value) {
    // The session has no such tools as the inputs call, so the service itself answers the calls.
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Reply::raw(status, input(name))]);
    dsh.prompt("s", "Two and two?").await;
    viewer.turn_end().await;
    dsh.prompt("s", "And now?").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed", "{name}");
    (viewer.events, dsh.mock.last_body()["messages"].take())
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn odd_streams_give_their_answer() {
    for name in ["finish-eos.sse", "comment-as-data.sse", "inline-think.sse"] {
        let (events, sent) = play(name, 200).await;
        assert_eq!(sent[1]["content"], "Four.", "{name}");
        assert!(
            of_type(&events, "assistant/attempt").is_empty()
                && of_type(&events, "request/notice").is_empty()
        );
        if name == "inline-think.sse" {
            let first = &of_type(&events, "assistant/message")[0]["message"]["content"][0];
            assert_eq!(*first, json!({"type": "reasoning", "text": "Two and two is four."}));
        }
    }
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn failures_that_may_pass_are_retried() {
    for name in ["reasoning-only-stop.sse", "nameless-call.sse"] {
        let (events, sent) = play(name, 200).await;
        assert_eq!(of_type(&events, "llm/retry")[0]["failure"]["code"], "EMPTY_RESPONSE");
        assert_eq!(sent[1], json!({"role": "assistant", "content": "Fine."}));
    }
    let (events, _) = play("gemini-429.json", 429).await;
    let retry = of_type(&events, "llm/retry")[0];
    assert_eq!(
        (&retry["failure"]["code"], &retry["delayMs"]),
        (&json!("RATE_LIMIT"), &json!(1000))
    );
    assert!(retry["failure"]["message"].as_str().unwrap().starts_with("You exceeded"));
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn calls_come_apart_and_go_back_as_they_came() {
    let calls = async |name| play(name, 200).await.1[1]["tool_calls"].take();
    let functions = |calls: Value| {
        calls.as_array().unwrap().iter().map(|it| it["function"].clone()).collect::<Value>()
    };
    let look = json!({"name": "look", "arguments": r#"{"q":"a"}"#});
    let read = json!({"name": "read_note", "arguments": r#"{"q":"b"}"#});
    assert_eq!(functions(calls("parallel-empty-ids.sse").await), json!([look, read]));
    assert_eq!(functions(calls("placeholder-arguments.sse").await), json!([look]));
    assert_eq!(calls("kimi-call-id.sse").await[0]["id"], "functions.look:0");
    let signed = json!({"google": {"thought_signature": "c2lnLTE="}});
    assert_eq!(calls("gemini-thought-signature.sse").await[0]["extra_content"], signed);
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn a_filtered_prompt_is_not_sent_again() {
    let (events, sent) = play("azure-prompt-filter.json", 400).await;
    assert_eq!(of_type(&events, "turn/end")[0]["reason"]["error"]["code"], "CONTENT_REFUSED");
    assert!(!sent.to_string().contains("Two and two?"));
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn a_text_only_model_answers_after_an_image() {
    let case: Value = serde_json::from_slice(&input("text-only-image.json")).unwrap();
    let config = format!("providers.p = {{ base_url = 'MOCK', dialect = {} }}", case["dialect"]);
    let (dsh, mut viewer) = start(Chat, &config).await;
    dsh.ok("session.configure", json!({"sessionId": "s", "provider": "p", "model": case["model"]}))
        .await;
    let refusal = case["mockAnswersAnyRequestHoldingImageUrlWith"]["body"].to_string();
    dsh.mock.improvise(move |protocol, body| match body.to_string().contains("image_url") {
        true => Reply::raw(400, refusal.clone()),
        false => Answer::saying(protocol, "Fine."),
    });
    for prompt in case["prompts"].as_array().unwrap() {
        let content = prompt.as_str().map_or_else(|| prompt.clone(), text);
        dsh.ok("session.prompt", json!({"sessionId": "s", "content": content})).await;
        assert_eq!(viewer.turn_end().await["kind"], "completed");
    }
    assert_eq!(
        ["assistant/attempt", "request/notice"].map(|it| of_type(&viewer.events, it).len()),
        [1, 1]
    );
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn mistral_is_sent_other_models_ids_as_nine_characters() {
    let dsh = Dsh::start(Chat, "").await;
    std::fs::write(dsh.path("log.jsonl"), input("mistral-call-id.jsonl")).unwrap();
    dsh.stdout(&["import", "log.jsonl"]).await;
    dsh.ok(
        "session.configure",
        json!({"sessionId": "o0", "provider": "custom", "model": "mistral-large-latest"}),
    )
    .await;
    assert_eq!(dsh.stdout(&["chat", "--session", "o0", "Again."]).await, "Fine.\n");
    let sent = dsh.mock.last_body()["messages"].take();
    assert_eq!([&sent[2]["tool_calls"][0]["id"], &sent[3]["tool_call_id"]], ["c00000000"; 2]);
}
