use std::borrow::Cow;

use dsh_storage::json;
use dsh_storage::model::{Block, Chunk, Failure, FinishReason, Usage};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::REPLAY_KIND;
use super::calls::{Calls, Fragment, open_block};
use crate::wire::decode::{self, Finish, Out, totalled};
use crate::wire::failure::{self, malformed};
use crate::wire::text::{StreamedText, escaped};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<&'a RawValue>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<Cow<'a, str>>,
    error: Option<&'a RawValue>,
}

/// Text may hold half a surrogate pair, so it stays raw.
#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_details: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    tool_calls: Option<Vec<Fragment<'a>>>,
}

/// One of a list in place of `content`.
#[derive(Deserialize)]
struct ContentPart<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
}

/// The protocol has no block boundaries: there is one block of each kind, open until the end.
#[derive(Default)]
struct Lane {
    block: Option<u64>,
    text: StreamedText,
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Reasoning,
}

#[derive(Default)]
pub struct Decoder {
    model: String,
    blocks: u64,
    text: Lane,
    reasoning: Lane,
    reasoning_field: Option<&'static str>,
    reasoning_details: Vec<Value>,
    calls: Calls,
    refusal: StreamedText,
    finish_reason: Option<String>,
    usage: Option<Usage>,
}

impl Decoder {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), ..Self::default() }
    }

    fn say(&mut self, kind: Kind, escaped: &str, out: &mut Out) -> Result<(), Failure> {
        let (lane, block_type) = match kind {
            Kind::Text => (&mut self.text, "text"),
            Kind::Reasoning => (&mut self.reasoning, "reasoning"),
        };
        let index =
            *lane.block.get_or_insert_with(|| open_block(&mut self.blocks, block_type, out));
        let text = lane.text.push_escaped(escaped)?;
        out.push_back(match kind {
            Kind::Text => Chunk::TextDelta { index, text },
            Kind::Reasoning => Chunk::ReasoningDelta { index, text },
        });
        Ok(())
    }

    /// Takes a string, or a list of parts.
    fn say_content(
        &mut self,
        kind: Kind,
        content: Option<&RawValue>,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let Some(list) = content.map(RawValue::get).filter(|content| content.starts_with('['))
        else {
            return escaped(content).map_or(Ok(()), |text| self.say(kind, text, out));
        };
        for part in serde_json::from_str::<Vec<ContentPart<'_>>>(list).map_err(malformed)? {
            // Thinking nests one level, and no deeper.
            if matches!(kind, Kind::Text) {
                self.say_content(Kind::Reasoning, part.thinking, out)?;
            }
            escaped(part.text).map_or(Ok(()), |text| self.say(kind, text, out))?;
        }
        Ok(())
    }

    fn delta(&mut self, delta: Delta<'_>, out: &mut Out) -> Result<(), Failure> {
        let fields =
            [("reasoning_content", delta.reasoning_content), ("reasoning", delta.reasoning)];
        match fields.into_iter().find_map(|(field, value)| Some((field, escaped(value)?))) {
            Some((field, text)) => {
                self.reasoning_field = Some(field);
                self.say(Kind::Reasoning, text, out)?;
            }
            None => self.say_content(Kind::Reasoning, delta.reasoning_details, out)?,
        }
        if let Some(details) = delta.reasoning_details {
            json::parse::<Vec<Value>>(details.get())
                .unwrap_or_default()
                .into_iter()
                .for_each(|detail| self.keep_detail(detail));
        }
        self.say_content(Kind::Text, delta.content, out)?;
        if let Some(refusal) = escaped(delta.refusal) {
            self.refusal.push_escaped(refusal)?;
        }
        delta
            .tool_calls
            .into_iter()
            .flatten()
            .try_for_each(|fragment| self.calls.push(fragment, &mut self.blocks, out))
    }

    /// Joins the fragments of each detail, which must go back whole with its signature.
    fn keep_detail(&mut self, detail: Value) {
        let continues = |last: &&mut Value| {
            last["type"] == detail["type"]
                && last["index"] == detail["index"]
                && detail["type"] != "reasoning.encrypted"
        };
        let (Some(Value::Object(last)), Value::Object(fields)) =
            (self.reasoning_details.last_mut().filter(continues), &detail)
        else {
            return self.reasoning_details.push(detail);
        };
        for (key, value) in fields {
            match (last.entry(key).or_insert(Value::Null), value) {
                (Value::String(kept), Value::String(more))
                    if matches!(&key[..], "text" | "summary" | "signature") =>
                {
                    kept.push_str(more)
                }
                (kept @ Value::Null, _) => *kept = value.clone(),
                _ => {}
            }
        }
    }

    fn finish(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        let (refusal, word) = (self.refusal.finish(), self.finish_reason.take());
        match word.as_deref() {
            _ if !refusal.is_empty() => return Err(failure::refused(&refusal)),
            None | Some("stop" | "tool_calls" | "length") => {}
            Some("content_filter") => return Err(failure::refused("")),
            Some(word) => {
                let is_servers = matches!(word, "error" | "insufficient_system_resource");
                let code = if is_servers {
                    failure::SERVER.to_owned()
                } else {
                    crate::wire::portable_name(word).to_uppercase()
                };
                return Err(Failure::new(
                    code,
                    format!("the provider stopped with the reason {word:?}"),
                ));
            }
        }
        let cut_off = word.as_deref() == Some("length");
        let mut blocks = self.calls.finish(&mut self.blocks, cut_off, out);
        let is_whole = |(_, block): &(u64, Block)| matches!(block, Block::ToolCall(call) if json::parse::<IgnoredAny>(&call.arguments).is_ok());
        let reason = match word {
            _ if cut_off => FinishReason::MaxTokens,
            _ if self.blocks == 0 => return Err(failure::empty()),
            None if !blocks.iter().all(is_whole) => return Err(failure::closed()),
            _ if blocks.is_empty() => FinishReason::Stop,
            _ => FinishReason::ToolCalls,
        };
        blocks.extend(self.text.block.map(|index| (index, Block::text(self.text.text.finish()))));
        blocks.extend(
            self.reasoning
                .block
                .map(|index| (index, Block::Reasoning { text: self.reasoning.text.finish() })),
        );
        blocks.sort_by_key(|(index, _)| *index);
        out.extend(
            blocks.into_iter().map(|(index, block)| Chunk::BlockEnd { index, block: block.into() }),
        );

        let mut response = json!({"kind": REPLAY_KIND, "version": 1, "model": self.model});
        if let Some(field) = self.reasoning_field {
            response["reasoningField"] = field.into();
        }
        if !self.reasoning_details.is_empty() {
            response["reasoningDetails"] = std::mem::take(&mut self.reasoning_details).into();
        }
        Ok(Finish { reason, replay_state: json!({"response": response}) })
    }
}

fn read_usage(usage: &Value) -> Option<Usage> {
    let (prompt, completion) =
        (usage["prompt_tokens"].as_u64(), usage["completion_tokens"].as_u64());
    let cache_read_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .or(usage["prompt_cache_hit_tokens"].as_u64());
    let cache_write_tokens = usage["prompt_tokens_details"]["cache_write_tokens"].as_u64();
    let reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"].as_u64();
    // Some providers leave reasoning out of the completion, which shows in their total.
    let with_reasoning = completion
        .zip(reasoning_tokens)
        .map(|(completion, reasoning)| completion.saturating_add(reasoning));
    let adds_up = |output: &u64| {
        prompt.map(|prompt| prompt.saturating_add(*output)) == usage["total_tokens"].as_u64()
    };
    let uncached = |prompt| {
        [cache_read_tokens, cache_write_tokens]
            .into_iter()
            .flatten()
            .fold(prompt, u64::saturating_sub)
    };
    totalled(Usage {
        input_tokens: prompt.map(uncached),
        output_tokens: with_reasoning.filter(adds_up).or(completion),
        cache_read_tokens,
        cache_write_tokens,
        reasoning_tokens,
        total_tokens: None,
    })
}

impl decode::Decoder for Decoder {
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure> {
        match (name, data.trim_ascii()) {
            ("error", _) => return Err(failure::classify(None, data)),
            ("ping", _) | (_, "") => return Ok(None),
            (_, "[DONE]") => return self.finish(out).map(Some),
            _ => {}
        }
        let event: Event<'_> = serde_json::from_str(data).map_err(malformed)?;
        if let Some(usage) =
            event.usage.and_then(|usage| read_usage(&json::parse(usage.get()).ok()?))
        {
            self.usage = Some(usage);
        }
        if event.error.is_some() {
            return Err(failure::classify(None, data));
        }
        // Only one answer is ever asked for.
        let Some(choice) = event.choices.into_iter().flatten().next() else { return Ok(None) };
        if let Some(error) = choice.error {
            return Err(failure::classify(None, error.get()));
        }
        choice.delta.map_or(Ok(()), |delta| self.delta(delta, out))?;
        if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
            // A later `stop` must not pass a cut-off answer as whole.
            if self
                .finish_reason
                .as_deref()
                .is_none_or(|earlier| matches!(earlier, "stop" | "tool_calls"))
            {
                self.finish_reason = Some(reason.into_owned());
            }
        }
        Ok(None)
    }

    fn end(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        if self.finish_reason.is_some() { self.finish(out) } else { Err(failure::closed()) }
    }

    fn usage(&self) -> Option<Usage> {
        self.usage.clone()
    }
}
