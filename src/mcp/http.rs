//! The HTTP requests of rmcp's transport. Its own client has no place to mend a message before it is
//! parsed, and knows only one way for a server to say that a session has ended.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::TryStreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use rmcp::ServiceError;
use rmcp::model::{ClientJsonRpcMessage, ClientNotification, ClientRequest, JsonRpcMessage};
use rmcp::transport::common::http_header::{HEADER_LAST_EVENT_ID, HEADER_SESSION_ID};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse as Reply,
};
use serde_json::json;
use tokio::io::{AsyncBufRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use super::connect::RefreshTrigger;
use super::events::{Events, events};
use super::messages::{MESSAGE_BYTES, Mender, too_large};

const MOST_REDIRECTS: usize = 5;
const ERROR_BODY_BYTES: usize = 64 << 10;
const PROBE_WITHIN: Duration = Duration::from_secs(10);

/// Numbers the probes, since a session may use each request id only once.
static PROBES: AtomicU64 = AtomicU64::new(0);

type Error = StreamableHttpError<io::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

#[derive(Clone)]
pub(super) struct HttpClient {
    pub client: reqwest::Client,
    pub refresh: RefreshTrigger,
    pub mender: Mender,
}

fn failure(cause: impl Into<anyhow::Error>) -> Error {
    let cause = cause.into();
    let is_unreachable = cause.downcast_ref().is_some_and(reqwest::Error::is_connect);
    let kind = if is_unreachable { io::ErrorKind::NotConnected } else { io::ErrorKind::Other };
    // rmcp shows only the outermost error, which would not say what went wrong.
    Error::Client(io::Error::new(kind, format!("{cause:#}")))
}

/// The cause alone, without the names of rmcp's layers.
pub(super) fn describe(error: &ServiceError) -> String {
    let ServiceError::TransportSend(sending) = error else { return error.to_string() };
    match sending.error.downcast_ref() {
        Some(Error::Client(cause)) => cause.to_string(),
        _ => sending.error.to_string(),
    }
}

/// Whether the connection is of no more use. One request that fails, as with a 429, does not show that.
pub(super) fn is_connection_lost(error: &ServiceError) -> bool {
    match error {
        ServiceError::TransportSend(sending) => match sending.error.downcast_ref() {
            Some(Error::Client(cause)) => cause.kind() == io::ErrorKind::NotConnected,
            _ => true,
        },
        other => matches!(other, ServiceError::TransportClosed),
    }
}

impl HttpClient {
    fn request(
        &self,
        method: Method,
        url: &str,
        session: Option<&str>,
        token: Option<String>,
        headers: Headers,
    ) -> RequestBuilder {
        let mut request = self
            .client
            .request(method, url)
            .header(ACCEPT, "text/event-stream, application/json")
            .headers(HeaderMap::from_iter(headers));
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if let Some(session) = session {
            request = request.header(HEADER_SESSION_ID, session);
        }
        request
    }

    /// Follows redirects within the origin only, since requests carry keys. The method and body are
    /// kept even after 301 and 302, with which many servers add a final slash.
    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let mut request = request.build()?;
        for _ in 0..=MOST_REDIRECTS {
            let copy = request.try_clone().context("the request cannot be repeated")?;
            let response = self.client.execute(copy).await?;
            if !matches!(response.status().as_u16(), 301 | 302 | 307 | 308) {
                return Ok(response);
            }
            let location = header(&response, LOCATION.as_str());
            let target = request.url().join(location.context("a redirect has no location")?)?;
            let url = request.url_mut();
            if target.origin() == url.origin() {
                *url = target;
            } else if differ_by_final_slash(target.path(), url.path()) {
                // A server behind a proxy names its inner origin, which we need not follow it to.
                url.set_path(target.path());
            } else {
                bail!("it redirects to another origin, {}", target.origin().ascii_serialization());
            }
        }
        bail!("it redirects more than {MOST_REDIRECTS} times")
    }

    /// Asks for the list of tools, which is harmless and, unlike `ping`, known to work on this server.
    async fn confirms_session_ended(&self, post: RequestBuilder) -> bool {
        let id = format!("probe-{}", PROBES.fetch_add(1, Ordering::Relaxed));
        let probe = json!({"jsonrpc": "2.0", "id": id, "method": "tools/list", "params": {}});
        match self.send(post.json(&probe).timeout(PROBE_WITHIN)).await {
            Ok(response) if !response.status().is_success() => {
                Refusal::read(response).await.blames_session()
            }
            _ => false,
        }
    }
}

impl StreamableHttpClient for HttpClient {
    type Error = io::Error;

    async fn post_message(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<Reply, Error> {
        if let JsonRpcMessage::Notification(sent) = &message
            && let ClientNotification::InitializedNotification(_) = sent.notification
        {
            // rmcp replaces an ended session by itself, and the new one may have other tools.
            self.refresh.fire();
        }
        let post =
            || self.request(Method::POST, &url, session.as_deref(), token.clone(), headers.clone());
        let response = self.send(post().json(&message)).await.map_err(failure)?;
        let status = response.status();
        if !status.is_success() {
            let refusal = Refusal::read(response).await;
            let is_call = matches!(&message, JsonRpcMessage::Request(sent) if matches!(sent.request, ClientRequest::CallToolRequest(_)));
            // rmcp sends the message again in a new session. A tool that has run can fail with the
            // same status and words, so a call's refusal alone does not show that the session ended.
            let has_ended = session.is_some()
                && refusal.blames_session()
                && (!is_call || self.confirms_session_ended(post()).await);
            return Err(if has_ended { Error::SessionExpired } else { refusal.into_error() });
        }
        let is_request = matches!(message, JsonRpcMessage::Request(_));
        if !is_request || matches!(status, StatusCode::ACCEPTED | StatusCode::NO_CONTENT) {
            return Ok(Reply::Accepted);
        }
        let session = header(&response, HEADER_SESSION_ID).map(str::to_owned);
        if is_event_stream(&response) {
            return Ok(Reply::Sse(events(body(response), self.mender.clone()), session));
        }
        let bytes = start_of(response, MESSAGE_BYTES).await.map_err(failure)?;
        if bytes.len() == MESSAGE_BYTES {
            return Err(failure(too_large()));
        }
        let answer = serde_json::from_str(&self.mender.mend(&bytes))
            .map_err(|_| failure(anyhow!("its answer is not a JSON-RPC message")))?;
        Ok(Reply::Json(answer, session))
    }

    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<Events, Error> {
        let mut request = self.request(Method::GET, &url, session.as_deref(), token, headers);
        if let Some(id) = last_event_id {
            request = request.header(HEADER_LAST_EVENT_ID, id);
        }
        let response = self.send(request).await.map_err(|error| {
            self.refresh.fire();
            failure(error)
        })?;
        match response.status() {
            StatusCode::METHOD_NOT_ALLOWED => Err(Error::ServerDoesNotSupportSse),
            status if !status.is_success() => {
                let refusal = Refusal::read(response).await;
                let has_ended = session.is_some() && refusal.blames_session();
                Err(if has_ended { Error::SessionExpired } else { refusal.into_error() })
            }
            _ if is_event_stream(&response) => Ok(events(body(response), self.mender.clone())),
            _ => Err(Error::ServerDoesNotSupportSse),
        }
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<(), Error> {
        let request = self.request(Method::DELETE, &url, Some(&session), token, headers);
        self.send(request).await.map(drop).map_err(failure)
    }
}

fn differ_by_final_slash(one: &str, other: &str) -> bool {
    one != other && one.trim_end_matches('/') == other.trim_end_matches('/')
}

struct Refusal {
    status: StatusCode,
    text: String,
}

impl Refusal {
    async fn read(response: Response) -> Self {
        let status = response.status();
        let bytes = start_of(response, ERROR_BODY_BYTES).await.unwrap_or_default();
        Self { status, text: String::from_utf8_lossy(&bytes).into_owned() }
    }

    /// The protocol asks for 404, but after a restart many servers answer 400.
    fn blames_session(&self) -> bool {
        let words = self.text.to_lowercase();
        match self.status {
            StatusCode::NOT_FOUND => true,
            StatusCode::BAD_REQUEST => {
                words.contains("session") || words.contains("not initialized")
            }
            _ => false,
        }
    }

    fn into_error(self) -> Error {
        failure(anyhow!("HTTP {}: {}", self.status, self.text))
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_event_stream(response: &Response) -> bool {
    header(response, CONTENT_TYPE.as_str())
        .is_some_and(|kind| kind.to_lowercase().starts_with("text/event-stream"))
}

fn body(response: Response) -> impl AsyncBufRead + Send + Unpin {
    StreamReader::new(Box::pin(response.bytes_stream().map_err(io::Error::other)))
}

async fn start_of(response: Response, most_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body(response).take(most_bytes as u64).read_to_end(&mut bytes).await?;
    Ok(bytes)
}
