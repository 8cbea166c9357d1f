//! Adapters, one for each wire protocol. Each turns a [`Request`] into a body, and a stream of
//! server-sent events into the neutral chunks.

mod body;
mod call_ids;
mod chat;
mod decode;
mod demo;
mod endpoint;
pub mod failure;
mod guard;
mod history;
mod messages;
mod text;

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::ContentId;
use dsh_storage::model::{Failure, Message};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub(crate) use body::ImageSource;
pub(crate) use call_ids::LoggedIds;
pub use decode::decode;
pub(crate) use endpoint::Credentials;
pub use endpoint::Endpoint;
pub use history::Image;

use crate::runtime::ChunkStream;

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
    #[schema(value_type = Object)]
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
    pub checkpoint: crate::runtime::Checkpoint,
}

impl Request {
    /// `Some(None)` asks for no reasoning at all.
    fn effort(&self) -> Option<Option<&str>> {
        self.reasoning_effort
            .as_deref()
            .map(|effort| Some(effort).filter(|effort| !matches!(*effort, "none" | "off")))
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

#[derive(Debug)]
pub struct Provider {
    pub name: String,
    pub dialect: Dialect,
    /// The first is the default. Others may be asked for too.
    pub models: Vec<String>,
    /// The output cap of a session that sets none.
    pub max_tokens: Option<u64>,
    /// `None` for the demo.
    pub endpoint: Option<Endpoint>,
}

impl Provider {
    pub fn demo() -> Self {
        let name = crate::config::DEMO.to_owned();
        Self {
            models: vec![name.clone()],
            name,
            dialect: Dialect::Generic,
            max_tokens: None,
            endpoint: None,
        }
    }

    pub fn protocol(&self) -> Protocol {
        self.endpoint.as_ref().map_or(Protocol::Chat, |endpoint| endpoint.protocol)
    }

    pub fn check_key(&self) -> Result<(), Failure> {
        match self.endpoint.as_ref().and_then(Endpoint::missing_variable) {
            Some(variable) => Err(Failure::new(
                failure::MISSING_CREDENTIAL,
                format!("provider {:?} needs a key; set {variable} and start dsh again", self.name),
            )),
            None => Ok(()),
        }
    }

    /// Nothing is sent until the stream is first polled, and dropping it cancels the call.
    pub(crate) fn stream(
        self: Arc<Self>,
        request: Request,
        images: Arc<ImageSource>,
        idle: Duration,
    ) -> ChunkStream {
        let open = async move {
            let (Some(endpoint), model) = (&self.endpoint, request.model.clone()) else {
                return Ok(decode(
                    Protocol::Chat,
                    &request.model,
                    demo::body(&request),
                    idle,
                    |_| {},
                ));
            };
            self.check_key()?;
            let body = body::Body::new(endpoint.protocol, self.dialect, request, images).await?;
            endpoint.stream(body, &model, idle).await
        };
        stream::once(open).flat_map(|opened| opened.unwrap_or_else(crate::runtime::failed)).boxed()
    }
}
