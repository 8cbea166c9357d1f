//! The methods. Each is a payload type, which the server, the command line and the OpenAPI document
//! all use; its doc comment is its description there.

mod converse;
mod read;
mod sessions;
mod system;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use utoipa::ToSchema;

pub use converse::*;
pub use read::*;
pub use sessions::*;
pub use system::*;

pub use crate::agent::ContentPart;
pub use crate::live::frames::{Mode, Needs, Waiting, WaitingCall, WaitingPrompt};
use crate::{ApiError, ErrorCode, Service};

pub struct Context {
    pub service: Arc<Service>,
    pub rpc_id: Option<String>,
}

pub trait Method: Serialize + DeserializeOwned + ToSchema + Send + 'static {
    const NAME: &str;
    type Value: Serialize + DeserializeOwned + ToSchema + Send + 'static;

    fn run(self, context: Context) -> impl Future<Output = Result<Self::Value, ApiError>> + Send;
}

impl Service {
    /// Runs a method in this process.
    pub async fn call<M: Method>(self: &Arc<Self>, method: M) -> Result<M::Value, ApiError> {
        method.run(Context { service: self.clone(), rpc_id: None }).await
    }
}

async fn run_json<M: Method>(payload: &str, context: Context) -> Result<Box<RawValue>, ApiError> {
    let service = context.service.clone();
    let method: Result<M, _> = serde_json::from_str(payload)
        .map_err(|error| ErrorCode::BadRequest.because(format!("in the payload: {error}")));
    // In a task of its own, so that a client who hangs up cannot leave it half done.
    let value = async { tokio::spawn(method?.run(context)).await? }.await;
    let outcome = if value.is_ok() { "ok" } else { "error" };
    service.metrics.calls.get_or_create(&[("method", M::NAME), ("outcome", outcome)]).inc();
    to_raw_value(&value?).map_err(|error| ErrorCode::Internal.because(error))
}

macro_rules! methods {
    ($($method:ty),* $(,)?) => {
        pub(super) async fn dispatch(name: &str, payload: &str, context: Context) -> Result<Box<RawValue>, ApiError> {
            match name {
                $(<$method>::NAME => run_json::<$method>(payload, context).await,)*
                _ => Err(ErrorCode::MethodNotFound.because(format!("there is no method {name:?}"))),
            }
        }

        pub(super) fn describe(document: &mut super::openapi::Document) {
            $(document.add_method::<$method>();)*
        }
    };
}

methods! {
    Create, Configure, Get, List, Rename, Fork, Delete,
    Prompt, Cancel, ToolResult, Approve, Pending, Withdraw,
    History, Replay, SessionStats,
    ListProviders, LendProvider, StoreStats, Verify, Compact, RenderMarkdown,
}
