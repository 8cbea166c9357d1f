//! The route of every method, which leads from its JSON payload to its JSON value.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, Request, State};
use axum::routing::post;
use futures_util::FutureExt;
use serde_json::value::to_raw_value;
use utoipa_axum::router::OpenApiRouter;

use super::rpc::{self, Prepare, Prepared};
use super::{Api, Shared};
use crate::ErrorCode;
use crate::ops::{self, Context, Method, Visitor};
use crate::users::Caller;

/// Methods are described only when the document is asked for, since that takes milliseconds.
pub(super) fn method_route() -> OpenApiRouter<Arc<Api>> {
    let mut methods = Methods::default();
    ops::for_each_method(&mut methods);
    let Methods(methods) = methods;
    let methods = Arc::new(methods);
    // An unknown method's envelope is still read, so that the refusal can echo its `rpcId`.
    let handler = move |State(api): Shared,
                        Extension(caller): Extension<Caller>,
                        Path(name): Path<String>,
                        request: Request| {
        let prepare = methods.get(name.as_str()).copied();
        rpc::call(api, caller, name, prepare, request)
    };
    OpenApiRouter::default().route("/api/{method}", post(handler))
}

#[derive(Default)]
struct Methods(HashMap<&'static str, Prepare>);

impl Visitor for Methods {
    fn visit<M: Method>(&mut self) {
        self.0.insert(M::NAME, prepare::<M>);
    }
}

fn prepare<M: Method>(payload: &str, context: Context) -> Prepared {
    let method: Result<M, _> = context.caller.check(M::SCOPE).and_then(|()| {
        serde_json::from_str(payload)
            .map_err(|error| ErrorCode::BadRequest.because(format!("in the payload: {error}")))
    });
    let running = async move {
        let metrics = context.ops.metrics.clone();
        let value = async { method?.run(context).await }.await;
        let outcome = if value.is_ok() { "ok" } else { "error" };
        metrics.calls.get_or_create(&[("method", M::NAME), ("outcome", outcome)]).inc();
        to_raw_value(&value?).map_err(|error| ErrorCode::Internal.because(error))
    };
    let running = running.boxed();
    if M::NEEDS_CALLER { running } else { async { tokio::spawn(running).await? }.boxed() }
}
