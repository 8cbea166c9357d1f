//! What a model can be asked, on each protocol.

use serde_json::{Value, json};

use crate::support::*;

async fn next_body(dsh: &Dsh, viewer: &mut Viewer, mut settings: Value) -> Value {
    settings["sessionId"] = "s".into();
    dsh.ok("session.configure", settings).await;
    dsh.prompt("s", "Go.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    dsh.mock.last_body()
}

#[tokio::test]
async fn a_schema_a_strict_tool_and_extra_members_reach_the_provider() {
    let open =
        json!({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]});
    let mut closed = open.clone();
    closed["additionalProperties"] = false.into();
    for (protocol, format, tool) in [
        (Chat, "/response_format/json_schema", "/tools/0/function"),
        (Messages, "/output_config/format", "/tools/0"),
        (Responses, "/text/format", "/tools/0"),
    ] {
        let (dsh, mut viewer) = start(protocol, "").await;
        for (schema, is_strict) in [(&closed, true), (&open, false)] {
            let settings = json!({
                "responseFormat": {"name": "answer", "schema": schema},
                "tools": [{"name": "ls", "parameters": open, "strict": true}],
                "extraBody": {"top_p": 0.5, "text": {"verbosity": "low"}, "stream_options": null},
            });
            let body = next_body(&dsh, &mut viewer, settings).await;
            let (format, tool) = (body.pointer(format).unwrap(), body.pointer(tool).unwrap());
            assert_eq!(format["schema"], *schema, "{body}");
            assert!(protocol == Messages || format["strict"] == is_strict);
            assert!(tool["strict"] == true && tool.to_string().contains(&closed.to_string()));
            assert_eq!((&body["top_p"], &body["text"]["verbosity"]), (&json!(0.5), &json!("low")));
            assert!(body.get("stream_options").is_none());
        }
    }
}

#[tokio::test]
async fn a_forced_call_is_demanded_until_the_turn_has_made_one() {
    for (protocol, required, named) in [
        (Chat, json!("required"), json!({"type": "function", "function": {"name": "ls"}})),
        (Messages, json!({"type": "any"}), json!({"type": "tool", "name": "ls"})),
        (Responses, json!("required"), json!({"type": "function", "name": "ls"})),
    ] {
        let (dsh, mut viewer) = start(protocol, "").await;
        for (choice, sent) in [(json!("required"), required), (json!({"name": "ls"}), named)] {
            dsh.mock.script([Answer::calling(protocol, &[("", "ls", "[]")])]);
            let last = next_body(&dsh, &mut viewer, json!({"toolChoice": choice})).await;
            let received = dsh.mock.received();
            assert_eq!(received[received.len() - 2].body["tool_choice"], sent);
            assert!(last.get("tool_choice").is_none());
        }
    }
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused() {
    let (dsh, _) = start(Chat, "").await;
    for mut settings in [
        json!({"toolChoice": {"name": "other"}}),
        json!({"toolChoice": "always"}),
        json!({"responseFormat": {"name": "a b", "schema": {}}}),
        json!({"responseFormat": {"name": "a", "schema": true}}),
        json!({"extraBody": {"stream": false}}),
        json!({"fallbacks": [{"provider": "nowhere"}]}),
        json!({"mcpServers": ["nowhere"]}),
        json!({"context": {"windowTokens": 0}}),
    ] {
        settings["sessionId"] = "s".into();
        assert_eq!(dsh.refusal("session.configure", settings).await, "400 bad-request");
    }
}
