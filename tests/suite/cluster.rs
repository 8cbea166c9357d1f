//! Any node serves anything, and one that is lost costs no answer.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::database::sql;
use crate::support::cluster::{Node, Passage, Postgres, cluster};
use crate::support::*;

const SHORT_LEASE: &str = "[cluster]\nlease = 2";

async fn with_session(config: &str) -> (Postgres, [Node; 3]) {
    let (postgres, nodes) = cluster(config).await;
    nodes[0]
        .ok("session.create", json!({"sessionId": "s", "user": "u", "tools": [{"name": "ls"}]}))
        .await;
    (postgres, nodes)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_turn_is_watched_steered_and_answered_through_the_other_nodes() {
    let (_postgres, [a, b, c]) = with_session("").await;
    let (mut early, mut list) =
        (b.follow("s").await, Viewer::connect(&c.url, "host").await.unwrap());
    let (reply, gate) = Answer::new(Chat)
        .text(["one ", "two ", "three"])
        .call("c1", "ls", "{}")
        .finish()
        .held_at(2);
    a.mock.script([reply]);
    a.prompt("s", "Go.").await;
    early.until_deltas(1).await;
    let mut late = c.follow("s").await;
    assert_eq!(late.attempt_id, early.attempt_id);
    assert_eq!(list.until(|frame| frame["type"] == "host/session-status").await["running"], true);
    assert_eq!(c.ok("session.list", json!({})).await["items"][0]["running"], true);

    let token = b.mint(json!({"user": "u", "tools": ["ls"]})).await;
    let image = json!([{"type": "image", "mediaType": "image/png", "data": PIXEL}]);
    let queued = json!({"payload": {"sessionId": "s", "content": image, "mode": "steer"}});
    assert_eq!(c.send_as(&token, "session.prompt", queued).await.0, 200);
    gate.notify_one();
    list.until(|frame| frame["calls"][0]["callId"] == "c1").await;
    assert_eq!(b.ok("session.pending", json!({"sessionId": "s"})).await["calls"][0]["name"], "ls");
    let result = json!({"payload": {"sessionId": "s", "callId": "c1", "content": text("a.txt"), "wait": true}});
    let without_tools = b.mint(json!({"user": "u"})).await;
    assert_eq!(c.send_as(&without_tools, "session.toolResult", result.clone()).await.0, 403);
    assert_eq!(c.send_as(&token, "session.toolResult", result).await.1["value"]["text"], "Fine.");
    assert!(a.mock.last_body().to_string().contains(PIXEL));
    for viewer in [&mut early, &mut late] {
        assert_eq!(viewer.turn_end().await["kind"], "completed");
        assert_eq!(viewer.events, a.events("s").await);
    }

    let ticket = a.post("/api/ticket?url=/api/session.export%3FsessionId=s").send().await.unwrap();
    let ticket = ticket.json::<Value>().await.unwrap()["result"]["value"]["ticket"].take();
    for status in [200, 401] {
        let url = format!("{}/api/session.export?ticket={}", b.url, ticket.as_str().unwrap());
        assert_eq!(b.http.get(url).send().await.unwrap().status(), status);
    }
    let mut users = Viewer::connect_as(&token, &c.url, "mux").await.unwrap();
    a.ok("token.revoke", json!({"user": "u"})).await;
    assert_eq!(users.next().await.unwrap()["error"]["code"], "unauthorized");
    assert_eq!(a.post("/cluster/link").send().await.unwrap().status(), 401);
    b.stdout(&["delete", "--yes", "s"]).await;
    late.until(|frame| frame["type"] == "session/removed").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_proxied_conversation_stays_one_session_as_it_goes_from_node_to_node() {
    use crate::proxy::{history, proxied, sessions};
    let (_postgres, nodes) = cluster("").await;
    let mut said = Vec::new();
    for (turn, node) in nodes.iter().cycle().take(9).enumerate() {
        said.push(format!("Question {turn}."));
        let body = history(&Vec::from_iter(said.iter().map(String::as_str)));
        proxied(node, &body).send().await.unwrap().bytes().await.unwrap();
        said.push("Fine.".to_owned());
    }
    assert_eq!(sessions(&nodes[0]).await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_killed_nodes_turn_goes_on_within_15_seconds_with_all_but_a_second_of_its_tokens() {
    let (_postgres, [mut a, b, c]) = with_session("").await;
    let mut viewer = b.follow("s").await;
    a.mock.script([Answer::saying(Chat, &"word ".repeat(999)).paced(20)]);
    a.prompt("s", "Go.").await;
    viewer.until_deltas(100).await;
    a.dsh.stop("KILL").await;
    let killed = Instant::now();
    let (queued, end) = tokio::join!(c.ask("s", "And this."), viewer.turn_end());
    assert!(killed.elapsed() < Duration::from_secs(15));
    println!("the turn ended {:?} after the kill", killed.elapsed());
    assert_eq!(json!([end["kind"], queued["turn"]]), json!(["completed", 2]));
    let cut = viewer.events.iter().position(|event| event["type"] == "assistant/attempt").unwrap();
    assert!(Viewer::stored_chunks(&viewer.events[..=cut]).len() >= 50);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_node_that_is_cut_off_stops_its_call_to_the_model() {
    let (_postgres, [a, b, _c]) = with_session(SHORT_LEASE).await;
    let (mut far, mut near) = (b.follow("s").await, a.follow("s").await);
    a.mock.script([Answer::stalling(Chat, "Half")]);
    a.prompt("s", "Go.").await;
    far.until_deltas(1).await;
    a.to_database.passage.send_replace(Passage::Silent);
    assert_eq!(far.turn_end().await["kind"], "completed");
    eventually("the end of its call", async || a.mock.open_replies() == 0).await;
    a.to_database.passage.send_replace(Passage::Open);
    near.turn_end().await;
    assert_eq!(near.events, far.events);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_draining_node_finishes_its_answer_and_hands_the_rest_over_at_once() {
    let (_postgres, [mut a, b, _c]) = with_session("").await;
    a.ok("session.create", json!({"sessionId": "t", "tools": [{"name": "ls"}]})).await;
    let mut viewer = b.follow("s").await;
    let (reply, gate) = Answer::saying(Chat, "One whole answer.").held_at(2);
    a.mock.script([Answer::calling(Chat, &[("c1", "ls", "{}")]), reply]);
    a.ask("t", "Call.").await;
    a.prompt("s", "Go.").await;
    viewer.until_deltas(1).await;
    Dsh::signal(a.pid(), "TERM").await;
    eventually("the drain", async || a.get("/healthz").send().await.unwrap().status() == 503).await;
    b.prompt("s", "Next.").await;
    let result = json!({"sessionId": "t", "callId": "c1", "content": text("a.txt"), "wait": true});
    assert_eq!(b.ok("session.toolResult", result).await["text"], "Fine.");
    gate.notify_one();
    assert_eq!(a.dsh.exited().await, Some(0));
    for _ in 0..2 {
        assert_eq!(viewer.turn_end().await["kind"], "completed");
    }
    assert_eq!(of_type(&viewer.events, "assistant/attempt").len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn an_outage_is_refused_clearly_and_then_its_turn_goes_on() {
    let (postgres, [a, b, _c]) = with_session("").await;
    let (mut viewer, token) = (b.follow("s").await, a.mint(json!({"user": "u"})).await);
    a.mock.script([Answer::saying(Chat, &"word ".repeat(999)).paced(20)]);
    a.prompt("s", "Go.").await;
    viewer.until_deltas(5).await;
    postgres.run("stop").await;
    assert_eq!(b.refusal("session.create", json!({})).await, "503 storage-unavailable");
    assert_eq!(b.send_as(&token, "session.list", json!({"payload": {}})).await.0, 503);
    eventually("ill health", async || b.get("/healthz").send().await.unwrap().status() == 503)
        .await;
    eventually("the end of the call", async || a.mock.open_replies() == 0).await;
    postgres.run("start").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    assert!(!(a.log() + &b.log()).contains("pg-test-secret"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_commit_whose_reply_is_lost_is_made_once_and_said_to_be() {
    let postgres = Postgres::start();
    let node = Node::start(&postgres.url, &Mock::start().await, "").await;
    node.ok("session.create", json!({"sessionId": "s"})).await;
    for (title, is_delivered, outcome) in
        [("Delivered", true, "200 accepted"), ("Swallowed", false, "503 storage-unavailable")]
    {
        node.to_database
            .passage
            .send_replace(Passage::BreaksAtCommit { after: title, is_delivered });
        assert_eq!(
            node.refusal("session.rename", json!({"sessionId": "s", "title": title})).await,
            outcome
        );
        assert!(*node.to_database.passage.borrow() == Passage::Open);
    }
    assert_eq!(
        Vec::from_iter(node.events("s").await.iter().map(|it| &it["data"]["title"])),
        ["Delivered"]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres and PgBouncer"]
async fn it_works_through_pgbouncer_in_transaction_mode() {
    let postgres = Postgres::start();
    let mut pooler = tokio::process::Command::from(postgres.command("pool"));
    let mut pooler =
        pooler.kill_on_drop(true).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let url =
        BufReader::new(pooler.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    eventually("PgBouncer's start", async || {
        tokio::net::TcpStream::connect(url.split(['@', '/']).nth(3).unwrap()).await.is_ok()
    })
    .await;
    let mock = Mock::start().await;
    let (a, b) = tokio::join!(Node::start(&url, &mock, ""), Node::start(&url, &mock, ""));
    let converse = async |number: usize| {
        let id = format!("s{number}");
        a.ok("session.create", json!({"sessionId": id})).await;
        for node in [&a, &b, &a, &b] {
            assert_eq!(node.ask(&id, "Hello.").await["text"], "Fine.");
        }
    };
    futures_util::future::join_all((0..20).map(converse)).await;
    b.stdout(&["compact"]).await;
    assert_eq!(a.ok("store.verify", json!({})).await["faults"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn commands_move_a_whole_store_there_and_back_and_print_no_password() {
    let (postgres, mut dsh) = (Postgres::start(), Dsh::new(Chat, "").await);
    dsh.database = None;
    dsh.serve().await;
    dsh.ok("session.create", json!({"sessionId": "s", "user": "u", "metadata": {"a": "\u{0}"}}))
        .await;
    dsh.ask("s", "你好\u{0}").await;
    dsh.stop("TERM").await;
    let backup = dsh.stdout(&["export", "--all"]).await;
    std::fs::write(dsh.path("all.jsonl"), &backup).unwrap();
    let certificate = postgres.dir.path().join("cert.pem");
    let verified =
        format!("{}?sslmode=verify-full&sslrootcert={}", postgres.url, certificate.display());
    let url = verified.replace("127.0.0.1", "localhost");
    dsh.stdout(&["--database", &url, "import", "all.jsonl"]).await;
    assert_eq!(dsh.stdout(&["--database", &url, "export", "--all"]).await, backup);
    dsh.stdout(
        &[&["--database", &url, "chat", "-s", "s", "More."][..], &dsh.model_args()].concat(),
    )
    .await;
    assert!(
        dsh.stdout(&["--database", &url, "search", "more", "--user", "u"]).await.contains("More.")
    );
    assert_eq!(sql(&postgres.url, "SELECT count(*) FROM dsh_nodes"), "0");

    dsh.database = Some(url);
    assert!(
        dsh.run(&["--data-dir", "data", "delete", "--yes", "s"])
            .await
            .stderr
            .contains("two stores")
    );
    dsh.database = Some(String::new());
    assert_eq!(dsh.stdout(&["export", "--all"]).await, backup);

    let wrong_password = postgres.url.replace("secret", "secret-2");
    for bad in [
        &verified,
        &wrong_password,
        "postgres://dsh:pg-test-secret@x@127.0.0.1:1/",
        "pg-test-secret",
    ] {
        dsh.database = Some(bad.to_owned());
        let [list, help] = [dsh.run(&["list"]).await, dsh.run(&["--help"]).await];
        assert!(
            list.code == 1 && !(list.stderr + &help.stdout).contains("pg-test-secret"),
            "{bad}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_chat_with_its_own_provider_waits_for_the_session_and_reaches_no_other() {
    let (_postgres, [a, _b, _c]) = with_session("").await;
    let (own, (reply, gate)) = (Mock::start().await, Answer::saying(Chat, "The first.").held_at(1));
    a.mock.script([reply]);
    a.prompt("s", "Go.").await;
    let chat = a.command(&["chat", "-s", "s", "Private.", "--base-url", &own.url]).spawn().unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    gate.notify_one();
    assert_eq!(Output::of(chat).await.stdout, "Fine.\n");
    assert_eq!((a.mock.received().len(), own.received().len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_node_that_falls_silent_inside_a_statement_does_not_keep_its_locks() {
    let (_postgres, [a, b, _c]) = with_session(SHORT_LEASE).await;
    a.to_database.passage.send_replace(Passage::SilentAt("Half of this"));
    let rename = json!({"sessionId": "s", "title": "Half of this"});
    assert_eq!(a.refusal("session.rename", rename).await, "503 storage-unavailable");
    assert_eq!(b.ask("s", "Hello.").await["text"], "Fine.");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_node_that_cannot_hear_another_serves_viewers_from_the_store_until_their_token_is_revoked()
 {
    let (_postgres, [a, b, _c]) = with_session(SHORT_LEASE).await;
    let token = a.mint(json!({"user": "u"})).await;
    let mut viewer = Viewer::connect_as(&token, &b.url, "mux").await.unwrap();
    viewer.subscribe(json!({"sessionId": "s"})).await;
    viewer.until(|frame| frame["type"] == "session/subscribed").await;
    a.from_peers.passage.send_replace(Passage::Silent);
    a.ask("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    a.ok("token.revoke", json!({"user": "u"})).await;
    a.ask("s", "Not for them.").await;
    let next =
        viewer.until(|frame| frame["type"] == "session/event" || frame["type"] == "stream/error");
    assert_eq!(next.await["error"]["code"], "unauthorized");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_dead_nodes_call_is_still_listed_as_waiting() {
    let (_postgres, [mut a, b, _c]) = with_session("").await;
    let mut list = Viewer::connect(&b.url, "host").await.unwrap();
    a.mock.script([Answer::calling(Chat, &[("c1", "ls", "{}")])]);
    a.ask("s", "Call.").await;
    list.until(|frame| frame["calls"][0]["callId"] == "c1").await;
    a.dsh.stop("KILL").await;
    let pending = b.ok("session.pending", json!({"sessionId": "s"})).await;
    assert_eq!(pending["calls"][0]["callId"], "c1");
    assert_eq!(b.follow("s").await.waiting["calls"], pending["calls"]);
}

async fn chat_through_a_node_that_gets(signal: &str) -> String {
    let (postgres, mock) = (Postgres::start(), Mock::start().await);
    let first = Node::start(&postgres.url, &mock, SHORT_LEASE).await;
    let second = Node::start(&postgres.url, &mock, SHORT_LEASE).await;
    second.ok("session.create", json!({"sessionId": "s"})).await;
    let mut viewer = second.follow("s").await;
    mock.script([Answer::saying(Chat, &"word ".repeat(999)).paced(20)]);
    let chat = second.command(&["chat", "-s", "s", "Go."]).spawn().unwrap();
    viewer.until_deltas(20).await;
    Dsh::signal(first.pid(), signal).await;
    Output::of(chat).await.stdout
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_chat_gets_its_answer_though_the_node_that_it_went_through_dies_or_falls_silent() {
    for signal in ["KILL", "STOP"] {
        assert_eq!(chat_through_a_node_that_gets(signal).await, "Fine.\n", "{signal}");
    }
}
