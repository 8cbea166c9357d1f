//! A route for each method, which leads from its JSON payload to its JSON value.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::routing::{MethodRouter, post};
use futures_util::FutureExt;
use serde_json::value::to_raw_value;
use utoipa::openapi::{HttpMethod, Paths};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use super::bodies::BodyMemory;
use super::rpc::{self, Prepare, Prepared};
use super::{Api, Shared, openapi};
use crate::ErrorCode;
use crate::ops::{self, Context, Method, Visitor};

pub(super) fn method_routes() -> OpenApiRouter<Arc<Api>> {
    let mut routes = MethodRoutes(Vec::new());
    ops::for_each_method(&mut routes);
    // An unknown method's envelope is still read, so that the refusal can echo its `rpcId`.
    let unknown = async |State(api): Shared, Path(name): Path<String>, request: Request| {
        rpc::call(api, name, None, request).await
    };
    let router = OpenApiRouter::default().route("/api/{method}", post(unknown));
    routes.0.into_iter().fold(router, OpenApiRouter::routes)
}

struct MethodRoutes(Vec<UtoipaMethodRouter<Arc<Api>>>);

impl Visitor for MethodRoutes {
    fn visit<M: Method>(&mut self) {
        let (operation, schemas) = openapi::describe_method::<M>();
        let mut paths = Paths::new();
        paths.add_path_operation(format!("/api/{}", M::NAME), vec![HttpMethod::Post], operation);
        self.0.push((schemas, paths, handler(M::NAME, prepare::<M>)));
    }
}

/// It is not generic, so that the binary holds one copy of axum's machinery for all methods.
fn handler(name: &'static str, prepare: Prepare) -> MethodRouter<Arc<Api>> {
    post(move |State(api): Shared, request: Request| {
        rpc::call(api, name.to_owned(), Some(prepare), request)
    })
}

/// `memory` stands for the payload, and is held for as long as the method runs.
fn prepare<M: Method>(payload: &str, context: Context, memory: BodyMemory) -> Prepared {
    let method: Result<M, _> = serde_json::from_str(payload)
        .map_err(|error| ErrorCode::BadRequest.because(format!("in the payload: {error}")));
    let running = async move {
        let (metrics, _memory) = (context.ops.metrics.clone(), memory);
        let value = async { method?.run(context).await }.await;
        let outcome = if value.is_ok() { "ok" } else { "error" };
        metrics.calls.get_or_create(&[("method", M::NAME), ("outcome", outcome)]).inc();
        to_raw_value(&value?).map_err(|error| ErrorCode::Internal.because(error))
    };
    if M::NEEDS_CALLER { running.boxed() } else { async { tokio::spawn(running).await? }.boxed() }
}
