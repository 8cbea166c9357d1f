//! A proxied request and its response, as far as the rest of the log does not tell them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json;

/// Text with holes, which the log fills.
pub type Stencil = Vec<Part>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Part {
    Text(String),
    /// The text of a block as a JSON string, by its message's seq and its index.
    Quote(u64, usize),
    /// The same for a block of the answer that a response gave.
    Answer([usize; 1]),
    /// As a JSON string. Set apart, an id is stored once, and leaves the text around it the same each time.
    Id {
        id: String,
    },
    /// The same for a long and opaque value, which a message's replay state holds too.
    Signature {
        signature: String,
    },
    /// The arguments of the call at this seq and index, as JSON with no white space.
    Arguments {
        arguments: (u64, usize),
    },
    /// The attempt's next delta that is not empty, after skipping this many, as a JSON string.
    Delta(usize),
    /// How many events of the response came before this one.
    EventNumber,
}

/// What a sender escapes in its strings, beyond what JSON demands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Escaping {
    /// As Python does.
    NonAscii,
    /// As Go does: `<`, `>`, `&`, U+2028 and U+2029.
    Html,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Pieces {
    /// The first and the count of some pieces of the log's previous request.
    Repeated(usize, usize),
    New {
        new: Stencil,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RequestSent {
    /// `chat`, `messages` or `responses`.
    pub protocol: String,
    /// Without credentials or a query.
    pub url: String,
    #[schema(value_type = Vec<Value>)]
    pub body: Vec<Pieces>,
    /// Of the strings that fill the holes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub escaping: Option<Escaping>,
    /// Stands in for a body that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
}

/// A request of our own agent. It is the annex of its attempt's event, so the log stays as upstream knows it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OwnRequest {
    #[serde(flatten)]
    pub sent: RequestSent,
    /// The seq of the attempt whose request it repeats pieces of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
    /// In the body, an attachment's id between two of these stands for its base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<String>,
}

/// The response to the attempt just before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ResponseReceived {
    pub status: u16,
    /// Only those that a client acts on.
    pub headers: BTreeMap<String, String>,
    /// Each with how often it comes in a row. A body that is not a stream is one event.
    #[schema(value_type = Vec<Value>)]
    pub events: Vec<(Stencil, usize)>,
    /// Of the strings that fill the holes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub escaping: Option<Escaping>,
    /// Stands in for a body that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// The body broke off here.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cut: bool,
}

/// An event as viewers get it, which for these two is with empty data. A user's token may read a log,
/// but not the requests as they were sent.
pub fn without_exchange(line: &str) -> Cow<'_, str> {
    // Only we write them, and always with the type first.
    const STARTS: [&str; 2] = [r#"{"type":"request/sent","#, r#"{"type":"response/received","#];
    let is_exchange = STARTS.iter().any(|start| line.starts_with(start));
    let Some(mut event) = is_exchange.then(|| json::Object::parse(line)).flatten() else {
        return line.into();
    };
    event.set("data", &serde_json::Map::new());
    json::to_string(&event).into()
}
