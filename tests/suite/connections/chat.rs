//! `dsh chat`, when an attempt fails or a tool call is another client's to answer.

use serde_json::{Value, json};

use super::terminal::Terminal;
use crate::support::*;

fn cut_short() -> Reply {
    Answer::new(Chat).text(["The answer is 4"]).unfinished()
}

async fn failing_once() -> Dsh {
    let dsh = Dsh::start(Chat, "").await;
    dsh.mock.script([cut_short(), Answer::saying(Chat, "The answer is 5.")]);
    dsh
}

#[tokio::test]
async fn a_pipe_gets_only_text_that_became_the_answer() {
    let dsh = failing_once().await;
    assert_eq!(dsh.stdout(&["chat", "Well?"]).await, "The answer is 5.\n");

    dsh.mock.script([cut_short(), Reply::raw(401, "No.")]);
    let failed = dsh.run(&["chat", "Well?"]).await;
    assert_eq!((failed.code, &failed.stdout[..]), (1, ""));
}

#[tokio::test]
async fn json_names_each_chunks_attempt_and_those_that_were_dropped() {
    let printed = failing_once().await.stdout(&["chat", "Well?", "--json"]).await;
    let lines: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    let text_of = |attempt: u64| -> String {
        let own = lines.iter().filter(|line| line["attempt"] == attempt);
        own.filter_map(|line| line["chunk"]["text"].as_str()).collect()
    };
    assert_eq!([text_of(1), text_of(2)], ["The answer is 4", "The answer is 5."]);
    let dropped = lines.iter().filter(|line| line["dropped"] == true);
    assert_eq!(dropped.map(|line| &line["attempt"]).collect::<Vec<_>>(), [&json!(1)]);
}

#[tokio::test]
async fn a_terminal_is_told_that_an_attempt_was_dropped() {
    let dsh = failing_once().await;
    assert_eq!(
        Terminal::run(&dsh, "chat Well 2>/dev/null").finish().await.1,
        "The answer is 4\n[dropped: that attempt is not part of the answer]\nThe answer is 5.\n"
    );
}

/// A server whose model will call a tool of session `s`, and a viewer that could answer it.
async fn calling_a_client_tool() -> (Dsh, Viewer) {
    let (dsh, viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::calling(Chat, &[("c", "ls", "{}")])]);
    (dsh, viewer)
}

fn result_sent_to_the_model(dsh: &Dsh) -> String {
    dsh.mock.last_body()["messages"][2]["content"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_tool_that_nobody_answers_is_given_up_with_and_without_a_server() {
    for with_server in [true, false] {
        let (mut dsh, _viewer) = calling_a_client_tool().await;
        if !with_server {
            dsh.stop("TERM").await;
        }
        let args = [&["chat", "--session", "s", "Look."][..], &dsh.model_args()].concat();
        assert_eq!(dsh.stdout(&args).await, "Fine.\n");
        assert!(result_sent_to_the_model(&dsh).contains("No client answered"));
    }
}

#[tokio::test]
async fn a_tool_that_another_client_answers_gets_that_result() {
    let (dsh, mut viewer) = calling_a_client_tool().await;
    let chat = dsh.command(&["chat", "--session", "s", "Look."]).spawn().unwrap();
    let waiting = viewer.until(|frame| frame["waiting"]["calls"][0].is_object()).await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    let call_id = &waiting["waiting"]["calls"][0]["callId"];
    let result = json!({"sessionId": "s", "callId": call_id, "content": text("a.txt")});
    dsh.ok("session.toolResult", result).await;
    assert_eq!(Output::of(chat).await.stdout, "Fine.\n");
    assert_eq!(result_sent_to_the_model(&dsh), "a.txt");
}

#[tokio::test]
async fn a_terminal_is_asked_before_a_tool_is_given_up() {
    let (dsh, _viewer) = calling_a_client_tool().await;
    let mut terminal = Terminal::run(&dsh, "chat --session s --tool-wait 1 Look.");
    terminal.answer("y").await;
    terminal.answer("n").await;
    let (code, screen) = terminal.finish().await;
    assert_eq!((code, screen.matches("No client has answered ls.").count()), (0, 2), "{screen}");
    assert!(result_sent_to_the_model(&dsh).contains("No client answered"));
}

#[tokio::test]
async fn a_chat_with_no_server_leaves_a_cut_turn_alone_unless_it_goes_on_in_that_session() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Answer::stalling(Chat, "Half"), Answer::saying(Chat, "Hello.")]);
    dsh.prompt("s", "Go.").await;
    viewer.until_deltas(1).await;
    dsh.stop("KILL").await;

    for (args, ends) in [
        (&["chat", "Hello?"][..], &[][..]),
        (&["chat", "--session", "s", "Well?"], &["interrupted", "completed"]),
    ] {
        dsh.stdout(&[args, &dsh.model_args()[..]].concat()).await;
        let events = dsh.events("s").await;
        assert!(of_type(&events, "turn/end").iter().map(|end| &end["reason"]["kind"]).eq(ends));
    }
}
