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
