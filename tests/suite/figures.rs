//! Attempts as rows, and compared in groups.

use dsh::storage::log::{Header, ModelConfig, RequestSetup};
use dsh::storage::model::{Block, Chunk, FinishReason, Message, TimedChunk, pack};
use dsh::storage::view::{Journal, Settled, State, TurnEnd};
use serde_json::{Value, json};

use crate::support::*;

/// A log of one attempt that was asked at time 0, with tokens at these times and its end at the last.
fn log(id: &str, model: &str, times: &[i64]) -> String {
    let (mut journal, (&end, tokens)) =
        (Journal::new(id, State::default()), times.split_last().unwrap());
    journal.freeze_time(Some(0));
    journal.await_answer("");
    let config = ModelConfig { provider: "p".into(), model: model.into(), ..Default::default() };
    journal.set_request_header(RequestSetup { config, ..Default::default() }, None, false);
    let finish = Chunk::Finish { reason: FinishReason::Stop, replay_state: None };
    let chunks = tokens.iter().map(|&time| (time, Chunk::text(0, "a"))).chain([(end, finish)]);
    let stream = pack(&Vec::from_iter(chunks.map(|(time, chunk)| TimedChunk { time, chunk })));
    let message = Message::assistant(vec![Block::text("a")], "p", model, None);
    journal.freeze_time(Some(end));
    journal.settle(&Settled { message: Some(&message), ..Settled::failed(&stream) });
    journal.end_turn(&TurnEnd::Completed);
    [vec![Header::new(id, 0).line().to_owned()], journal.take().lines].concat().join("\n") + "\n"
}

async fn rows(dsh: &Dsh, args: &[&str]) -> Vec<Value> {
    let output = dsh.stdout(&[args, &["--json"]].concat()).await;
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn one_odd_timestamp_moves_no_median_and_every_wait_can_be_a_stall() {
    let dsh = Dsh::new(Chat, "").await;
    let logs = [
        log("a", "fast", &[100, 200, 200]),
        log("b", "fast", &[120, 220, 220]),
        log("odd", "fast", &[300, 1 << 40, 1 << 40]),
        log("c", "=slow,\"x", &[900, 1000, 9000]),
    ];
    dsh.run_with_input(&["import", "-"], logs.concat().as_bytes()).await;
    let figures = |row: &Value| {
        json!(
            [
                "model",
                "attempts",
                "stalls",
                "firstTokenMedianMs",
                "firstTokenP95Ms",
                "tokensPerSecondMedian"
            ]
            .map(|name| &row[name])
        )
    };
    assert_eq!(
        Value::from_iter(rows(&dsh, &["stats", "--by", "model,day"]).await.iter().map(figures)),
        json!([["=slow,\"x", 1, 2, 900, 900, 20.0], ["fast", 3, 1, 120, 300, 20.0]])
    );
    assert!(dsh.stdout(&["stats"]).await.contains("tokens a second         20.0"));
    assert_eq!(rows(&dsh, &["attempts", "c"]).await[0]["longestGapMs"], 8000);

    let table = dsh.stdout(&["attempts", "--model", "=slow,\"x"]).await;
    let mut reader = csv::Reader::from_reader(table.as_bytes());
    let [row] =
        &reader.deserialize().map(Result::unwrap).collect::<Vec<serde_json::Map<_, _>>>()[..]
    else {
        panic!("{table}")
    };
    assert_eq!(
        json!([row["sessionId"], row["model"], row["user"]]),
        json!(["c", "'=slow,\"x", ""])
    );
}

#[tokio::test]
async fn a_back_off_is_not_the_models_and_a_fork_has_only_its_own_attempts() {
    let (mut dsh, _) = start(Chat, "").await;
    dsh.mock.script([Reply::raw(429, "Later.").header("retry-after-ms", "1500")]);
    dsh.ask("s", "Hello.").await;
    let fork = dsh.stdout(&["fork", "s"]).await.trim().to_owned();
    dsh.mock.script([Reply::raw(401, "No.")]);
    dsh.ask(&fork, "Again.").await;
    assert_eq!(dsh.metric(r#"dsh_first_token_seconds_count{model="m"}"#).await, 1.0);

    let before = rows(&dsh, &["attempts"]).await;
    let gist =
        |row: &Value| json!([row["sessionId"], row["model"], row["outcome"], row["failure"]]);
    assert_eq!(
        Value::from_iter(before.iter().map(gist)),
        json!([
            [fork, "m", "failed", "AUTH"],
            ["s", "m", "failed", "RATE_LIMIT"],
            ["s", "m", "answered", null]
        ])
    );
    let stats = dsh.ok("session.stats", json!({"sessionId": "s"})).await;
    let of_step = stats["attempts"][1]["firstDeltaMs"].as_u64().unwrap();
    assert!(of_step >= before[2]["firstTokenMs"].as_u64().unwrap() + 1500);

    // Stored tallies give the same, and are brought up to date.
    dsh.stop("TERM").await;
    dsh.stdout(&["compact"]).await;
    assert_eq!(rows(&dsh, &["attempts"]).await, before);
    dsh.serve().await;
    dsh.ask("s", "More.").await;
    assert_eq!(rows(&dsh, &["stats"]).await[0]["attempts"], 4);
}

#[tokio::test]
async fn a_summary_counts_and_a_user_sees_only_their_own() {
    let (dsh, _) = start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "own", "user": "a"})).await;
    for id in ["s", "own", "own"] {
        dsh.ask(id, "Hello.").await;
    }
    dsh.ok("session.summarise", json!({"sessionId": "own"})).await;
    let token = dsh.mint(json!({"user": "a"})).await;
    let (_, stats) = dsh.send_as(&token, "attempt.stats", json!({"payload": {}})).await;
    let billed = &dsh.ok("usage.list", json!({"user": "a"})).await["items"][0];
    let session = dsh.ok("session.stats", json!({"sessionId": "own"})).await;
    for name in ["attempts", "inputTokens", "outputTokens"] {
        assert_eq!(stats["value"]["items"][0][name], billed[name], "{name}");
    }
    assert_eq!(
        (&billed["attempts"], &session["outputTokens"]),
        (&json!(3), &billed["outputTokens"])
    );
}
