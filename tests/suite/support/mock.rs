//! A provider that follows a script.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, DefaultBodyLimit};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Response, Version};
use axum::serve::ListenerExt;
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use super::{Answer, Chat, Messages, Protocol, Responses};

#[derive(Clone)]
pub enum Step {
    Send(Bytes),
    Pause(u64),
    Await(Arc<Notify>),
    Hang,
    /// Breaks the connection, or in HTTP/2 the stream.
    Reset,
    /// Sends the same again and again.
    Flood(Bytes),
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub steps: Vec<Step>,
}

impl Reply {
    pub fn raw(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, headers: Vec::new(), steps: vec![Step::Send(body.into())] }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Pauses after each step.
    pub fn paced(self, ms: u64) -> Self {
        Self {
            steps: self.steps.into_iter().flat_map(|step| [step, Step::Pause(ms)]).collect(),
            ..self
        }
    }

    /// Stops before step `at` until the test says to go on.
    pub fn held_at(mut self, at: usize) -> (Self, Arc<Notify>) {
        let gate = Arc::new(Notify::new());
        self.steps.insert(at, Step::Await(gate.clone()));
        (self, gate)
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.steps
            .iter()
            .flat_map(|step| if let Step::Send(bytes) = step { &bytes[..] } else { &[] })
            .copied()
            .collect()
    }
}

#[derive(Clone)]
pub struct Received {
    pub path: String,
    pub version: Version,
    /// The same for requests that came on one connection.
    pub peer: SocketAddr,
    pub headers: HeaderMap,
    pub body: Value,
}

type Improviser = Box<dyn Fn(Protocol, &Value) -> Reply + Send>;

#[derive(Default)]
struct State {
    script: VecDeque<Reply>,
    improvise: Option<Improviser>,
    received: Vec<Received>,
    tls_connections: Vec<AbortHandle>,
    held_by_replies: Arc<()>,
}

#[derive(Clone)]
pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub async fn start() -> Self {
        let (mock, listener) = Self::bind("http").await;
        let listener = listener.tap_io(|tcp| tcp.set_nodelay(true).unwrap());
        let service = mock.router().into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());
        mock
    }

    /// Behind TLS. It speaks HTTP/2 or HTTP/1.1, whichever the client does.
    pub async fn start_tls(config: ServerConfig) -> Self {
        let (mock, listener) = Self::bind("https").await;
        let (serving, acceptor) = (mock.clone(), TlsAcceptor::from(Arc::new(config)));
        tokio::spawn(async move {
            loop {
                let (tcp, peer) = listener.accept().await.unwrap();
                tcp.set_nodelay(true).unwrap();
                let handshake = acceptor.accept(tcp);
                let router = serving.router().layer(Extension(ConnectInfo(peer)));
                let connection = tokio::spawn(async move {
                    let Ok(tls) = handshake.await else { return };
                    let server = auto::Builder::new(TokioExecutor::new());
                    let service = TowerToHyperService::new(router);
                    server.serve_connection(TokioIo::new(tls), service).await.ok();
                });
                serving.state.lock().tls_connections.push(connection.abort_handle());
            }
        });
        mock
    }

    async fn bind(scheme: &str) -> (Self, TcpListener) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        (Self { url, state: Arc::default() }, listener)
    }

    fn router(&self) -> Router {
        let mock = self.clone();
        let handler = async move |head: Parts, body: Bytes| mock.answer(head, &body);
        Router::new().fallback(handler).layer(DefaultBodyLimit::disable())
    }

    /// Closes every TLS connection without a goodbye.
    pub fn break_tls_connections(&self) {
        self.state.lock().tls_connections.drain(..).for_each(|connection| connection.abort());
    }

    /// How many replies have neither ended nor been given up by the client.
    pub fn open_replies(&self) -> usize {
        Arc::strong_count(&self.state.lock().held_by_replies) - 1
    }

    /// Queues replies. Once they run out, it says "Fine." unless told to improvise.
    pub fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().script.extend(replies);
    }

    /// Requests that are answered this way are not kept.
    pub fn improvise(&self, reply: impl Fn(Protocol, &Value) -> Reply + Send + 'static) {
        self.state.lock().improvise = Some(Box::new(reply));
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.lock().received.clone()
    }

    pub fn last_body(&self) -> Value {
        self.received().pop().unwrap().body
    }

    fn answer(&self, head: Parts, body: &[u8]) -> Response<Body> {
        let Parts { uri, version, headers, extensions, .. } = head;
        let ConnectInfo(peer) = *extensions.get::<ConnectInfo<SocketAddr>>().unwrap();
        let protocol = match uri.path().rsplit('/').next() {
            Some("messages") => Messages,
            Some("responses") => Responses,
            _ => Chat,
        };
        let body = serde_json::from_slice(body).unwrap_or_default();
        let mut state = self.state.lock();
        let reply =
            state.improvise.as_ref().map(|improvise| improvise(protocol, &body)).unwrap_or_else(
                || {
                    let path = uri.path().to_owned();
                    state.received.push(Received { path, version, peer, headers, body });
                    state.script.pop_front().unwrap_or_else(|| Answer::saying(protocol, "Fine."))
                },
            );
        let pieces = stream::iter(reply.steps).flat_map(|step| match step {
            Step::Flood(bytes) => stream::repeat(bytes)
                .then(async |bytes| Ok(tokio::task::coop::cooperative(async { bytes }).await))
                .boxed(),
            step => stream::once(perform(step)).boxed(),
        });
        let held = state.held_by_replies.clone();
        let pieces = pieces.inspect(move |_| {
            let _until_dropped = &held;
        });
        let response =
            Response::builder().status(reply.status).header("content-type", "text/event-stream");
        reply
            .headers
            .into_iter()
            .fold(response, |response, (name, value)| response.header(name, value))
            .body(Body::from_stream(pieces))
            .unwrap()
    }
}

async fn perform(step: Step) -> std::io::Result<Bytes> {
    match step {
        Step::Send(bytes) | Step::Flood(bytes) => return Ok(bytes),
        Step::Pause(ms) => tokio::time::sleep(Duration::from_millis(ms)).await,
        Step::Await(gate) => gate.notified().await,
        Step::Hang => std::future::pending().await,
        Step::Reset => {
            // What came before must leave first.
            tokio::time::sleep(Duration::from_millis(20)).await;
            return Err(std::io::Error::other("reset"));
        }
    }
    Ok(Bytes::new())
}
