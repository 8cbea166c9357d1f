//! The usage ledger, erasure and retention.

use serde_json::{Value, json};

use crate::support::*;

async fn usage(dsh: &Dsh, query: Value) -> Value {
    dsh.ok("usage.list", query).await["items"].take()
}

#[tokio::test]
async fn every_attempt_is_billed_once_and_outlives_its_session_and_its_user() {
    let dsh = Dsh::start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "s", "user": "someone@example.com"})).await;
    dsh.mock.script([Reply::raw(500, "").header("retry-after", "0")]);
    let counted = dsh.ask("s", "A private matter.").await["usage"].take();
    let fork = dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"].take();
    let total = usage(&dsh, json!({})).await[0].take();
    assert_eq!((&total["attempts"], &total["estimatedAttempts"]), (&json!(2), &json!(0)));
    assert_eq!(
        (&total["inputTokens"], &total["outputTokens"]),
        (&counted["inputTokens"], &counted["outputTokens"])
    );

    let token = dsh.mint(json!({"user": "someone@example.com"})).await;
    let mut viewer = dsh.follow(fork.as_str().unwrap()).await;
    dsh.mock.script([Answer::stalling(Chat, "Sixteen bytes so")]);
    dsh.prompt(fork.as_str().unwrap(), "More.").await;
    viewer.until_deltas(1).await;
    dsh.ok("user.erase", json!({"user": "someone@example.com"})).await;

    let today = jiff::Timestamp::now().to_string()[..10].to_owned();
    let by = json!({"by": ["user", "day", "provider", "model"], "from": today, "to": dsh::storage::now_ms()});
    let [item] = &usage(&dsh, by).await.as_array().unwrap().clone()[..] else { panic!() };
    assert_eq!(
        (item.get("user"), &item["day"], &item["model"]),
        (None, &json!(today), &json!("m"))
    );
    assert_eq!((&item["attempts"], &item["estimatedAttempts"]), (&json!(3), &json!(1)));
    assert_eq!(item["outputTokens"], counted["outputTokens"].as_u64().unwrap() + 4);
    assert_eq!(usage(&dsh, json!({"to": "2001-01-01"})).await, json!([]));
    assert_eq!(dsh.ok("session.list", json!({})).await["items"], json!([]));
    assert!(Viewer::connect_as(&token, &dsh.url, "mux").await.is_err());

    dsh.ok("store.compact", json!({})).await;
    let read = || std::fs::read(dsh.path("data/sessions.v2.redb")).unwrap();
    let file = dsh.database.as_deref().map_or_else(read, crate::database::file_bytes);
    assert!(memchr::memmem::find(&file, b"someone@example.com").is_none());
}

#[tokio::test]
async fn retention_counts_from_arrival_and_spares_a_session_that_has_work() {
    let dsh = Dsh::start(Chat, &format!("retention.days = {}", 3.0 / 86_400.0)).await;
    let exists =
        async |id| dsh.refusal("session.get", json!({"sessionId": id})).await == "200 accepted";
    dsh.ok("session.create", json!({"sessionId": "busy"})).await;
    dsh.mock.script([Answer::stalling(Chat, "Well")]);
    dsh.prompt("busy", "Hello.").await;
    let old = dsh::storage::log::Header::new("old", 1).line().to_owned() + "\n";
    let arrived = std::time::Instant::now();
    dsh.post("/api/session.import").body(old).send().await.unwrap().error_for_status().unwrap();
    eventually("its removal", async || !exists("old").await).await;
    assert!(arrived.elapsed().as_secs() >= 3 && exists("busy").await);
}
