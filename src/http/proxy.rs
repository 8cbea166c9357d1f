//! The routes of the recording proxy. They speak the providers' protocols, so the OpenAPI document has none of them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::any;
use axum::{Extension, Router};

use super::{Api, Shared};
use crate::limits;
use crate::proxy::{Pass, refused};

/// Marks a response whose headers are the provider's.
#[derive(Clone)]
pub(super) struct Proxied;

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new().route("/proxy/{*rest}", any(pass_on)).route("/record/{*rest}", any(pass_on))
}

async fn pass_on(
    State(api): Shared,
    Extension(pass): Extension<Pass>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let passing = async {
        let (body, _memory) = api.read_body(body, limits::BODY_BYTES).await?;
        api.ops.proxy.clone().handle(pass, head, body).await
    };
    let mut response = passing.await.unwrap_or_else(|error| refused(&error));
    response.extensions_mut().insert(Proxied);
    response
}
