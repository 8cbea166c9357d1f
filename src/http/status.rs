//! What monitors ask: whether the service is healthy, and its metrics.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;
use crate::ops::Operations;

#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    /// `ok`, `storage-unavailable` or `shutting-down`.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    message: Option<String>,
}

/// Says whether the service takes prompts. It needs no token.
#[utoipa::path(get, path = "/healthz", security(()), responses(
    (status = 200, description = "Healthy", body = Health),
    (status = 503, description = "The store refuses writes, or the service is stopping", body = Health),
))]
pub(super) async fn health(State(api): Shared) -> (StatusCode, Json<Health>) {
    match api.ops.store.fault() {
        None if api.ops.agents.is_draining() => (
            StatusCode::SERVICE_UNAVAILABLE,
            Json(Health { status: "shutting-down", message: None }),
        ),
        None => (StatusCode::OK, Json(Health { status: "ok", message: None })),
        Some(fault) => {
            let health = Health { status: "storage-unavailable", message: Some(fault.to_string()) };
            (StatusCode::SERVICE_UNAVAILABLE, Json(health))
        }
    }
}

/// Gives Prometheus metrics.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "OpenMetrics text")))]
pub(super) async fn metrics(State(api): Shared) -> impl IntoResponse {
    let Operations { metrics, hub, store, .. } = &*api.ops;
    metrics.running_turns.set(hub.running_here() as i64);
    metrics.sockets.set(api.socket_tasks.len() as i64);
    let tasks_here = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    metrics.tasks.set((tasks_here + hub.runtimes.task_count()) as i64);
    metrics.store_writable.set(store.fault().is_none().into());
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        metrics.encode(),
    )
}
