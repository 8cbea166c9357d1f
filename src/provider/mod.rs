//! Calling a model: which providers there are, the middleware around each call, and HTTP.

mod body;
mod demo;
mod endpoint;
pub(crate) mod middleware;
mod registry;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dsh_storage::Store;
use dsh_storage::model::{Failure, expand};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

pub(crate) use body::ATTACHMENT_MARK;
use body::AttachmentSource;
pub use endpoint::Endpoint;
pub(crate) use endpoint::transport;
pub(crate) use registry::Providers;

use crate::exchange::Asked;
use crate::playback::Recordings;
use crate::wire::ChunkStream;
pub use crate::wire::{
    Attached, Dialect, Encoded, Protocol, Request, ResponseFormat, ToolChoice, ToolMode, ToolSpec,
    decode, encode, failure,
};

/// A request on its way to a provider.
pub(crate) struct Sent {
    pub protocol: Protocol,
    pub url: String,
    /// With each attachment as its id between two of [`ATTACHMENT_MARK`].
    pub json: Bytes,
}

/// Is told of the request that an attempt sends, after all middleware.
pub(crate) type Witness = oneshot::Sender<Sent>;

/// What [`Sent::json`] would be.
pub(crate) async fn encode_marked(
    protocol: Protocol,
    dialect: Dialect,
    request: Request,
    store: Arc<Store>,
) -> Result<Bytes, Failure> {
    Ok(body::Body::new(protocol, dialect, request, AttachmentSource::new(store).into()).await?.json)
}

#[derive(Debug)]
pub struct Provider {
    pub name: String,
    pub dialect: Dialect,
    /// The first is the default. Others may be asked for too.
    pub models: Vec<String>,
    /// The output cap of a session that sets none.
    pub max_tokens: Option<u64>,
    pub window_tokens: Option<u64>,
    /// `None` for the demo and for a recording.
    pub endpoint: Option<Endpoint>,
    pub(crate) recordings: Option<Recordings>,
}

impl Provider {
    pub fn demo() -> Self {
        let name = crate::config::DEMO.to_owned();
        Self {
            models: vec![name.clone()],
            name,
            dialect: Dialect::Generic,
            max_tokens: None,
            window_tokens: None,
            endpoint: None,
            recordings: None,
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
    fn stream(
        self: Arc<Self>,
        request: Request,
        images: Arc<AttachmentSource>,
        idle: Duration,
        witness: Option<Witness>,
    ) -> ChunkStream {
        let open = async move {
            if let Some(recordings) = &self.recordings {
                let asked = Asked::of_messages(&request.model, request.messages.iter());
                let found = recordings
                    .answer(&asked, false)
                    .map_err(|why| Failure::new(failure::PLAYBACK_MISS, why))?;
                return Ok(stream::iter(expand(&found.attempt.stream))
                    .map(|timed| timed.chunk)
                    .boxed());
            }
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
            if let Some(witness) = witness {
                let (protocol, url) = (endpoint.protocol, endpoint.shown_url());
                witness.send(Sent { protocol, url, json: body.json.clone() }).ok();
            }
            endpoint.stream(body, &model, idle).await
        };
        stream::once(open).flat_map(|opened| opened.unwrap_or_else(middleware::failed)).boxed()
    }
}
