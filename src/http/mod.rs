//! HTTP for commands, WebSocket for what happens. `docs/api.md` is the reference.

mod access;
mod ai_sdk;
mod bodies;
mod cluster;
mod dispatch;
mod events;
mod openapi;
mod outbox;
mod page;
mod patience;
mod proxy;
mod query;
mod replies;
mod rpc;
mod schemas;
mod sockets;
mod status;
mod transfer;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::{Json, Router, middleware};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(crate) use access::Gate;
pub use rpc::{Envelope, Outcome};

use crate::config::{Config, Limits, Timeouts};
use crate::ops::Operations;
use crate::users::Caller;
use crate::{ApiError, ErrorCode, limits};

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

impl Api {
    /// Counts a socket, or a response that is streamed like one, for as long as this is held.
    fn socket_slot(&self, caller: &Caller) -> Result<impl Send + use<>, ApiError> {
        let full = |_| {
            ErrorCode::LimitReached
                .because(format!("{} sockets are open already", self.limits.sockets))
        };
        Ok((caller.socket_slot()?, self.socket_slots.clone().try_acquire_owned().map_err(full)?))
    }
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
    let router = Router::from(api_routes())
        .merge(page::routes())
        .merge(proxy::routes())
        .merge(cluster::routes())
        .fallback(async || ErrorCode::NotFound.because("there is nothing at this path"))
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::new(api));
    access::guard(router, gate)
}

/// Every route of the API. All but that of the methods bring their own description.
fn api_routes() -> OpenApiRouter<Arc<Api>> {
    let for_users = dispatch::method_route()
        .routes(routes!(transfer::attachment))
        .routes(routes!(ai_sdk::messages))
        .layer(middleware::from_fn_with_state(Arc::default(), replies::within_budget))
        .routes(routes!(sockets::mux))
        .routes(routes!(sockets::host))
        .routes(routes!(events::follow_session))
        .routes(routes!(ai_sdk::chat))
        .routes(routes!(ai_sdk::resume))
        .routes(routes!(transfer::export))
        .routes(routes!(status::health));
    let for_the_operator = OpenApiRouter::default()
        .routes(routes!(transfer::supply_attachment))
        .routes(routes!(transfer::import))
        .routes(routes!(access::tickets::issue))
        .routes(routes!(status::metrics))
        .routes(routes!(document))
        .route_layer(middleware::from_fn(access::require_operator));
    for_users.merge(for_the_operator)
}

/// Gives this document.
#[utoipa::path(get, path = "/api/openapi.json", operation_id = "openapi", responses(
    (status = 200, description = "An OpenAPI 3.1 document", body = BTreeMap<String, Value>),
))]
async fn document() -> Json<OpenApi> {
    // It is made anew each time, so that an idle server does not hold it in memory.
    Json(openapi::complete(api_routes().into_openapi()))
}
