//! Passes other programs' requests on to providers, and records them as conversations. The bytes
//! pass untouched, and a copy is decoded.

mod access;
mod endings;
mod hints;
mod pump;
mod record;
mod relay;
mod runs;
mod seat;
mod secrets;
mod thread;
mod transcribe;

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, header, request};
use axum::response::Response;
use bytes::Bytes;
use tokio::sync::oneshot;

pub use access::{Pass, is_proxied};
use secrets::Secrets;

use crate::agent::{Agents, shutting_down};
use crate::exchange::PieceIds;
use crate::playback::{Recordings, refusal};
use crate::provider::Providers;
use crate::recent::Recent;
use crate::session::Hub;
use crate::wire::Protocol;
use crate::{ApiError, ErrorCode, limits};

pub(crate) struct Proxy {
    hub: Arc<Hub>,
    agents: Arc<Agents>,
    providers: Arc<Providers>,
    /// How long an answer is recorded for.
    allowed: Duration,
    pub runs: runs::Runs,
    pub endings: endings::Endings,
    /// Taken to make the session that a header names, since two requests may bring it at once.
    naming: tokio::sync::Mutex<()>,
    /// With one, the session's next request writes only what is new.
    last_requests: Recent<seat::LogEnd, PieceIds>,
}

pub fn refused(error: &ApiError) -> Response {
    let code = serde_json::json!(error.code);
    refusal(error.code.http_status(), code.as_str().unwrap_or_default(), &error.message)
}

impl Proxy {
    pub fn new(
        hub: Arc<Hub>,
        agents: Arc<Agents>,
        providers: Arc<Providers>,
        allowed: Duration,
    ) -> Self {
        Self {
            hub,
            agents,
            providers,
            allowed,
            runs: Default::default(),
            endings: Default::default(),
            naming: Default::default(),
            last_requests: Recent::new(limits::REMEMBERED_PIECES),
        }
    }

    pub async fn handle(
        self: Arc<Self>,
        pass: Pass,
        head: request::Parts,
        body: Bytes,
    ) -> Result<Response, ApiError> {
        if head.headers.contains_key(header::UPGRADE) && head.method == Method::GET {
            return Ok(refusal(426, "upgrade_required", "the proxy takes no WebSocket; use HTTP"));
        }
        if self.agents.is_draining() {
            return Err(shutting_down());
        }
        let target = self.target(&pass, &head)?;
        if let Some(recordings) = &target.provider.recordings {
            return Ok(recordings
                .respond(&head, &body, false, 0.0)
                .unwrap_or_else(|why| Recordings::miss(&head.headers, &why)));
        }
        let request = target.request(&pass, &head, body.clone())?;
        let has_our_key = matches!(pass, Pass::Token { is_key: true, .. });
        let hidden =
            has_our_key.then(|| Secrets::new(Vec::new(), self.providers.redactor().clone()));
        let outgoing = relay::Outgoing { provider: target.provider, request, hidden };
        let Some(protocol) = Protocol::at(head.uri.path()).filter(|_| head.method == Method::POST)
        else {
            return Ok(relay::unrecorded(outgoing).await);
        };
        let sender = self.sender(pass, head.headers)?;
        self.agents.check_daily_tokens(sender.user.as_deref())?;
        let permits = self.agents.permits(&sender.caller)?;
        let (to_client, response) = oneshot::channel();
        // It outlives this call, which is dropped if the client leaves.
        let recording = tokio::spawn(async move {
            let _permits = permits;
            let call = relay::Call { outgoing, protocol, to_client };
            self.record(sender, call, body).await
        });
        match response.await {
            Ok(response) => Ok(response),
            Err(_) => Err(recording
                .await?
                .err()
                .unwrap_or_else(|| ErrorCode::Internal.because("the request was not sent"))),
        }
    }
}
