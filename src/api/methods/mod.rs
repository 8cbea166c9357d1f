//! The methods. Each is a payload type, which the server, the command line and the OpenAPI document
//! all use; its doc comment is its description there.

mod converse;
mod read;
mod sessions;
mod system;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use utoipa::ToSchema;

pub use converse::*;
pub use read::*;
pub use sessions::*;
pub use system::*;

use super::bodies::BodyMemory;
pub use crate::agent::ContentPart;
pub use crate::live::frames::{Mode, Needs, Waiting, WaitingCall, WaitingPrompt};
use crate::{ApiError, ErrorCode, Service};

pub struct Context {
    pub service: Arc<Service>,
    pub rpc_id: Option<String>,
}

pub trait Method: Serialize + DeserializeOwned + ToSchema + Send + 'static {
    const NAME: &str;
    /// True if there is no point in starting the work once its caller has left. Any other method
    /// runs to its end, so that a client who hangs up cannot leave it half done.
    const NEEDS_CALLER: bool = false;
    type Value: Serialize + DeserializeOwned + ToSchema + Send + 'static;

    fn run(self, context: Context) -> impl Future<Output = Result<Self::Value, ApiError>> + Send;
}

impl Service {
    /// Runs a method in this process.
    pub async fn call<M: Method>(self: &Arc<Self>, method: M) -> Result<M::Value, ApiError> {
        method.run(Context { service: self.clone(), rpc_id: None }).await
    }
}

/// A call whose payload has been read. It starts when it is first polled, and gives JSON.
pub(super) type Prepared = BoxFuture<'static, Result<Box<RawValue>, ApiError>>;

/// `memory` stands for the payload, and is held for as long as the method runs.
fn prepare_method<M: Method>(payload: &str, context: Context, memory: BodyMemory) -> Prepared {
    let method: Result<M, _> = serde_json::from_str(payload)
        .map_err(|error| ErrorCode::BadRequest.because(format!("in the payload: {error}")));
    let running = async move {
        let (service, _memory) = (context.service.clone(), memory);
        let value = async { method?.run(context).await }.await;
        let outcome = if value.is_ok() { "ok" } else { "error" };
        service.metrics.calls.get_or_create(&[("method", M::NAME), ("outcome", outcome)]).inc();
        to_raw_value(&value?).map_err(|error| ErrorCode::Internal.because(error))
    };
    if M::NEEDS_CALLER { running.boxed() } else { async { tokio::spawn(running).await? }.boxed() }
}

macro_rules! methods {
    ($($method:ty),* $(,)?) => {
        pub(super) fn prepare(
            name: &str,
            payload: &str,
            context: Context,
            memory: BodyMemory,
        ) -> Result<Prepared, ApiError> {
            match name {
                $(<$method>::NAME => Ok(prepare_method::<$method>(payload, context, memory)),)*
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
