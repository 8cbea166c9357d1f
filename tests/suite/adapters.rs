//! The adapters on their own, fed with bytes.

use std::time::Duration;

use bytes::Bytes;
use dsh::storage::model::{Assembler, Block, Chunk};
use futures_util::{StreamExt, stream};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::generate::{seeded, text};
use crate::support::{Answer, Chat, Messages, Protocol};

pub fn decode(protocol: Protocol, pieces: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Chunk> {
    let pieces: Vec<_> =
        pieces.into_iter().map(|piece| Ok(Bytes::copy_from_slice(piece.as_ref()))).collect();
    let chunks = async {
        dsh::provider::decode(protocol, "m", stream::iter(pieces), Duration::from_secs(9), |_| {})
            .collect()
            .await
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(chunks)
}

pub fn assembled(chunks: &[Chunk]) -> Assembler {
    assert_eq!(
        chunks.iter().position(|chunk| matches!(chunk, Chunk::Finish { .. })),
        Some(chunks.len() - 1)
    );
    let mut assembler = Assembler::default();
    chunks.iter().for_each(|chunk| assembler.push(chunk));
    assembler
}

/// The message and how it ended, in a few words. Ids that the adapter made up show as `new`.
fn gist(protocol: Protocol, body: &str) -> String {
    let assembler = assembled(&decode(protocol, [body]));
    let block = |block| match block {
        Block::Text { text } => text,
        Block::Reasoning { text } => format!("({text})"),
        Block::ToolCall(call) => format!(
            "{}:{}{}",
            if call.id.starts_with("call_") { "new" } else { &call.id },
            call.name,
            call.arguments
        ),
        other => panic!("{other:?}"),
    };
    let finish = json!(assembler.finish());
    let ending = finish["failure"]["code"].as_str().or(finish["kind"].as_str()).unwrap().to_owned();
    assembler.blocks().into_iter().map(block).chain([ending]).collect::<Vec<_>>().join(" ")
}

fn events(data: &[&str]) -> String {
    data.iter().map(|data| format!("data: {data}\n\n")).collect()
}

fn deltas(deltas: &[&str], reason: &str) -> String {
    let choices = deltas
        .iter()
        .map(|delta| format!(r#""delta":{delta}"#))
        .chain([format!(r#""finish_reason":{reason}"#)]);
    choices.map(|choice| events(&[&format!(r#"{{"choices":[{{{choice}}}]}}"#)])).collect::<String>()
        + "data: [DONE]\n\n"
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn cutting_a_body_at_any_byte_changes_nothing(
        protocol in prop_oneof![Just(Messages), Just(Chat)],
        pieces in proptest::collection::vec(text(), 1..4),
        (opening, line_end) in ("|\u{feff}|: hello\n\n", "\n|\r\n|\r"),
        damage in proptest::option::of((any::<prop::sample::Index>(), any::<u8>())),
    ) {
        let sound = Answer::new(protocol).reasoning(&pieces).text(&pieces).call("c", "ls", "{}").finish().bytes();
        let mut body = (opening + str::from_utf8(&sound).unwrap()).replace('\n', &line_end).into_bytes();
        prop_assert_eq!(decode(protocol, [&body]), decode(protocol, [&sound]));
        if let Some((at, byte)) = damage {
            *at.get_mut(&mut body) = byte;
        }
        // Ids that the adapter makes up differ from run to run.
        let shape = |chunks: Vec<Chunk>| json!(chunks).to_string().split("call_").map(|part| part[12..].to_owned()).collect::<String>();
        let whole = shape(decode(protocol, [&body]));
        prop_assert_eq!(&shape(decode(protocol, body.chunks(1))), &whole);
        for cut in 0..body.len() {
            prop_assert_eq!(&shape(decode(protocol, [&body[..cut], &body[cut..]])), &whole, "cut at {}", cut);
        }
    }
}

#[test]
fn a_body_that_ends_early_is_never_a_success() {
    for (protocol, last_word) in
        [(Messages, r#"{"type":"message_stop"}"#), (Chat, "completion_tokens")]
    {
        let body = String::from_utf8(Answer::saying(protocol, "Two words").bytes()).unwrap();
        for cut in 0..body.find(last_word).unwrap() + last_word.len() {
            assert!(gist(protocol, &body[..cut]).ends_with("STREAM_CLOSED"), "{}", &body[..cut]);
        }
    }
}

#[test]
fn chat_tool_calls_are_told_apart_however_they_are_labelled() {
    let call = |index: Value, id: Value, name: Value, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    let named =
        |index: u8, id: &str, arguments: &str| call(json!(index), json!(id), json!("f"), arguments);
    let more = |index: u8, id: &str, arguments: &str| {
        call(json!(index), json!(id), Value::Null, arguments)
    };
    let unindexed = |id: Value, arguments: &str| call(Value::Null, id, json!("f"), arguments);
    for (fragments, expected) in [
        (
            vec![
                unindexed(json!("a"), "["),
                unindexed(json!("b"), "{"),
                unindexed(Value::Null, "}"),
                unindexed(json!("a"), "]"),
            ],
            "a:f[] b:f{}",
        ),
        (vec![named(0, "a", "1"), named(0, "b", "2"), more(0, "", "3")], "a:f1 b:f23"),
        (vec![named(0, "a", "{"), more(0, "b", "}")], "a:f{}"),
        (vec![named(1, "a", "{"), named(1, "a", "}")], "a:f{}"),
        (vec![named(0, "a", "1"), named(1, "a", "2")], "a:f1 new:f2"),
        (vec![named(0, "a", "{}"), named(1, "a", "{"), more(1, "", "}")], "a:f{}"),
        (vec![named(0, "", "{"), more(0, "late", "}"), named(1, "", "")], "late:f{} new:f{}"),
    ] {
        let each: Vec<_> = fragments
            .iter()
            .map(|fragment| json!({"tool_calls": [fragment]}).to_string())
            .collect();
        let together = json!({"tool_calls": fragments}).to_string();
        for chunks in [each.iter().map(String::as_str).collect(), vec![&together[..]]] {
            assert_eq!(gist(Chat, &deltas(&chunks, r#""stop""#)), format!("{expected} tool-calls"));
        }
    }
}

#[test]
fn chat_quirks_get_the_right_result() {
    const HI: &str = r#"{"content":"hi"}"#;
    const OPEN_CALL: &str =
        r#"{"tool_calls":[{"id":"a","function":{"name":"f","arguments":"{"}}]}"#;
    for (body, expected) in [
        (deltas(&[HI], r#""tool_calls""#), "hi stop"),
        (deltas(&[HI], "null"), "hi stop"),
        (deltas(&[HI], r#""content_filter""#), "hi CONTENT_REFUSED"),
        (deltas(&[HI], r#""insufficient_system_resource""#), "hi SERVER"),
        (deltas(&[HI], r#""tired""#), "hi TIRED"),
        (deltas(&[HI, OPEN_CALL], r#""length""#), "hi max-tokens"),
        (deltas(&[OPEN_CALL], "null"), "a:f{ STREAM_CLOSED"),
        (
            deltas(
                &[
                    r#"{"reasoning":"b","reasoning_content":"a"}"#,
                    r#"{"reasoning":"c","reasoning_content":""}"#,
                ],
                r#""stop""#,
            ),
            "(ac) stop",
        ),
        (
            deltas(
                &[r#"{"reasoning_details":[{"text":"a"}],"refusal":"","content":null}"#],
                r#""stop""#,
            ),
            "(a) stop",
        ),
        (
            deltas(
                &[
                    r#"{"content":[{"type":"thinking","thinking":[{"text":"a"}]},{"type":"text","text":"b"}]}"#,
                ],
                r#""stop""#,
            ),
            "(a) b stop",
        ),
        (deltas(&[r#"{"refusal":"No."}"#], r#""stop""#), "CONTENT_REFUSED"),
        (
            deltas(
                &[r#"{"content":"\ud83d"}"#, r#"{"content":"\ude00 \ude00 \\ud83d \ud83d"}"#],
                r#""stop""#,
            ),
            "😀 \u{fffd} \\ud83d \u{fffd} stop",
        ),
        (
            events(&[
                r#"{"choices":[{"delta":{"content":"hi"},"finish_reason":"length"}]}"#,
                r#"{"choices":[{"finish_reason":null}]}"#,
            ]),
            "hi max-tokens",
        ),
        (
            events(&[
                r#"{"choices":[{"delta":{"content":"hi"},"finish_reason":"stop"}]}"#,
                r#"{"choices":[],"error":{"code":429}}"#,
            ]),
            "hi RATE_LIMIT",
        ),
        ("error: {\"error\":{\"message\":\"no\"}}\n\n".to_owned(), "SERVER"),
        (events(&["{nonsense"]), "MALFORMED_RESPONSE"),
    ] {
        assert_eq!(gist(Chat, &body), expected, "{body}");
    }
}

#[test]
fn messages_quirks_get_the_right_result() {
    const START: &str =
        r#"{"type":"content_block_start","index":3,"content_block":{"type":"text","text":"hi"}}"#;
    const DELTA: &str =
        r#"{"type":"content_block_delta","index":3,"delta":{"type":"text_delta","text":"!"}}"#;
    const STOP: &str = r#"{"type":"content_block_stop","index":3}"#;
    const SERVER_TOOL: &str =
        r#"{"type":"content_block_start","index":3,"content_block":{"type":"server_tool_use"}}"#;
    for (blocks, reason, expected) in [
        (&[START, DELTA, r#"{"type":"novelty"}"#, STOP][..], "pause_turn", "hi! stop"),
        (&[START, DELTA], "model_context_window_exceeded", "hi! max-tokens"),
        (&[START, STOP], "tool_use", "hi stop"),
        (&[START, STOP], "refusal", "hi CONTENT_REFUSED"),
        (&[START, STOP], "tired", "hi MALFORMED_RESPONSE"),
        (&[START], "end_turn", "hi MALFORMED_RESPONSE"),
        (&[START, STOP, DELTA], "end_turn", "hi MALFORMED_RESPONSE"),
        (&[START, STOP, START], "end_turn", "hi MALFORMED_RESPONSE"),
        (&[SERVER_TOOL, DELTA, STOP], "end_turn", "EMPTY_RESPONSE"),
        (&[], "stop_sequence", "stop"),
        (&[r#"{"type":"error","error":{"type":"overloaded_error"}}"#], "end_turn", "SERVER"),
    ] {
        let ending = json!({"type": "message_delta", "delta": {"stop_reason": reason}}).to_string();
        assert_eq!(
            gist(
                Messages,
                &events(&[blocks, &[&ending, r#"{"type":"message_stop"}"#, "[DONE]"]].concat())
            ),
            expected
        );
    }
}
