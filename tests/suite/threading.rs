//! How proxied requests become conversations.

use serde_json::{Value, json};

use crate::proxy::{exchange, history, only_session, proxied, sessions};
use crate::support::*;

#[tokio::test]
async fn a_divergence_is_a_fork_and_nothing_is_found_across_users() {
    let dsh = Dsh::start(Chat, "").await;
    for said in [&["One."][..], &["One.", "Fine.", "Two."], &["One.", "Fine.", "Other."]] {
        exchange(proxied(&dsh, &history(said))).await;
    }
    exchange(
        proxied(&dsh, &history(&["One.", "Fine.", "Two.", "Fine.", "Three."]))
            .header("x-dsh-user", "a"),
    )
    .await;
    let [first, fork, other] = &sessions(&dsh).await[..] else { panic!("there must be three") };
    assert_eq!(
        (&fork["parentSessionId"], &other["parentSessionId"]),
        (&first["sessionId"], &Value::Null)
    );
    for (session, has, lacks) in
        [(first, "Two.", "Three."), (fork, "Other.", "Two."), (other, "One.", "Other.")]
    {
        let shown = dsh.stdout(&["show", session["sessionId"].as_str().unwrap()]).await;
        assert!(shown.contains(has) && !shown.contains(lacks), "{shown}");
    }
}

#[tokio::test]
async fn calls_get_their_results_also_across_a_restart_and_with_a_repeated_id_or_none() {
    call_twice_with_id("c").await;
    call_twice_with_id("").await;
}

async fn call_twice_with_id(id: &str) {
    let mut dsh = Dsh::start(Chat, "").await;
    let mut body = history(&["List."]);
    for _ in 0..2 {
        dsh.mock.script([Answer::calling(Chat, &[(id, "ls", r#"{"a": 1, "b": 2}"#)])]);
        exchange(proxied(&dsh, &body)).await;
        only_session(&dsh).await;
        dsh.restart().await;
        let call = json!({"id": id, "function": {"name": "ls", "arguments": r#"{"b":2,"a":1}"#}});
        body["messages"].as_array_mut().unwrap().extend([
            json!({"role": "assistant", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": id, "content": "a.txt"}),
        ]);
    }
    exchange(proxied(&dsh, &body)).await;
    let events = dsh.events(&only_session(&dsh).await).await;
    assert_eq!(
        ["turn/start", "step/start", "turn/end"].map(|kind| of_type(&events, kind).len()),
        [1, 3, 1]
    );
    assert!(
        of_type(&events, "tool/result")
            .iter()
            .map(|it| &it["message"]["content"][0]["text"])
            .eq(["a.txt"; 2])
    );
}

#[tokio::test]
async fn titles_and_sub_agents_hang_under_their_parent() {
    let dsh = Dsh::start(Chat, "").await;
    let mut with_tools = history(&["Work."]);
    with_tools["tools"] = json!([{"function": {"name": "ls"}}]);
    let of_agent = |body: &Value| proxied(&dsh, body).header("x-claude-code-session-id", "main");
    tokio::join!(
        exchange(of_agent(&history(&["Give a title."]))),
        exchange(of_agent(&with_tools)),
        exchange(of_agent(&with_tools).header("x-claude-code-agent-id", "sub")),
    );
    let all = sessions(&dsh).await;
    assert_eq!(
        (all.len(), all.iter().filter(|it| it["parentSessionId"] == "main").count()),
        (3, 2)
    );
    assert_eq!(all.iter().find(|it| it["sessionId"] == "main").unwrap()["title"], "Work.");
}

#[tokio::test]
async fn an_agents_own_fork_is_a_fork_and_a_change_made_here_is_noticed() {
    const ANSWER: &str = "An answer that is long enough to tell its conversation by.";
    let dsh = Dsh::start(Chat, "").await;
    dsh.mock.script([Answer::saying(Chat, ANSWER)]);
    for (name, said) in
        [("a", &["One."][..]), ("b", &["One.", ANSWER, "Two."]), ("a", &["One.", ANSWER, "Three."])]
    {
        let mut body = history(said);
        body["tools"] = json!([{"function": {"name": "ls"}}]);
        exchange(proxied(&dsh, &body).header("x-claude-code-session-id", name)).await;
        sessions(&dsh).await;
        dsh.ok("session.rename", json!({"sessionId": name, "title": "Mine"})).await;
    }
    let [_, fork] = &sessions(&dsh).await[..] else { panic!("there must be two") };
    assert_eq!((&fork["sessionId"], &fork["parentSessionId"]), (&json!("b"), &json!("a")));
    for (id, last) in [("a", "Three."), ("b", "Two.")] {
        let seqs = seqs_of(&dsh.events(id).await, "assistant/message");
        let sent = dsh.ok("session.request", json!({"sessionId": id, "seq": seqs[1]})).await;
        assert_eq!((seqs.len(), &sent["body"]["messages"][2]["content"]), (2, &json!(last)));
    }
}

#[tokio::test]
async fn a_stock_answer_joins_nothing_and_a_changed_result_is_a_fork() {
    const REFUSAL: &str = "I am sorry, but that is not something that I can help with.";
    let dsh = Dsh::start(Chat, "").await;
    dsh.mock.script([
        Answer::saying(Chat, REFUSAL),
        Answer::calling(Chat, &[("c", "ls", "{}")]),
        Reply::raw(400, "Too long."),
    ]);
    exchange(proxied(&dsh, &history(&["One."]))).await;
    let body = history(&["Another.", REFUSAL, "Why?"]);
    exchange(proxied(&dsh, &body)).await;
    for result in ["Long.", "Short."] {
        let mut body = body.clone();
        body["messages"].as_array_mut().unwrap().extend([
            json!({"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "ls", "arguments": "{}"}}]}),
            json!({"role": "tool", "tool_call_id": "c", "content": result}),
        ]);
        exchange(proxied(&dsh, &body)).await;
    }
    let [_, second, fork] = &sessions(&dsh).await[..] else { panic!("there must be three") };
    assert_eq!(fork["parentSessionId"], second["sessionId"]);
    assert!(dsh.stdout(&["show", fork["sessionId"].as_str().unwrap()]).await.contains("Short."));
}

#[tokio::test]
async fn a_sliding_window_stays_in_its_named_session() {
    let dsh = Dsh::start(Chat, "").await;
    for said in [&["1"][..], &["1", "Fine.", "2"], &["2", "Fine.", "3"], &["3", "Fine.", "4"]] {
        exchange(proxied(&dsh, &history(said)).header("x-dsh-session", "s")).await;
    }
    assert_eq!(of_type(&dsh.events(&only_session(&dsh).await).await, "user/message").len(), 4);
}

#[tokio::test]
async fn a_session_that_a_request_passes_over_still_stores_only_what_is_new() {
    let dsh = Dsh::start(Chat, "").await;
    for said in [&["One."][..], &["Unrelated."], &["One.", "Fine.", "Two."]] {
        exchange(proxied(&dsh, &history(said)).header("x-dsh-session", "s")).await;
    }
    sessions(&dsh).await;
    let events = dsh.events("s").await;
    let second = of_type(&events, "request/sent")[1].to_string();
    assert!(second.contains("Two.") && !second.contains("One."), "{second}");
}

#[tokio::test]
async fn a_request_may_name_the_last_response_or_its_items() {
    let dsh = Dsh::start(Responses, "").await;
    let item = |id| json!({"type": "message", "id": id, "content": [{"type": "output_text", "text": "Fine."}]});
    let whole = |id, item| {
        let response = json!({"id": id, "status": "completed", "output": [item]});
        let event = json!({"type": "response.completed", "response": response});
        Reply::raw(200, format!("event: response.completed\ndata: {event}\n\n"))
    };
    dsh.mock.script([whole("resp_1", item("msg_1")), whole("resp_2", item("msg_2"))]);
    let by_item =
        json!([{"type": "item_reference", "id": "msg_2"}, {"role": "user", "content": "Three."}]);
    for body in [
        json!({"model": "m", "input": "One."}),
        json!({"model": "m", "input": "Two.", "previous_response_id": "resp_1"}),
        json!({"model": "m", "input": by_item, "stream": true}),
    ] {
        exchange(proxied(&dsh, &body)).await;
    }
    assert_eq!(of_type(&dsh.events(&only_session(&dsh).await).await, "user/message").len(), 3);
}
