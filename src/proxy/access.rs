//! Who may use the proxy, where their request goes, and with which key.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue, Method, header, request};
use bytes::Bytes;
use dsh_storage::view::Labels;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::Proxy;
use super::relay::end_to_end;
use super::runs::Run;
use super::secrets::Secrets;
use crate::provider::{Endpoint, Provider};
use crate::users::{self, Caller};
use crate::wire::Protocol;
use crate::{ApiError, ErrorCode};

const KEY_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

#[derive(Clone)]
pub enum Pass {
    Token {
        caller: Caller,
        token: String,
        /// It was given as the API key, and so stands for the provider's.
        is_key: bool,
    },
    /// The URL has the secret of a `dsh record`.
    Run(Arc<Run>),
}

pub(super) struct Target {
    pub provider: Arc<Provider>,
    /// What follows the provider's name in the path.
    rest: String,
}

/// Whose request it is.
pub(super) struct Sender {
    pub caller: Caller,
    pub user: Option<String>,
    pub run: Option<Arc<Run>>,
    pub headers: HeaderMap,
    /// Those that go to the provider.
    pub own_keys: Vec<String>,
    pub secrets: Secrets,
}

pub fn is_proxied(path: &str) -> bool {
    path.starts_with("/proxy/") || path.starts_with("/record/")
}

fn keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = KEY_HEADERS.into_iter().flat_map(|name| headers.get_all(name));
    values.filter_map(|value| value.to_str().ok()?.split_whitespace().last())
}

impl Proxy {
    /// `None` unless the request may use the proxy. `identify` knows the service's tokens.
    pub fn pass(
        &self,
        path: &str,
        headers: &HeaderMap,
        identify: impl Fn(&str) -> Option<Caller>,
    ) -> Option<Pass> {
        if let Some(rest) = path.strip_prefix("/record/") {
            return self.runs.get(rest.split('/').next()?).map(Pass::Run);
        }
        let pass = |token: &str, is_key| {
            Some(Pass::Token { caller: identify(token)?, token: token.to_owned(), is_key })
        };
        let beside_key = || pass(headers.get("x-dsh-token")?.to_str().ok()?.trim(), false);
        keys(headers).find_map(|key| pass(key, true)).or_else(beside_key)
    }

    pub(super) fn target(&self, pass: &Pass, head: &request::Parts) -> Result<Target, ApiError> {
        let mut segments =
            head.uri.path().split('/').skip(if matches!(pass, Pass::Run(_)) { 3 } else { 2 });
        let name = percent_decode_str(segments.next().unwrap_or_default()).decode_utf8_lossy();
        let rest: String = segments.flat_map(|segment| ["/", segment]).collect();
        let provider = match pass {
            Pass::Run(run) => run.providers.get(&name[..]).cloned(),
            Pass::Token { caller, .. } => {
                let generates = head.method == Method::POST
                    && Protocol::ALL.iter().any(|it| rest.strip_prefix("/v1") == Some(it.path()));
                if caller.token().is_some_and(|token| {
                    !generates || !token.grant.proxy.iter().any(|it| *it == name)
                }) {
                    return Err(ErrorCode::Forbidden.because("a user's token may only generate, at the providers that it was minted with"));
                }
                self.providers.get(&name).ok()
            }
        };
        let missing =
            || ErrorCode::NotFound.because(format!("provider {name:?} is not configured here"));
        Ok(Target { provider: provider.ok_or_else(missing)?, rest })
    }

    pub(super) fn sender(&self, pass: Pass, headers: HeaderMap) -> Result<Sender, ApiError> {
        let mut secrets: Vec<_> = keys(&headers).map(str::to_owned).collect();
        let mut own_keys = secrets.clone();
        let (caller, run) = match pass {
            Pass::Run(run) => {
                secrets.push(run.secret.clone());
                (Caller::Operator, Some(run))
            }
            Pass::Token { caller, token, is_key } => {
                own_keys.retain(|_| !is_key);
                secrets.push(token);
                (caller, None)
            }
        };
        let secrets = Secrets::new(secrets, self.providers.redactor().clone());
        let named = headers
            .get("x-dsh-user")
            .map(|user| String::from_utf8_lossy(user.as_bytes()).into_owned());
        // The program of a run is not trusted to bill anyone.
        let user =
            caller.token().map(|token| token.user().to_owned()).or(named.filter(|_| run.is_none()));
        let labels = Labels { user, ..Labels::default() };
        labels.check().map_err(|cause| ErrorCode::BadRequest.because(cause))?;
        Ok(Sender { caller, user: labels.user, run, headers, own_keys, secrets })
    }
}

impl Target {
    pub fn request(
        &self,
        pass: &Pass,
        head: &request::Parts,
        body: Bytes,
    ) -> Result<reqwest::Request, ApiError> {
        let endpoint = self
            .provider
            .endpoint
            .as_ref()
            .ok_or_else(|| ErrorCode::NotFound.because("the demo cannot be proxied"))?;
        let mut request =
            reqwest::Request::new(head.method.clone(), self.url(endpoint, pass, head.uri.query())?);
        let mut headers = end_to_end(&head.headers, |name| {
            name == "host" || name == "expect" || name.starts_with("x-dsh-")
        });
        // The copy could not be decoded otherwise.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Pass::Token { token, is_key, .. } = pass {
            let query =
                percent_decode_str(head.uri.query().unwrap_or_default()).decode_utf8_lossy();
            if query.split(['&', '=']).any(|part| part == token) {
                return Err(ErrorCode::BadRequest.because("the token must not be in the URL"));
            }
            let is_token = |value: &HeaderValue| {
                value.to_str().is_ok_and(|it| {
                    it.split_whitespace()
                        .any(|word| word == token || word.starts_with(users::PREFIX))
                })
            };
            headers = end_to_end(&headers, |name| {
                headers.get_all(name).iter().any(is_token)
                    || (*is_key && KEY_HEADERS.contains(&name))
            });
            if *is_key {
                let protocol = Protocol::at(&self.rest).unwrap_or(endpoint.protocol);
                let credentials =
                    self.provider.check_key().and_then(|()| endpoint.credential_headers(protocol));
                headers
                    .extend(credentials.map_err(|it| ErrorCode::Unauthorized.because(it.message))?);
            }
        }
        *request.headers_mut() = headers;
        *request.body_mut() = (!body.is_empty()).then(|| body.into());
        Ok(request)
    }

    /// A configured base URL stands for `/v1`, except that of Messages. A run's stands for the root.
    fn url(&self, endpoint: &Endpoint, pass: &Pass, query: Option<&str>) -> Result<Url, ApiError> {
        let mut url = endpoint.base_url().clone();
        let base = endpoint.base_url().path().trim_end_matches('/');
        let is_messages =
            endpoint.protocol == Protocol::Messages || self.rest.starts_with("/v1/messages");
        let (base, rest) = match (pass, self.rest.strip_prefix("/v1")) {
            (Pass::Run(_), _) => (base, &self.rest[..]),
            (_, Some(rest)) if !is_messages && rest.starts_with('/') => (base, rest),
            _ => (base.strip_suffix("/v1").unwrap_or(base), &self.rest[..]),
        };
        let path = format!("{base}{rest}");
        url.set_path(&path);
        // Such a path could leave the base URL, or generate without being recorded.
        if url.path() != path {
            return Err(ErrorCode::BadRequest
                .because("the path has dot segments, or characters that must be escaped"));
        }
        let both =
            endpoint.base_url().query().into_iter().chain(query).collect::<Vec<_>>().join("&");
        url.set_query(Some(&both[..]).filter(|it| !it.is_empty()));
        Ok(url)
    }
}
