//! Whatever a log holds, the request made from it passes a strict checker for each protocol.

use std::collections::HashSet;
use std::sync::Arc;

use dsh::provider::{Dialect, Request, encode};
use dsh::storage::Store;
use dsh::storage::interchange::{ImportOptions, Importer, discover};
use dsh::storage::model::{Block, Message, ToolCall};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::adapters::{assembled, decode};
use crate::generate::{log, seeded};
use crate::support::{Answer, Chat, Messages, Protocol, Responses, provided};

fn is_said(text: &Value) -> bool {
    text.as_str().is_some_and(|text| !text.trim().is_empty())
}

fn is_name(name: &Value) -> bool {
    name.as_str().is_some_and(|name| {
        (1..=64).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    })
}

pub fn check(protocol: Protocol, body: &Value) {
    assert!(is_valid(protocol, body), "{body}");
}

pub fn is_valid(protocol: Protocol, body: &Value) -> bool {
    match protocol {
        Messages => are_valid_messages(body["messages"].as_array().unwrap()),
        Chat => is_valid_chat(body["messages"].as_array().unwrap()),
        Responses => are_valid_items(body["input"].as_array().unwrap()),
    }
}

fn are_valid_items(items: &[Value]) -> bool {
    let mut unanswered = Vec::new();
    let is_valid = |(at, item): (usize, &Value)| match item["type"].as_str().unwrap() {
        "message" => {
            item["content"][0].is_object() && (item["role"] != "user" || unanswered.is_empty())
        }
        "reasoning" => items.get(at + 1).is_some_and(|next| next["role"] != "user"),
        "function_call" => {
            unanswered.push(item["call_id"].clone());
            is_name(&item["name"]) && is_said(&item["call_id"]) && is_said(&item["arguments"])
        }
        "function_call_output" => !unanswered.is_empty() && unanswered.remove(0) == item["call_id"],
        _ => false,
    };
    items.iter().enumerate().all(is_valid) && unanswered.is_empty() && items[0]["role"] == "user"
}

fn are_valid_messages(messages: &[Value]) -> bool {
    let (mut ids, mut unanswered) = (HashSet::new(), Vec::new());
    let mut is_valid = |(position, message): (usize, &Value)| {
        let (blocks, is_user) = (message["content"].as_array().unwrap(), position % 2 == 0);
        let due = std::mem::take(&mut unanswered);
        let answers_come_first =
            due.iter().enumerate().all(|(at, id)| message["content"][at]["tool_use_id"] == *id);
        let is_valid_block = |(at, block): (usize, &Value)| match block["type"].as_str().unwrap() {
            "text" => is_said(&block["text"]),
            "image" => is_user && is_said(&block["source"]["data"]),
            "thinking" => !is_user && block["signature"].is_string(),
            "tool_result" => {
                at < due.len()
                    && block["content"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .all(|part| part["type"] == "image" || is_said(&part["text"]))
            }
            "tool_use" => {
                unanswered.push(block["id"].clone());
                !is_user
                    && is_name(&block["id"])
                    && is_name(&block["name"])
                    && block["input"].is_object()
                    && ids.insert(block["id"].to_string())
            }
            _ => false,
        };
        message["role"] == if is_user { "user" } else { "assistant" }
            && blocks.iter().any(|block| block["type"] != "thinking")
            && answers_come_first
            && blocks.iter().enumerate().all(is_valid_block)
    };
    messages.len() % 2 == 1 && messages.iter().enumerate().all(&mut is_valid)
}

fn is_valid_chat(messages: &[Value]) -> bool {
    let messages = &messages[usize::from(messages[0]["role"] == "system")..];
    let (mut ids, mut unanswered) = (HashSet::new(), Vec::new());
    let is_valid = |message: &Value| match message["role"].as_str().unwrap() {
        "tool" => {
            !unanswered.is_empty()
                && unanswered.remove(0) == message["tool_call_id"]
                && is_said(&message["content"])
        }
        "user" => {
            unanswered.is_empty()
                && (is_said(&message["content"]) || message["content"][0].is_object())
        }
        "assistant" if unanswered.is_empty() && message["content"].is_string() => {
            let calls = message["tool_calls"].as_array().cloned().unwrap_or_default();
            unanswered.extend(calls.iter().map(|call| call["id"].clone()));
            let is_object = |text: &Value| {
                serde_json::from_str::<serde_json::Map<_, _>>(text.as_str().unwrap()).is_ok()
            };
            (is_said(&message["content"]) || !calls.is_empty())
                && calls.iter().all(|call| {
                    let is_kimis = call["id"].as_str().unwrap().starts_with("functions.");
                    (is_kimis || is_name(&call["id"]) && ids.insert(call["id"].to_string()))
                        && is_name(&call["function"]["name"])
                        && is_object(&call["function"]["arguments"])
                })
        }
        _ => false,
    };
    messages.iter().all(is_valid)
        && unanswered.is_empty()
        && messages[0]["role"] == "user"
        && messages[messages.len() - 1]["role"] != "assistant"
}

/// Imports a log, and checks the history after each prefix of it that ends in a message.
fn check_log(log: impl std::io::Read, model: &str) {
    let dir = tempfile::tempdir().unwrap();
    let (store, mut ids) = (Store::open(dir.path()).unwrap(), Vec::new());
    let mut importer = Importer::new(&store, ImportOptions::default(), |outcome| {
        ids.push(outcome.session_id.unwrap())
    });
    importer.import("log", log, None);
    importer.finish();
    for id in ids {
        let journal = store.session(&id).unwrap().journal().unwrap();
        let surface: Vec<_> =
            journal.state().surface().iter().map(|(_, message)| message.clone()).collect();
        for len in (0..surface.len().min(12)).chain([surface.len()]) {
            let request = Request {
                model: model.to_owned(),
                system: journal.state().system_prompt(),
                messages: surface[..len].to_vec(),
                ..Request::default()
            };
            check(Messages, &encode(Messages, Dialect::Anthropic, &request, &|_| None));
            for protocol in [Chat, Responses] {
                check(protocol, &encode(protocol, Dialect::OpenAi, &request, &|_| None));
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_generated_log_gives_a_valid_history(logs in proptest::collection::vec(log(), 30)) {
        let named = (0..).zip(logs).map(|(n, (_, log))| log.replacen(r#""id":"s""#, &format!(r#""id":"s{n}""#), 1));
        check_log(named.collect::<String>().as_bytes(), "m");
    }
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn every_log_that_upstream_wrote_gives_a_valid_history() {
    let (sources, _) = discover(&[provided("DSH_TEST_DATA").join("logs")]);
    assert_eq!(sources.len(), 121);
    sources
        .iter()
        .for_each(|source| check_log(std::fs::File::open(&source.path).unwrap(), "another-model"));
}

/// The assistant's turn as it is sent to `model`, after model `m` streamed `body`.
fn replayed(protocol: Protocol, dialect: Dialect, model: &str, body: &[u8]) -> Value {
    let answer = assembled(&decode(protocol, [body]));
    let messages = [
        Message::user(vec![Block::text("Hi.")]),
        Message::assistant(answer.blocks(), "p", "m", answer.replay_state()),
    ];
    let request = Request {
        model: model.to_owned(),
        messages: messages.map(Arc::new).to_vec(),
        ..Request::default()
    };
    let mut body = encode(protocol, dialect, &request, &|_| None);
    if protocol == Responses { body["input"].take() } else { body["messages"][1].take() }
}

#[test]
fn signatures_go_back_only_to_the_model_that_made_them() {
    let hidden = "data: {\"type\":\"content_block_start\",\"index\":9,\"content_block\":{\"type\":\"redacted_thinking\",\"data\":\"x\"}}\n\n";
    let body = [
        hidden.as_bytes(),
        &Answer::new(Messages).reasoning(["Hm."]).text(["Yes."]).finish().bytes(),
    ]
    .concat();
    let said = json!({"type": "text", "text": "Yes."});
    let own = json!([{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "Hm.", "signature": "signed"}, said]);
    assert_eq!(replayed(Messages, Dialect::Anthropic, "m", &body)["content"], own);
    assert_eq!(replayed(Messages, Dialect::Anthropic, "other", &body)["content"], json!([said]));

    let detail = |fields: &str| {
        format!(
            "data: {{\"choices\":[{{\"delta\":{{\"reasoning_details\":[{{\"type\":\"reasoning.text\",{fields}}}]}}}}]}}\n\n"
        )
    };
    let body = [r#""text":"H""#, r#""text":"m.""#, r#""signature":"signed""#].map(detail).concat();
    let body = [body.as_bytes(), &Answer::saying(Chat, "Yes.").bytes()].concat();
    assert_eq!(
        replayed(Chat, Dialect::OpenRouter, "m", &body)["reasoning_details"],
        json!([{"type": "reasoning.text", "text": "Hm.", "signature": "signed"}])
    );
    assert_eq!(
        replayed(Chat, Dialect::OpenRouter, "other", &body),
        json!({"role": "assistant", "content": "Yes."})
    );
}

#[test]
fn deepseek_gets_reasoning_on_a_tool_turn_even_if_there_was_none() {
    let turn = |protocol| {
        replayed(
            protocol,
            Dialect::DeepSeek,
            "m",
            &Answer::calling(protocol, &[("c", "ls", "{}")]).bytes(),
        )
    };
    assert_eq!(turn(Messages)["content"][0], json!({"type": "thinking", "thinking": ""}));
    assert_eq!(
        (&turn(Chat)["reasoning_content"], &turn(Chat)["content"]),
        (&json!(""), &json!(""))
    );
}

#[test]
fn ids_that_collide_again_once_shortened_still_come_out_unique() {
    let long = "a".repeat(28);
    let answer = |id: String| {
        let call = ToolCall { id, name: "ls".to_owned(), arguments: "{}".to_owned() };
        Arc::new(Message::assistant(vec![Block::ToolCall(call)], "p", "m", None))
    };
    let ids = [long.clone(), format!("{long}_2"), long.clone(), format!("{long}_3"), long];
    let request = Request { messages: ids.map(answer).to_vec(), ..Request::default() };
    for protocol in [Messages, Chat, Responses] {
        check(protocol, &encode(protocol, Dialect::Generic, &request, &|_| None));
    }
}

#[test]
fn what_a_model_attached_goes_back_to_it_as_it_came() {
    let chat = |model, delta: Value| {
        let body = Answer::new(Chat).event(json!({"choices": [{"delta": delta}]})).finish().bytes();
        replayed(Chat, Dialect::Generic, model, &body)
    };
    let signed = json!({"google": {"thought_signature": "x"}});
    let function = json!({"name": "ls", "arguments": "{}"});
    let call = json!({"id": "functions.ls:0", "type": "function", "function": function, "extra_content": signed});
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    for turn in [
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "assistant", "content": "Yes.", "extra_content": signed}),
        json!({"role": "assistant", "content": [thinking, {"type": "text", "text": "Yes."}]}),
    ] {
        assert_eq!(chat("m", turn.clone()), turn);
        let other = chat("other", turn).to_string();
        assert!(
            ["google", "Hm.", "functions.ls"].iter().all(|own| !other.contains(own)),
            "{other}"
        );
    }
    let plain = json!({"tool_calls": [{"id": "toolu_1", "function": function}]});
    assert_eq!(chat("kimi-k2", plain.clone())["tool_calls"][0]["id"], "functions.ls:0");
    assert_eq!(chat("devstral", plain)["tool_calls"][0]["id"], "c00000000");
    assert_eq!(chat("deepseek-flash", json!({"content": "Yes."}))["reasoning_content"], "");

    let body = Answer::new(Responses)
        .reasoning(["Hm."])
        .text(["Yes."])
        .call("c", "ls", "{}")
        .finish()
        .bytes();
    let own = replayed(Responses, Dialect::OpenAi, "m", &body);
    assert_eq!(
        [&own[1]["encrypted_content"], &own[2]["phase"], &own[3]["call_id"], &own[4]["call_id"]],
        ["signed", "commentary", "c", "c"]
    );
    assert!(!replayed(Responses, Dialect::OpenAi, "other", &body).to_string().contains("signed"));
}

#[test]
fn settings_are_sent_in_a_form_that_the_model_takes() {
    use Dialect::*;
    let thinking = |kind: &str| json!({"type": kind});
    let summarised = json!({"type": "adaptive", "display": "summarized"});
    for (protocol, dialect, model, effort, expected) in [
        (Messages, Anthropic, "claude-opus-5-6", None, json!({"thinking": summarised})),
        (
            Messages,
            Anthropic,
            "claude-opus-5-5",
            Some("none"),
            json!({"thinking": summarised, "output_config": {"effort": "low"}}),
        ),
        (
            Messages,
            Anthropic,
            "claude-opus-5",
            Some("none"),
            json!({"thinking": thinking("disabled")}),
        ),
        (Messages, Anthropic, "claude-opus-4-7", None, json!({})),
        (Messages, Anthropic, "claude-sonnet-4-6", None, json!({"temperature": 1.0})),
        (
            Messages,
            Anthropic,
            "claude-sonnet-4-6",
            Some("xhigh"),
            json!({"thinking": summarised, "output_config": {"effort": "high"}}),
        ),
        (
            Messages,
            Anthropic,
            "claude-sonnet-4-20250514",
            Some("low"),
            json!({"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ),
        (Messages, Anthropic, "claude-3-5-haiku-latest", Some("low"), json!({"temperature": 1.0})),
        (
            Messages,
            DeepSeek,
            "claude-opus-4-5",
            Some("max"),
            json!({"thinking": thinking("enabled"), "output_config": {"effort": "max"}, "temperature": 1.5}),
        ),
        (
            Responses,
            OpenAi,
            "gpt-5",
            Some("none"),
            json!({"reasoning": {"effort": "minimal", "summary": "auto"}}),
        ),
        (Responses, OpenAi, "gpt-5.4", None, json!({"temperature": 1.5})),
        (
            Responses,
            OpenAi,
            "gpt-5.6-luna",
            Some("none"),
            json!({"reasoning": {"effort": "none"}, "temperature": 1.5}),
        ),
        (Responses, Azure, "gpt-4.1", Some("high"), json!({"temperature": 1.5})),
        (Chat, OpenAi, "o3", Some("max"), json!({"reasoning_effort": "high"})),
        (
            Chat,
            OpenRouter,
            "anthropic/claude-opus-4.7",
            Some("none"),
            json!({"reasoning": {"enabled": false}}),
        ),
        (
            Chat,
            Gemini,
            "gemini-2.5-pro",
            Some("none"),
            json!({"reasoning_effort": "low", "temperature": 1.5}),
        ),
        (
            Chat,
            Ollama,
            "qwen-claude-4.6-distilled",
            Some("none"),
            json!({"reasoning_effort": "none", "temperature": 1.5}),
        ),
        (Chat, Groq, "llama-3.3-70b", Some("low"), json!({"temperature": 1.5})),
        (
            Chat,
            Mistral,
            "magistral-small-latest",
            Some("low"),
            json!({"reasoning_effort": "high", "temperature": 1.5}),
        ),
        (
            Chat,
            Ollama,
            "qwen3",
            Some("minimal"),
            json!({"reasoning_effort": "low", "temperature": 1.5}),
        ),
        (
            Chat,
            Local,
            "default",
            Some("low"),
            json!({"reasoning_effort": "low", "temperature": 1.5,
            "chat_template_kwargs": {"enable_thinking": true, "reasoning_effort": "low"}}),
        ),
    ] {
        let request = Request {
            model: model.to_owned(),
            reasoning_effort: effort.map(str::to_owned),
            temperature: Some(1.5),
            ..Request::default()
        };
        let mut body = encode(protocol, dialect, &request, &|_| None);
        assert_eq!(
            body.get("cache_control").is_some(),
            matches!(dialect, Anthropic | OpenRouter),
            "{model}"
        );
        let is_setting =
            |name: &str| ["think", "reason", "temp", "output_c"].iter().any(|it| name.contains(it));
        body.as_object_mut().unwrap().retain(|name, _| is_setting(name));
        assert_eq!(body, expected, "{model}");
    }
}
