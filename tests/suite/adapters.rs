//! The adapters on their own, fed with bytes.

use std::time::Duration;

use bytes::Bytes;
use dsh::storage::model::{Assembler, Block, Chunk};
use futures_util::{StreamExt, stream};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::generate::{seeded, text};
use crate::support::{Answer, Chat, Messages, Protocol, Responses};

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
        protocol in prop_oneof![Just(Messages), Just(Chat), Just(Responses)],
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
    for (protocol, last_word) in [
        (Messages, r#"{"type":"message_stop"}"#),
        (Chat, "completion_tokens"),
        (Responses, "output_tokens\":5"),
    ] {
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
    let bare = |name: &str, arguments: &str| call(Value::Null, json!(""), json!(name), arguments);
    const A: &str = r#"{"q":1}"#;
    const B: &str = r#"{"q":2}"#;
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
        (vec![bare("f", "[1]"), bare("g", "[2]")], "new:f[1] new:g[2]"),
        (vec![bare("f", A), bare("f", B)], &format!("new:f{A} new:f{B}")),
        (vec![named(0, "a", A), named(0, "a", B)], &format!("a:f{A} new:f{B}")),
        (
            ["re", "ad", "read"].map(|name| call(json!(0), Value::Null, json!(name), "")).to_vec(),
            "new:read{}",
        ),
        (vec![more(0, "a", "{"), named(0, "", "}"), more(1, "ghost", "")], "a:f{}"),
        (vec![named(0, "a", "{"), more(1, "a", "}")], "a:f{}"),
        (vec![named(0, "a", "{"), more(1, "", "}")], "a:f{}"),
        (vec![named(0, "a", "{}"), more(0, "", &A[..3]), more(0, "", &A[3..])], &format!("a:f{A}")),
        (vec![named(0, "a", A), more(0, "", A), more(0, "", "{}")], &format!("a:f{A}")),
        (vec![named(0, "a", &A[..1]), more(0, "", &A[..5]), more(0, "", A)], &format!("a:f{A}")),
        (vec![named(0, "a", &A[..5]), more(0, "", A)], &format!("a:f{}{A}", &A[..5])),
        (vec![named(0, "a", A), named(0, "a", r#"{ "q": 1 }"#)], &format!("a:f{A}")),
        (vec![named(0, "a", A), more(0, "", r#"{"q":1,"r":2}"#)], r#"a:f{"q":1,"r":2}"#),
        (vec![named(0, "a", r#"{"q":{"q":{"q":1}"#)], r#"a:f{"q":{"q":{"q":1}"#),
        (vec![bare("f", ""), bare("g", A)], &format!("new:f{{}} new:g{A}")),
        (vec![named(0, "a", ""), named(0, "b", A)], &format!("a:f{{}} b:f{A}")),
        (
            vec![named(0, "a", ""), named(0, "b", &A[..4]), named(0, "c", &A[4..])],
            &format!("a:f{A}"),
        ),
        (vec![named(0, "a", A), named(1, "a", r#"{"q": 1}"#)], &format!("a:f{A}")),
        ([A, B, A, B].map(|it| bare("f", it)).to_vec(), &format!("new:f{A} new:f{B}")),
        (vec![named(0, "a", &json!(A).to_string())], &format!("a:f{A}")),
        (vec![call(json!("0"), json!(7), json!("f"), "null")], "7:f{}"),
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
fn reasoning_between_tags_is_told_from_the_answer_on_every_protocol() {
    for protocol in [Chat, Messages, Responses] {
        for (pieces, expected) in [
            (&["\n<thi", "nk>a<", "b</th", "ink>\n", "\nc <think>"][..], "(a<b) c <think> stop"),
            (&["<think>", "</think>", "c"], "c stop"),
            (&[" ", "<", "table>"], " <table> stop"),
            (&["<thi"], "<thi stop"),
            (&["[THINK]a[/THINK]"], "(a) EMPTY_RESPONSE"),
        ] {
            let body = Answer::new(protocol).text(pieces).finish().bytes();
            let gist = gist(protocol, str::from_utf8(&body).unwrap());
            assert_eq!(gist.replace(")  ", ") "), expected, "{protocol:?}");
        }
        let calling = Answer::new(protocol).text(&["<think>a</think>b"]).call("c", "f", "{}");
        let assembler = assembled(&decode(protocol, [calling.finish().bytes()]));
        assert!(matches!(assembler.blocks()[..], [Block::Reasoning { .. }, _, Block::ToolCall(_)]));
        assert!(assembler.replay_state().is_some());
    }
}

#[test]
fn chat_quirks_get_the_right_result() {
    const HI: &str = r#"{"content":"hi"}"#;
    let said = |pieces: &[&str]| {
        String::from_utf8(Answer::new(Chat).text(pieces).finish().bytes()).unwrap()
    };
    const OPEN_CALL: &str =
        r#"{"tool_calls":[{"id":"a","function":{"name":"f","arguments":"{"}}]}"#;
    for (body, expected) in [
        (deltas(&[HI], r#""tool_calls""#), "hi stop"),
        (deltas(&[HI], "null"), "hi stop"),
        (deltas(&[HI], r#""content_filter""#), "hi CONTENT_REFUSED"),
        (deltas(&[HI], r#""insufficient_system_resource""#), "hi SERVER"),
        (deltas(&[HI], r#""tired""#), "hi stop"),
        (deltas(&[HI], r#""EOS""#), "hi stop"),
        (deltas(&[HI], r#""MAX_TOKENS""#), "hi max-tokens"),
        (deltas(&[HI], r#""abort""#), "hi SERVER"),
        (deltas(&[HI], r#""content_filter: RECITATION""#), "hi CONTENT_REFUSED"),
        (
            events(&[": ok", "ping", "null", "[]"])
                + "event: progress\ndata: {\"choices\":1}\n\n"
                + &deltas(&[HI], "null"),
            "hi stop",
        ),
        (events(&[r#"{"object":"error","message":"no","code":400}"#]), "INVALID_REQUEST"),
        (events(&["Internal Server Error", "[DONE]"]), "SERVER"),
        (
            events(&[
                r#"{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}],"error":{"code":null}}"#,
            ]),
            "hi stop",
        ),
        (
            deltas(&[r#"{"reasoning":"a"}"#, r#"{"content":"<think>b"}"#], "null"),
            "(a) <think>b stop",
        ),
        (said(&[" \n"]), " \n EMPTY_RESPONSE"),
        (
            deltas(&[r#"{"tool_calls":[{"function":{"arguments":"{}"}}]}"#], r#""stop""#),
            "EMPTY_RESPONSE",
        ),
        (
            deltas(&[r#"{"function_call":{"name":"f","arguments":"{}"}}"#], r#""function_call""#),
            "new:f{} tool-calls",
        ),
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
            "(ac) EMPTY_RESPONSE",
        ),
        (
            deltas(
                &[r#"{"reasoning_details":[{"text":"a"}],"refusal":"","content":null}"#],
                r#""stop""#,
            ),
            "(a) EMPTY_RESPONSE",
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
        (&[START, STOP], "tired", "hi stop"),
        (&[START, "ping", r#"{"type":"novelty","index":"x"}"#, STOP], "EOS", "hi stop"),
        (&[START, STOP], "abort", "hi SERVER"),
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

#[test]
fn responses_quirks_get_the_right_result() {
    const DELTA: &str = r#"{"type":"response.output_text.delta","output_index":4,"delta":"hi"}"#;
    const DONE: &str = r#"{"type":"response.output_item.done","output_index":4,"item":{"type":"message","content":[{"text":"ho"}]}}"#;
    const COMPLETED: &str = r#"{"type":"response.completed","response":{}}"#;
    let incomplete = |reason| {
        json!({"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}}).to_string()
    };
    let call =
        |name| json!({"type": "function_call", "call_id": "a", "name": name, "arguments": ""});
    let only_at_the_end =
        |item| json!({"type": "response.completed", "response": {"output": [item]}}).to_string();
    for (data, expected) in [
        (&[DELTA, r#"{"type":"keepalive"}"#, "ping", COMPLETED][..], "hi stop"),
        (&[DELTA, DONE, DELTA, COMPLETED], "ho stop"),
        (&[&only_at_the_end(call("f"))], "a:f{} tool-calls"),
        (
            &[&json!({"type": "response.completed", "response": {"output": [call("f"), call("g")]}}).to_string()],
            "a:f{} new:g{} tool-calls",
        ),
        (&[&only_at_the_end(call(""))], "a:{} EMPTY_RESPONSE"),
        (&[DELTA, &incomplete("content_filter")], "hi CONTENT_REFUSED"),
        (&[DELTA, &incomplete("steered")], "hi SERVER"),
        (&[DELTA, "[DONE]"], "hi STREAM_CLOSED"),
        (
            &[r#"{"type":"error","code":"context_length_exceeded","message":"no"}"#],
            "CONTEXT_WINDOW_EXCEEDED",
        ),
        (
            &[r#"{"type":"response.failed","response":{"error":{"code":"rate_limit_exceeded"}}}"#],
            "RATE_LIMIT",
        ),
    ] {
        assert_eq!(gist(Responses, &events(data)), expected, "{data:?}");
    }
}

#[test]
fn usage_is_found_wherever_a_server_puts_it() {
    let counts = json!({"prompt_tokens": 10, "completion_tokens": 5, "cached_tokens": 4});
    let zeros = json!({"usage": {"prompt_tokens": 0, "completion_tokens": 0}});
    let unlisted =
        json!({"input_tokens": 10, "output_tokens": 2, "total_tokens": 15, "num_cached_tokens": 4});
    for chunk in [
        json!({"x_groq": {"usage": counts}}),
        json!({"choices": [{"usage": counts}]}),
        json!({"usage": unlisted}),
        json!({"usage": {"prompt_tokens": 6, "completion_tokens": 5, "total_tokens": 15, "cache_read_input_tokens": 4}}),
        json!({"timings": {"prompt_n": 6, "cache_n": 4, "predicted_n": 5}}),
    ] {
        let body = events(&[&chunk.to_string(), &zeros.to_string()]);
        assert_eq!(
            json!(assembled(&decode(Chat, [body])).usage()),
            json!({"inputTokens": 6, "outputTokens": 5, "cacheReadTokens": 4, "totalTokens": 15}),
        );
    }
}

#[test]
fn responses_items_are_kept_however_they_are_placed() {
    let item = |edge: &str, item: &Value| json!({"type": format!("response.output_item.{edge}"), "output_index": 0, "item": item});
    let call = |id: &str, arguments: &str| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": arguments});
    let (a, b, said) =
        (call("a", "1"), call("b", "2"), json!({"type": "message", "content": [{"text": "hi"}]}));
    let arguments = json!({"type": "response.function_call_arguments.done", "output_index": 0, "arguments": "1"});
    let at = |position: u64, mut event: Value| {
        event["output_index"] = position.into();
        event
    };
    for (streamed, output, expected) in [
        (vec![item("done", &a), at(1, item("done", &a))], json!([]), "a:f1"),
        (
            ["added", "done", "added", "done"].map(|edge| item(edge, &a)).to_vec(),
            json!([a]),
            "a:f1",
        ),
        (
            vec![item("added", &b), item("added", &a), item("done", &a), item("done", &a)],
            json!([]),
            "b:f2 a:f1",
        ),
        (vec![item("added", &a), at(1, item("added", &call("a", "2")))], json!([]), "a:f1 new:f2"),
        (
            vec![at(1, item("added", &a)), at(2, item("added", &b))],
            json!([call("x", "1"), call("y", "2")]),
            "x:f1 y:f2",
        ),
        (
            vec![item("added", &a), item("done", &a), item("added", &b), item("done", &b)],
            json!([a, b]),
            "a:f1 b:f2",
        ),
        (
            vec![item("added", &a), item("added", &b), item("done", &a), item("done", &b)],
            json!([]),
            "a:f1 b:f2",
        ),
        (
            vec![item("done", &said), item("done", &a), item("done", &a), item("done", &b)],
            json!([]),
            "hi a:f1 b:f2",
        ),
        (vec![item("added", &a), item("added", &a), item("done", &a)], json!([a]), "a:f1"),
        (
            vec![item("done", &a), item("done", &call("a", " 1"))],
            json!([said, call("c", "1 ")]),
            "a:f1 hi",
        ),
        (vec![item("added", &b), item("added", &a), item("done", &a)], json!([a, b]), "b:f2 a:f1"),
        (vec![item("done", &a)], json!([said, a, b]), "a:f1 hi b:f2"),
        (
            vec![item("added", &call("a", "")), arguments, item("done", &call("a", ""))],
            json!([]),
            "a:f1",
        ),
    ] {
        let last = json!({"type": "response.completed", "response": {"output": output}});
        let body: String =
            streamed.iter().chain([&last]).map(|it| events(&[&it.to_string()])).collect();
        assert_eq!(gist(Responses, &body), format!("{expected} tool-calls"));
    }
}
