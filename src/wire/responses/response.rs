use std::borrow::Cow;

use dsh_storage::json;
use dsh_storage::model::{Failure, Usage};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::REPLAY_KIND;
use super::items::{Items, Kind};
use crate::wire::counts::Counts;
use crate::wire::decode::{self, Finish, Out};
use crate::wire::ending::Ending;
use crate::wire::failure::{self, malformed};
use crate::wire::text::{StreamedText, escaped};

/// This is read for every token. Text may hold half a surrogate pair, so it stays raw.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", borrow, default)]
    kind: Cow<'a, str>,
    output_index: Option<u64>,
    summary_index: Option<u64>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    arguments: Option<&'a RawValue>,
    item: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

/// The members of the last event's response that we use. It also repeats the request's tools.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Ended {
    status: Value,
    error: Value,
    incomplete_details: Value,
    output: Option<Vec<Value>>,
    usage: Value,
}

#[derive(Default)]
pub struct Decoder {
    model: String,
    items: Items,
    /// The latest item's position, for a server that leaves it off the deltas.
    position: u64,
    refusal: StreamedText,
    counts: Counts,
}

fn parse<T: Default + serde::de::DeserializeOwned>(raw: Option<&RawValue>) -> Result<T, Failure> {
    raw.map_or(Ok(T::default()), |raw| json::parse(raw.get()).map_err(malformed))
}

impl Decoder {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), ..Self::default() }
    }

    fn finish(&mut self, kind: &str, ended: Ended, out: &mut Out) -> Result<Finish, Failure> {
        self.counts.note(&serde_json::json!({"usage": ended.usage}));
        // Some gateways end every stream with `completed`, and tell the truth in the status.
        let status = ended.status.as_str().filter(|_| kind == "completed").unwrap_or(kind);
        if status == "failed" && !ended.error.is_null() {
            return Err(failure::classify(None, &ended.error.to_string()));
        }
        let items = self.items.finish(ended.output.unwrap_or_default(), out);
        let refusals = [std::mem::take(&mut self.items.refusal), self.refusal.finish()];
        if let Some(refusal) = refusals.iter().find(|refusal| !refusal.is_empty()) {
            return Err(failure::refused(refusal));
        }
        let is_incomplete = status == "incomplete";
        let word = ended.incomplete_details["reason"].as_str().filter(|_| is_incomplete);
        let ending = match Ending::check(word.unwrap_or(status), "")? {
            Ending::Whole | Ending::Unknown if is_incomplete => {
                let message = format!("the answer is incomplete: {}", word.unwrap_or("no reason"));
                return Err(Failure::new(failure::SERVER, message));
            }
            ending => ending,
        };
        let reason = self.items.substance.reason(ending)?;
        Ok(Finish::new(reason, REPLAY_KIND, &self.model, word.unwrap_or(status))
            .keeping("items", items))
    }
}

impl decode::Decoder for Decoder {
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure> {
        if data == "[DONE]" {
            return Err(failure::closed());
        }
        let event: Event<'_> = match serde_json::from_str(data) {
            Ok(event) => event,
            Err(_) if name != "message" && !name.starts_with("response.") => return Ok(None),
            Err(error) => return Err(malformed(error)),
        };
        let kind = if event.kind.is_empty() { name } else { &event.kind };
        let position = event.output_index.unwrap_or(self.position);
        let lane = match kind.strip_prefix("response.").unwrap_or(kind) {
            "output_text.delta" => Kind::Message,
            "reasoning_summary_text.delta" | "reasoning_text.delta" | "reasoning.delta" => {
                Kind::Reasoning
            }
            "function_call_arguments.delta" | "custom_tool_call_input.delta" => Kind::Call,
            other => return self.mark(other, &event, data, out),
        };
        if let Some(text) = escaped(event.delta) {
            self.items.add_delta(position, lane, event.summary_index, text, out)?;
        }
        Ok(None)
    }

    fn end(&mut self, _: &mut Out) -> Result<Finish, Failure> {
        Err(failure::closed())
    }

    fn usage(&self) -> Option<Usage> {
        self.counts.usage()
    }
}

impl Decoder {
    /// Takes an event that is not a delta of a block.
    fn mark(
        &mut self,
        kind: &str,
        event: &Event<'_>,
        data: &str,
        out: &mut Out,
    ) -> Result<Option<Finish>, Failure> {
        match kind {
            "output_item.added" => {
                self.position = event.output_index.unwrap_or(self.position.saturating_add(1));
                self.items.announce(
                    self.position,
                    event.output_index.is_some(),
                    parse(event.item)?,
                    out,
                );
            }
            "output_item.done" => {
                self.items.end(event.output_index.unwrap_or(self.position), parse(event.item)?, out)
            }
            "function_call_arguments.done" => {
                let position = event.output_index.unwrap_or(self.position);
                if let Some(whole) =
                    escaped(event.arguments).filter(|_| self.items.lacks_arguments(position))
                {
                    self.items.add_delta(position, Kind::Call, None, whole, out)?;
                }
            }
            "refusal.delta" => {
                self.refusal.push_escaped(escaped(event.delta).unwrap_or_default())?;
            }
            "completed" | "done" => {
                return self.finish("completed", parse(event.response)?, out).map(Some);
            }
            "incomplete" | "failed" | "cancelled" => {
                return self.finish(kind, parse(event.response)?, out).map(Some);
            }
            "error" => return Err(failure::classify(None, data)),
            "message" if event.error.is_some() => return Err(failure::classify(None, data)),
            _ => {}
        }
        Ok(None)
    }
}
