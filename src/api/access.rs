//! The checks in front of every route and both sockets: Host, Origin, and the token.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dsh_storage::ContentId;
use subtle::ConstantTimeEq;

use crate::config::Access;
use crate::{ApiError, ErrorCode};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// A browser cannot set a header when it opens a page or a socket.
const TAKE_TOKEN_IN_URL: [&str; 3] = ["/", "/api/events.mux", "/api/events.host"];

#[derive(Clone)]
pub struct Gate {
    token: String,
    /// Named for the port, since browsers share cookies between ports.
    cookie: String,
    on_loopback: bool,
    allowed: Access,
}

fn same_secret(offered: &str, secret: &str) -> bool {
    offered.as_bytes().ct_eq(secret.as_bytes()).into()
}

impl Gate {
    pub fn new(token: &str, bound: SocketAddr, allowed: Access) -> Self {
        // A hash is safe in a cookie, whatever characters the token has.
        let cookie = format!("dsh_{}={}", bound.port(), ContentId::of(token.as_bytes()));
        Self { token: token.to_owned(), cookie, on_loopback: bound.ip().is_loopback(), allowed }
    }

    /// A name could be one that an attacker's DNS points here; an address cannot.
    fn allows_host(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
            return false;
        };
        let name = authority.host();
        let is_ours = |ip: IpAddr| ip.is_loopback() || !self.on_loopback;
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse().is_ok_and(is_ours)
            || self
                .allowed
                .hosts
                .iter()
                .any(|allowed| [name, host].iter().any(|form| form.eq_ignore_ascii_case(allowed)))
    }

    fn is_listed_origin(&self, origin: &str) -> bool {
        self.allowed
            .origins
            .iter()
            .any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin))
    }

    fn check_addressing(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text =
            |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
        let host = text(header::HOST).filter(|host| self.allows_host(host));
        let host = host.ok_or_else(|| {
            ErrorCode::Forbidden
                .because("this Host is not allowed; add it to access.hosts in the config file")
        })?;
        let is_own = |origin: &str| matches!(origin.split_once("://"), Some(("http" | "https", rest)) if rest.eq_ignore_ascii_case(host));
        if text(header::ORIGIN)
            .is_some_and(|origin| !is_own(origin) && !self.is_listed_origin(origin))
        {
            return Err(ErrorCode::Forbidden.because(
                "this Origin is not allowed; add it to access.origins in the config file",
            ));
        }
        Ok(())
    }

    fn has_token_in_url(&self, request: &Request) -> bool {
        let query = || Query::<HashMap<String, String>>::try_from_uri(request.uri()).ok();
        TAKE_TOKEN_IN_URL.contains(&request.uri().path())
            && query().is_some_and(|query| {
                query.get("token").is_some_and(|token| same_secret(token, &self.token))
            })
    }

    fn has_token_in_headers(&self, headers: &HeaderMap) -> bool {
        let texts = |name| {
            headers.get_all(name).into_iter().filter_map(|value: &HeaderValue| value.to_str().ok())
        };
        let is_bearer = |(scheme, token): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer") && same_secret(token.trim(), &self.token)
        };
        texts(header::AUTHORIZATION).filter_map(|value| value.split_once(' ')).any(is_bearer)
            || texts(header::COOKIE)
                .flat_map(|cookies| cookies.split(';'))
                .any(|cookie| same_secret(cookie.trim(), &self.cookie))
    }

    /// Whether the request passes every check, the token's included.
    pub fn authorises(&self, request: &Request) -> bool {
        self.check_addressing(request.headers()).is_ok()
            && (self.has_token_in_headers(request.headers()) || self.has_token_in_url(request))
    }

    async fn admit(&self, request: Request, next: Next) -> Result<Response, ApiError> {
        self.check_addressing(request.headers())?;
        let origin = request.headers().get(header::ORIGIN);
        let listed_origin = origin
            .filter(|origin| origin.to_str().is_ok_and(|origin| self.is_listed_origin(origin)))
            .cloned();
        let logs_in = self.has_token_in_url(&request);
        let mut response = if listed_origin.is_some() && request.method() == Method::OPTIONS {
            (
                StatusCode::NO_CONTENT,
                [(header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, content-type")],
            )
                .into_response()
        } else if logs_in
            || request.uri().path() == "/healthz"
            || self.has_token_in_headers(request.headers())
        {
            next.run(request).await
        } else {
            let advice = "a token is needed: open the URL that `dsh serve` printed, or send `Authorization: Bearer TOKEN`";
            ([(header::WWW_AUTHENTICATE, "Bearer")], ErrorCode::Unauthorized.because(advice))
                .into_response()
        };
        let headers = response.headers_mut();
        headers.extend(listed_origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        let cookie = logs_in.then(|| {
            format!("{}; Path=/; HttpOnly; SameSite=Strict; Max-Age=31536000", self.cookie)
        });
        headers.extend(
            cookie
                .and_then(|cookie| cookie.try_into().ok())
                .map(|cookie| (header::SET_COOKIE, cookie)),
        );
        Ok(response)
    }
}

pub(super) async fn guard(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let mut response = gate.admit(request, next).await.into_response();
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
