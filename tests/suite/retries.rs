//! `session.retry`, `wait`, fallbacks and server-sent events.

use serde_json::{Value, json};

use crate::support::*;

async fn retry(dsh: &Dsh, mut payload: Value) -> String {
    (payload["sessionId"], payload["wait"]) = ("s".into(), true.into());
    assert_eq!(dsh.ok("session.retry", payload).await["reason"]["kind"], "completed");
    said(&dsh.mock.last_body())
}

#[tokio::test]
async fn a_retry_goes_back_to_a_step_a_prompt_or_an_answer() {
    let (dsh, _) = start(Chat, "").await;
    assert_eq!(dsh.refusal("session.retry", json!({"sessionId": "s"})).await, "400 bad-request");
    dsh.mock.script([
        Answer::saying(Chat, "A1"),
        Answer::calling(Chat, &[("c", "ls", "{}")]),
        Answer::saying(Chat, "A2"),
    ]);
    dsh.ask("s", "P1").await;
    let waiting = dsh.ask("s", "P2").await;
    assert_eq!((&waiting["turn"], &waiting["calls"][0]["callId"]), (&json!(2), &json!("c")));
    assert_eq!(dsh.refusal("session.retry", json!({"sessionId": "s"})).await, "409 conflict");
    let result = json!({"sessionId": "s", "callId": "c", "content": text("R"), "wait": true});
    assert_eq!(dsh.ok("session.toolResult", result).await["text"], "A2");
    let events = dsh.events("s").await;
    let (prompts, answers) =
        (seqs_of(&events, "user/message"), seqs_of(&events, "assistant/message"));

    let first = "user: P1 | assistant: A1";
    for _ in 0..2 {
        assert_eq!(
            retry(&dsh, json!({})).await,
            format!("{first} | user: P2 | assistant:  | tool: R")
        );
    }
    assert_eq!(retry(&dsh, json!({"seq": answers[1]})).await, format!("{first} | user: P2"));
    for edit in ["E1", "E2"] {
        let edited = json!({"seq": prompts[1], "content": text(edit)});
        assert_eq!(retry(&dsh, edited).await, format!("{first} | user: {edit}"));
    }
    let shown = dsh.stdout(&["show", "s"]).await;
    assert!(
        shown.contains("E2") && ["P2", "E1", "A2"].iter().all(|old| !shown.contains(old)),
        "{shown}"
    );
    let shown = dsh.stdout(&["show", "s", "--all"]).await;
    assert!(["P2", "E1", "A2", "E2"].iter().all(|any| shown.contains(any)), "{shown}");

    assert_eq!(retry(&dsh, json!({"seq": prompts[0]})).await, "user: P1");
    for (payload, refusal) in [
        (json!({"sessionId": "s", "seq": prompts[1]}), "409 session-needs-fork"),
        (json!({"sessionId": "s", "seq": 0}), "400 bad-request"),
        (json!({"sessionId": "s", "content": text("X")}), "400 bad-request"),
    ] {
        assert_eq!(dsh.refusal("session.retry", payload).await, refusal);
    }
}

#[tokio::test]
async fn a_failed_turn_is_tried_again_and_a_repeated_call_gives_the_same_answer() {
    let (dsh, _) = start(Chat, "").await;
    dsh.mock.script([Reply::raw(401, "No.")]);
    for (method, payload, kind) in [
        ("session.prompt", json!({"sessionId": "s", "content": text("P"), "wait": true}), "error"),
        ("session.retry", json!({"sessionId": "s", "wait": true}), "completed"),
    ] {
        let call = json!({"rpcId": method, "payload": payload});
        let first = dsh.send(method, call.clone()).await;
        assert_eq!(first.1["value"]["reason"]["kind"], kind);
        assert_eq!(dsh.send(method, call).await, first);
    }
    assert!(dsh.mock.received().iter().map(|it| said(&it.body)).eq(["user: P"; 2]));

    let events = dsh.events("s").await;
    let attempt = json!({"sessionId": "s", "seq": seqs_of(&events, "assistant/attempt")[0]});
    assert_eq!(retry(&dsh, attempt.clone()).await, "user: P");
    retry(&dsh, json!({"seq": seqs_of(&events, "user/message")[0]})).await;
    assert_eq!(dsh.refusal("session.retry", attempt).await, "409 session-needs-fork");
}

#[tokio::test]
async fn a_wait_ends_when_its_prompt_is_withdrawn_or_its_session_deleted() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::stalling(Chat, "Well")]);
    dsh.prompt("s", "First.").await;
    viewer.until_deltas(1).await;
    for (method, refusal) in [
        ("session.withdraw", "409 prompt-not-waiting"),
        ("session.delete", "404 session-not-found"),
    ] {
        let ending = async {
            let frame = viewer.until(|frame| frame["waiting"]["prompts"][0].is_object()).await;
            let mut payload = json!({"sessionId": "s"});
            if method == "session.withdraw" {
                payload["promptId"] = frame["waiting"]["prompts"][0]["promptId"].clone();
            }
            dsh.ok(method, payload).await
        };
        let waiting = json!({"sessionId": "s", "content": text("Next."), "wait": true});
        assert_eq!(tokio::join!(dsh.refusal("session.prompt", waiting), ending).0, refusal);
    }
}

#[tokio::test]
async fn fallbacks_are_tried_before_any_wait_and_the_log_says_who_answered() {
    let (dsh, _) = start(Chat, "providers.other = { base_url = 'MOCK', models = ['o'] }").await;
    let fallbacks = json!([{"provider": "other"}, {"model": "small"}]);
    dsh.ok("session.configure", json!({"sessionId": "s", "fallbacks": fallbacks})).await;
    let busy = || Reply::raw(429, "").header("retry-after", "0");
    dsh.mock.script([Reply::raw(429, "").header("retry-after", "100"), Answer::saying(Chat, "1")]);
    dsh.mock.script([Reply::raw(401, ""), busy(), busy(), busy(), Answer::saying(Chat, "2")]);
    for text in ["1", "2", "Fine."] {
        assert_eq!(dsh.ask("s", "Hello.").await["text"], text);
    }
    let asked: Vec<_> = dsh.mock.received().iter().map(|it| it.body["model"].clone()).collect();
    assert_eq!(asked, ["m", "o", "m", "o", "small", "o", "small", "m"]);
    let events = dsh.events("s").await;
    let answers = of_type(&events, "assistant/message");
    assert!(answers.iter().map(|it| &it["message"]["source"]["model"]).eq(["o", "small", "m"]));
    assert_eq!(of_type(&events, "llm/retry").len(), 1);
    let billed = dsh.ok("usage.list", json!({"by": ["model"]})).await["items"].take();
    assert!(
        billed.as_array().unwrap().iter().map(|it| it["attempts"].as_u64().unwrap()).eq([3, 3, 2])
    );
}

#[tokio::test]
async fn server_sent_events_have_their_seqs_as_ids_and_resume_from_the_last() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", "Hello.").await;
    let stored = dsh.events("s").await.len();
    let events =
        dsh.get("/api/session.events?sessionId=s&afterSeq=-1").header("last-event-id", "3");
    let (mut response, mut body) = (events.send().await.unwrap(), String::new());
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    while body.matches("turn/end").count() < 2 || !body.ends_with("\n\n") {
        let piece = String::from_utf8(response.chunk().await.unwrap().unwrap().into()).unwrap();
        if piece.contains("session/subscribed") {
            dsh.prompt("s", "Again.").await;
        }
        body += &piece;
    }
    let ids: Vec<usize> =
        body.lines().filter_map(|line| line.strip_prefix("id: ")?.parse().ok()).collect();
    assert!(ids.len() > stored && ids.iter().copied().eq(4..4 + ids.len()), "{ids:?}");
    assert!(body.contains(r#""type":"chunk""#));
    assert_eq!(dsh.get("/api/session.events?sessionId=none").send().await.unwrap().status(), 404);
}
