//! The routes that only other nodes call. They are no part of the API, and may change with any release.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use hyper_util::rt::TokioIo;

use super::access::tickets::Tickets;
use super::{Api, Shared};
use crate::agent::{Action, Forwarded, Receipt};
use crate::cluster::report_to;
use crate::lane::apart;
use crate::node::PATH;
use crate::{ApiError, limits};

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route(&format!("{PATH}act"), post(act))
        .route(&format!("{PATH}endings"), post(endings))
        .route(&format!("{PATH}ticket"), post(ticket))
        .route(&format!("{PATH}link"), post(link))
}

async fn act(State(api): Shared, request: Request) -> Json<Option<Result<Receipt, ApiError>>> {
    let acting = async move {
        // The action is the body of a call, with a little around it.
        let (body, _memory) =
            api.read_body(request.into_body(), limits::BODY_BYTES + (1 << 20)).await?;
        let ops = api.ops.clone();
        let (caller, session_id, action) = apart(move || {
            let Forwarded::<Action> { session_id, credential, action } =
                serde_json::from_slice(&body)
                    .map_err(|error| crate::ErrorCode::BadRequest.because(error))?;
            Ok::<_, ApiError>((ops.users.caller_with(credential)?, session_id, action))
        })
        .await??;
        api.ops.agents.act_for_peer(caller, &session_id, action).await.transpose()
    };
    Json(acting.await.transpose())
}

/// Answers once this node has stored the exchanges of that owner which are ending.
async fn endings(State(api): Shared, Json(owner): Json<u128>) -> Json<()> {
    api.ops.proxy.endings.wait(owner).await;
    Json(())
}

async fn ticket(
    Extension(tickets): Extension<Arc<Tickets>>,
    Json(url): Json<String>,
) -> Json<Option<String>> {
    Json(
        url.parse()
            .ok()
            .and_then(|url| tickets.redeem(&url, std::time::Instant::now()))
            .map(|it| it.to_string()),
    )
}

async fn link(State(api): Shared, mut request: Request) -> Response {
    let (hub, upgrade) = (api.ops.hub.clone(), hyper::upgrade::on(&mut request));
    hub.node().inspect(|node| node.look_for_peers());
    api.ops
        .hub
        .runtimes
        .choose()
        .spawn(async move { report_to(hub, TokioIo::new(upgrade.await.ok()?)).await });
    (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "dsh")])
        .into_response()
}
