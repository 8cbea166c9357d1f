//! Tickets let a browser download a file. It cannot put a header on a download, and a token in the
//! URL would stay in its list of downloads. A ticket opens one URL, once, within a minute.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::Uri;
use axum::response::Response;
use dsh_storage::store::NodeId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::Shared;
use crate::http::openapi::Success;
use crate::http::rpc::respond;
use crate::{ApiError, ErrorCode};

const DOWNLOADS: [&str; 2] = ["/api/session.export", "/api/attachment"];
const LIFETIME: Duration = Duration::from_secs(60);
const MOST_UNUSED: usize = 256;

struct Ticket {
    target: Uri,
    expires: Instant,
}

/// The unused tickets, by their secret.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, Ticket>>);

/// A download by ticket has no other parameter, so that the ticket alone decides what it gets.
fn secret_in(uri: &Uri) -> Option<&str> {
    uri.query()?.strip_prefix("ticket=")
}

/// In a cluster, a ticket starts with the id of the node that keeps it.
pub(super) fn issuer_of(uri: &Uri) -> Option<NodeId> {
    secret_in(uri)?.split_once('-')?.0.parse().ok()
}

impl Tickets {
    fn issue(&self, issuer: Option<NodeId>, target: Uri, now: Instant) -> Result<String, ApiError> {
        let mut tickets = self.0.lock();
        tickets.retain(|_, ticket| now < ticket.expires);
        if tickets.len() >= MOST_UNUSED {
            let message = format!("{MOST_UNUSED} tickets are waiting to be used already");
            return Err(ErrorCode::LimitReached.because(message));
        }
        let prefix = issuer.map(|id| format!("{id}-")).unwrap_or_default();
        let secret = format!("{prefix}{}", uuid::Uuid::new_v4().simple());
        tickets.insert(secret.clone(), Ticket { target, expires: now + LIFETIME });
        Ok(secret)
    }

    /// Whether `uri` holds a ticket that is good for its path.
    pub fn admit(&self, uri: &Uri, now: Instant) -> bool {
        let Some(secret) = secret_in(uri) else { return false };
        let is_good = |ticket: &Ticket| now < ticket.expires && ticket.target.path() == uri.path();
        self.0.lock().get(secret).is_some_and(is_good)
    }

    /// Uses up the ticket in `uri`, and gives the URL that it stands for.
    pub fn redeem(&self, uri: &Uri, now: Instant) -> Option<Uri> {
        if !self.admit(uri, now) {
            return None;
        }
        Some(self.0.lock().remove(secret_in(uri)?)?.target)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    /// The path and query of a download.
    url: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ticket)]
pub struct Issued {
    /// A `GET` of the download's path with `?ticket=` alone works once, within a minute.
    ticket: String,
}

/// Lets a browser download an export or an attachment without the token.
#[utoipa::path(post, path = "/api/ticket", operation_id = "ticket", params(Wanted), responses(Success<Issued>))]
pub(in crate::http) async fn issue(
    State(api): Shared,
    Extension(tickets): Extension<Arc<Tickets>>,
    wanted: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(Wanted { url }) =
        wanted.map_err(|error| ErrorCode::BadRequest.because(error.body_text()))?;
    match url.parse::<Uri>() {
        Ok(target) if DOWNLOADS.contains(&target.path()) => {
            let ticket =
                tickets.issue(api.ops.hub.node().map(|node| node.id()), target, Instant::now())?;
            Ok(respond(None, Ok(Issued { ticket })))
        }
        _ => {
            Err(ErrorCode::BadRequest
                .because(format!("a ticket is for {}", DOWNLOADS.join(" or "))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_tickets_are_limited_and_expire() {
        let (tickets, now) = (Tickets::default(), Instant::now());
        let issue = |at| tickets.issue(None, Uri::from_static("/api/attachment?id=a"), at);
        let secrets: Vec<_> = (0..MOST_UNUSED).map(|_| issue(now).unwrap()).collect();
        assert!(issue(now).is_err());

        let uri = format!("/api/attachment?ticket={}", secrets[0]).parse().unwrap();
        assert!(tickets.admit(&uri, now));
        assert_eq!(tickets.redeem(&uri, now + LIFETIME), None);
        assert!(issue(now + LIFETIME).is_ok());
    }
}
