use std::borrow::Cow;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;
use serde_json::value::RawValue;

use super::{EventType, LineError};

/// A JSON number that is a safe integer, however it is spelled (`2`, `2.0`, `2e0`).
#[derive(Clone, Copy)]
pub(crate) struct Integer(pub i64);

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = f64::deserialize(deserializer)?;
        if number.fract() != 0.0 || number.abs() >= 2f64.powi(53) {
            return Err(D::Error::custom(format!("{number} is not an integer within ±2^53")));
        }
        Ok(Self(number as i64))
    }
}

/// The outer keys of any line: header, row or a bundle's attachment.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a JSON object with a \"type\"")]
pub(crate) struct Envelope<'a> {
    #[serde(rename = "type", borrow)]
    pub kind: Cow<'a, str>,
    seq: Option<Integer>,
    time: Option<Integer>,
    seq0: Option<Integer>,
    time0: Option<Integer>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    #[serde(borrow)]
    surface_op: Option<&'a RawValue>,
    #[serde(borrow)]
    ignorable: Option<&'a RawValue>,
}

impl<'a> Envelope<'a> {
    pub fn parse(line: &'a str) -> Result<Self, LineError> {
        // Serde would also read a struct from an array.
        if !line.trim_ascii_start().starts_with('{') {
            return Err("not valid JSON: expected an object".into());
        }
        Ok(serde_json::from_str(line)?)
    }

    /// True for a line of this type that is not an event.
    pub fn is_bare(&self, kind: &str) -> bool {
        self.kind == kind && self.seq.is_none()
    }

    pub fn into_row(self, line: &'a str) -> Result<Row<'a>, LineError> {
        let data = self.data.map_or("null", RawValue::get);
        let packed = self.seq.is_none() && delta_type(&self.kind).is_some();
        let (seq, time) = if packed { (self.seq0, self.time0) } else { (self.seq, self.time) };
        let seq =
            seq.and_then(|seq| u64::try_from(seq.0).ok()).ok_or("the event has no valid seq")?;
        let time = time.ok_or("the event has no time")?.0;
        let span = if packed { Packed::<IgnoredAny>::parse(data)?.members.len() as u64 } else { 1 };
        let class = match EventType::named(&self.kind) {
            Some(EventType::UserMessage | EventType::AssistantMessage) => RowClass::Message,
            Some(EventType::ToolResult) => RowClass::ToolResult,
            None if packed => RowClass::Packed,
            None if self.kind == "assistant/chunk" => RowClass::Chunk,
            _ => RowClass::Other,
        };
        let surface_op = self.surface_op.map(|op| SurfaceOp::parse(op.get()));
        if let Some(SurfaceOp::Replace { start, end }) = surface_op
            && start.max(end) >= seq
        {
            return Err("the event replaces one that does not come before it".into());
        }
        let ignorable = self.ignorable.is_some_and(|flag| flag.get() == "true");
        Ok(Row { line, kind: self.kind, seq, span, time, class, data, surface_op, ignorable })
    }
}

/// What a reader needs to know of a row in order to count it or pass over it unread.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RowClass {
    Other,
    /// A user's or an assistant's message.
    Message,
    /// One `assistant/chunk` event of formats v0 and v1.
    Chunk,
    /// A packed run of such events.
    Packed,
    ToolResult,
}

impl RowClass {
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Chunk | Self::Packed)
    }
}

/// How a message event changes what the model sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SurfaceOp {
    Append,
    /// Takes the place of the events from `start` to `end`, both included.
    Replace {
        start: u64,
        end: u64,
    },
}

impl SurfaceOp {
    /// An operation that we do not know removes nothing.
    fn parse(json: &str) -> Self {
        #[derive(Deserialize)]
        struct Bounds {
            #[serde(alias = "startSeq")]
            start: u64,
            #[serde(alias = "endSeq")]
            end: u64,
        }
        match json.starts_with('{').then(|| crate::json::parse(json)) {
            Some(Ok(Bounds { start, end })) => Self::Replace { start, end },
            _ => Self::Append,
        }
    }
}

impl Serialize for SurfaceOp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Append => serializer.serialize_str("append"),
            Self::Replace { start, end } => {
                json!({"op": "replace", "startSeq": start, "endSeq": end}).serialize(serializer)
            }
        }
    }
}

/// A valid line after the header.
#[derive(Clone, Debug)]
pub struct Row<'a> {
    pub line: &'a str,
    pub kind: Cow<'a, str>,
    /// The seq of its first event.
    pub seq: u64,
    /// How many events it holds.
    pub span: u64,
    pub time: i64,
    pub class: RowClass,
    /// JSON text.
    pub data: &'a str,
    pub surface_op: Option<SurfaceOp>,
    pub ignorable: bool,
}

impl<'a> Row<'a> {
    pub fn parse(line: &'a str) -> Result<Self, LineError> {
        Envelope::parse(line)?.into_row(line)
    }

    /// An annex in the guise of a row, for the codec. It holds what a `request/sent` event does.
    pub(crate) fn of_annex(json: &'a str, seq: u64) -> Result<Self, LineError> {
        serde_json::from_str::<IgnoredAny>(json)?;
        let (kind, class) = (EventType::RequestSent.name().into(), RowClass::Other);
        Ok(Self {
            line: json,
            kind,
            seq,
            span: 1,
            time: 0,
            class,
            data: json,
            surface_op: None,
            ignorable: true,
        })
    }

    /// Tells a row's type without reading its data.
    pub fn is(&self, event_type: EventType) -> bool {
        self.kind == event_type.name()
    }

    /// The seq after its last event.
    pub fn end(&self) -> u64 {
        self.seq + self.span
    }
}

/// The `data` of a packed row. Members stay JSON text, so that unpacking loses nothing.
#[derive(Deserialize)]
struct Packed<'a, Member> {
    #[serde(borrow)]
    turn: &'a RawValue,
    step: &'a RawValue,
    index: &'a RawValue,
    dt: Vec<Integer>,
    id: Option<&'a RawValue>,
    name: Option<&'a RawValue>,
    #[serde(rename = "texts", alias = "args")]
    members: Vec<Member>,
}

impl<'a, Member: Deserialize<'a>> Packed<'a, Member> {
    fn parse(data: &'a str) -> Result<Self, LineError> {
        let packed: Self = serde_json::from_str(data)?;
        if packed.dt.len() + 1 != packed.members.len() {
            return Err("a packed row must have one more member than gaps".into());
        }
        Ok(packed)
    }
}

/// The chunk type of a packed row's members, and the key of their text.
fn delta_type(row_type: &str) -> Option<(&'static str, &'static str)> {
    match row_type {
        "text-chunks" => Some(("text-delta", "text")),
        "reasoning-chunks" => Some(("reasoning-delta", "text")),
        "tool-call-chunks" => Some(("tool-call-delta", "argumentsDelta")),
        _ => None,
    }
}

/// The `assistant/chunk` events that a packed row stands for.
pub(crate) fn unpack(row: &Row<'_>) -> Result<Vec<String>, LineError> {
    let (kind, key) = delta_type(&row.kind).ok_or("not a packed row")?;
    let Packed::<&RawValue> { turn, step, index, dt, id, name, members } = Packed::parse(row.data)?;
    let call: String = [("id", id), ("name", name)]
        .iter()
        .filter_map(|(key, value)| value.map(|value| format!(r#""{key}":{value},"#)))
        .collect();
    let data = format!(
        r#""data":{{"turn":{turn},"step":{step},"chunk":{{"type":"{kind}","index":{index},{call}"{key}""#
    );
    let mut time = row.time;
    let gaps = std::iter::once(Integer(0)).chain(dt);
    let events = (row.seq..).zip(gaps.zip(members)).map(|(seq, (gap, member))| {
        time = time.saturating_add(gap.0);
        format!(r#"{{"type":"assistant/chunk","seq":{seq},"time":{time},{data}:{member}}}}}}}"#)
    });
    Ok(events.collect())
}
