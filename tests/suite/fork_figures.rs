//! The figures of a fork tell what it used itself from what it inherited.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_fork_counts_its_own_turns_apart_from_those_of_its_ancestors() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.prompt("s", "Hello.").await;
    viewer.turn_end().await;
    let mut id = json!("s");
    for generation in 1..=2 {
        let parent = dsh.ok("session.stats", json!({"sessionId": id})).await;
        assert_eq!(parent.get("inherited").is_some(), generation > 1);
        id = dsh.ok("session.fork", json!({"sessionId": id})).await["sessionId"].take();
        dsh.stdout(&["chat", "--session", id.as_str().unwrap(), "Again."]).await;
        let fork = dsh.ok("session.stats", json!({"sessionId": id})).await;
        assert_eq!((&fork["turns"], &fork["own"]["turns"]), (&json!(generation + 1), &json!(1)));
        for figure in ["turns", "deltas", "outputTokens"] {
            assert_eq!(fork["inherited"][figure], parent[figure], "{figure}");
        }
    }
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn an_imported_fork_shows_its_own_tokens() {
    let dsh = Dsh::new(Chat, "").await;
    let log = provided("DSH_TEST_DATA").join("faults/fork-usage.jsonl");
    dsh.stdout(&["import", log.to_str().unwrap()]).await;
    let stats: Value = dsh.stdout(&["stats", "child", "--json"]).await.parse().unwrap();
    let shares = [&stats, &stats["own"], &stats["inherited"]];
    assert_eq!(shares.map(|share| &share["outputTokens"]), [113, 3, 110]);
    let text = dsh.stdout(&["stats", "child"]).await;
    let lines = text.lines().filter_map(|line| line.strip_prefix("tokens in, out"));
    assert_eq!(lines.map(str::trim).collect::<Vec<_>>(), ["0, 113", "0, 3", "0, 110"]);
}
