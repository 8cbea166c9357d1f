use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn an_answer_is_the_same_for_every_viewer_and_after_a_kill_and_continues_in_another_store() {
    for protocol in [Messages, Chat, Responses] {
        let (mut dsh, mut early) = start(protocol, "").await;
        let words = |count| (0..count).map(|n| [" word", "世界", "😀", "\n\""][n % 4]);
        let (reply, gate) =
            Answer::new(protocol).reasoning(words(546)).text(words(631)).finish().held_at(700);
        dsh.mock.script([reply]);
        dsh.prompt("s", "Think, then speak.").await;
        early.until_deltas(690).await;
        let mut late =
            dsh.follow_with(json!({"sessionId": "s", "afterSeq": -1, "packed": true})).await;
        assert!(late.chunks.len() >= 690);
        gate.notify_one();
        assert_eq!(
            [early.turn_end().await, late.turn_end().await],
            [(); 2].map(|()| json!({"kind": "completed"}))
        );
        dsh.stop("KILL").await;

        let events = dsh.events("s").await;
        assert_eq!(
            early.chunks.iter().filter(|timed| timed.chunk.delta().is_some()).count(),
            546 + 631
        );
        assert!(early.chunks == late.chunks && early.chunks == Viewer::stored_chunks(&events));
        assert!(early.events == events && late.events == events);

        let other = Dsh::start(protocol, "").await;
        assert_eq!(
            other
                .run_with_input(&["import", "-"], dsh.stdout(&["export", "s"]).await.as_bytes())
                .await
                .code,
            0
        );
        let mut viewer = other.follow("s").await;
        other.prompt("s", "Go on.").await;
        assert_eq!(
            viewer.event("turn/end").await,
            json!({"turn": 2, "reason": {"kind": "completed"}})
        );
        let request = other.mock.last_body();
        let sent = request.get("messages").unwrap_or(&request["input"])[1].to_string();
        assert!(
            sent.contains(if protocol == Chat { "reasoning_content" } else { r#":"signed""# }),
            "{sent}"
        );
        assert_eq!(request["tools"].as_array().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn a_first_turn_is_logged_in_upstreams_order_with_a_title() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.prompt("s", "  What is\nthe time? ").await;
    viewer.turn_end().await;
    let kinds: Vec<_> = viewer.events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    let expected = "agent/inbox/spliced turn/start agent/inbox/spliced step/start system/message user/message \
        request/header request/context session/title assistant/message step/end turn/end";
    assert_eq!(kinds.join(" "), expected);
    let listed = async || dsh.ok("session.list", json!({})).await["items"][0].take();
    assert_eq!(
        (&listed().await["title"], &listed().await["running"]),
        (&json!("What is the time?"), &json!(false))
    );
    dsh.ok("session.rename", json!({"sessionId": "s", "title": "Clocks"})).await;
    assert_eq!(listed().await["title"], "Clocks");
}

#[tokio::test]
async fn failed_attempts_are_logged_and_retried_but_never_become_history() {
    let (dsh, mut viewer) = start(Messages, "").await;
    dsh.mock.script([
        Reply::raw(429, "{}").header("retry-after", "0.3").header("request-id", "r-1"),
        Answer::new(Messages).text(["Half an ans"]).unfinished(),
    ]);
    let started = Instant::now();
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    assert!(started.elapsed() >= Duration::from_millis(300 + 900));
    let retries = of_type(&viewer.events, "llm/retry");
    let failure = json!({"message": "{}", "code": "RATE_LIMIT", "status": 429, "providerRetryAfterMs": 300, "requestId": "r-1"});
    assert_eq!((&retries[0]["failure"], &retries[0]["delayMs"]), (&failure, &json!(300)));
    assert_eq!(
        (&retries[1]["failure"]["code"], &retries[1]["retry"]),
        (&json!("STREAM_CLOSED"), &json!(2))
    );
    assert_eq!(of_type(&viewer.events, "llm/retry-started").len(), 2);
    assert!(of_type(&viewer.events, "assistant/attempt")[1].to_string().contains("Half an ans"));
    assert!(!dsh.mock.last_body().to_string().contains("Half an ans"));
}

#[tokio::test]
async fn a_cancel_keeps_the_visible_text_ends_a_backoff_and_is_harmless_when_idle() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let cancel =
        async |turn: Value| dsh.ok("session.cancel", json!({"sessionId": "s", "turn": turn})).await;
    dsh.mock.script([
        Answer::stalling(Chat, "So far "),
        Reply::raw(503, "").header("retry-after", "100"),
    ]);
    dsh.prompt("s", "One.").await;
    viewer.until_deltas(2).await;
    cancel(json!(9)).await;
    assert_eq!(dsh.ok("session.get", json!({"sessionId": "s"})).await["running"], true);
    cancel(json!(1)).await;
    let kept = viewer.event("assistant/message").await;
    assert_eq!(
        (&kept["interrupted"], &kept["message"]["content"]),
        (&json!(true), &text("So far "))
    );
    assert_eq!(viewer.turn_end().await, json!({"kind": "aborted", "reason": {"kind": "user"}}));

    dsh.prompt("s", "Two.").await;
    assert_eq!(viewer.event("llm/retry").await["delayMs"], 100_000);
    cancel(Value::Null).await;
    assert_eq!(viewer.turn_end().await["kind"], "aborted");

    cancel(Value::Null).await;
    dsh.prompt("s", "Three.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    assert_eq!(
        dsh.refusal("session.cancel", json!({"sessionId": "none"})).await,
        "404 session-not-found"
    );
}

#[tokio::test]
async fn steering_joins_the_turn_queued_prompts_wait_and_either_can_be_withdrawn() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let (reply, gate) = Answer::saying(Chat, "One moment.").held_at(1);
    dsh.mock.script([reply]);
    for (prompt, mode) in
        [("first", "queue"), ("queued", "queue"), ("withdrawn", "queue"), ("steered", "steer")]
    {
        dsh.ok("session.prompt", json!({"sessionId": "s", "content": text(prompt), "mode": mode}))
            .await;
    }
    let waiting = dsh.ok("session.pending", json!({"sessionId": "s"})).await["prompts"].take();
    assert_eq!(
        [0, 1, 2].map(|at| waiting[at]["preview"].as_str().unwrap()),
        ["steered", "queued", "withdrawn"]
    );
    let withdrawal = json!({"sessionId": "s", "promptId": waiting[2]["promptId"]});
    dsh.ok("session.withdraw", withdrawal.clone()).await;
    assert_eq!(dsh.refusal("session.withdraw", withdrawal).await, "409 prompt-not-waiting");
    gate.notify_one();
    viewer.turn_end().await;
    viewer.turn_end().await;

    let steps: Vec<_> =
        of_type(&viewer.events, "step/start").iter().map(ToString::to_string).collect();
    assert_eq!(
        steps,
        [r#"{"turn":1,"step":1}"#, r#"{"turn":1,"step":2}"#, r#"{"turn":2,"step":1}"#]
    );
    let asked = dsh.mock.received().into_iter().map(|request| {
        request.body["messages"].as_array().unwrap().last().unwrap()["content"].clone()
    });
    assert_eq!(asked.collect::<Vec<_>>(), ["first", "steered", "queued"]);
}

#[tokio::test]
async fn the_same_rpc_id_runs_once_across_a_restart_but_anew_in_a_fork() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let call = |id: &str| json!({"rpcId": "once", "payload": {"sessionId": id, "content": text("Hello.")}});
    let (first, second) =
        tokio::join!(dsh.send("session.prompt", call("s")), dsh.send("session.prompt", call("s")));
    viewer.turn_end().await;
    dsh.stop("KILL").await;
    dsh.serve().await;
    assert_eq!([first.0, second.0, dsh.send("session.prompt", call("s")).await.0], [200; 3]);
    assert_eq!(dsh.events("s").await, viewer.events);

    let fork = dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"]
        .as_str()
        .unwrap()
        .to_owned();
    let mut viewer = dsh.follow(&fork).await;
    dsh.send("session.prompt", call(&fork)).await;
    assert_eq!(viewer.event("turn/end").await["turn"], 2);
}

#[tokio::test]
async fn settings_change_between_turns_and_are_logged() {
    let config = "[providers.second]\nbase_url = 'MOCK/second'\nprotocol = 'messages'\nmodels = ['big', 'small']";
    let (dsh, mut viewer) = start(Chat, config).await;
    let listed = dsh.ok("provider.list", json!({})).await;
    assert!(listed["providers"].as_array().unwrap().contains(&json!({"name": "second", "protocol": "messages", "models": ["big", "small"], "ready": true})));
    dsh.mock.script([Answer::new(Chat).reasoning(["Hm."]).text(["Hi."]).finish()]);
    dsh.prompt("s", "One.").await;
    viewer.turn_end().await;

    let change = json!({"sessionId": "s", "system": "Be terse.", "provider": "second", "temperature": 0.5, "maxTokens": 77, "reasoningEffort": "low", "tools": null});
    dsh.ok("session.configure", change).await;
    dsh.ok(
        "session.prompt",
        json!({"sessionId": "s", "content": text("Two."), "clientTimeZone": "Asia/Shanghai"}),
    )
    .await;
    assert_eq!(viewer.event("user/message").await["source"]["clientTimeZone"], "Asia/Shanghai");
    let header = viewer.event("request/header").await;
    let config = json!({"provider": "second", "model": "big", "reasoningEffort": "low", "temperature": 0.5, "maxTokens": 77});
    assert_eq!(
        (&header["header"], &header["reason"]),
        (&json!({"config": config}), &json!("change"))
    );
    viewer.turn_end().await;
    let request = dsh.mock.received().pop().unwrap();
    assert_eq!(
        (&request.path[..], request.headers.get("x-api-key")),
        ("/second/v1/messages", None)
    );
    let expected = json!({
        "model": "big", "max_tokens": 77, "system": "Be terse.", "stream": true, "temperature": 0.5,
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "low"},
        "messages": [{"role": "user", "content": text("One.")}, {"role": "assistant", "content": text("Hi.")}, {"role": "user", "content": text("Two.")}],
    });
    assert_eq!(request.body, expected);

    for bad in [
        json!({"temperature": 9}),
        json!({"provider": "none"}),
        json!({"maxTokens": 0}),
        json!({"tools": [{"name": "a b"}]}),
        json!({"sytem": ""}),
    ] {
        let mut bad = bad;
        bad["sessionId"] = "s".into();
        assert_eq!(dsh.refusal("session.configure", bad).await, "400 bad-request");
    }
    assert_eq!(
        dsh.refusal(
            "session.prompt",
            json!({"sessionId": "s", "content": text("x"), "clientTimeZone": "Mars/Olympus"})
        )
        .await,
        "400 bad-request"
    );
}

#[tokio::test]
async fn images_are_checked_sent_served_and_kept_out_of_the_log() {
    for protocol in [Messages, Chat, Responses] {
        let (dsh, mut viewer) = start(protocol, "").await;
        let image = |media_type: &str, data: &str| json!({"sessionId": "s", "content": [{"type": "image", "mediaType": media_type, "data": data}]});
        for (media_type, data) in [("image/png", "!"), ("image/png", "PHN2Zy8+")] {
            assert_eq!(
                dsh.refusal("session.prompt", image(media_type, data)).await,
                "400 bad-request"
            );
        }
        dsh.mock.script([Answer::calling(protocol, &[("c", "ls", "{}")])]);
        // It is stored, sent and served under its true type.
        dsh.ok("session.prompt", image("image/jpeg", PIXEL)).await;
        let attachment = viewer.event("user/message").await["content"][0]["attachment"].take();
        viewer.event("tool/call").await;
        let mut result = image("image/png", PIXEL);
        result["callId"] = "c".into();
        dsh.ok("session.toolResult", result).await;
        viewer.turn_end().await;

        assert_eq!(dsh.mock.last_body().to_string().matches(PIXEL).count(), 2);
        assert!(!json!(viewer.events).to_string().contains(PIXEL));
        assert_eq!(dsh.stdout(&["export", "s"]).await.matches(PIXEL).count(), 1);
        let served = dsh
            .get("/api/attachment")
            .query(&[("id", attachment["attachmentId"].as_str())])
            .send()
            .await
            .unwrap();
        assert_eq!(
            (&served.headers()["content-type"], &attachment["width"]),
            (&"image/png".parse().unwrap(), &json!(1))
        );
        assert_eq!(served.bytes().await.unwrap(), BASE64_STANDARD.decode(PIXEL).unwrap());
    }
}

#[tokio::test]
async fn deleting_stops_the_turn_and_tells_viewers() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let mut host = Viewer::connect(&dsh.url, "host").await.unwrap();
    dsh.mock.script([Answer::stalling(Chat, "And then")]);
    dsh.prompt("s", "One.").await;
    dsh.prompt("s", "Never run.").await;
    viewer.until_deltas(1).await;
    dsh.ok("session.delete", json!({"sessionId": "s"})).await;
    viewer.until(|frame| frame["type"] == "session/removed").await;
    dsh.ok("session.create", json!({"sessionId": "s"})).await;

    let mut news = Vec::new();
    while news.len() < 5 {
        let frame = host.next().await.unwrap();
        news.push(format!("{} {}", frame["type"].as_str().unwrap(), frame["running"]));
    }
    let expected = [
        "host/session-status true",
        "host/session-updated null",
        "host/session-status false",
        "host/session-removed null",
        "host/session-added null",
    ];
    assert_eq!(news, expected);
    assert_eq!((dsh.mock.received().len(), dsh.events("s").await.len()), (1, 0));
}

#[tokio::test]
async fn history_is_paged_by_bytes_and_leaves_streams_out_unless_asked() {
    let (dsh, mut viewer) = start(Chat, "").await;
    for _ in 0..3 {
        dsh.mock.script([Answer::new(Chat).text(["x".repeat(400_000)]).finish()]);
        dsh.prompt("s", "More.").await;
        viewer.turn_end().await;
    }
    let page = dsh.ok("session.history", json!({"sessionId": "s", "maxMessages": 100})).await;
    assert!(
        page["hasMore"] == true
            && page.to_string().len() < 1 << 20
            && !page.to_string().contains("text-chunks")
    );
    let (mut events, mut page) = (Vec::new(), json!({"hasMore": true}));
    while page["hasMore"] == true {
        page = dsh
            .ok(
                "session.history",
                json!({"sessionId": "s", "streams": true, "beforeSeq": page["firstSeq"]}),
            )
            .await;
        events.splice(
            0..0,
            page["events"].as_array().unwrap().iter().map(|item| item["event"].clone()),
        );
    }
    assert!(events == viewer.events);
}

#[tokio::test]
async fn an_old_log_continues_through_a_fork_and_an_open_one_is_repaired_only_when_prompted() {
    use crate::generate::{Happening, write_log};
    let mut dsh = Dsh::start(Chat, "").await;
    let story = [Happening::Prompt("Earlier.".into())];
    let unknown = write_log("odd", 4, &story).replace("user/message", "acme/message");
    let bundle = write_log("old", 0, &story) + &write_log("open", 4, &story) + &unknown;
    assert_eq!(
        dsh.post("/api/session.import").body(bundle.clone()).send().await.unwrap().status(),
        200
    );
    dsh.stop("TERM").await;
    dsh.serve().await;
    assert_eq!(dsh.stdout(&["export", "old", "open", "odd"]).await, bundle);
    for id in ["old", "odd"] {
        assert_eq!(
            dsh.refusal("session.prompt", json!({"sessionId": id, "content": text("Now.")})).await,
            "409 session-needs-fork"
        );
    }
    assert!(dsh.mock.received().is_empty());

    for id in ["old", "open"] {
        assert_eq!(dsh.stdout(&["chat", "--session", id, "Now."]).await, "Fine.\n");
        assert_eq!(
            dsh.mock.last_body()["messages"],
            json!([{"role": "user", "content": "Earlier."}, {"role": "user", "content": "Now."}])
        );
    }
    assert_eq!(of_type(&dsh.events("open").await, "turn/end")[0]["reason"]["kind"], "interrupted");
}

#[tokio::test]
async fn an_older_log_comes_with_its_messages_in_todays_shape() {
    let (dsh, _) = start(Chat, "").await;
    let result = json!({"type": "tool-result", "toolCallId": "c", "content": text("found")});
    let lines = [
        json!({"type": "session", "version": 0, "id": "old", "createdAt": 1}),
        json!({"type": "steering/message", "seq": 0, "time": 1, "data": {"content": text("go")}}),
        json!({"type": "tool/result", "seq": 1, "time": 2, "data": {"message": {"content": [result]}}}),
        json!({"type": "turn/end", "seq": 2, "time": 3, "data": {"turn": 1}}),
    ];
    let log: String = lines.iter().map(|line| format!("{line}\n")).collect();
    assert_eq!(dsh.post("/api/session.import").body(log).send().await.unwrap().status(), 200);
    assert_eq!(dsh.ok("session.get", json!({"sessionId": "old"})).await["needsFork"], true);

    let page = dsh.ok("session.history", json!({"sessionId": "old"})).await;
    let items = page["events"].as_array().unwrap();
    let events: Vec<_> = items.iter().map(|item| item["event"].clone()).collect();
    assert_eq!(events, lines[1..]);
    assert_eq!(items[0]["message"]["role"], "user");
    assert_eq!(items[1]["message"]["content"], text("found"));
    assert_eq!(items[1]["message"]["toolCallId"], "c");
    assert_eq!(items[2].get("message"), None);

    let mut viewer = Viewer::connect(&dsh.url, "mux").await.unwrap();
    viewer.subscribe(json!({"sessionId": "old", "afterSeq": -1})).await;
    let frame = viewer.until(|frame| frame["event"]["seq"] == 1).await;
    assert_eq!((&frame["event"], &frame["message"]), (&lines[2], &items[1]["message"]));
}
