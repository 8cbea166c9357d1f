//! Providers that misbehave, over real connections.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn each_fault_ends_the_turn_with_its_code() {
    let (dsh, mut viewer) = start(Chat, "limits.retries = 0\ntimeouts.provider_idle = 1").await;
    let begun = || Answer::new(Chat).text(["So"]).unfinished();
    let flood = |piece: String| begun().then(Step::Flood(piece.into()));
    let delta = |field: &str| {
        format!("data: {}\n\n", json!({"choices": [{"delta": {field: "x".repeat(1 << 20)}}]}))
    };
    for (reply, code) in [
        (Reply::raw(401, "{}"), "AUTH"),
        (Reply::raw(500, "").then(Step::Flood("x".repeat(9999).into())), "SERVER"),
        (Reply::raw(200, ""), "STREAM_CLOSED"),
        (Reply::raw(200, r#" {"error":{"message":"Insufficient Balance"}}"#), "QUOTA"),
        (Answer::new(Chat).finish(), "EMPTY_RESPONSE"),
        (begun(), "STREAM_CLOSED"),
        (begun().then(Step::Reset), "TRANSPORT"),
        (begun().then(Step::Hang), "TIMEOUT"),
        (
            begun().then(Step::Send(b"data: \xff\n\n"[..].into())).then(Step::Hang),
            "MALFORMED_RESPONSE",
        ),
        (flood("an event that never ends ".repeat(9999)), "MALFORMED_RESPONSE"),
        (flood(delta("content")), "RESPONSE_TOO_LARGE"),
        (flood(delta("refusal")), "RESPONSE_TOO_LARGE"),
        (flood(": still here\n\n".repeat(999)), "RESPONSE_TOO_LARGE"),
        (flood("datax\n\n".repeat(999)), "RESPONSE_TOO_LARGE"),
        (flood("\n".repeat(9999)), "RESPONSE_TOO_LARGE"),
        (flood("data: {}\n\n".repeat(999)), "RESPONSE_TOO_LARGE"),
        (Reply::raw(200, "").then(Step::Flood("\n".repeat(9999).into())), "RESPONSE_TOO_LARGE"),
    ] {
        dsh.mock.script([reply]);
        dsh.prompt("s", "Hello.").await;
        assert_eq!(viewer.turn_end().await["error"]["code"], code);
        viewer.events.drain(..viewer.events.len() - 1);
    }
}

#[tokio::test]
async fn the_watchdog_covers_the_wait_for_headers_and_is_fed_by_comments() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = format!(
        "limits.retries = 0\ntimeouts.provider_idle = 1\n[providers.silent]\nbase_url = 'http://{}'\nmodels = ['m']",
        silent.local_addr().unwrap()
    );
    let (dsh, mut viewer) = start(Chat, &config).await;
    let mut reply =
        Reply { steps: vec![Step::Send(": keep-alive\n\n".into()); 10], ..Reply::raw(200, "") }
            .paced(200);
    reply.steps.extend(Answer::saying(Chat, "At last.").steps);
    dsh.mock.script([reply]);
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");

    dsh.ok("session.configure", json!({"sessionId": "s", "provider": "silent"})).await;
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["error"]["code"], "TIMEOUT");
}

#[tokio::test]
async fn an_attempt_that_only_keeps_alive_meets_its_deadline_and_is_not_retried() {
    let (dsh, mut viewer) = start(Chat, "timeouts.attempt = 1").await;
    let mut reply = Answer::new(Chat).text(["So"]).unfinished();
    reply.steps.extend(vec![Step::Send(": keep-alive\n\n".into()); 9999]);
    dsh.mock.script([reply.paced(50)]);
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["error"]["code"], "DEADLINE_EXCEEDED");
    let attempts = of_type(&viewer.events, "assistant/attempt");
    assert!(attempts.len() == 1 && attempts[0]["stream"][1]["texts"] == json!(["So"]));
}

#[tokio::test]
async fn retries_are_bounded_and_some_failures_get_none() {
    let (dsh, mut viewer) = start(Messages, "").await;
    let overflow =
        r#"{"error":{"type":"invalid_request_error","message":"prompt is too long: 9 > 8"}}"#;
    dsh.mock.script([Reply::raw(400, overflow), Reply::raw(429, "").header("retry-after", "121")]);
    dsh.mock.script(vec![Reply::raw(500, "").header("retry-after-ms", "1"); 6]);
    for (requests, code, says) in [
        (1, "CONTEXT_WINDOW_EXCEEDED", "Start a new session"),
        (2, "RATE_LIMIT", "429"),
        (8, "SERVER", "500"),
    ] {
        dsh.prompt("s", "Hello.").await;
        let error = viewer.turn_end().await["error"].take();
        assert_eq!((dsh.mock.received().len(), error["code"].as_str().unwrap()), (requests, code));
        assert!(error["message"].as_str().unwrap().contains(says));
    }
}

#[tokio::test]
async fn a_key_goes_to_its_provider_and_nowhere_else() {
    for (protocol, header, value) in
        [(Messages, "x-api-key", KEY.to_owned()), (Chat, "authorization", format!("Bearer {KEY}"))]
    {
        let ((dsh, mut viewer), elsewhere) =
            (start(protocol, "limits.retries = 0").await, Mock::start().await);
        let echo = json!({"error": {"message": format!("Incorrect key {KEY}")}});
        dsh.mock.script([
            Reply::raw(401, echo.to_string()),
            Reply::raw(200, format!("event: error\ndata: {echo}\n\n")),
            Reply::raw(307, "").header("location", &elsewhere.url),
        ]);
        for code in ["AUTH", "SERVER", "HTTP_307"] {
            dsh.prompt("s", "A private matter.").await;
            assert_eq!(viewer.turn_end().await["error"]["code"], code);
        }
        assert_eq!(dsh.mock.received()[0].headers[header], value);
        assert!(elsewhere.received().is_empty());
        let shown = [
            json!(viewer.events).to_string(),
            dsh.ok("provider.list", json!({})).await.to_string(),
            dsh.log(),
        ];
        assert!(
            shown.iter().all(|text| !text.contains(KEY))
                && shown[0].contains("Incorrect key [key]")
        );
        assert!(!dsh.log().contains("private") && !dsh.log().contains(TOKEN));
        assert!(
            dsh.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
        );
    }
}

#[tokio::test]
async fn the_default_is_the_demo_until_there_is_a_deepseek_key_which_no_other_url_gets() {
    let dsh = Dsh::new(Chat, "[providers.deepseek]\nbase_url = 'MOCK/deepseek'").await;
    assert!(dsh.stdout(&["chat", "Hello."]).await.contains("It is not a model"));
    assert!(
        dsh.run(&["chat", "--provider", "deepseek", "Hello."])
            .await
            .stderr
            .contains("set DEEPSEEK_API_KEY")
    );
    assert!(dsh.mock.received().is_empty());

    for args in [&["chat", "Hello."][..], &["chat", "Hello.", "--base-url", &dsh.mock.url]] {
        let mut command = dsh.command(args);
        command.env("DEEPSEEK_API_KEY", "preset-key").env_remove("DSH_API_KEY");
        assert_eq!(Output::of(command.spawn().unwrap()).await.stdout, "Fine.\n");
    }
    let [preset, custom] = &dsh.mock.received()[..] else { panic!() };
    assert_eq!(
        (&preset.path[..], &preset.body["model"]),
        ("/deepseek/chat/completions", &json!("deepseek-flash"))
    );
    assert_eq!(
        (preset.headers["authorization"].as_bytes(), custom.headers.get("authorization")),
        (&b"Bearer preset-key"[..], None)
    );
}
