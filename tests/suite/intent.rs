//! A call acts on what it names, or is refused.

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::*;

#[tokio::test]
async fn a_different_prompt_under_a_used_rpc_id_is_a_conflict() {
    async fn status(dsh: &Dsh, content: Value, mode: &str) -> u16 {
        let payload = json!({"sessionId": "s", "content": content, "mode": mode});
        dsh.send("session.prompt", json!({"rpcId": "r", "payload": payload})).await.0
    }
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let image = json!({"type": "image", "mediaType": "image/png", "data": PIXEL});
    let first = || json!([{"type": "text", "text": "One."}, image]);
    assert_eq!(status(&dsh, first(), "queue").await, 200);
    viewer.turn_end().await;
    for _ in ["before a restart", "after it"] {
        assert_eq!(status(&dsh, first(), "queue").await, 200);
        assert_eq!(status(&dsh, first(), "steer").await, 409);
        assert_eq!(status(&dsh, text("One."), "queue").await, 409);
        dsh.stop("KILL").await;
        dsh.serve().await;
    }
    assert_eq!(dsh.mock.received().len(), 1);
}

#[tokio::test]
async fn an_unknown_member_is_refused_by_name_wherever_it_is() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let document: Value = dsh.get("/api/openapi.json").send().await.unwrap().json().await.unwrap();
    // The AI SDK posts whatever the page adds to its body, and is not a method.
    let paths = document["paths"].as_object().unwrap().iter();
    let operations = paths.filter(|(path, _)| !path.contains("ai-sdk")).map(|(_, it)| it);
    let methods = operations
        .filter(|path| path["post"]["requestBody"]["content"]["application/json"].is_object())
        .map(|path| path["post"]["operationId"].as_str().unwrap());
    let mut calls: Vec<_> = methods
        .map(|method| (method, json!({"payload": {"owner": "x", "sessionId": "s"}})))
        .collect();
    assert!(calls.len() > 20);
    let part = json!({"type": "text", "text": "Hi.", "owner": "x"});
    calls.extend([
        ("session.list", json!({"payload": {}, "owner": "x"})),
        ("session.create", json!({"payload": {"tools": [{"name": "ls", "owner": "x"}]}})),
        ("session.prompt", json!({"payload": {"sessionId": "s", "content": [part]}})),
    ]);
    for (method, body) in calls {
        let (status, result) = dsh.send(method, body).await;
        assert!(status == 400 && result.to_string().contains("owner"), "{method}: {result}");
    }
    let filtered = dsh.post("/api/session.list?owner=x").body(r#"{"payload":{}}"#);
    assert_eq!(filtered.send().await.unwrap().status(), 400);
    viewer.subscribe(json!({"sessionId": "s", "owner": "x"})).await;
    let refusal = viewer.until(|frame| frame["type"] == "stream/error").await;
    assert!(refusal.to_string().contains("owner"));
    assert_eq!((dsh.events("s").await.len(), dsh.stdout(&["list"]).await.lines().count()), (0, 1));
}

#[tokio::test]
async fn a_listing_by_id_prefix_has_pages_and_takes_a_query() {
    let dsh = Dsh::start(Chat, "").await;
    for id in ["a", "b1", "b2x", "b3", "b4x", "c"] {
        dsh.ok("session.create", json!({"sessionId": id})).await;
    }
    let page = async |payload| {
        let mut page = dsh.ok("session.list", payload).await;
        let items = page["items"].as_array().unwrap().iter();
        (items.map(|item| item["sessionId"].clone()).collect::<Value>(), page["nextCursor"].take())
    };
    let (first, cursor) = page(json!({"idPrefix": "b", "limit": 2})).await;
    assert_eq!(first, json!(["b1", "b2x"]));
    let second = page(json!({"idPrefix": "b", "limit": 2, "cursor": cursor})).await;
    assert_eq!(second, (json!(["b3", "b4x"]), Value::Null));
    assert_eq!(page(json!({"idPrefix": "b", "query": "X"})).await.0, json!(["b2x", "b4x"]));
    assert_eq!(dsh.refusal("session.list", json!({"cursor": cursor})).await, "400 bad-request");
}

#[tokio::test]
async fn a_late_cancel_spares_the_turn_that_waits_for_an_mcp_server() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    dsh.prompt("s", "One.").await;
    viewer.turn_end().await;
    for (named, ending) in [(1, "completed"), (3, "aborted")] {
        dsh.stop("TERM").await;
        std::fs::write(dsh.path("config.toml"), "[mcp.slow]\ncommand = 'sleep'\nargs = ['3']")
            .unwrap();
        dsh.serve().await;
        let mut viewer = dsh.follow("s").await;
        dsh.prompt("s", "Again.").await;
        dsh.ok("session.cancel", json!({"sessionId": "s", "turn": named})).await;
        assert_eq!(viewer.turn_end().await["kind"], ending);
    }
}

#[tokio::test]
async fn chats_at_once_with_no_server_all_finish_and_each_goes_to_its_own_provider() {
    let (dsh, other) = (Dsh::new(Chat, "").await, Mock::start().await);
    let chat = |args: &[&str]| dsh.command(&[&["chat"], args].concat()).spawn().unwrap();
    let (first_reply, first_may_end) = Answer::saying(Chat, "The first.").held_at(1);
    dsh.mock.script([first_reply]);
    let first = chat(&["One.", "--base-url", &dsh.mock.url]);
    eventually("the first request", async || dsh.mock.received().len() == 1).await;

    let (replies, gates): (Vec<_>, Vec<_>) =
        (0..6).map(|_| Answer::saying(Chat, "A later one.").held_at(1)).unzip();
    other.script(replies);
    let later: Vec<_> = (0..6).map(|_| chat(&["Two.", "--base-url", &other.url])).collect();
    assert!(dsh.stdout(&["chat", "A private matter."]).await.contains("It is not a model"));
    // It has its prompt still to come, and must not keep the first from ending.
    let mut idle = chat(&["--base-url", &other.url]);
    eventually("the later requests", async || other.received().len() == 6).await;
    first_may_end.notify_one();
    eventually("the first's end", async || {
        dsh.stdout(&["list"]).await.matches("[running]").count() == 6
    })
    .await;
    gates.iter().for_each(|gate| gate.notify_one());
    for command in later {
        assert_eq!(Output::of(command).await.stdout, "A later one.\n");
    }
    assert_eq!(Output::of(first).await.stdout, "The first.\n");
    idle.stdin.take().unwrap().write_all(b"Three.\n").await.unwrap();
    assert_eq!(Output::of(idle).await.stdout, "Fine.\n");
    assert_eq!((dsh.mock.received().len(), other.received().len()), (1, 7));
}

#[tokio::test]
async fn chats_that_start_and_end_over_each_other_all_get_their_answer() {
    let dsh = Dsh::new(Chat, "").await;
    let chats = async |_| {
        for _ in 0..4 {
            assert_eq!(dsh.stdout(&["chat", "Hi.", "--base-url", &dsh.mock.url]).await, "Fine.\n");
        }
    };
    futures_util::future::join_all((0..8).map(chats)).await;
    assert_eq!(dsh.stdout(&["list"]).await.lines().count(), 32);
}

#[tokio::test]
async fn a_fork_takes_the_settings_of_the_point_that_it_starts_from() {
    let (dsh, mut viewer) = start(Chat, "").await;
    for name in ["first", "second", "unused"] {
        dsh.ok("session.configure", json!({"sessionId": "s", "system": name, "model": name})).await;
        if name != "unused" {
            dsh.prompt("s", "Hello.").await;
            viewer.turn_end().await;
        }
    }
    let seq_of = |kind: &str, nth| {
        viewer.events.iter().filter(|event| event["type"] == kind).nth(nth).unwrap()["seq"].clone()
    };
    for (at_seq, name) in [
        (json!(0), "first"),
        (seq_of("turn/end", 0), "first"),
        (seq_of("user/message", 1), "second"),
        (seq_of("turn/end", 1), "second"),
        (Value::Null, "unused"),
    ] {
        let fork = dsh.ok("session.fork", json!({"sessionId": "s", "atSeq": at_seq})).await;
        let id = fork["sessionId"].as_str().unwrap();
        let mut viewer = dsh.follow(id).await;
        dsh.prompt(id, "Again.").await;
        viewer.turn_end().await;
        let sent = dsh.mock.last_body();
        assert!(
            sent["model"] == name && sent["messages"][0]["content"] == name,
            "{at_seq}: {sent}"
        );
        assert_eq!(sent["tools"][0]["function"]["name"], "ls");
    }
}

#[tokio::test]
async fn a_fork_or_a_restored_session_never_falls_back_to_another_provider() {
    let (source, mut viewer) =
        start(Chat, "providers.private = { base_url = 'MOCK', models = ['m'] }").await;
    source.ok("session.configure", json!({"sessionId": "s", "provider": "private"})).await;
    source.prompt("s", "A private matter.").await;
    viewer.turn_end().await;
    let dsh = Dsh::start(Chat, "").await;
    dsh.run_with_input(&["import", "-"], source.stdout(&["export", "s"]).await.as_bytes()).await;
    let fork =
        dsh.ok("session.fork", json!({"sessionId": "s", "atSeq": viewer.events.len() - 1})).await;
    for id in ["s", fork["sessionId"].as_str().unwrap()] {
        let mut viewer = dsh.follow(id).await;
        dsh.prompt(id, "Go on.").await;
        assert_eq!(viewer.turn_end().await["error"]["code"], "NO_ADAPTER");
    }
    assert!(dsh.mock.received().is_empty());
}

#[tokio::test]
async fn chats_that_queue_in_one_session_each_go_to_their_own_provider() {
    let (dsh, other) = (Dsh::new(Chat, "").await, Mock::start().await);
    let (reply, first_may_end) = Answer::saying(Chat, "The first.").held_at(1);
    dsh.mock.script([reply]);
    let mut chats =
        vec![dsh.command(&["chat", "One.", "--base-url", &dsh.mock.url]).spawn().unwrap()];
    eventually("the first request", async || dsh.mock.received().len() == 1).await;
    let listed: Value = serde_json::from_str(&dsh.stdout(&["list", "--json"]).await).unwrap();
    let id = listed["sessionId"].as_str().unwrap();
    for args in [&["Two."][..], &["Three.", "--base-url", &other.url]] {
        chats.push(dsh.command(&[&["chat", "--session", id], args].concat()).spawn().unwrap());
        eventually("the prompt", async || dsh.stdout(&["export", id]).await.contains(args[0]))
            .await;
    }
    first_may_end.notify_one();
    for (chat, answer) in chats.into_iter().zip(["The first.", "It is not a model", "Fine."]) {
        assert!(Output::of(chat).await.stdout.contains(answer), "{answer}");
    }
    assert_eq!(other.received().len(), 1);
}

#[tokio::test]
async fn a_piped_chat_does_not_queue_for_ever_behind_a_call_that_nobody_answers() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::calling(Chat, &[("c", "ls", "{}")])]);
    dsh.prompt("s", "Go.").await;
    viewer.event("tool/call").await;
    let output = dsh.run(&["chat", "--session", "s", "--tool-wait", "1", "Hello."]).await;
    assert!(output.code == 1 && output.stderr.contains("was not run"), "{}", output.stderr);
    let pending = dsh.ok("session.pending", json!({"sessionId": "s"})).await;
    assert!(pending["prompts"] == json!([]) && pending["calls"][0]["callId"] == "c");
}

#[tokio::test]
async fn a_prompt_that_waited_in_a_backup_runs_once_when_it_is_sent_again() {
    let (source, mut viewer) = start(Chat, "").await;
    source.mock.script([Answer::stalling(Chat, "Hm")]);
    source.prompt("s", "Go.").await;
    viewer.until_deltas(1).await;
    let queued = json!({"rpcId": "q", "payload": {"sessionId": "s", "content": text("Queued.")}});
    source.send("session.prompt", queued.clone()).await;
    let dsh = Dsh::start(Chat, "").await;
    dsh.run_with_input(&["import", "-"], source.stdout(&["export", "s"]).await.as_bytes()).await;
    let mut viewer = dsh.follow("s").await;
    assert_eq!(dsh.send("session.prompt", queued).await.0, 200);
    viewer.until(|frame| frame["event"]["data"]["reason"]["kind"] == "completed").await;
    assert_eq!(of_type(&viewer.events, "user/message").len(), 2);
    assert_eq!(dsh.ok("session.pending", json!({"sessionId": "s"})).await["prompts"], json!([]));
}

#[tokio::test]
async fn a_session_does_not_export_the_forks_of_a_deleted_one_with_its_id() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.prompt("s", "A private matter.").await;
    viewer.turn_end().await;
    dsh.stdout(&["fork", "s"]).await;
    dsh.stdout(&["delete", "--yes", "s"]).await;
    dsh.ok("session.create", json!({"sessionId": "s"})).await;
    for _ in ["as created", "compacted"] {
        assert_eq!(dsh.stdout(&["export", "s", "--subagents"]).await.lines().count(), 1);
        dsh.stdout(&["compact"]).await;
    }
}
