//! From a method's name and JSON payload to its JSON value.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::value::{RawValue, to_raw_value};

use super::bodies::BodyMemory;
use crate::ops::{self, Context, Method, Visitor};
use crate::{ApiError, ErrorCode};

/// A call whose payload has been read. It starts when it is first polled, and gives JSON.
pub(super) type Prepared = BoxFuture<'static, Result<Box<RawValue>, ApiError>>;

/// `memory` stands for the payload, and is held for as long as the method runs.
fn prepare_method<M: Method>(payload: &str, context: Context, memory: BodyMemory) -> Prepared {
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

pub(super) fn prepare(
    name: &str,
    payload: &str,
    context: Context,
    memory: BodyMemory,
) -> Result<Prepared, ApiError> {
    let mut search = Search { name, found: None };
    ops::for_each_method(&mut search);
    match search.found {
        Some(prepare) => Ok(prepare(payload, context, memory)),
        None => Err(ErrorCode::MethodNotFound.because(format!("there is no method {name:?}"))),
    }
}

struct Search<'a> {
    name: &'a str,
    found: Option<fn(&str, Context, BodyMemory) -> Prepared>,
}

impl Visitor for Search<'_> {
    fn visit<M: Method>(&mut self) {
        if M::NAME == self.name {
            self.found = Some(prepare_method::<M>);
        }
    }
}
