//! A call acts on what it names, or is refused.

use serde_json::{Value, json};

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
    let operations = document["paths"].as_object().unwrap().values();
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
