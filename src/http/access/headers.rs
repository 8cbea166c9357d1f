//! The response headers that tell a browser what it may do with our responses.

use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::response::Response;
use tower_http::cors::{AllowOrigin, CorsLayer};
use tower_http::set_header::SetResponseHeaderLayer;

use super::Gate;
use crate::http::proxy::Proxied;

/// MathML aligns its tables with style attributes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    style-src-attr 'unsafe-inline'; img-src 'self' blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Lets pages from `access.origins` call the API.
pub(super) fn cors(gate: Arc<Gate>) -> CorsLayer {
    let listed = AllowOrigin::predicate(move |origin, _| {
        origin.to_str().is_ok_and(|origin| gate.is_listed_origin(origin))
    });
    CorsLayer::new()
        .allow_origin(listed)
        .allow_methods([Method::GET, Method::POST])
        // `EventSource` and the AI SDK add the last two.
        .allow_headers([
            header::AUTHORIZATION,
            header::CONTENT_TYPE,
            HeaderName::from_static("last-event-id"),
            header::USER_AGENT,
        ])
}

pub(super) fn add_security_headers(router: Router) -> Router {
    router.layer((
        always(header::CONTENT_SECURITY_POLICY, POLICY),
        always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        always(header::REFERRER_POLICY, "no-referrer"),
        SetResponseHeaderLayer::overriding(header::CACHE_CONTROL, |response: &Response| {
            response
                .extensions()
                .get::<Proxied>()
                .is_none()
                .then(|| HeaderValue::from_static("no-store"))
        }),
    ))
}

fn always(name: HeaderName, value: &'static str) -> SetResponseHeaderLayer<HeaderValue> {
    SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value))
}
