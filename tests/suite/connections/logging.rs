//! A server whose standard error is not being read.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::time::timeout;

use crate::support::*;

/// Each logs its session's id of 1,000 bytes, so together they overfill a pipe of 64 KiB.
const TURNS: usize = 100;

/// A server that has logged more than its pipe holds, and has then been told to stop.
async fn stopping_with_a_full_pipe(dsh: &mut Dsh) -> Child {
    let args = [&["serve", "--port", "0"][..], &dsh.model_args()].concat();
    let mut server = dsh.command(&args).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.as_mut().unwrap()).lines();
    let ready = lines.next_line().await.unwrap().unwrap();
    dsh.url = ready[ready.find("http").unwrap()..ready.find("/?").unwrap()].to_owned();

    let id = "s".repeat(1000);
    dsh.ok("session.create", json!({"sessionId": id})).await;
    let mut viewer = dsh.follow(&id).await;
    let turns = async {
        for _ in 0..TURNS {
            dsh.prompt(&id, "Hello.").await;
            viewer.turn_end().await;
        }
    };
    timeout(PATIENCE, turns).await.expect("the server froze");
    Dsh::signal(server.id().unwrap(), "TERM").await;
    server
}

#[tokio::test]
async fn an_unread_log_holds_up_neither_the_service_nor_its_stop() {
    let mut dsh = Dsh::new(Chat, "").await;
    let mut server = stopping_with_a_full_pipe(&mut dsh).await;
    assert!(timeout(PATIENCE, server.wait()).await.unwrap().unwrap().success());
}

#[tokio::test]
async fn a_reader_that_comes_late_gets_every_line() {
    let mut dsh = Dsh::new(Chat, "").await;
    let log = Output::of(stopping_with_a_full_pipe(&mut dsh).await).await.stderr;
    assert_eq!(log.lines().filter(|line| line.contains("completed")).count(), TURNS);
    assert!(log.contains("stopping"));
}
