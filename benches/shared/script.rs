//! What the mock provider is to stream, as the last prompt or tool result of a request tells it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use dsh::provider::Protocol;
use serde_json::json;

use super::workload::{Workload, bursty_gap_ms};

pub const MODEL: &str = "bench";
pub const TOOL: &str = "read";
pub const EVEN_GAP: Duration = Duration::from_micros(12_500);

/// As JSON strings. Starting a stream must be cheap, or the mock would be what is measured.
pub static TOKENS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut workload = Workload::new(1);
    (0..1 << 18).map(|_| json!(workload.token()).to_string()).collect()
});

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Pace {
    /// As fast as it can be written.
    Fast,
    /// 80 deltas a second.
    Even,
    /// The same, and each holds the time at which it was sent.
    Stamped,
    /// With the gaps of real streams.
    Bursty,
    /// The same, but a gap of 1 ms is taken for the recorder's clock ticking within one burst.
    Clumped,
}

#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub pace: Pace,
    pub deltas: usize,
    pub ends_in_call: bool,
    first_token: usize,
}

pub fn prompt(pace: Pace, deltas: usize) -> String {
    Script::new(pace, deltas).prompt()
}

pub fn stamp() -> String {
    format!("@{}", now_micros())
}

pub fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}

impl Script {
    /// Its text goes on where the last one's ended, since equal answers would be cheap to compress.
    pub fn new(pace: Pace, deltas: usize) -> Self {
        static USED: AtomicUsize = AtomicUsize::new(0);
        let first_token = USED.fetch_add(deltas, Ordering::Relaxed);
        Self { pace, deltas, ends_in_call: false, first_token }
    }

    pub fn prompt(self) -> String {
        let Self { pace, deltas, ends_in_call, first_token } = self;
        format!("@@{pace:?}:{deltas}:{ends_in_call}:{first_token}:")
    }

    pub fn of_request(body: &str) -> Self {
        let read = || {
            // Upstream also asks for a title, in a request that quotes the prompt but has no tools.
            let is_turn =
                body.contains(&format!(r#""model":"{MODEL}""#)) || body.contains(r#""tools":"#);
            let mut parts = body.rsplit_once("@@").filter(|_| is_turn)?.1.split(':');
            Some(Self {
                pace: serde_json::from_value(parts.next()?.into()).ok()?,
                deltas: parts.next()?.parse().ok()?,
                ends_in_call: parts.next()?.parse().ok()?,
                first_token: parts.next()?.parse().ok()?,
            })
        };
        read().unwrap_or_else(|| Self::new(Pace::Fast, 3))
    }

    pub fn call_id(self) -> String {
        format!("call_{:08x}", self.first_token)
    }

    /// Each delta as a JSON string, with the wait before it.
    pub fn deltas(self) -> impl Iterator<Item = (Duration, &'static str)> {
        let mut rng = fastrand::Rng::with_seed(self.first_token as u64);
        (self.first_token..self.first_token + self.deltas).map(move |position| {
            let gap = match self.pace {
                Pace::Fast => Duration::ZERO,
                Pace::Even | Pace::Stamped => EVEN_GAP,
                Pace::Bursty => Duration::from_millis(bursty_gap_ms(&mut rng)),
                Pace::Clumped => Duration::from_millis(bursty_gap_ms(&mut rng).saturating_sub(1)),
            };
            (gap, TOKENS[position % TOKENS.len()].as_str())
        })
    }

    pub fn text(self) -> String {
        self.deltas().filter_map(|(_, token)| serde_json::from_str::<String>(token).ok()).collect()
    }

    /// The events before the deltas.
    pub fn opening(self, protocol: Protocol) -> Vec<String> {
        if protocol == Protocol::Chat {
            return vec![chat_event(r#"{"role":"assistant","content":""}"#, "null")];
        }
        vec![
            messages_event(
                "message_start",
                r#","message":{"usage":{"input_tokens":9,"output_tokens":0}}"#,
            ),
            messages_event(
                "content_block_start",
                r#","index":0,"content_block":{"type":"text","text":""}"#,
            ),
        ]
    }

    /// The events after them. Only Chat Completions has a call.
    pub fn closing(self, protocol: Protocol) -> Vec<String> {
        let count = self.deltas;
        if protocol != Protocol::Chat {
            let end = format!(
                r#","delta":{{"stop_reason":"end_turn"}},"usage":{{"output_tokens":{count}}}"#
            );
            return vec![
                messages_event("content_block_stop", r#","index":0"#),
                messages_event("message_delta", &end),
                messages_event("message_stop", ""),
            ];
        }
        let call = json!({"tool_calls": [self.call()]}).to_string();
        let call = self.ends_in_call.then(|| chat_event(&call, "null"));
        let reason = if self.ends_in_call { r#""tool_calls""# } else { r#""stop""# };
        let usage =
            json!({"prompt_tokens": 9, "completion_tokens": count, "total_tokens": count + 9});
        let usage = format!("{CHAT_HEAD}[],\"usage\":{usage}}}\n\n");
        call.into_iter()
            .chain([chat_event("{}", reason), usage, "data: [DONE]\n\n".into()])
            .collect()
    }

    pub fn call(self) -> serde_json::Value {
        let function = json!({"name": TOOL, "arguments": "{}"});
        json!({"index": 0, "id": self.call_id(), "type": "function", "function": function})
    }
}

const CHAT_HEAD: &str = concat!(
    r#"data: {"id":"chatcmpl-0123456789abcdefghijklmnopqrs","object":"chat.completion.chunk","#,
    r#""created":1800000000,"model":"bench","system_fingerprint":"fp_0123456789","choices":"#
);

fn chat_event(delta: &str, reason: &str) -> String {
    format!(
        "{CHAT_HEAD}[{{\"index\":0,\"delta\":{delta},\"logprobs\":null,\"finish_reason\":{reason}}}]}}\n\n"
    )
}

fn messages_event(kind: &str, rest: &str) -> String {
    format!("event: {kind}\ndata: {{\"type\":\"{kind}\"{rest}}}\n\n")
}

/// What comes before and after the JSON string of each delta.
pub fn delta_envelope(protocol: Protocol) -> (String, String) {
    let event = match protocol {
        Protocol::Chat => chat_event(r#"{"content":@}"#, "null"),
        _ => messages_event(
            "content_block_delta",
            r#","index":0,"delta":{"type":"text_delta","text":@}"#,
        ),
    };
    let (before, after) = event.split_once('@').unwrap_or_default();
    (before.to_owned(), after.to_owned())
}
