//! Our own requests as they were sent, and steps that are run again.

use serde_json::{Value, json};

use crate::support::*;

async fn attempts(dsh: &Dsh, id: &str) -> Vec<String> {
    let stats = dsh.ok("session.stats", json!({"sessionId": id})).await;
    stats["attempts"].as_array().unwrap().iter().map(|it| it["seq"].to_string()).collect()
}

async fn bodies(dsh: &Dsh, id: &str) -> Vec<String> {
    let mut bodies = Vec::new();
    for seq in attempts(dsh, id).await {
        bodies.push(dsh.stdout(&["request", id, "--seq", &seq]).await);
    }
    bodies
}

fn received(dsh: &Dsh) -> Vec<String> {
    dsh.mock.received().iter().map(|it| it.body.to_string()).collect()
}

/// A failure, a call with an image before it, and an answer.
async fn conversation(protocol: Protocol) -> Dsh {
    let (dsh, _) = start(protocol, "").await;
    let call = Answer::new(protocol)
        .signed_reasoning(["I should have a look."], &"signature".repeat(9))
        .call("call_of_some_length", "ls", r#"{"path": "a folder of some length"}"#);
    dsh.mock.script([
        Reply::raw(500, "Oops.").header("retry-after-ms", "1"),
        call.finish().header("request-id", "r-1"),
    ]);
    let image = json!({"type": "image", "mediaType": "image/png", "data": PIXEL});
    let content = json!([image, {"type": "text", "text": "What's in this 图 of mine?"}]);
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": content, "wait": true})).await;
    let result = json!({"sessionId": "s", "callId": "call_of_some_length", "content": text("A file, and another one."), "wait": true});
    dsh.ok("session.toolResult", result).await;
    dsh
}

#[tokio::test]
async fn each_request_comes_back_exactly_whatever_has_changed_since() {
    for protocol in [Chat, Messages, Responses] {
        let mut dsh = conversation(protocol).await;
        dsh.ok(
            "session.configure",
            json!({"sessionId": "s", "system": "Be brief.", "temperature": 1}),
        )
        .await;
        dsh.ask("s", "More.").await;
        dsh.restart().await;
        dsh.ask("s", "And more.").await;
        dsh.ok("store.compact", json!({})).await;
        let fork = dsh.stdout(&["fork", "s"]).await;
        dsh.stdout(&["delete", "--yes", "s"]).await;
        dsh.protocol = if protocol == Chat { Messages } else { Chat };
        dsh.restart().await;
        assert_eq!(bodies(&dsh, fork.trim()).await, received(&dsh));
        assert!(!dsh.stdout(&["export", "--all"]).await.contains(&dsh.mock.url));
    }
}

#[tokio::test]
async fn an_import_says_that_it_is_rebuilt_and_keeps_the_requests_id() {
    let (dsh, restored) = (conversation(Chat).await, Dsh::start(Chat, "").await);
    restored.run_with_input(&["import", "-"], dsh.stdout(&["export", "s"]).await.as_bytes()).await;
    let seq: u64 = attempts(&dsh, "s").await[1].parse().unwrap();
    for (server, is_rebuilt) in [(&dsh, false), (&restored, true)] {
        let sent = server.ok("session.request", json!({"sessionId": "s", "seq": seq})).await;
        let expected = json!([is_rebuilt, "r-1", dsh.mock.received()[1].body]);
        assert_eq!(json!([sent["rebuilt"], sent["requestId"], sent["body"]]), expected);
    }
    assert!(restored.run(&["request", "s"]).await.stderr.contains("rebuilt"));

    let command = dsh.stdout(&["request", "s", "--curl"]).await;
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", &command])
        .envs([("API_KEY", "fake"), ("no_proxy", "*")])
        .output()
        .await
        .unwrap();
    let all = received(&dsh);
    assert!(all.len() == 4 && all[3] == all[2] && !command.contains(KEY));
}

#[tokio::test]
async fn a_crash_keeps_the_request_and_an_answer_names_its_model() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let named = Answer::new(Chat).event(json!({"model": "m-2027", "choices": []})).text(["Yes."]);
    dsh.mock.script([Answer::saying(Chat, &"word ".repeat(3000)).paced(10), named.finish()]);
    dsh.prompt("s", "Hello.").await;
    viewer.until_deltas(170).await;
    dsh.restart().await;
    eventually("the second attempt", async || attempts(&dsh, "s").await.len() == 2).await;
    let mut noted = Vec::new();
    for seq in attempts(&dsh, "s").await {
        let sent = dsh
            .ok("session.request", json!({"sessionId": "s", "seq": seq.parse::<u64>().unwrap()}))
            .await;
        noted.push(json!([sent["rebuilt"], sent["answeredBy"]]));
    }
    assert_eq!(Value::from(noted), json!([[false, null], [false, "m-2027"]]));
}

#[tokio::test]
async fn any_step_runs_again_in_a_fork_and_no_tool_does() {
    let mut dsh = conversation(Chat).await;
    let (before, seqs, sent) = (dsh.events("s").await, attempts(&dsh, "s").await, received(&dsh));
    for (seq, sent) in seqs.iter().zip(&sent) {
        dsh.mock.script([Answer::new(Chat).text(["Look."]).call("d", "ls", "{}").finish()]);
        assert_eq!(dsh.stdout(&["rerun", "s", "--seq", seq]).await, "Look.\n→ ls {}\n");
        assert_eq!(dsh.mock.last_body().to_string(), *sent);
    }
    dsh.stop("TERM").await;
    let other = Mock::start().await;
    dsh.stdout(&["rerun", "s", "--base-url", &other.url, "--protocol", "chat", "--model", "big"])
        .await;
    let asked = other.last_body();
    assert_eq!(
        json!([asked["model"], asked["messages"][2]["content"]]),
        json!(["big", "A file, and another one."])
    );
    assert!(dsh.run(&["rerun", "s"]).await.stderr.contains("not set up here"));
    assert_eq!((dsh.events("s").await, dsh.mock.received().len()), (before, 6));
    assert_eq!(dsh.stdout(&["list", "--parent", "s"]).await.lines().count(), 4);
}

#[tokio::test]
async fn a_proxied_step_runs_again_with_its_own_tools_and_parameters() {
    let dsh = Dsh::start(Chat, "").await;
    let mut body = crate::proxy::history(&["Look."]);
    let tool = json!({"name": "mcp__its__look", "description": "", "parameters": {"type": "object", "properties": {}}});
    let tools = json!([{"type": "function", "function": tool}, {"type": "web_search"}]);
    let more = json!({"top_p": 0.5, "max_tokens": 77, "tools": tools});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    crate::proxy::exchange(crate::proxy::proxied(&dsh, &body)).await;
    let mut id = crate::proxy::only_session(&dsh).await;
    for (model, cap) in [("m", json!(77)), ("other", Value::Null)] {
        dsh.stdout(&["rerun", &id, "--model", model]).await;
        let forks = dsh.ok("session.list", json!({"parentSessionId": id})).await;
        id = forks["items"][0]["sessionId"].as_str().unwrap().to_owned();
        let asked = dsh.mock.last_body();
        assert_eq!(
            json!([asked["top_p"], asked["max_tokens"], asked["tools"]]),
            json!([0.5, cap, more["tools"]])
        );
    }
    dsh.ask(&id, "And now?").await;
    let asked = dsh.mock.last_body();
    assert_eq!([asked.get("top_p"), asked.get("tools")], [None; 2]);
}

#[tokio::test]
async fn a_fallback_or_another_model_is_not_sent_what_was_meant_for_the_first() {
    let config = "[providers.spare]\nbase_url = 'MOCK'\nprotocol = 'chat'\nmodels = ['small']";
    let (dsh, _) = start(Chat, config).await;
    let settings = json!({"sessionId": "s", "maxTokens": 77, "extraBody": {"own": 1}, "fallbacks": [{"provider": "spare"}]});
    dsh.ok("session.configure", settings).await;
    dsh.mock.script([Reply::raw(500, "Oops.")]);
    dsh.ask("s", "Hello.").await;
    dsh.stdout(&["rerun", "s"]).await;
    assert_eq!(received(&dsh)[2], received(&dsh)[1]);
    dsh.stdout(&["rerun", "s", "--model", "other"]).await;
    assert!(!received(&dsh)[3].contains("77"));
}
