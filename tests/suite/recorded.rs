//! Streams recorded from real providers. They are not ours to ship; `DSH_TEST_DATA` says where.

use dsh::storage::model::{Block, Message};
use serde_json::{Value, json};

use crate::adapters::{assembled, decode};
use crate::support::{Chat, Messages, Protocol, Responses, provided};

/// The provider's own counts, in the neutral terms.
fn expected_usage(protocol: Protocol, usage: &Value) -> [Option<u64>; 3] {
    let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64);
    if protocol == Messages {
        return ["/input_tokens", "/output_tokens", "/cache_read_input_tokens"].map(count);
    }
    if protocol == Responses {
        let details =
            ["/input_tokens_details/cached_tokens", "/input_tokens_details/cache_write_tokens"]
                .map(count);
        let input = count("/input_tokens").map(|all| all - details.iter().flatten().sum::<u64>());
        return [input, count("/output_tokens"), details[0]];
    }
    let cached =
        count("/prompt_tokens_details/cached_tokens").or(count("/prompt_cache_hit_tokens"));
    let output =
        count("/total_tokens").zip(count("/prompt_tokens")).map(|(total, prompt)| total - prompt);
    [count("/prompt_tokens").map(|prompt| prompt - cached.unwrap_or(0)), output, cached]
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn every_recorded_stream_gives_its_expected_result() {
    let mut checked = 0;
    for (protocol, folder) in [(Messages, "messages"), (Chat, "chat"), (Responses, "responses")] {
        let files = provided("DSH_TEST_DATA").join("streams").join(folder).read_dir().unwrap();
        for path in files
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().unwrap() == "sse")
        {
            let (body, name) = (std::fs::read(&path).unwrap(), path.display());
            let expected: Value = serde_json::from_slice(
                &std::fs::read(path.with_extension("expected.json")).unwrap(),
            )
            .unwrap();
            let chunks = decode(protocol, [&body]);
            assert!(decode(protocol, body.chunks(7)) == chunks, "{name}");
            let answer = assembled(&chunks);
            let message = Message::user(answer.blocks());
            let joined = |kind: &str| {
                json!(message.content)
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|block| block["type"] == kind)
                    .map(|block| block["text"].as_str().unwrap())
                    .collect::<String>()
            };
            assert_eq!(joined("text"), expected["text"], "{name}");
            // We put a blank line between the parts of a summary.
            let unbroken =
                |text: &str| text.replace("\n\n", if protocol == Responses { "" } else { "\n\n" });
            assert_eq!(
                unbroken(&joined("reasoning")),
                unbroken(expected["reasoning"].as_str().unwrap()),
                "{name}"
            );

            let calls: Vec<_> = message.tool_calls().collect();
            let kind = match expected["finish"].as_str() {
                _ if expected.get("error").is_some() || expected.get("refusal").is_some() => {
                    "error"
                }
                Some("refusal") => "error",
                Some("length" | "max_tokens" | "max_output_tokens") => "max-tokens",
                _ if expected["toolCalls"] == json!([]) => "stop",
                _ => "tool-calls",
            };
            assert_eq!(json!(answer.finish())["kind"], kind, "{name}");
            let mut expected_calls =
                if kind == "max-tokens" { json!([]) } else { expected["toolCalls"].clone() };
            expected_calls
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .filter(|call| call["arguments"] == "")
                .for_each(|call| call["arguments"] = "{}".into());
            assert_eq!(json!(calls), expected_calls, "{name}");

            let usage = answer.usage().cloned().unwrap_or_default();
            assert_eq!(
                [usage.input_tokens, usage.output_tokens, usage.cache_read_tokens],
                expected_usage(protocol, &expected["usage"]),
                "{name}"
            );
            if let (Some(signatures), Some(state)) =
                (expected.get("signatures"), answer.replay_state())
            {
                let ours = (0..)
                    .zip(&message.content)
                    .filter(|(_, block)| matches!(block, Block::Reasoning { .. }));
                assert_eq!(
                    &ours
                        .map(|(at, _): (usize, _)| state["blocks"][at]["signature"].clone())
                        .collect::<Value>(),
                    signatures,
                    "{name}"
                );
            }
            checked += 1;
        }
    }
    assert_eq!(checked, 70);
}
