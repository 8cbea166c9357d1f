//! Opens a connection to an MCP server, over HTTP or to a child process.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use rmcp::ClientHandler;
use rmcp::model::{ProtocolVersion, SubscriptionFilter};
use rmcp::service::{
    ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, NotificationContext, RoleClient,
    RunningService, serve_client_with_lifecycle_and_ct,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use tokio::time::timeout;

use super::bounded::Bounded;
use super::child;
use super::http::HttpClient;
use super::messages::Mender;
use super::thread::Shutdown;
use crate::config::McpConfig;
use crate::config::variables::{self, from_environment};
use crate::outgoing::http_client;
use crate::redact::Redactor;

/// For each greeting and each list. A launcher such as `npx` may first have to install the server.
pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const LISTEN_AGAIN_AFTER: Duration = Duration::from_secs(5);

pub(super) type Connection = RunningService<RoleClient, RefreshTrigger>;

/// Has the tools listed again. Fired when a server's tools may have changed, or it may have gone.
#[derive(Clone)]
pub(super) struct RefreshTrigger(Arc<dyn Fn() + Send + Sync>);

impl RefreshTrigger {
    pub fn new(on_fire: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(on_fire))
    }

    pub fn fire(&self) {
        self.0()
    }
}

impl ClientHandler for RefreshTrigger {
    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.fire();
    }
}

fn secret_variables(config: &McpConfig) -> impl Iterator<Item = &String> {
    config.token_env.iter().chain(config.headers_env.values())
}

/// Tells `redactor` every secret that the server will be given.
pub(super) fn register_secrets(config: &McpConfig, redactor: &Redactor) {
    for value in secret_variables(config).filter_map(|name| from_environment(name)) {
        redactor.add_header(&value);
    }
    if let Some(url) = &config.url {
        redactor.add_setting("url", url);
    }
    for (name, value) in &config.env {
        redactor.add_setting(name, value);
    }
    // An argument is `--name=value`, or the value of the option before it.
    let mut option = "";
    for argument in &config.args {
        if !argument.starts_with('-') {
            redactor.add_setting(std::mem::take(&mut option), argument);
        } else if let Some((name, value)) = argument.split_once('=') {
            redactor.add_setting(name, value);
            option = "";
        } else {
            option = argument;
        }
    }
}

/// Tries `initialize`, and then the `server/discover` that replaced it in revision 2026-07-28. rmcp
/// can try them the other way round, but many older servers exit or fall silent at the newer one.
pub(super) async fn connect(
    config: &McpConfig,
    refresh: RefreshTrigger,
    shutdown: &Shutdown,
) -> anyhow::Result<Connection> {
    let open = async |mode| {
        let (refresh, stop) = (refresh.clone(), shutdown.begun.child_token());
        let mender = Mender::default();
        let opened = match &config.url {
            Some(url) => {
                let transport =
                    Bounded::new(over_http(url, config, refresh.clone(), mender.clone())?, mender);
                timeout(
                    ANSWER_WITHIN,
                    serve_client_with_lifecycle_and_ct(refresh, transport, mode, stop),
                )
                .await
            }
            None => {
                let transport =
                    Bounded::new(child::start(config, shutdown, mender.clone())?, mender);
                timeout(
                    ANSWER_WITHIN,
                    serve_client_with_lifecycle_and_ct(refresh, transport, mode, stop),
                )
                .await
            }
        };
        match opened {
            Ok(Err(ClientInitializeError::Cancelled)) => bail!("the service is stopping"),
            // The library's own message names its types, and leaves out the cause.
            Ok(Err(ClientInitializeError::TransportError { error, .. })) => {
                Ok(Err(format!("{:#}", anyhow::Error::from_boxed(error.error))))
            }
            Ok(answered) => Ok(answered.map_err(|error| error.to_string())),
            Err(_) => Ok(Err("it did not answer".to_owned())),
        }
    };
    let connection = match open(ClientLifecycleMode::Initialize).await? {
        Ok(connection) => connection,
        Err(older) => {
            let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
            let opened = open(ClientLifecycleMode::Discover { preferred_versions }).await?;
            match opened {
                Ok(connection) => connection,
                Err(newer) if newer == older => bail!(older),
                Err(newer) => bail!("{older}; and as revision 2026-07-28: {newer}"),
            }
        }
    };
    // The cache would answer for a server that has gone.
    connection.set_response_cache_config(ClientCacheConfig::disabled()).await;
    Ok(connection)
}

fn over_http(
    url: &str,
    config: &McpConfig,
    refresh: RefreshTrigger,
    mender: Mender,
) -> anyhow::Result<StreamableHttpClientTransport<HttpClient>> {
    if let Some(missing) = secret_variables(config).find(|name| from_environment(name).is_none()) {
        bail!("{missing} is not set");
    }
    let headers = variables::headers(&config.headers_env, &from_environment)?;
    let mut options = StreamableHttpClientTransportConfig::with_uri(url)
        .custom_headers(headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect())
        // A call that waited for its turn here would use up its timeout.
        .max_concurrent_requests(usize::MAX);
    options.auth_header = config.token_env.as_deref().and_then(from_environment);
    let client = HttpClient { client: http_client(&url.parse()?)?, refresh, mender };
    Ok(StreamableHttpClientTransport::with_client(client, options))
}

/// Since revision 2026-07-28, a server announces changes only to those who listen. Never returns.
pub(super) async fn watch_tool_list(connection: &Connection) {
    let must_listen = connection.peer_info().is_some_and(|info| {
        let tools = info.capabilities.tools.as_ref();
        !info.protocol_version.has_initialize()
            && tools.is_some_and(|tools| tools.list_changed == Some(true))
    });
    if !must_listen {
        return std::future::pending().await;
    }
    loop {
        let filter = SubscriptionFilter::builder().tools_list_changed().build();
        if let Ok(mut changes) = connection.listen(filter).await {
            // The list may have changed while nobody listened.
            connection.service().fire();
            while let Ok(Some(_)) = changes.next().await {
                connection.service().fire();
            }
            connection.service().fire();
        }
        tokio::time::sleep(LISTEN_AGAIN_AFTER).await;
    }
}
