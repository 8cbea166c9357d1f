//! The checks in front of every route and both sockets: Host, Origin, and the token.
//!
//! No cookie is set or read, since browsers send a cookie to every port of its host.

mod headers;
pub(super) mod tickets;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Router};
use subtle::ConstantTimeEq;

use self::tickets::Tickets;
use super::page;
use crate::config::Access;
use crate::node::{self, Node};
use crate::ops::Operations;
use crate::proxy::{Pass, Proxy, is_proxied, refused};
use crate::users::{Caller, Scope, Users};
use crate::{ApiError, ErrorCode};

/// A browser cannot set a header when it opens a page, a socket or an `EventSource`.
const TAKE_TOKEN_IN_URL: [&str; 4] =
    ["/", "/api/events.mux", "/api/events.host", "/api/session.events"];
/// Nor when it shows an image. Such a URL gets copied, so only a user's token may be in it.
const TAKES_USERS_TOKEN_IN_URL: &str = "/api/attachment";

/// Why a user's token could not be looked up, which does not make it a bad one.
type Failure = OnceLock<ApiError>;

#[derive(Clone)]
pub struct Gate {
    token: String,
    node: Option<Arc<Node>>,
    users: Arc<Users>,
    proxy: Arc<Proxy>,
    tickets: Arc<Tickets>,
    on_loopback: bool,
    allowed: Access,
}

impl Gate {
    pub fn new(token: &str, ops: &Operations, bound: SocketAddr, allowed: Access) -> Self {
        Self {
            token: token.to_owned(),
            node: ops.hub.node().cloned(),
            users: ops.users.clone(),
            proxy: ops.proxy.clone(),
            tickets: Arc::default(),
            on_loopback: bound.ip().is_loopback(),
            allowed,
        }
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

    fn is_token(&self, offered: &str) -> bool {
        offered.as_bytes().ct_eq(self.token.as_bytes()).into() || self.is_nodes_secret(offered)
    }

    /// Other nodes, and commands that are given the database, read it there.
    fn is_nodes_secret(&self, offered: &str) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| offered.as_bytes().ct_eq(node.secret.as_bytes()).into())
    }

    fn is_from_peer(&self, request: &Request) -> bool {
        let offered = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        offered.and_then(|it| it.strip_prefix("Bearer ")).is_some_and(|it| self.is_nodes_secret(it))
    }

    /// Uses up the ticket in `uri`, here or on the node that issued it.
    async fn redeem(&self, uri: &Uri) -> Option<Uri> {
        if let Some(target) = self.tickets.redeem(uri, Instant::now()) {
            return Some(target);
        }
        let (node, issuer) = self.node.as_ref().zip(tickets::issuer_of(uri))?;
        let peer = node.peers().borrow().iter().find(|peer| peer.id == issuer)?.clone();
        node.call::<Option<String>>(&peer, "ticket", &uri.to_string()).await.ok()??.parse().ok()
    }

    fn identify(&self, token: &str, failure: &Failure) -> Option<Caller> {
        if self.is_token(token) { Some(Caller::Operator) } else { self.user(token, failure) }
    }

    fn user(&self, token: &str, failure: &Failure) -> Option<Caller> {
        self.users.authenticate(token).map_err(|error| failure.set(error)).ok()?
    }

    fn pass(&self, request: &Request, failure: &Failure) -> Option<Pass> {
        let path = Some(request.uri().path()).filter(|path| is_proxied(path))?;
        self.proxy.pass(path, request.headers(), |token| self.identify(token, failure))
    }

    /// `None` unless the request has a token that is good.
    fn caller(&self, request: &Request, failure: &Failure) -> Option<Caller> {
        let identify = |token: &str| self.identify(token, failure);
        let bearer = |value: &HeaderValue| {
            let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
            identify(token.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
        };
        let in_url = || match request.uri().path() {
            TAKES_USERS_TOKEN_IN_URL => self.user(&token_in_url(request.uri())?, failure),
            path if TAKE_TOKEN_IN_URL.contains(&path) => identify(&token_in_url(request.uri())?),
            _ => None,
        };
        request.headers().get_all(header::AUTHORIZATION).iter().find_map(bearer).or_else(in_url)
    }

    /// Whether the request passes every check, with the token or a ticket.
    pub fn authorises(&self, request: &Request) -> bool {
        let has_ticket =
            request.method() == Method::GET && self.tickets.admit(request.uri(), Instant::now());
        let failure = &Failure::new();
        self.check_addressing(request.headers()).is_ok()
            && (has_ticket
                || self.caller(request, failure).is_some()
                || self.pass(request, failure).is_some())
    }
}

fn token_in_url(uri: &Uri) -> Option<String> {
    Query::<HashMap<String, String>>::try_from_uri(uri).ok()?.remove("token")
}

/// Puts the checks in front of every route of `router`.
pub(super) fn guard(router: Router, gate: Gate) -> Router {
    let gate = Arc::new(gate);
    // A request passes these in order. CORS comes before the token, since a preflight carries none.
    let checks = (
        from_fn_with_state(gate.clone(), require_addressing),
        headers::cors(gate.clone()),
        from_fn_with_state(gate, require_credential),
    );
    headers::add_security_headers(router.layer(checks))
}

async fn require_addressing(
    State(gate): State<Arc<Gate>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    gate.check_addressing(request.headers())?;
    Ok(next.run(request).await)
}

async fn require_credential(
    State(gate): State<Arc<Gate>>,
    mut request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    // The page stores a token that is in its URL, so a wrong one would replace the right one.
    if path == "/" && token_in_url(request.uri()).is_some_and(|token| !gate.is_token(&token)) {
        return Redirect::to("./").into_response();
    }
    if path == "/healthz" || page::has_file_at(path) {
        return next.run(request).await;
    }
    if path.starts_with(node::PATH) && !gate.is_from_peer(&request) {
        return ErrorCode::Unauthorized
            .because("only this cluster's nodes may call this")
            .into_response();
    }
    let failure = Failure::new();
    let refusal =
        |advice| failure.get().cloned().unwrap_or_else(|| ErrorCode::Unauthorized.because(advice));
    if is_proxied(path) {
        let Some(pass) = gate.pass(&request, &failure) else {
            let advice =
                "give a dsh token as the API key, or in x-dsh-token beside a key of your own";
            return refused(&refusal(advice));
        };
        request.extensions_mut().insert(pass);
        return next.run(request).await;
    }
    if let Some(caller) = gate.caller(&request, &failure) {
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(gate.tickets.clone());
        return next.run(request).await;
    }
    if request.method() == Method::GET
        && let Some(target) = gate.redeem(&request.uri().clone()).await
    {
        *request.uri_mut() = target;
        request.extensions_mut().insert(Caller::Operator);
        return next.run(request).await;
    }
    let advice = "a token that has not expired is needed: open the URL that `dsh serve` printed, or send `Authorization: Bearer TOKEN`";
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal(advice)).into_response()
}

/// For routes that no user's token may take.
pub(super) async fn require_operator(
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    caller.check(Scope::Operator)?;
    Ok(next.run(request).await)
}
