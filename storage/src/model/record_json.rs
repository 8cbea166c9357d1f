//! The JSON form of compact records, as the `stream` of a log's attempt holds them.

use std::fmt;

use serde::de::{DeserializeSeed, Error, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::record::MAX_SAFE_INTEGER;
use super::{Chunk, DeltaKind, Record, Run, TimedChunk};

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self {
            Self::Chunk(TimedChunk { time, chunk }) => {
                map.serialize_entry("type", "chunk")?;
                map.serialize_entry("time", time)?;
                map.serialize_entry("chunk", chunk)?;
            }
            Self::Run(run) => {
                let (kind, members) = match run.kind {
                    DeltaKind::Text => ("text-chunks", "texts"),
                    DeltaKind::Reasoning => ("reasoning-chunks", "texts"),
                    DeltaKind::ToolCall { .. } => ("tool-call-chunks", "args"),
                };
                let gaps = || run.times.windows(2).map(|pair| pair[1] - pair[0]);
                map.serialize_entry("type", kind)?;
                map.serialize_entry("time0", &run.times.first())?;
                map.serialize_entry("index", &run.index)?;
                map.serialize_entry("dt", &List(gaps))?;
                if let DeltaKind::ToolCall { id, name } = &run.kind {
                    map.serialize_entry("id", id)?;
                    if let Some(name) = name {
                        map.serialize_entry("name", name)?;
                    }
                }
                map.serialize_entry(members, &List(|| run.deltas().map(|(_, delta)| delta.text)))?;
            }
        }
        map.end()
    }
}

/// Serialises an iterator without collecting it.
struct List<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum RecordType {
    Chunk,
    TextChunks,
    ReasoningChunks,
    ToolCallChunks,
}

/// Every key that a record may have. A tagged enum would buffer each token before reading it.
#[derive(Deserialize)]
struct Fields {
    #[serde(rename = "type")]
    kind: RecordType,
    #[serde(alias = "time0")]
    time: i64,
    chunk: Option<Chunk>,
    index: Option<u64>,
    dt: Option<Vec<i64>>,
    id: Option<String>,
    name: Option<String>,
    #[serde(alias = "args")]
    texts: Option<Members>,
}

impl Fields {
    fn into_record(self) -> Result<Record, &'static str> {
        let kind = match self.kind {
            RecordType::Chunk => {
                let chunk = self.chunk.ok_or("a chunk record has no chunk")?;
                return Ok(Record::Chunk(TimedChunk { time: self.time, chunk }));
            }
            RecordType::TextChunks => DeltaKind::Text,
            RecordType::ReasoningChunks => DeltaKind::Reasoning,
            RecordType::ToolCallChunks => match (self.id, self.name) {
                (Some(id), name) if !id.is_empty() && name.as_deref() != Some("") => {
                    DeltaKind::ToolCall { id, name }
                }
                _ => return Err("a tool-call run has an empty id or name"),
            },
        };
        let (Some(index), Some(gaps), Some(members)) = (self.index, self.dt, self.texts) else {
            return Err("a run lacks its index, gaps or members");
        };
        if gaps.len() + 1 != members.ends.len() {
            return Err("a run must have one more member than gaps");
        }
        let mut times = Vec::with_capacity(members.ends.len());
        let mut time = self.time;
        for gap in std::iter::once(0).chain(gaps) {
            time = time.saturating_add(gap);
            if time.unsigned_abs() > MAX_SAFE_INTEGER {
                return Err("a run's time is out of range");
            }
            times.push(time);
        }
        Ok(Record::Run(Run { index, kind, text: members.text, ends: members.ends, times }))
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.into_record().map_err(D::Error::custom)
    }
}

/// A list of strings read into one buffer, with no allocation for each token.
#[derive(Default)]
struct Members {
    text: String,
    ends: Vec<usize>,
}

impl<'de> Deserialize<'de> for Members {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Members {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of strings")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while list.next_element_seed(AppendTo(&mut self.text))?.is_some() {
            self.ends.push(self.text.len());
        }
        Ok(self)
    }
}

struct AppendTo<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for AppendTo<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for AppendTo<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0.push_str(text);
        Ok(())
    }
}
