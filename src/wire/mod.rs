//! The providers' protocols, with no I/O. Each turns a [`Request`] into a body, and a stream of
//! server-sent events into the neutral chunks.

mod call_ids;
mod chat;
mod decode;
pub mod failure;
mod guard;
mod history;
mod messages;
mod text;

use std::sync::Arc;

use dsh_storage::ContentId;
use dsh_storage::model::{Chunk, Message};
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub(crate) use call_ids::LoggedIds;
pub use decode::decode;
pub(crate) use guard::silent_for;
pub use history::Image;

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
}

/// How a provider spells reasoning settings, and what it wants back of earlier reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    #[default]
    Generic,
    DeepSeek,
    Anthropic,
    OpenAi,
    OpenRouter,
    /// llama.cpp and vLLM, which apply the model's own chat template.
    Local,
}

impl Dialect {
    pub fn of_host(host: &str) -> Self {
        match host {
            "api.deepseek.com" => Self::DeepSeek,
            "api.anthropic.com" => Self::Anthropic,
            "api.openai.com" => Self::OpenAi,
            "openrouter.ai" => Self::OpenRouter,
            _ => Self::Generic,
        }
    }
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
}

/// How much a request asks the model to reason.
enum Reasoning<'a> {
    ProvidersDefault,
    Off,
    Effort(&'a str),
}

impl Request {
    fn reasoning(&self) -> Reasoning<'_> {
        match self.reasoning_effort.as_deref() {
            None => Reasoning::ProvidersDefault,
            Some("none" | "off") => Reasoning::Off,
            Some(effort) => Reasoning::Effort(effort),
        }
    }

    /// DeepSeek's models demand their reasoning back, whoever hosts them.
    fn demands_reasoning(&self, dialect: Dialect) -> bool {
        dialect == Dialect::DeepSeek
            || (dialect == Dialect::Generic && self.model.starts_with("deepseek"))
    }
}

/// Gives an image as it is to be sent, or `None` if it is not to be had.
pub type Images<'a> = &'a dyn Fn(ContentId) -> Option<Image>;

/// The JSON body of a request.
pub fn encode(
    protocol: Protocol,
    dialect: Dialect,
    request: &Request,
    images: Images<'_>,
) -> Value {
    let turns = history::mend(&request.messages, &request.model, images);
    let mut body = match protocol {
        Protocol::Messages => messages::body(request, dialect, turns),
        Protocol::Chat => chat::body(request, dialect, turns),
    };
    body["stream"] = true.into();
    if let Some(temperature) = request.temperature {
        body["temperature"] = temperature.into();
    }
    body
}
