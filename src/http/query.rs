//! Query parameters. A route takes those that its description lists and refuses any other, since a
//! misspelt `dryRun` would otherwise import for real.

use axum::extract::Query;
use axum::http::Uri;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::{ApiError, ErrorCode};

pub(super) fn names<T: IntoParams>() -> Vec<String> {
    T::into_params(|| None).into_iter().map(|parameter| parameter.name).collect()
}

pub(super) fn refuse_unknown(uri: &Uri, known: &[String]) -> Result<(), ApiError> {
    for (name, _) in parse::<Vec<(String, String)>>(uri)? {
        if name != "token" && !known.contains(&name) {
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            return Err(ErrorCode::BadRequest
                .because(format!("there is no parameter {name:?}; this route takes {known}")));
        }
    }
    Ok(())
}

pub(super) fn parse<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    Query::try_from_uri(uri)
        .map(|Query(parameters)| parameters)
        .map_err(|error| ErrorCode::BadRequest.because(error.body_text()))
}
