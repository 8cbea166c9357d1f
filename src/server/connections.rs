//! Accepts connections, speaks HTTP on each, and closes those that are not being used.
//!
//! A connection that has become a WebSocket has left this module; heartbeats watch it instead.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Request, header};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::strangers::{Strangers, Trust};
use crate::http::Gate;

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
        let service = service_fn(|request| self.respond(request, &trust));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(NEXT_REQUEST_WITHIN)
            .max_header_size(HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let mut connection = pin!(connection);
        let overstayed = async {
            sleep(TOKEN_WITHIN).await;
            if trust.is_granted() {
                std::future::pending().await
            }
        };
        tokio::select! {
            _ = connection.as_mut() => {}
            () = overstayed => {}
            () = self.closing.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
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
