//! HTTP for commands, WebSocket for what happens. `docs/api.md` is the reference.

mod access;
mod bodies;
mod dispatch;
mod openapi;
mod outbox;
mod page;
mod replies;
mod rpc;
mod sockets;
mod transfer;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use access::Gate;
pub use rpc::{Envelope, Outcome};

use crate::config::{Config, Limits, Timeouts};
use crate::ops::Operations;
use crate::{ErrorCode, limits};

/// What every handler has.
struct Api {
    ops: Arc<Operations>,
    limits: Limits,
    timeouts: Timeouts,
    /// Cancelled once the service has stopped.
    closing: CancellationToken,
    socket_tasks: TaskTracker,
    socket_slots: Arc<Semaphore>,
    transfer_slots: Arc<Semaphore>,
    bodies: bodies::BodyBudget,
}

type Shared = State<Arc<Api>>;

pub(crate) fn router(
    ops: Arc<Operations>,
    config: &Config,
    gate: Gate,
    closing: CancellationToken,
    socket_tasks: TaskTracker,
) -> Router {
    let api = Api {
        socket_slots: Semaphore::new(config.limits.sockets.min(Semaphore::MAX_PERMITS)).into(),
        transfer_slots: Semaphore::new(limits::TRANSFERS).into(),
        bodies: bodies::BodyBudget::default(),
        ops,
        limits: config.limits,
        timeouts: config.timeouts,
        closing,
        socket_tasks,
    };
    let replies = middleware::from_fn_with_state(Arc::default(), replies::within_budget);
    let router = Router::new()
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .route("/api/openapi.json", get(async || Json(openapi::document())))
        .route("/api/events.mux", get(sockets::mux))
        .route("/api/events.host", get(sockets::host))
        .route("/api/session.export", get(transfer::export))
        .route("/api/session.import", post(transfer::import))
        .route(
            "/api/attachment",
            get(transfer::attachment).post(transfer::supply_attachment).layer(replies.clone()),
        )
        .route("/api/ticket", post(access::tickets::issue))
        .route("/api/{method}", post(rpc::call).layer(replies))
        .merge(page::routes())
        .fallback(async || ErrorCode::NotFound.because("there is nothing at this path"))
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::new(api));
    access::guard(router, gate)
}

async fn health(State(api): Shared) -> Response {
    match api.ops.store.fault() {
        None => Json(json!({"status": "ok"})).into_response(),
        Some(fault) => {
            let report = json!({"status": "storage-unavailable", "message": fault.to_string()});
            (StatusCode::SERVICE_UNAVAILABLE, Json(report)).into_response()
        }
    }
}

async fn metrics(State(api): Shared) -> impl IntoResponse {
    let Operations { metrics, hub, store, .. } = &*api.ops;
    metrics.running_turns.set(hub.running_count() as i64);
    metrics.sockets.set(api.socket_tasks.len() as i64);
    let tasks_here = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    metrics.tasks.set((tasks_here + hub.runtimes.task_count()) as i64);
    metrics.store_writable.set(store.fault().is_none().into());
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        metrics.encode(),
    )
}
