//! Users' sessions, and what their tokens reach.

use serde_json::{Value, json};

use crate::mcp::scripted;
use crate::support::*;

/// The status and the code of a call with a user's token, as in `404 session-not-found`.
async fn outcome(dsh: &Dsh, token: &str, method: &str, payload: Value) -> String {
    let (status, result) = dsh.send_as(token, method, json!({"payload": payload})).await;
    format!("{status} {}", result["error"]["code"].as_str().unwrap_or("ok"))
}

async fn value(dsh: &Dsh, token: &str, method: &str, payload: Value) -> Value {
    let (status, mut result) = dsh.send_as(token, method, json!({"payload": payload})).await;
    assert_eq!(status, 200, "{method}: {result}");
    result["value"].take()
}

async fn listed(dsh: &Dsh, token: &str, filter: Value) -> Vec<String> {
    let items = value(dsh, token, "session.list", filter).await["items"].take();
    let id = |item: &Value| item["sessionId"].as_str().unwrap().to_owned();
    let mut ids: Vec<_> = items.as_array().unwrap().iter().map(id).collect();
    ids.sort();
    ids
}

#[tokio::test]
async fn no_operation_tells_a_stranger_anything_of_anothers_session() {
    let dsh = Dsh::start(Chat, "").await;
    let tools = json!([{"name": "ls"}]);
    dsh.ok("session.create", json!({"sessionId": "hers", "user": "a", "tools": tools})).await;
    dsh.mock.script([Answer::calling(Chat, &[("c", "ls", "{}")])]);
    let image = json!([{"type": "image", "mediaType": "image/png", "data": PIXEL}]);
    dsh.ok("session.prompt", json!({"sessionId": "hers", "content": image, "wait": true})).await;
    let before = dsh.events("hers").await;
    let attachment =
        &of_type(&before, "user/message")[0]["content"][0]["attachment"]["attachmentId"];
    let stranger = dsh.mint(json!({"user": "b", "tools": ["ls"]})).await;
    let document: Value = dsh.get("/api/openapi.json").send().await.unwrap().json().await.unwrap();

    let mut allowed = Vec::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (verb, operation) in operations.as_object().unwrap() {
            let name = operation["operationId"].as_str().unwrap();
            let attempt = async |id: &str| {
                let samples = json!({
                    "sessionId": id, "content": text("Hi."), "title": "T", "callId": "c", "seq": 0,
                    "approved": true, "promptId": "p", "user": "a", "texts": [], "ownerKey": "",
                    "query": "e", "stamps": {},
                    "id": attachment, "url": "/api/session.export?all=true",
                });
                let url = format!("{}{}", dsh.url, path.replace("{id}", id));
                let request = dsh.http.request(verb.to_uppercase().parse().unwrap(), url);
                let parameters = operation["parameters"].as_array().into_iter().flatten();
                let query: Vec<_> = parameters
                    .filter(|it| it["in"] == "query")
                    .filter_map(|it| {
                        Some((it["name"].as_str()?, samples[it["name"].as_str()?].as_str()?))
                    })
                    .collect();
                let envelope = &operation["requestBody"]["content"]["application/json"]["schema"];
                let body = match envelope["properties"]["payload"]["$ref"].as_str() {
                    Some(schema) => {
                        let required =
                            document.pointer(&schema[1..]).unwrap()["required"].as_array();
                        let names = required.into_iter().flatten().filter_map(Value::as_str);
                        json!({"payload": names.map(|it| (it, samples[it].clone())).collect::<Value>()})
                    }
                    None => json!({"id": id, "trigger": "regenerate-message", "messages": []}),
                };
                let response =
                    request.query(&query).bearer_auth(&stranger).json(&body).send().await.unwrap();
                (response.status().as_u16(), response.text().await.unwrap().replace("none", "hers"))
            };
            let (status, reply) = attempt("hers").await;
            if ![403, 404].contains(&status) {
                assert!(!reply.contains("hers"), "{name}: {reply}");
                allowed.push(format!("{name} {status}"));
            }
            if name != "session.create" && name != "session.list" {
                assert_eq!((status, reply), attempt("none").await, "{name}");
            }
        }
    }
    allowed.sort();
    let expected = [
        "ai-sdk.chat 400",
        "ai-sdk.resume 204",
        "attempt.list 200",
        "attempt.stats 200",
        "events.host 400",
        "events.mux 400",
        "health 200",
        "session.create 200",
        "session.list 200",
        "session.search 200",
    ];
    assert_eq!(allowed, expected);

    let mut mux = Viewer::connect_as(&stranger, &dsh.url, "mux").await.unwrap();
    for after_seq in [json!(-1), Value::Null] {
        mux.subscribe(json!({"sessionId": "hers", "afterSeq": after_seq})).await;
        assert_eq!(mux.next().await.unwrap()["error"]["code"], "session-not-found");
    }
    assert_eq!(dsh.events("hers").await, before);
    let mut host = Viewer::connect_as(&stranger, &dsh.url, "host").await.unwrap();
    assert_eq!(
        outcome(&dsh, &stranger, "session.create", json!({"sessionId": "hers"})).await,
        "409 session-exists"
    );
    dsh.ok("session.delete", json!({"sessionId": "hers"})).await;
    value(&dsh, &stranger, "session.create", json!({"sessionId": "his"})).await;
    assert_eq!(
        host.next().await.unwrap(),
        json!({"type": "host/session-added", "sessionId": "his"})
    );
}

#[tokio::test]
async fn a_token_does_what_is_listed_for_it_with_the_settings_that_it_was_minted_with() {
    let mut dsh = Dsh::start(Chat, &scripted("")).await;
    let settings = json!({"system": "Be kind.", "tools": [{"name": "mine"}, {"name": "theirs"}]});
    let token = dsh.mint(json!({"user": "a", "settings": settings, "tools": ["mine"]})).await;
    dsh.stop("KILL").await;
    dsh.serve().await;
    for more in [
        json!({"system": ""}),
        json!({"metadata": {}}),
        json!({"messages": []}),
        json!({"user": "b"}),
    ] {
        assert_eq!(outcome(&dsh, &token, "session.create", more).await, "403 forbidden");
    }
    value(&dsh, &token, "session.create", json!({"sessionId": "s"})).await;
    dsh.mock.script([Answer::calling(Chat, &[("m", "mine", "{}"), ("t", "theirs", "{}")])]);
    let image = json!([{"type": "image", "mediaType": "image/png", "data": PIXEL}]);
    value(
        &dsh,
        &token,
        "session.prompt",
        json!({"sessionId": "s", "content": image, "wait": true}),
    )
    .await;
    let answer = |call| json!({"sessionId": "s", "callId": call, "content": text("Done.")});
    assert_eq!(outcome(&dsh, &token, "session.toolResult", answer("t")).await, "403 forbidden");
    value(&dsh, &token, "session.toolResult", answer("m")).await;
    value(&dsh, &token, "session.cancel", json!({"sessionId": "s"})).await;

    // A fork takes its settings from the log, and its attachments outlive its parent.
    let events = dsh.events("s").await;
    let at = json!({"sessionId": "s", "atSeq": seqs_of(&events, "assistant/message")[0]});
    let fork = value(&dsh, &token, "session.fork", at).await["sessionId"].take();
    value(&dsh, &token, "session.delete", json!({"sessionId": "s"})).await;
    value(
        &dsh,
        &token,
        "session.prompt",
        json!({"sessionId": fork, "content": text("Hi."), "wait": true}),
    )
    .await;
    for received in dsh.mock.received() {
        let body = received.body.to_string();
        assert!(body.contains("Be kind.") && !body.contains("mcp__"), "{body}");
    }
    let id = &of_type(&events, "user/message")[0]["content"][0]["attachment"]["attachmentId"];
    let image = format!("{}/api/attachment?id={}&token={token}", dsh.url, id.as_str().unwrap());
    assert_eq!(dsh.http.get(image).send().await.unwrap().status(), 200);

    let reader = dsh.mint(json!({"user": "a", "readOnly": true})).await;
    assert_eq!(value(&dsh, &reader, "session.get", json!({"sessionId": fork})).await["user"], "a");
    assert_eq!(
        outcome(&dsh, &reader, "session.fork", json!({"sessionId": fork})).await,
        "403 forbidden"
    );
    let narrow = dsh.mint(json!({"user": "a", "sessionId": "one"})).await;
    assert_eq!(value(&dsh, &narrow, "session.create", json!({})).await["sessionId"], "one");
    assert_eq!(listed(&dsh, &narrow, json!({})).await, ["one"]);
    assert_eq!(
        outcome(&dsh, &narrow, "session.get", json!({"sessionId": fork})).await,
        "404 session-not-found"
    );
    assert_eq!(
        outcome(&dsh, &narrow, "session.fork", json!({"sessionId": "one"})).await,
        "403 forbidden"
    );
    assert_eq!(
        dsh.refusal("token.create", json!({"user": "b", "sessionId": "one"})).await,
        "400 bad-request"
    );
    assert!(!dsh.log().contains(&token));
}

#[tokio::test]
async fn expiry_and_revocation_end_a_token_and_close_what_it_opened() {
    let dsh = Dsh::start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "s", "user": "a"})).await;
    for ttl in [3, 3600] {
        let token = dsh.mint(json!({"user": "a", "ttlSeconds": ttl})).await;
        let mut socket = Viewer::connect_as(&token, &dsh.url, "mux").await.unwrap();
        let events = format!("{}/api/session.events?sessionId=s&token={token}", dsh.url);
        let events = dsh.http.get(events).send().await.unwrap();
        if ttl > 3 {
            dsh.ok("token.revoke", json!({"user": "a"})).await;
        }
        assert_eq!(socket.next().await.unwrap()["error"]["code"], "unauthorized");
        assert_eq!(socket.next().await, None);
        assert!(events.text().await.unwrap().contains("unauthorized"));
        let list = dsh.http.post(format!("{}/api/session.list", dsh.url)).bearer_auth(&token);
        assert_eq!(list.send().await.unwrap().status(), 401);
    }
    assert_eq!(listed(&dsh, &dsh.mint(json!({"user": "a"})).await, json!({})).await, ["s"]);
}

#[tokio::test]
async fn a_users_running_turns_and_daily_tokens_are_capped() {
    let dsh = Dsh::start(Chat, "limits = { user_running_turns = 1, user_daily_tokens = 1 }").await;
    let [a, also_a, b] = [
        dsh.mint(json!({"user": "a"})).await,
        dsh.mint(json!({"user": "a"})).await,
        dsh.mint(json!({"user": "b"})).await,
    ];
    let prompt = async |token: &str| {
        let id = value(&dsh, token, "session.create", json!({})).await["sessionId"].take();
        let payload = json!({"sessionId": id, "content": text("Hi.")});
        (id, dsh.send_as(token, "session.prompt", json!({"payload": payload})).await.1["error"]["message"].take())
    };
    dsh.mock.script([Answer::stalling(Chat, "Well")]);
    let (first, _) = prompt(&a).await;
    eventually("the request", async || dsh.mock.received().len() == 1).await;
    assert_eq!(prompt(&also_a).await.1, "a user may have 1 turns running");
    assert_eq!(prompt(&b).await.1, Value::Null);
    let mut viewer = dsh.follow(first.as_str().unwrap()).await;
    dsh.ok("session.cancel", json!({"sessionId": first})).await;
    viewer.turn_end().await;
    assert_eq!(prompt(&a).await.1, "this user has used the 1 tokens that a day allows");
}

#[tokio::test]
async fn labels_and_seeded_messages_are_listed_inherited_sent_and_backed_up() {
    let dsh = Dsh::start(Chat, "").await;
    let messages = json!([{"role": "user", "content": "Hi."}, {"role": "assistant", "content": text("Hello.")}]);
    let create = json!({"sessionId": "s", "user": "a", "metadata": {"plan": "free"}, "title": "T", "messages": messages});
    dsh.ok("session.create", create).await;
    dsh.ok("session.create", json!({"sessionId": "t", "user": "b", "metadata": {"plan": "free"}}))
        .await;
    assert_eq!(dsh.ask("s", "And?").await["text"], "Fine.");
    assert_eq!(said(&dsh.mock.last_body()), "user: Hi. | assistant: Hello. | user: And?");
    let fork = dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"].take();
    dsh.ok("session.configure", json!({"sessionId": "s", "metadata": {"plan": "paid"}})).await;
    assert_eq!(dsh.refusal("session.list", json!({"user": ""})).await, "400 bad-request");

    for format in ["jsonl", "zip", "dir"] {
        let (backup, restored) = (dsh.path(format), Dsh::start(Chat, "").await);
        dsh.stdout(&["export", "--all", "--format", format, "-o", format]).await;
        for _ in 0..2 {
            restored.stdout(&["import", backup.to_str().unwrap()]).await;
        }
        let free =
            listed(&restored, TOKEN, json!({"user": "a", "metadata": {"plan": "free"}})).await;
        assert_eq!(json!(free), json!([fork]));
        let row = restored.ok("session.get", json!({"sessionId": "s"})).await;
        assert_eq!((&row["title"], &row["metadata"]), (&json!("T"), &json!({"plan": "paid"})));
        let by_user = json!({"by": ["user"]});
        assert_eq!(
            restored.ok("usage.list", by_user.clone()).await,
            dsh.ok("usage.list", by_user).await
        );
    }
}

#[tokio::test]
async fn an_mcp_call_names_its_session_and_user_and_waiting_calls_are_announced() {
    let config = scripted("ON_CALL = 'echo \"$line\" > call'").replace("allow = ['*']", "");
    let dsh = Dsh::start(Chat, &config).await;
    dsh.ok("session.create", json!({"sessionId": "s", "user": "a", "mcpServers": ["sh"]})).await;
    let early = Viewer::connect(&dsh.url, "host").await.unwrap();
    dsh.mock.script([Answer::calling(Chat, &[("c", "mcp__sh__run", "{}")])]);
    let calls = dsh.ask("s", "Run it.").await["calls"].take();
    for mut host in [early, Viewer::connect(&dsh.url, "host").await.unwrap()] {
        let frame = host.until(|frame| frame["type"] == "host/session-waiting").await;
        assert_eq!((&frame["user"], &frame["calls"]), (&json!("a"), &calls));
    }
    let approval = json!({"sessionId": "s", "callId": "c", "approved": true, "wait": true});
    assert_eq!(dsh.ok("session.approve", approval).await["text"], "Fine.");
    let call: Value = serde_json::from_slice(&std::fs::read(dsh.path("call")).unwrap()).unwrap();
    let meta = &call["params"]["_meta"];
    assert_eq!((&meta["dsh/sessionId"], &meta["dsh/user"]), (&json!("s"), &json!("a")));
}
