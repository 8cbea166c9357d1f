use dsh_storage::json;
use dsh_storage::model::{Block, Chunk, Failure, Usage};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::REPLAY_KIND;
use super::arguments::is_json;
use super::calls::{Attached, Calls, Fragment, Function, attach};
use super::details::Details;
use crate::wire::counts::Counts;
use crate::wire::decode::{self, Finish, Out, open_block};
use crate::wire::ending::{Ending, Substance};
use crate::wire::failure::{self, malformed};
use crate::wire::inline::{InlineReasoning, Kind};
use crate::wire::text::{StreamedText, escaped, word};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    error: Option<&'a RawValue>,
    usage: Option<IgnoredAny>,
    x_groq: Option<IgnoredAny>,
    timings: Option<IgnoredAny>,
    #[serde(rename = "usageMetadata")]
    usage_metadata: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    index: Option<&'a RawValue>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    /// In place of deltas, from a gateway that only pretends to stream.
    message: Option<&'a RawValue>,
    finish_reason: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    usage: Option<IgnoredAny>,
}

/// Text may hold half a surrogate pair, so it stays raw.
#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_text: Option<&'a RawValue>,
    reasoning_details: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    tool_calls: Option<Vec<Fragment<'a>>>,
    function_call: Option<Function<'a>>,
    extra_content: Option<&'a RawValue>,
    reasoning_opaque: Option<&'a RawValue>,
    encrypted_content: Option<&'a RawValue>,
}

/// One of a list in place of `content`, or of the reasoning's details.
#[derive(Deserialize)]
struct ContentPart<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    summary: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
    signature: Option<&'a RawValue>,
}

#[derive(Default)]
struct Lane {
    block: Option<u64>,
    text: StreamedText,
}

/// The protocol has no block boundaries: there is one block of each kind, open until the end.
#[derive(Default)]
struct Lanes {
    blocks: u64,
    text: Lane,
    reasoning: Lane,
}

impl Lanes {
    fn say(&mut self, kind: Kind, text: String, out: &mut Out) {
        let (lane, block_type) = match kind {
            Kind::Text => (&mut self.text, "text"),
            Kind::Reasoning => (&mut self.reasoning, "reasoning"),
        };
        let index =
            *lane.block.get_or_insert_with(|| open_block(&mut self.blocks, block_type, out));
        let text = lane.text.push(text);
        out.push_back(match kind {
            Kind::Text => Chunk::TextDelta { index, text },
            Kind::Reasoning => Chunk::ReasoningDelta { index, text },
        });
    }
}

#[derive(Default)]
pub struct Decoder {
    model: String,
    /// Otherwise a choice's index means nothing, since some gateways count an answer's blocks in it.
    has_several_answers: bool,
    lanes: Lanes,
    inline: InlineReasoning,
    /// The member that the reasoning came in, which is where the server takes it back.
    reasoning_field: Option<&'static str>,
    reasoning_signature: Option<String>,
    details: Details,
    attached: Attached,
    calls: Calls,
    refusal: StreamedText,
    finish_word: Option<String>,
    counts: Counts,
}

fn parts(list: Option<&RawValue>) -> serde_json::Result<Vec<ContentPart<'_>>> {
    let list = list.map(RawValue::get).filter(|list| list.starts_with('['));
    list.map_or(Ok(Vec::new()), serde_json::from_str)
}

impl Decoder {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), ..Self::default() }
    }

    pub fn of_first_answer(model: &str) -> Self {
        Self { has_several_answers: true, ..Self::new(model) }
    }

    fn think(&mut self, text: Option<&RawValue>, out: &mut Out) -> Result<(), Failure> {
        if let Some(text) = escaped(text) {
            let text = self.lanes.reasoning.text.unescape(text)?;
            self.lanes.say(Kind::Reasoning, text, out);
        }
        Ok(())
    }

    fn write(&mut self, text: Option<&RawValue>, out: &mut Out) -> Result<(), Failure> {
        if let Some(text) = escaped(text) {
            let text = self.lanes.text.text.unescape(text)?;
            self.inline.push(text, &mut |kind, text| self.lanes.say(kind, text, out));
        }
        Ok(())
    }

    /// Takes a string, or a list of parts.
    fn content(&mut self, content: Option<&RawValue>, out: &mut Out) -> Result<(), Failure> {
        self.write(content, out)?;
        for part in parts(content).map_err(malformed)? {
            if part.thinking.is_some() {
                self.reasoning_field = Some("content");
                let signature = Some(word(part.signature)).filter(|signed| !signed.is_empty());
                self.reasoning_signature = signature.or(self.reasoning_signature.take());
            }
            self.think(part.thinking, out)?;
            for thought in parts(part.thinking).map_err(malformed)? {
                self.think(thought.text, out)?;
            }
            self.write(part.text, out)?;
        }
        Ok(())
    }

    fn delta(&mut self, delta: Delta<'_>, out: &mut Out) -> Result<(), Failure> {
        let fields = [
            ("reasoning_content", delta.reasoning_content),
            ("reasoning", delta.reasoning),
            ("reasoning_text", delta.reasoning_text),
        ];
        if let Some((field, text)) = fields.into_iter().find(|(_, text)| escaped(*text).is_some()) {
            self.reasoning_field = Some(field);
            // This server has parsed the reasoning out, so a tag in the text is text.
            self.inline.flush(&mut |kind, text| self.lanes.say(kind, text, out));
            self.think(text, out)?;
        } else {
            for detail in parts(delta.reasoning_details).unwrap_or_default() {
                self.think(detail.text.or(detail.summary), out)?;
            }
        }
        if let Some(details) = delta.reasoning_details {
            let details: Vec<Value> = json::parse(details.get()).unwrap_or_default();
            details.into_iter().for_each(|detail| self.details.push(detail));
        }
        attach(
            &mut self.attached,
            [
                ("extra_content", delta.extra_content),
                ("reasoning_opaque", delta.reasoning_opaque),
                ("encrypted_content", delta.encrypted_content),
            ],
        );
        self.content(delta.content, out)?;
        if let Some(refusal) = escaped(delta.refusal) {
            self.refusal.push_escaped(refusal)?;
        }
        // Servers that send both forms of a call send the same call in each.
        let fragments = delta.tool_calls.filter(|fragments| !fragments.is_empty());
        let fragments =
            fragments.unwrap_or_else(|| Vec::from_iter(delta.function_call.map(Into::into)));
        fragments
            .into_iter()
            .try_for_each(|part| self.calls.push(part, &mut self.lanes.blocks, out))
    }

    fn finish(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        self.inline.flush(&mut |kind, text| self.lanes.say(kind, text, out));
        let refusal = self.refusal.finish();
        if !refusal.is_empty() {
            return Err(failure::refused(&refusal));
        }
        let word = self.finish_word.as_deref().unwrap_or("stop");
        let ending = Ending::check(word, "")?;
        let Lanes { blocks, text, reasoning } = &mut self.lanes;
        let calls = self.calls.finish(blocks, ending == Ending::CutOff, out)?;
        if self.finish_word.is_none() && !calls.iter().all(|made| is_json(&made.call.arguments)) {
            return Err(failure::closed());
        }
        let (mut blocks, on_calls): (Vec<_>, Vec<Attached>) = calls
            .into_iter()
            .map(|made| ((made.block, Block::ToolCall(made.call)), made.attached))
            .unzip();
        blocks.extend(text.block.map(|index| (index, Block::text(text.text.finish()))));
        let thought = |index| (index, Block::Reasoning { text: reasoning.text.finish() });
        blocks.extend(reasoning.block.map(thought));
        blocks.sort_by_key(|(index, _)| *index);
        let mut substance = Substance::default();
        blocks.into_iter().for_each(|(index, block)| substance.end_block(index, block, out));

        let on_answer = std::mem::take(&mut self.attached);
        Ok(Finish::new(substance.reason(ending)?, REPLAY_KIND, &self.model, word)
            .keeping("reasoningField", self.reasoning_field)
            .keeping("reasoningSignature", self.reasoning_signature.take())
            .keeping("reasoningDetails", std::mem::take(&mut self.details.0))
            .keeping("attached", Some(on_answer).filter(|members| !members.is_empty()))
            .keeping(
                "attachedToCalls",
                Some(on_calls).filter(|calls| calls.iter().any(|members| !members.is_empty())),
            ))
    }

    fn choice(&mut self, choice: Choice<'_>, out: &mut Out) -> Result<(), Failure> {
        match (choice.delta, choice.message) {
            (Some(delta), _) => self.delta(delta, out)?,
            (None, Some(whole)) if self.lanes.blocks == 0 => {
                self.delta(serde_json::from_str(whole.get()).map_err(malformed)?, out)?
            }
            _ => {}
        }
        let new = word(choice.finish_reason);
        if overrules(&new, self.finish_word.as_deref()) {
            self.finish_word = Some(new);
        }
        Ok(())
    }
}

/// Whether a finish word takes the place of an earlier one. A later `stop` must not pass a cut-off answer as whole.
pub fn overrules(new: &str, earlier: Option<&str>) -> bool {
    !matches!(new, "" | "null") && earlier.is_none_or(|word| Ending::of(word) == Ending::Whole)
}

/// Some servers put an empty `error` in every chunk.
fn is_report(error: &&RawValue) -> bool {
    let is_empty =
        |value: &Value| value.is_null() || *value == "" || *value == false || *value == 0;
    match json::parse(error.get()) {
        Ok(Value::Object(members)) => !members.values().all(is_empty),
        parsed => !parsed.is_ok_and(|value| is_empty(&value)),
    }
}

impl decode::Decoder for Decoder {
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure> {
        if data == "[DONE]" {
            return self.finish(out).map(Some);
        }
        let event: Event<'_> = match serde_json::from_str(data) {
            Ok(event) => event,
            // The protocol's own events have no name.
            Err(_) if name != "message" => return Ok(None),
            Err(error) => return Err(malformed(error)),
        };
        let is_followed = |choice: &Choice<'_>| {
            !self.has_several_answers || choice.index.is_none_or(|index| index.get() == "0")
        };
        let choice = event.choices.into_iter().flatten().find(is_followed);
        let in_choice = choice.as_ref().and_then(|choice| choice.usage);
        if event
            .usage
            .or(in_choice)
            .or(event.x_groq)
            .or(event.timings)
            .or(event.usage_metadata)
            .is_some()
        {
            self.counts.note(&json::parse(data).unwrap_or_default());
        }
        if event.error.filter(is_report).is_some() {
            return Err(failure::classify(None, data));
        }
        match choice {
            Some(Choice { error: Some(error), .. }) if is_report(&error) => {
                return Err(failure::classify(None, error.get()));
            }
            Some(choice) => self.choice(choice, out)?,
            None if name == "message" && failure::is_bare_error(data) => {
                return Err(failure::classify(None, data));
            }
            None => {}
        }
        Ok(None)
    }

    fn end(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        if self.finish_word.is_some() { self.finish(out) } else { Err(failure::closed()) }
    }

    fn usage(&self) -> Option<Usage> {
        self.counts.usage()
    }
}
