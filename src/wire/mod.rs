//! The providers' protocols, with no I/O. Each turns a [`Request`] into a body, and a stream of
//! server-sent events into the neutral chunks.

mod asks;
mod call_ids;
mod chat;
mod classify;
mod counts;
mod decode;
mod ending;
mod facts;
pub mod failure;
mod guard;
mod history;
mod inline;
pub(crate) mod known;
mod messages;
mod opening_block;
mod responses;
mod schema;
mod text;

use std::sync::Arc;

use dsh_storage::ContentId;
use dsh_storage::model::{Chunk, Message};
use futures_util::stream::BoxStream;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use asks::{ResponseFormat, ToolChoice, ToolMode};
pub(crate) use call_ids::{LoggedIds, given_id};
pub use chat::{Details, overrules};
pub use decode::{decode, decode_first_answer};
pub(crate) use ending::unknown_word;
pub(crate) use facts::Facts;
pub(crate) use guard::silent_for;
pub(crate) use history::is_signed;
pub use history::{Attached, Encoded};

/// An attempt's chunks. The last is a `finish`, which also reports any failure.
pub type ChunkStream = BoxStream<'static, Chunk>;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// Anthropic's Messages
    Messages,
    /// OpenAI's Chat Completions
    #[default]
    Chat,
    /// OpenAI's Responses
    Responses,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Messages, Self::Chat, Self::Responses];

    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Chat => "chat",
            Self::Responses => "responses",
        }
    }

    /// Where its requests are posted, after the API's version.
    pub fn path(self) -> &'static str {
        match self {
            Self::Messages => "/messages",
            Self::Chat => "/chat/completions",
            Self::Responses => "/responses",
        }
    }

    /// Where its requests are posted at a provider.
    pub(crate) fn url(self, base_url: &Url) -> Url {
        let (mut url, base) = (base_url.clone(), base_url.path().trim_end_matches('/'));
        url.set_path(&match self {
            Self::Chat | Self::Responses => format!("{base}{}", self.path()),
            Self::Messages => {
                format!("{}/v1{}", base.strip_suffix("/v1").unwrap_or(base), self.path())
            }
        });
        url
    }

    /// The protocol on which an answer came.
    pub(crate) fn of_replay_state(state: &Value) -> Option<Self> {
        match state["response"]["kind"].as_str()? {
            messages::REPLAY_KIND => Some(Self::Messages),
            chat::REPLAY_KIND => Some(Self::Chat),
            responses::REPLAY_KIND => Some(Self::Responses),
            _ => None,
        }
    }

    /// The protocol of a request that is posted to `path`, if it is one that generates.
    pub fn at(path: &str) -> Option<Self> {
        let is_at = |it: &Self| {
            path.strip_suffix(it.path()).is_some_and(|base| !base.contains("/threads/"))
        };
        Self::ALL.into_iter().find(is_at)
    }
}

/// Which kind of server a provider is. `known.toml` says what follows from that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    #[default]
    Generic,
    DeepSeek,
    Anthropic,
    OpenAi,
    OpenRouter,
    Azure,
    Gemini,
    Mistral,
    Groq,
    Ollama,
    LmStudio,
    /// llama.cpp and vLLM, which apply the model's own chat template.
    Local,
}

/// A tool that the model may call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolSpec {
    /// Up to 64 letters, digits, `_` and `-`.
    pub name: String,
    #[serde(default)]
    pub description: String,
    /// A JSON Schema of the arguments.
    #[serde(default = "no_parameters")]
    #[schema(value_type = HashMap<String, Value>)]
    pub parameters: Value,
    /// Has the provider hold the arguments to that schema.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict: bool,
}

fn no_parameters() -> Value {
    serde_json::json!({"type": "object", "properties": {}})
}

/// `name` in the alphabet and length that every provider allows for tool names and call ids.
pub(crate) fn portable_name(name: &str) -> String {
    let portable = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    if name.is_empty() { "_".to_owned() } else { name.chars().take(64).map(portable).collect() }
}

/// Moves a value in, where `json!` would copy it.
fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

/// One call to a model, in no provider's terms.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub session_id: String,
    pub provider: String,
    pub model: String,
    pub system: String,
    /// What the log shows the model. Adapters mend it into something that a provider accepts.
    pub messages: Vec<Arc<Message>>,
    pub tools: Vec<ToolSpec>,
    pub reasoning_effort: Option<String>,
    pub temperature: Option<f64>,
    pub max_tokens: Option<u64>,
    pub response_format: Option<ResponseFormat>,
    pub tool_choice: Option<ToolChoice>,
    /// Merged into the body, last of all.
    pub extra_body: Map<String, Value>,
    /// The names of the remedies in `known.toml` that earlier refusals have called for.
    pub remedies: Vec<String>,
}

/// Gives an image or a file, or `None` if it is not to be had.
pub type Attachments<'a> = &'a dyn Fn(ContentId) -> Option<Attached>;

/// The JSON body of a request.
pub fn encode(
    protocol: Protocol,
    dialect: Dialect,
    request: &Request,
    attachments: Attachments<'_>,
) -> Value {
    let facts = &Facts::of(protocol, dialect, &request.model, &request.remedies);
    let adapted = asks::adapted(protocol, facts, request);
    let request = adapted.as_ref().unwrap_or(request);
    let turns = |replay_kind| history::mend(request, replay_kind, facts, attachments);
    let mend = |ToolSpec { name, description, parameters, strict }: &ToolSpec| {
        let mut parameters = schema::mend(parameters, facts);
        if *strict {
            asks::close(&mut parameters);
        }
        ToolSpec {
            name: name.clone(),
            description: description.clone(),
            parameters,
            strict: *strict,
        }
    };
    let tools: Vec<_> = request.tools.iter().map(mend).collect();
    let mut body = match protocol {
        Protocol::Messages => messages::body(request, facts, turns(messages::REPLAY_KIND), &tools),
        Protocol::Chat => chat::body(request, facts, turns(chat::REPLAY_KIND), &tools),
        Protocol::Responses => {
            responses::body(request, facts, turns(responses::REPLAY_KIND), &tools)
        }
    };
    body["stream"] = true.into();
    if facts.caches {
        // Here at the top, it marks the last block, so each step reuses all of the one before.
        body["cache_control"] = serde_json::json!({"type": "ephemeral"});
    }
    if let Some(temperature) = facts.temperature(request) {
        body["temperature"] = temperature.into();
    }
    asks::add_to(&mut body, protocol, facts, request);
    body
}
