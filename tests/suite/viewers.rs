use futures_util::SinkExt;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

#[tokio::test]
async fn a_viewer_that_stops_reading_delays_nobody_and_is_caught_up_without_a_gap() {
    let (dsh, mut stalled) = start(Chat, "").await;
    let mut keen =
        dsh.follow_with(json!({"sessionId": "s", "packed": true, "streams": false})).await;
    // Far more than socket buffers and the feed's backlog hold.
    dsh.mock.script([Answer::new(Chat)
        .text(std::iter::repeat_n("x".repeat(6000), 3000))
        .finish()
        .paced(1)]);
    dsh.prompt("s", "Flood.").await;
    assert_eq!(keen.turn_end().await["kind"], "completed");
    assert!(of_type(&keen.events, "assistant/message")[0].get("stream").is_none());

    stalled.turn_end().await;
    stalled.until(|frame| frame["type"] == "session/subscribed").await;
    assert!(stalled.events == dsh.events("s").await);
    assert!(stalled.snapshots == 2 && dsh.metric("dsh_catch_ups_total").await >= 1.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn viewers_who_join_at_any_moment_all_see_the_same() {
    let (dsh, mut first) = start(Messages, "").await;
    dsh.mock.improvise(|protocol, _| Answer::saying(protocol, &"word ".repeat(30)).paced(1));
    for _ in 0..6 {
        dsh.prompt("s", "Again.").await;
    }
    let mut viewers = Vec::new();
    for n in 0..40 {
        let mut viewer = Viewer::connect(&dsh.url, "mux").await.unwrap();
        viewer.subscribe(json!({"sessionId": "s", "afterSeq": -1, "packed": n % 2 == 0})).await;
        viewers.push(viewer);
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    let is_last = |frame: &serde_json::Value| {
        frame["event"]["type"] == "turn/end" && frame["event"]["data"]["turn"] == 6
    };
    first.until(is_last).await;
    for mut viewer in viewers {
        viewer.until(is_last).await;
        assert!(viewer.events == first.events);
    }
}

#[tokio::test]
async fn leaving_does_not_cancel_and_coming_back_resumes_from_a_seq() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let (reply, gate) = Answer::saying(Chat, "One two three").held_at(1);
    dsh.mock.script([reply]);
    dsh.prompt("s", "Count.").await;
    viewer.until_deltas(1).await;
    let (seen, attempt_id) = (viewer.events.clone(), viewer.attempt_id.clone());
    drop(viewer);

    let mut viewer = dsh.follow_with(json!({"sessionId": "s", "afterSeq": seen.len() - 1})).await;
    assert_eq!(
        (&viewer.attempt_id, json!(viewer.chunks[0].chunk)["type"].as_str()),
        (&attempt_id, Some("block-start"))
    );
    gate.notify_one();
    viewer.turn_end().await;
    assert_eq!([seen, viewer.events].concat(), dsh.events("s").await);
}

#[tokio::test]
async fn bad_messages_get_errors_and_unsubscribing_stops_frames() {
    let (dsh, mut viewer) = start(Chat, "timeouts.heartbeat = 0.3").await;
    for (message, code) in [
        (Message::text("{"), "bad-request"),
        (Message::binary(&b"x"[..]), "bad-request"),
        (Message::text(r#"{"type":"subscribe","sessionId":"none"}"#), "session-not-found"),
    ] {
        viewer
            .socket
            .send(Message::text(r#"{"type":"unsubscribe","sessionId":"s"}"#))
            .await
            .unwrap();
        viewer.socket.send(message).await.unwrap();
        assert_eq!(
            viewer.until(|frame| frame["type"] == "stream/error").await["error"]["code"],
            code
        );
    }
    dsh.prompt("s", "Hello.").await;
    viewer.until(|frame| frame["type"] == "heartbeat").await;
    viewer.until(|frame| frame["type"] == "heartbeat").await;
    assert!(viewer.events.is_empty());
}

#[tokio::test]
async fn a_socket_that_answers_no_ping_is_closed() {
    let (dsh, _dead) = start(Chat, "timeouts.heartbeat = 0.2").await;
    assert_eq!(dsh.metric("dsh_sockets").await, 1.0);
    eventually("the close", async || dsh.metric("dsh_sockets").await == 0.0).await;
}

#[tokio::test]
async fn a_viewer_sees_what_an_import_adds() {
    let (source, mut viewer) = start(Chat, "").await;
    let (target, empty) = (Dsh::start(Chat, "").await, source.stdout(&["export", "s"]).await);
    source.prompt("s", "Hello.").await;
    viewer.turn_end().await;
    target.run_with_input(&["import", "-"], empty.as_bytes()).await;
    let mut watcher = target.follow("s").await;
    target.run_with_input(&["import", "-"], source.stdout(&["export", "s"]).await.as_bytes()).await;
    watcher.turn_end().await;
    assert_eq!(watcher.events, viewer.events);
}

#[tokio::test]
async fn a_long_queue_is_not_sent_whole_for_each_prompt() {
    const QUEUED: usize = 400;
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::stalling(Chat, "Hm")]);
    dsh.prompt("s", "Go.").await;
    viewer.until_deltas(1).await;
    for _ in 0..QUEUED {
        dsh.prompt("s", "And then this.").await;
    }
    let mut lists_sent = 0;
    while viewer.waiting["prompts"].as_array().unwrap().len() < QUEUED {
        viewer.until(|frame| frame["type"] == "session/waiting").await;
        lists_sent += 1;
    }
    assert!(lists_sent < QUEUED / 4, "{lists_sent}");
}

#[tokio::test]
async fn a_viewer_that_is_behind_never_follows_a_new_session_with_a_deleted_ones_id() {
    let (dsh, mut behind) = start(Chat, "").await;
    let mut keen = dsh.follow("s").await;
    // The first prompt fills the socket's buffers, and the turns after it overrun the feed.
    let large = "x".repeat(dsh::limits::PROMPT_BYTES);
    dsh.mock.improvise(|protocol, _| Answer::saying(protocol, &"word ".repeat(600)).paced(1));
    dsh.prompt("s", &large).await;
    keen.turn_end().await;
    dsh.ok("session.delete", json!({"sessionId": "s"})).await;
    dsh.ok("session.create", json!({"sessionId": "s"})).await;
    for _ in 0..30 {
        dsh.ok("session.rename", json!({"sessionId": "s", "title": "A stranger's"})).await;
    }
    let is_over = |frame: &serde_json::Value| {
        ["session/removed", "session/subscribed", "stream/error"]
            .contains(&frame["type"].as_str().unwrap())
    };
    assert_eq!(behind.until(is_over).await["type"], "session/removed");
    assert!(behind.events == keen.events[..behind.events.len()]);
}

#[tokio::test]
async fn a_stalled_viewers_backlog_is_bounded_by_its_size_too() {
    let (dsh, mut stalled) = start(Chat, "").await;
    // Fewer batches than the backlog has places.
    dsh.mock.script([Answer::new(Chat).text(vec!["x".repeat(100_000); 200]).finish().paced(1)]);
    dsh.prompt("s", "Flood.").await;
    eventually("the end", async || {
        dsh.metric(r#"dsh_turns_total{reason="completed"}"#).await == 1.0
    })
    .await;
    stalled.turn_end().await;
    // On a slow machine it also falls behind once before its socket is full.
    assert!(dsh.metric("dsh_catch_ups_total").await >= 1.0);
}
