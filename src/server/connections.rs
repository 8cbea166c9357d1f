//! Accepts connections, speaks HTTP on each, and closes those that are not being used.
//!
//! A connection that has become a WebSocket has left this module; heartbeats watch it instead.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Request, header};
use axum::response::Response;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::strangers::{Strangers, Trust};
use crate::http::Gate;
use crate::threads::FedFrom;

/// A connection that has not shown the token by then is closed, whatever it is doing.
const TOKEN_WITHIN: Duration = Duration::from_secs(10);
/// From the end of one response to the last header of the next request.
const NEXT_REQUEST_WITHIN: Duration = Duration::from_secs(30);
/// A request's line and headers, which are held in memory before the token can be checked.
const HEAD_BYTES: usize = 96 << 10;
/// A failure to accept tends to repeat, and must not keep the thread busy.
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// What every connection is served with.
#[derive(Clone)]
pub struct Connections {
    pub router: Router,
    pub gate: Gate,
    pub closing: CancellationToken,
}

impl Connections {
    /// Returns once `closing` is cancelled and every response under way has been sent.
    pub async fn accept(self, listener: TcpListener) {
        let tasks = TaskTracker::new();
        self.closing.run_until_cancelled(self.accept_for_ever(listener, &tasks)).await;
        tasks.close();
        tasks.wait().await;
    }

    async fn accept_for_ever(&self, listener: TcpListener, tasks: &TaskTracker) {
        let mut strangers = Strangers::default();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    strangers.make_room().await;
                    let trust = Trust::default();
                    let task = tasks.spawn(self.clone().serve(stream, trust.clone()));
                    strangers.add(trust, task);
                }
                Err(error) => {
                    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                        strangers.close_oldest().await;
                    }
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    /// A connection's errors are its client's own doing, so they are not logged.
    async fn serve(self, stream: TcpStream, trust: Trust) {
        stream.set_nodelay(true).ok();
        let (home, fed_from) = (Handle::current().id(), Arc::new(Mutex::new(None::<FedFrom>)));
        let service = {
            let shared = Arc::new((self.clone(), trust.clone(), fed_from.clone()));
            service_fn(move |request| {
                let shared = shared.clone();
                async move {
                    let (connections, trust, fed_from) = &*shared;
                    // It may have come right behind a response that was sent from a token thread.
                    if Handle::current().id() != home {
                        tokio::task::yield_now().await;
                    }
                    let mut response = connections.respond(request, trust).await?;
                    *fed_from.lock() = response.extensions_mut().remove();
                    Ok::<_, Infallible>(response)
                }
            })
        };
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(NEXT_REQUEST_WITHIN)
            .max_header_size(HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let mut connection = Box::pin(connection);
        let overstayed = async {
            sleep(TOKEN_WITHIN).await;
            if trust.is_granted() {
                std::future::pending().await
            }
        };
        let mut overstayed = std::pin::pin!(overstayed);
        loop {
            let fed_from = tokio::select! {
                found = serve_until(&mut connection, || fed_from.lock().take()) => found,
                () = &mut overstayed => None,
                () = self.closing.cancelled() => {
                    connection.as_mut().graceful_shutdown();
                    connection.await.ok();
                    return;
                }
            };
            let Some(fed_from) = fed_from else { return };
            let away = fed_from.runtime.clone().spawn(async move {
                let is_over = || fed_from.is_over().then_some(());
                serve_until(&mut connection, is_over).await.map(|()| connection)
            });
            let Ok(Some(returned)) = AbortOnDropHandle::new(away).await else { return };
            connection = returned;
        }
    }

    /// Only a request with the token keeps its connection open for another.
    async fn respond(
        &self,
        request: Request<Incoming>,
        trust: &Trust,
    ) -> Result<Response, Infallible> {
        let request = request.map(Body::new);
        let is_authorised = self.gate.authorises(&request);
        if is_authorised {
            trust.grant();
        }
        let mut response = TowerToHyperService::new(self.router.clone()).call(request).await?;
        if !is_authorised {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

/// `None` if the connection ends first. Only serving it can change what `look` finds.
async fn serve_until<T>(
    connection: &mut (impl Future + Unpin),
    mut look: impl FnMut() -> Option<T>,
) -> Option<T> {
    poll_fn(|context| match connection.poll_unpin(context) {
        Poll::Ready(_) => Poll::Ready(None),
        Poll::Pending => look().map_or(Poll::Pending, |found| Poll::Ready(Some(found))),
    })
    .await
}
