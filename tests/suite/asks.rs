//! What a model can be asked, on each protocol.

use base64::prelude::{BASE64_STANDARD, Engine};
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
            assert_eq!(of_type(&viewer.events, "request/notice")[0]["code"], "NOT_JSON");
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
async fn thinking_gives_way_to_a_forced_call() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.script([Reply::raw(400, "Thinking mode does not support this tool_choice")]);
    let settings = json!({"toolChoice": "required", "reasoningEffort": "high"});
    let body = next_body(&dsh, &mut viewer, settings).await;
    assert_eq!(
        (&body["tool_choice"], &body["reasoning_effort"]),
        (&json!("required"), &json!("none"))
    );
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

fn file(name: &str, bytes: &[u8]) -> Value {
    let data = BASE64_STANDARD.encode(bytes);
    json!({"type": "file", "mediaType": "application/octet-stream", "name": name, "data": data})
}

#[tokio::test]
async fn files_are_kept_as_attachments_and_sent_in_each_protocols_form() {
    const PDF: &[u8] = b"\r\n%PDF-1.4 \xff";
    let utf16: Vec<_> = "\u{feff}café".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (protocol, kind) in [(Chat, "file"), (Messages, "document"), (Responses, "input_file")] {
        let (dsh, mut viewer) = start(protocol, "").await;
        let content =
            [file("a.pdf", PDF), file("b.txt", &utf16), file("c.csv", "\u{feff}thé".as_bytes())];
        dsh.ok("session.prompt", json!({"sessionId": "s", "content": content})).await;
        let prompt = viewer.event("user/message").await;
        viewer.turn_end().await;
        let body = dsh.mock.last_body().to_string();
        assert!(body.contains(&format!(r#""type":"{kind}""#)), "{body}");
        assert!(body.contains(&BASE64_STANDARD.encode(PDF)));
        assert!(body.contains(r">\ncafé\n<") && body.contains(r">\nthé\n<"), "{body}");
        let id = prompt["content"][0]["attachment"]["attachmentId"].as_str().unwrap();
        let kept = dsh.get(&format!("/api/attachment?id={id}")).send().await.unwrap();
        assert_eq!(kept.bytes().await.unwrap(), PDF);

        let latin = json!({"sessionId": "s", "content": [file("d.txt", b"caf\xe9")]});
        assert_eq!(dsh.refusal("session.prompt", latin).await, "400 bad-request");
    }
}

#[tokio::test]
async fn a_pdf_that_the_model_refuses_is_left_out_and_the_user_is_told() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.improvise(|protocol, body| match body.to_string().contains("file_data") {
        true => Reply::raw(400, "unknown variant `file`"),
        false => Answer::saying(protocol, "Fine."),
    });
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [file("a.pdf", b"%PDF-")]})).await;
    let notice = viewer.event("request/notice").await;
    assert!(notice["message"].as_str().unwrap().starts_with("1 PDF is left out"));
    assert_eq!(viewer.turn_end().await["kind"], "completed");
}
