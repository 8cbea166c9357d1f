//! The methods. Each is a payload type, which the server, the command line and the OpenAPI document
//! all use; its doc comment is its description there.

pub(crate) mod ai_sdk;
mod answers;
mod briefs;
mod converse;
mod create;
mod figures;
mod find;
mod markdown;
mod proxy;
mod read;
mod request;
mod rerun;
mod retention;
mod sessions;
mod share;
mod sync;
mod system;
mod transfer;
mod usage;
mod users;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

pub use answers::{Answer, Prompted};
pub use briefs::*;
pub use converse::*;
pub use create::*;
pub use figures::*;
pub use find::*;
pub use proxy::*;
pub use read::*;
pub use request::*;
pub use rerun::*;
pub use sessions::*;
pub(crate) use share::{Readable, ShareError};
pub use sync::*;
pub use system::*;
pub use transfer::Imported;
pub(crate) use transfer::{ExportFormat, Layout};
pub use usage::*;
pub use users::*;

pub use markdown::Rendered;

use crate::ApiError;
use crate::agent::Agents;
pub use crate::content::ContentPart;
use crate::mcp::McpServers;
use crate::metrics::Metrics;
use crate::provider::Providers as ProviderRegistry;
use crate::proxy::Proxy;
use crate::session::Hub;
pub use crate::session::frames::{Mode, Needs, Waiting, WaitingCall, WaitingPrompt};
use crate::shared_store::SharedStore;
pub use crate::users::Scope;
use crate::users::{Caller, Users};

/// What the methods work on.
pub(crate) struct Operations {
    pub store: SharedStore,
    pub hub: Arc<Hub>,
    pub agents: Arc<Agents>,
    pub providers: Arc<ProviderRegistry>,
    pub proxy: Arc<Proxy>,
    pub mcp: McpServers,
    pub users: Arc<Users>,
    pub reloads: ai_sdk::Reloads,
    pub metrics: Arc<Metrics>,
    /// Known only to those who can read the data directory; see `provider.lend`.
    pub owner_key: String,
}

/// One call's surroundings.
pub struct Context {
    pub(crate) ops: Arc<Operations>,
    pub(crate) caller: Caller,
    pub(crate) rpc_id: Option<String>,
    /// Stands for the payload in a budget of memory. A method drops it before any long wait.
    pub(crate) payload_memory: Option<Box<dyn Send + Sync>>,
}

impl Context {
    pub(crate) fn new(ops: Arc<Operations>, caller: Caller) -> Self {
        Self { ops, caller, rpc_id: None, payload_memory: None }
    }
}

pub trait Method: Serialize + DeserializeOwned + ToSchema + Send + 'static {
    const NAME: &str;
    /// A method that users may call must find its session through [`Caller::session`], or act on it
    /// through [`Context::act`].
    const SCOPE: Scope;
    /// True if there is no point in starting the work once its caller has left. Any other method
    /// runs to its end, so that a client who hangs up cannot leave it half done.
    const NEEDS_CALLER: bool = false;
    type Value: Serialize + DeserializeOwned + ToSchema + Send + 'static;

    fn run(self, context: Context) -> impl Future<Output = Result<Self::Value, ApiError>> + Send;
}

/// Something that a transport does for every method, such as routing to it or describing it.
pub(crate) trait Visitor {
    fn visit<M: Method>(&mut self);
}

macro_rules! methods {
    ($($method:ty),* $(,)?) => {
        pub(crate) fn for_each_method(visitor: &mut impl Visitor) {
            $(visitor.visit::<$method>();)*
        }
    };
}

methods! {
    Create, Configure, Get, List, Search, Rename, Fork, Delete,
    Prompt, Retry, Rerun, Summarise, Cancel, ToolResult, Approve, Pending, Withdraw,
    History, ListBriefs, Replay, SessionStats, ListAttempts, CompareAttempts, GetRequest, OpenRun, CloseRun,
    CreateToken, RevokeTokens, EraseUser, ListUsage,
    ListProviders, LendProvider, StoreStats, Verify, Compact, CheckStamps, NoteStamps, RenderMarkdown,
}
