//! What a viewer lays a session out by.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn every_event_has_a_brief_and_a_retry_says_what_it_takes_back() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", &"长".repeat(200)).await;
    dsh.ok("session.retry", json!({"sessionId": "s", "wait": true})).await;
    let page = dsh.ok("session.briefs", json!({"sessionId": "s"})).await;
    let (briefs, events) = (page["briefs"].as_array().unwrap(), dsh.events("s").await);
    let outline = |it: &Value| json!([it["seq"], it["time"], it["type"]]);
    assert!(briefs.iter().map(outline).eq(events.iter().map(outline)));
    let first = |name: &str, value: Value| briefs.iter().find(|it| it[name] == value).unwrap();
    assert_eq!(first("role", json!("user"))["label"], "长".repeat(80));
    assert_eq!(first("rewinds", json!(true))["replaces"], first("role", json!("assistant"))["seq"]);
    let rest = dsh.ok("session.briefs", json!({"sessionId": "s", "afterSeq": 999})).await;
    assert_eq!(rest, json!({"briefs": [], "hasMore": false, "lastSeq": page["lastSeq"]}));
}

#[tokio::test]
async fn the_figures_of_two_parts_add_up_to_those_of_the_whole() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ask("s", "One.").await;
    let middle = dsh.events("s").await.len();
    dsh.ask("s", "Two.").await;
    let whole = dsh.ok("session.stats", json!({"sessionId": "s"})).await;
    let before = dsh.ok("session.stats", json!({"sessionId": "s", "beforeSeq": middle})).await;
    let after = dsh.ok("session.stats", json!({"sessionId": "s", "fromSeq": middle})).await;
    assert_eq!(json!([before["attempts"][0], after["attempts"][0]]), whole["attempts"]);
    assert_eq!(
        json!([before["steps"], after["steps"], before["lastSeq"]]),
        json!([1, 1, middle - 1])
    );
}
