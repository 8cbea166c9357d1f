//! A provider that follows a script.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Response, Uri};
use axum::serve::ListenerExt;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use super::{Answer, Chat, Messages, Protocol};

#[derive(Clone)]
pub enum Step {
    Send(Bytes),
    Pause(u64),
    Await(Arc<Notify>),
    Hang,
    /// Breaks the connection.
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
    pub headers: HeaderMap,
    pub body: Value,
}

type Improviser = Box<dyn Fn(Protocol, &Value) -> Reply + Send>;

#[derive(Default)]
struct State {
    script: VecDeque<Reply>,
    improvise: Option<Improviser>,
    received: Vec<Received>,
}

#[derive(Clone)]
pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let serving = mock.clone();
        let handler = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            serving.answer(&uri, headers, &body)
        };
        let router = axum::Router::new().fallback(handler).layer(DefaultBodyLimit::disable());
        tokio::spawn(
            axum::serve(listener.tap_io(|tcp| tcp.set_nodelay(true).unwrap()), router)
                .into_future(),
        );
        mock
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

    fn answer(&self, uri: &Uri, headers: HeaderMap, body: &[u8]) -> Response<Body> {
        let (protocol, body) = (
            if uri.path().ends_with("/messages") { Messages } else { Chat },
            serde_json::from_slice(body).unwrap_or_default(),
        );
        let mut state = self.state.lock();
        let reply =
            state.improvise.as_ref().map(|improvise| improvise(protocol, &body)).unwrap_or_else(
                || {
                    state.received.push(Received { path: uri.path().to_owned(), headers, body });
                    state.script.pop_front().unwrap_or_else(|| Answer::saying(protocol, "Fine."))
                },
            );
        let pieces = stream::iter(reply.steps).flat_map(|step| match step {
            Step::Flood(bytes) => stream::repeat(bytes)
                .then(async |bytes| Ok(tokio::task::coop::cooperative(async { bytes }).await))
                .boxed(),
            step => stream::once(perform(step)).boxed(),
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
