//! Providers' errors: each shows its cause, and gets the right code.

use dsh::provider::failure::classify;
use serde_json::json;

use crate::support::*;

#[test]
fn the_status_and_the_wording_give_the_code() {
    let said = |message: &str| json!({"error": {"message": message}}).to_string();
    let typed = |kind: &str| json!({"error": {"type": kind, "message": "x"}}).to_string();
    let gemini = |quota: &str| {
        let details = json!([{"violations": [{"quotaId": quota}]}, {"retryDelay": "1s"}]);
        json!([{"error": {"message": "You exceeded your current quota.", "details": details}}])
            .to_string()
    };
    for (status, body, code) in [
        (Some(401), "", "AUTH"),
        (Some(403), &said("Forbidden"), "AUTH"),
        (Some(400), &said("API key not valid. Please pass a valid API key."), "AUTH"),
        (Some(402), "", "QUOTA"),
        (Some(403), &said("Key limit exceeded"), "QUOTA"),
        (Some(429), r#"{"error":{"message":"x","code":"insufficient_quota"}}"#, "QUOTA"),
        (Some(429), &gemini("RequestsPerDay"), "QUOTA"),
        (Some(429), &gemini("RequestsPerMinute"), "RATE_LIMIT"),
        (Some(429), r#"{"error":"Too many tokens a minute"}"#, "RATE_LIMIT"),
        (
            Some(403),
            &said("m requires moderation on p. Your input was flagged."),
            "CONTENT_REFUSED",
        ),
        (Some(400), &said("Content Exists Risk"), "CONTENT_REFUSED"),
        (Some(500), &said("input new_sensitive (1026)"), "CONTENT_REFUSED"),
        (
            Some(403),
            &said("Your account has been flagged for violating our usage policies."),
            "AUTH",
        ),
        (Some(400), &said("Invalid schema for function 'get_moderation_queue'"), "INVALID_REQUEST"),
        (
            Some(400),
            &said("max_tokens (9) cannot be greater than max_model_len"),
            "INVALID_REQUEST",
        ),
        (Some(400), &said("ThrottlingException: Too many tokens, please wait"), "RATE_LIMIT"),
        (
            None,
            r#"{"base_resp":{"status_code":1008,"status_msg":"insufficient balance"}}"#,
            "QUOTA",
        ),
        (Some(503), &typed("invalid_request_error"), "SERVER"),
        (Some(500), &said("image input is not supported"), "INVALID_REQUEST"),
        (Some(422), "<html>", "INVALID_REQUEST"),
        (Some(408), "", "TIMEOUT"),
        (Some(529), "", "SERVER"),
        (Some(404), "", "HTTP_404"),
        (None, &typed("overloaded_error"), "SERVER"),
        (None, r#"{"error":{"code":"400","message":"no"}}"#, "INVALID_REQUEST"),
        (None, r#"{"error":{"status_code":429,"code":null}}"#, "RATE_LIMIT"),
    ] {
        let failure = classify(status, body);
        assert_eq!(failure.code, code, "{body}");
        assert!(!failure.message.is_empty());
    }
}

#[test]
fn a_full_context_is_recognised_in_every_servers_words() {
    for message in [
        "prompt is too long: 213462 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 9 + 9 > 10",
        "Your input exceeds the context window of this model",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Input is too long for requested model",
        "The input token count (9) exceeds the maximum number of tokens allowed (8)",
        "This model's maximum prompt length is 8 but the request contains 9 tokens",
        "Please reduce the length of the messages or completion",
        "This endpoint's maximum context length is 8 tokens",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "prompt token count of 9 exceeds the limit of 8",
        "request (9 tokens) exceeds the available context size (8 tokens)",
        "Context size has been exceeded.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "the input length exceeds the context length",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 8",
        "Prompt exceeds max length",
        "Range of input length should be [1, 8]",
        "`inputs` tokens + `max_new_tokens` must be <= 8",
        "Current length is 9 while limit is 8",
        "The decoder prompt (length 9) is longer than the maximum model length of 8.",
        "total tokens exceeds the model's max of 4096",
        "Input exceeds the max input token limit",
        "Input length 9 exceeds the maximum allowed length",
        "context is full",
        "The conversation is too long",
        "输入超过最大长度",
    ] {
        let body = json!({"error": {"message": message}}).to_string();
        for status in [Some(400), Some(413), Some(500), None] {
            assert_eq!(classify(status, &body).code, "CONTEXT_WINDOW_EXCEEDED", "{message}");
        }
    }
}

#[test]
fn the_cause_is_shown_however_it_is_wrapped() {
    let inner = json!({"error": {"message": "prompt is too long"}}).to_string();
    let fault = json!([{"loc": ["body", "seed"], "msg": "Extra inputs"}]);
    for (body, message) in [
        (
            json!({"error": {"message": "Provider returned error", "metadata": {"raw": inner}}}),
            "Provider returned error: prompt is too long",
        ),
        (json!({"error": inner}), "prompt is too long"),
        (json!([{"error": {"message": "No."}}]), "No."),
        (json!({"error": {"message": "Unsupported.", "param": "seed"}}), "Unsupported. (seed)"),
        (json!({"object": "error", "message": {"detail": fault}}), "body.seed: Extra inputs"),
        (json!({"detail": fault}), "body.seed: Extra inputs"),
    ] {
        let failure = classify(Some(400), &body.to_string());
        assert_eq!(failure.message, message);
        assert_eq!(failure.code == "CONTEXT_WINDOW_EXCEEDED", message.contains("too long"));
    }
}

#[tokio::test]
async fn the_providers_own_advice_decides_on_a_retry() {
    let (dsh, mut viewer) = start(Chat, "").await;
    for (status, advice, ending) in [(500, "false", "error"), (409, "true", "completed")] {
        dsh.mock.script([Reply::raw(status, "").header("x-should-retry", advice)]);
        dsh.prompt("s", "Hello.").await;
        assert_eq!(viewer.turn_end().await["kind"], ending);
    }
    assert_eq!(dsh.mock.received().len(), 3);
}

#[tokio::test]
async fn an_unknown_finish_word_and_deeply_nested_details_keep_the_answer() {
    let (dsh, mut viewer) = start(Chat, "").await;
    for depth in [100, 120, 124, 127, 200] {
        let details = format!("[{{\"a\":{}1{}}}]", "[".repeat(depth), "]".repeat(depth));
        let chunk = format!(
            "data: {{\"choices\":[{{\"delta\":{{\"reasoning_details\":{details}}}}}]}}\n\n"
        );
        let mut reply = Answer::new(Chat).text(["Four."]).end("", "tired");
        reply.steps.insert(0, Step::Send(chunk.into()));
        dsh.mock.script([reply]);
        dsh.prompt("s", "Hello.").await;
        let notice = viewer.event("request/notice").await;
        assert!(
            notice.to_string().contains("UNKNOWN_FINISH") && notice.to_string().contains("tired")
        );
        assert_eq!(viewer.turn_end().await["kind"], "completed");
    }
}

#[tokio::test]
async fn a_refusal_with_no_suspect_is_not_sent_again() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([
        Answer::new(Chat).reasoning(["Hm."]).text(["Yes."]).finish(),
        Reply::raw(400, "No."),
    ]);
    for ending in ["completed", "error"] {
        dsh.prompt("s", "Hello.").await;
        assert_eq!(viewer.turn_end().await["kind"], ending);
    }
    assert_eq!(dsh.mock.received().len(), 2);
}
