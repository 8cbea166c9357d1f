//! `dsh record` and `dsh playback`, with real programs.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::proxy::history;
use crate::support::*;

/// Posts each of its arguments to the path in the first, and prints the responses.
const CLIENT: &str = r#"
    path=$1; shift
    for body; do curl -sS --fail-with-body --noproxy '*' -d "$body" "$OPENAI_BASE_URL$path"; done"#;

/// Every provider is the one at `url`.
async fn run(dsh: &Dsh, url: &str, own: &[&str], program: &[&str]) -> Output {
    let mut command = dsh.command(&[own, &["--"], program].concat());
    let root = url.trim_end_matches("/v1");
    command
        .env("OPENAI_BASE_URL", format!("{root}/v1"))
        .env("ANTHROPIC_BASE_URL", root)
        .env("DEEPSEEK_BASE_URL", root);
    Output::of(command.env("HOME", dsh.path("")).spawn().unwrap()).await
}

async fn post(dsh: &Dsh, own: &[&str], bodies: &[&serde_json::Value]) -> Output {
    let bodies: Vec<_> = bodies.iter().map(ToString::to_string).collect();
    let program = ["sh", "-c", CLIENT, "-", dsh.protocol.path()]
        .into_iter()
        .chain(bodies.iter().map(String::as_str));
    run(dsh, &dsh.mock.url, own, &Vec::from_iter(program)).await
}

#[tokio::test]
async fn a_recording_gives_the_same_bytes_in_any_order_and_a_miss_fails() {
    for (protocol, has_server) in [(Chat, false), (Messages, true), (Responses, false)] {
        let mut dsh = Dsh::new(protocol, "").await;
        if has_server {
            dsh.serve().await;
        }
        let slow = Answer::new(protocol)
            .reasoning(["Hm", "."])
            .text(["A \"long\"", " answer", ", it is."])
            .finish()
            .paced(40);
        dsh.mock.script([Reply::raw(503, "Later."), slow.clone()]);
        let (mut one, two) = (history(&["Read /tmp/a1/b/c.txt"]), history(&["Two."]));
        let recorded = post(&dsh, &["record", "-o", "run.jsonl"], &[&one, &one, &two]).await;
        assert!(
            recorded.code == 0 && recorded.stderr.contains("watch at http://"),
            "{}",
            recorded.stderr
        );
        let strict = ["playback", "run.jsonl", "--strict"];
        assert_eq!(post(&dsh, &strict, &[&one, &one, &two]).await.stdout, recorded.stdout);

        let mut unstreamed = one.clone();
        unstreamed["stream"] = false.into();
        let whole =
            post(&dsh, &["playback", "run.jsonl"], &[&unstreamed, &unstreamed]).await.stdout;
        assert!(
            whole.starts_with("Later.{") && whole.contains(r#""A \"long\" answer, it is.""#),
            "{whole}"
        );
        assert_eq!(whole.contains("signature"), protocol == Messages);

        one = history(&["Read /home/other/c.txt"]);
        one["system"] = "Another day.".into();
        let started = Instant::now();
        let paced =
            post(&dsh, &["playback", "run.jsonl", "--speed", "1"], &[&two, &one, &one]).await;
        assert!(
            paced.stdout.as_bytes().ends_with(&slow.bytes())
                && started.elapsed() > Duration::from_millis(160)
        );
        assert_ne!(post(&dsh, &strict, &[&one]).await.code, 0);

        let missed = post(&dsh, &["playback", "run.jsonl"], &[&history(&["Three."]), &two]).await;
        assert!(
            missed.code == 1 && missed.stderr.contains(r#"recorded: "user: Two.""#),
            "{}",
            missed.stderr
        );
        assert_eq!(dsh.mock.received().len(), 3);
    }
}

#[tokio::test]
async fn requests_that_differ_only_in_an_element_or_a_parameter_get_their_own_answers() {
    let dsh = Dsh::new(Chat, "").await;
    let asking = |country: &str| history(&[&format!("<question>{country}</question>")]);
    let (france, peru, mut hot) = (asking("France"), asking("Peru"), asking("Peru"));
    hot["temperature"] = 2.into();
    dsh.mock.script(["Paris", "Lima", "Cusco"].map(|city| Answer::saying(Chat, city)));
    post(&dsh, &["record", "-o", "run.jsonl"], &[&france, &peru, &hot]).await;
    assert!(post(&dsh, &["playback", "run.jsonl"], &[&hot]).await.stdout.contains("Cusco"));
    assert_ne!(post(&dsh, &["playback", "run.jsonl"], &[&asking("Chad")]).await.code, 0);
}

#[tokio::test]
async fn the_first_of_several_answers_is_logged_and_all_are_played_back() {
    let dsh = Dsh::new(Chat, "").await;
    let event = |(index, text, reason): (u8, &str, Option<&str>)| {
        let choice = json!({"index": index, "delta": {"content": text}, "finish_reason": reason});
        format!("data: {}\n\n", json!({"choices": [choice]}))
    };
    let pieces =
        [(1, "Tai", None), (0, "Hea", None), (0, "ds", Some("stop")), (1, "ls", Some("length"))];
    dsh.mock.script([Reply::raw(200, pieces.map(event).concat() + "data: [DONE]\n\n")]);
    let mut asking = history(&["Toss."]);
    asking["n"] = 2.into();
    post(&dsh, &["record", "-o", "run.jsonl"], &[&asking]).await;
    assert!(std::fs::read_to_string(dsh.path("run.jsonl")).unwrap().contains(r#""text":"Heads""#));
    asking["stream"] = false.into();
    let whole = post(&dsh, &["playback", "run.jsonl"], &[&asking]).await.stdout;
    let whole: serde_json::Value = serde_json::from_str(&whole).unwrap();
    assert_eq!([0, 1].map(|at| &whole["choices"][at]["message"]["content"]), ["Heads", "Tails"]);
}

#[tokio::test]
async fn the_program_keeps_its_status_and_silence_is_a_failure() {
    let dsh = Dsh::new(Chat, "").await;
    post(&dsh, &["record", "-o", "run.jsonl"], &[&history(&["Hi."])]).await;
    for own in [&["record"][..], &["playback", "run.jsonl"]] {
        for (script, code) in [("true", 1), ("exit 7", 7), ("kill $PPID; exec sleep 30", 143)] {
            let output = run(&dsh, &dsh.mock.url, own, &["sh", "-c", script]).await;
            assert!(
                output.code == code && output.stderr.contains("no request arrived"),
                "{}",
                output.stderr
            );
        }
    }
    let keys = run(&dsh, &dsh.mock.url, &["playback", "run.jsonl"], &["env"]).await.stdout;
    assert!(
        keys.contains("OPENAI_API_KEY=dsh-playback")
            && !keys.contains(KEY)
            && !keys.contains(TOKEN)
    );
}

#[tokio::test]
async fn a_session_of_our_own_is_played_back_on_any_protocol_and_as_a_provider() {
    let (mut dsh, _) = start(Chat, "").await;
    dsh.mock.script([Answer::new(Chat).reasoning(["Hm."]).text(["Hel", "lo."]).finish()]);
    dsh.ask("s", "Hi.").await;
    dsh.stdout(&["export", "s", "-o", "own.jsonl"]).await;
    let mut body = history(&["Hi."]);
    for protocol in [Chat, Messages, Responses] {
        dsh.protocol = protocol;
        for (is_streamed, expected) in [(true, r#""Hel""#), (false, r#""Hello.""#)] {
            body["stream"] = is_streamed.into();
            let played = post(&dsh, &["playback", "own.jsonl"], &[&body]).await.stdout;
            assert!(
                played.contains(expected) && played.starts_with('{') != is_streamed,
                "{played}"
            );
        }
    }
    let config = format!("[providers.tape]\nrecording = {:?}", dsh.path("own.jsonl"));
    let other = Dsh::start(Chat, &config).await;
    other.ok("session.create", json!({"sessionId": "t", "provider": "tape"})).await;
    assert_eq!(other.ask("t", "Hi.").await["text"], "Hello.");
    assert_eq!(other.ask("t", "More.").await["reason"]["error"]["code"], "PLAYBACK_MISS");
}

#[tokio::test]
#[ignore = "needs the test data, the SDKs and upstream"]
async fn the_sdks_and_upstream_are_recorded_as_one_conversation_and_played_back() {
    let (python, clients) =
        (provided("DSH_TEST_PYTHON"), provided("DSH_TEST_DATA").join("../tools/clients"));
    let home = tempfile::tempdir().unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut provider = tokio::process::Command::new(&python);
    provider.arg(clients.join("mock.py")).arg(port.to_string()).arg(home.path().join("capture"));
    let _provider = provider.kill_on_drop(true).spawn().unwrap();
    eventually("the provider", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    let url = format!("http://127.0.0.1:{port}");
    let openai = ["chat", "chat-stream", "responses", "responses-stream", "responses-previous"]
        .map(|mode| ("openai_sdk.py", mode));
    let others =
        [("anthropic_sdk.py", ""), ("anthropic_sdk.py", "whole"), ("deepseek_harness_sdk.py", "")];
    for (script, mode) in openai.into_iter().chain(others) {
        let (dsh, script) = (Dsh::new(Chat, "").await, clients.join(script));
        let start = r#"exec "$0" "$1" "$DEEPSEEK_BASE_URL" $2"#;
        let program = ["sh", "-c", start, python.to_str().unwrap(), script.to_str().unwrap(), mode];
        let recorded = run(&dsh, &url, &["record", "-o", "run.jsonl"], &program).await;
        let played = run(&dsh, &url, &["playback", "run.jsonl"], &program).await;
        assert_eq!(
            (recorded.code, played.code, &played.stdout),
            (0, 0, &recorded.stdout),
            "{script:?} {mode}: {}",
            played.stderr
        );
        let id = recorded.stderr.rsplit("dsh: recorded ").next().unwrap().trim();
        let events = dsh.events(id).await;
        let counts = ["turn/end", "assistant/message", "tool/result"]
            .map(|kind| of_type(&events, kind).len());
        assert_eq!(counts, [2, 3, 1], "{script:?} {mode}");
    }
}

#[tokio::test]
async fn a_run_is_exported_although_its_server_has_gone() {
    let dsh = Dsh::start(Chat, "").await;
    let script = format!("{CLIENT}; kill {}; sleep 1", dsh.pid());
    let program = ["sh", "-c", &script, "-", Chat.path(), &history(&["Hi."]).to_string()];
    assert_eq!(run(&dsh, &dsh.mock.url, &["record", "-o", "run.jsonl"], &program).await.code, 0);
    assert!(std::fs::read_to_string(dsh.path("run.jsonl")).unwrap().contains("Fine."));
}

#[tokio::test]
async fn calls_that_were_streamed_under_one_index_are_played_whole_as_two() {
    let dsh = Dsh::new(Chat, "").await;
    let call = |name| json!({"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": "{}"}}]}}]});
    let end = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]});
    dsh.mock.script([Answer::new(Chat).event(call("f")).event(call("g")).event(end).finish()]);
    let mut body = history(&["Go."]);
    post(&dsh, &["record", "-o", "run.jsonl"], &[&body]).await;
    body["stream"] = false.into();
    let whole = post(&dsh, &["playback", "run.jsonl"], &[&body]).await.stdout;
    assert_eq!(whole.matches(r#""arguments":"{}""#).count(), 2, "{whole}");
}

#[tokio::test]
async fn an_upstream_home_is_played_back() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", "Hi.").await;
    dsh.stdout(&["export", "s", "--format", "dir", "-o", "home"]).await;
    let mut asked = history(&["Hi."]);
    asked["model"] = dsh.mock.last_body()["model"].take();
    let played = post(&dsh, &["playback", "home"], &[&asked]).await;
    assert!(played.code == 0 && played.stdout.contains("Fine"), "{}", played.stderr);
}
