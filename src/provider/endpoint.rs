//! The HTTP side of a provider. Its secrets go into requests, and into nothing that is kept.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsh_storage::log::REQUEST_ID;
use dsh_storage::model::{Chunk, Failure};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue,
};
use reqwest::{Client, Response, Url};
use secrecy::{ExposeSecret, SecretString};
use tokio::runtime::{self, Handle};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::body::{Body, ImageMemory};
use super::{Protocol, decode, failure};
use crate::lane::apart;
use crate::outgoing::http_client;
use crate::redact::Redactor;
use crate::wire::{ChunkStream, silent_for};

const MESSAGE_CHARS: usize = 2000;
const REQUEST_ID_HEADERS: [&str; 5] =
    ["request-id", "x-request-id", "x-deepseek-request-id", "x-ds-trace-id", "x-generation-id"];

#[derive(Debug, Default)]
pub(crate) struct Credentials {
    pub key: Option<SecretString>,
    /// The header for the key, if not the protocol's own.
    pub key_header: Option<String>,
    /// They replace any of the same name that the protocol would send.
    pub headers: HeaderMap,
    /// A variable that the config names and that is not set, so no call can be made.
    pub missing_variable: Option<String>,
}

#[derive(Debug)]
pub struct Endpoint {
    pub protocol: Protocol,
    base_url: Url,
    url: Url,
    credentials: Credentials,
    redactor: Arc<Redactor>,
    image_memory: ImageMemory,
    /// One for each runtime, since a pooled connection is driven by the runtime that opened it.
    clients: Mutex<HashMap<runtime::Id, Arc<OnceCell<Client>>>>,
}

impl Endpoint {
    pub(crate) fn new(
        base_url: &Url,
        protocol: Protocol,
        credentials: Credentials,
        redactor: Arc<Redactor>,
    ) -> Self {
        Self {
            protocol,
            base_url: base_url.clone(),
            url: protocol.url(base_url),
            credentials,
            redactor,
            image_memory: ImageMemory::default(),
            clients: Mutex::default(),
        }
    }

    pub(super) fn missing_variable(&self) -> Option<&str> {
        self.credentials.missing_variable.as_deref()
    }

    pub(super) async fn stream(
        &self,
        body: Body,
        model: &str,
        idle: Duration,
    ) -> Result<ChunkStream, Failure> {
        let sent = timeout(idle, self.send(body)).await.map_err(|_| silent_for(idle))?;
        let response = sent.map_err(|failure| Failure {
            message: redact(&failure.message, &self.redactor),
            ..failure
        })?;
        let annotate = self.annotator(response.headers());
        if !response.status().is_success() {
            let status = response.status().as_u16();
            let advice = response.headers().get("x-should-retry");
            let should_retry = advice.and_then(|advice| advice.to_str().ok()?.parse().ok());
            let failure = failure::classify(Some(status), &error_body(response, idle).await);
            let mut failure = Failure { should_retry, ..failure };
            if (300..400).contains(&status) {
                failure.message =
                    "the provider redirected the request, which is refused; correct its base URL"
                        .to_owned();
            }
            annotate(&mut failure);
            return Err(failure);
        }
        let note_request_id = self.request_id_noter(response.headers());
        let body = response.bytes_stream().map_err(transport);
        Ok(decode(self.protocol, model, body, idle, annotate).map(note_request_id).boxed())
    }

    /// Where requests go, without what may be a credential.
    pub(crate) fn shown_url(&self) -> String {
        self.redactor.url(self.url.clone())
    }

    fn request_id(&self, headers: &HeaderMap) -> Option<String> {
        let id = REQUEST_ID_HEADERS.into_iter().find_map(|name| headers.get(name)?.to_str().ok());
        id.filter(|id| !id.is_empty()).map(|id| redact(id, &self.redactor))
    }

    /// Adds what the provider calls the request to the end of an answer.
    pub(crate) fn request_id_noter(
        &self,
        headers: &HeaderMap,
    ) -> impl FnMut(Chunk) -> Chunk + Send + use<> {
        let mut id = self.request_id(headers);
        move |mut chunk| {
            if let Chunk::Finish { replay_state: Some(state), .. } = &mut chunk
                && let Some(id) = id.take()
            {
                state["response"][REQUEST_ID] = id.into();
            }
            chunk
        }
    }

    /// Built on first use and off this thread, as it loads the system's certificates.
    async fn client(&self) -> Result<Client, Failure> {
        let cell = self.clients.lock().entry(Handle::current().id()).or_default().clone();
        let build = async || {
            let url = self.url.clone();
            let built = apart(move || http_client(&url)).await;
            built.map_err(|error| causes(&error))?.map_err(|error| causes(&error))
        };
        let client = cell.get_or_try_init(build).await;
        client.cloned().map_err(|cause| Failure::new(failure::TRANSPORT, cause))
    }

    async fn send(&self, body: Body) -> Result<Response, Failure> {
        let client = self.client().await?;
        let mut request = client
            .post(self.url.clone())
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, body.len())
            .header(ACCEPT, "text/event-stream");
        if self.protocol == Protocol::Messages {
            request = request.header("anthropic-version", "2023-06-01");
        }
        let request = request.headers(self.credential_headers(self.protocol)?);
        request.body(body.into_http(self.image_memory.clone())).send().await.map_err(transport)
    }

    pub(crate) fn credential_headers(&self, protocol: Protocol) -> Result<HeaderMap, Failure> {
        let mut headers = HeaderMap::new();
        if let Some(key) = self.credentials.key.as_ref().map(ExposeSecret::expose_secret) {
            let (name, value) = match &self.credentials.key_header {
                _ if protocol == Protocol::Messages => ("x-api-key", key.to_owned()),
                Some(name) => (&name[..], key.to_owned()),
                None => (AUTHORIZATION.as_str(), format!("Bearer {key}")),
            };
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, mut value) = header.ok_or_else(|| {
                Failure::new(
                    failure::INVALID_CREDENTIAL,
                    "the key holds characters that no key has",
                )
            })?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers.extend(self.credentials.headers.clone());
        Ok(headers)
    }

    pub(crate) fn base_url(&self) -> &Url {
        &self.base_url
    }

    /// Sends another program's request as it is.
    pub(crate) async fn forward(&self, request: reqwest::Request) -> Result<Response, Failure> {
        self.client().await?.execute(request).await.map_err(transport)
    }

    /// Adds what the headers say to a failure, and takes secrets out of it.
    pub(crate) fn annotator(&self, headers: &HeaderMap) -> impl Fn(&mut Failure) + Send + use<> {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let request_id = self.request_id(headers);
        let retry_after =
            retry_after_ms(text("retry-after-ms"), text("retry-after"), SystemTime::now());
        let redactor = self.redactor.clone();
        move |failure| {
            failure.message = redact(&failure.message, &redactor);
            failure.request_id.clone_from(&request_id);
            if let Some(delay) = retry_after {
                failure.provider_retry_after_ms = Some(delay.into());
            }
        }
    }
}

/// It is cut only afterwards, since half a secret would not be recognised.
fn redact(text: &str, redactor: &Redactor) -> String {
    redactor.error(text).chars().take(MESSAGE_CHARS).collect()
}

fn retry_after_ms(
    milliseconds: Option<&str>,
    standard: Option<&str>,
    now: SystemTime,
) -> Option<u64> {
    let number = |text: &str| {
        text.trim().parse::<f64>().ok().filter(|number| number.is_finite() && *number > 0.0)
    };
    let until = |date: &str| {
        Some(httpdate::parse_http_date(date).ok()?.duration_since(now).ok()?.as_secs_f64())
    };
    let seconds = || standard.and_then(|text| number(text).or_else(|| until(text)));
    let delay = milliseconds.and_then(number).or_else(|| Some(seconds()? * 1000.0))?;
    Some((delay.ceil() as u32).into()).filter(|delay| *delay > 0)
}

/// Whatever its content type claims. The status is the news, so a body that fails is left short.
async fn error_body(mut response: Response, idle: Duration) -> String {
    let mut body = Vec::new();
    let read = async {
        while body.len() < failure::BODY_BYTES
            && let Ok(Some(bytes)) = response.chunk().await
        {
            body.extend_from_slice(&bytes);
        }
    };
    timeout(idle.min(Duration::from_secs(10)), read).await.ok();
    String::from_utf8_lossy(&body).into_owned()
}

/// The URL is left out, since it may hold credentials.
pub(crate) fn transport(error: reqwest::Error) -> Failure {
    let cause = causes(&error.without_url());
    // The TLS library's error is wrapped in ways that hide its type. A certificate stays bad.
    let should_retry = cause.contains("invalid peer certificate").then_some(false);
    let message = format!("the connection to the provider failed: {cause}");
    Failure { should_retry, ..Failure::new(failure::TRANSPORT, message) }
}

fn causes(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_each_form() {
        let now = httpdate::parse_http_date("Fri, 01 Jan 2027 00:00:00 GMT").unwrap();
        for (milliseconds, standard, expected) in [
            (Some("250"), Some("9"), Some(250)),
            (None, Some("1.5"), Some(1500)),
            (None, Some("Fri, 01 Jan 2027 00:00:30 GMT"), Some(30_000)),
            (None, Some("Thu, 31 Dec 2026 00:00:00 GMT"), None),
            (Some("soon"), Some("0"), None),
        ] {
            assert_eq!(retry_after_ms(milliseconds, standard, now), expected);
        }
    }

    #[test]
    fn paths_are_added_without_doubling() {
        let url = |base, protocol| {
            Endpoint::new(
                &Url::parse(base).unwrap(),
                protocol,
                Credentials::default(),
                Arc::default(),
            )
            .url
            .to_string()
        };
        assert_eq!(url("http://h/v1/", Protocol::Messages), "http://h/v1/messages");
        assert_eq!(url("http://h/anthropic", Protocol::Messages), "http://h/anthropic/v1/messages");
        assert_eq!(url("http://h/v1?a=b", Protocol::Chat), "http://h/v1/chat/completions?a=b");
    }
}
