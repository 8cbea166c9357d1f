//! One budget of memory for large replies, which stay in memory until their clients have read them.
//! When it is used up, the replies that nobody is reading are broken off to make room.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream;
use parking_lot::Mutex;

use crate::{ApiError, ErrorCode, limits};

/// A reply is handed to its connection in copies of this size, and one no larger is not counted.
const PIECE_BYTES: usize = 128 << 10;
const STALLED_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ReplyBudget(Mutex<Vec<Weak<Mutex<Reply>>>>);

struct Reply {
    /// `None` once it has been broken off.
    content: Option<Bytes>,
    last_read: Instant,
}

impl ReplyBudget {
    /// `None` if there is no room, even without the replies that have stalled.
    fn hold(&self, content: Bytes) -> Option<Arc<Mutex<Reply>>> {
        let mut held = self.0.lock();
        held.retain(|reply| reply.strong_count() > 0);
        let others: Vec<_> = held.iter().filter_map(Weak::upgrade).collect();
        let fits = || {
            let used: usize = others
                .iter()
                .filter_map(|other| other.lock().content.as_ref().map(Bytes::len))
                .sum();
            used == 0 || used + content.len() <= limits::REPLIES_IN_FLIGHT_BYTES
        };
        if !fits() {
            for mut other in others.iter().map(|other| other.lock()) {
                if other.last_read.elapsed() >= STALLED_AFTER {
                    other.content = None;
                }
            }
            if !fits() {
                return None;
            }
        }
        let reply =
            Arc::new(Mutex::new(Reply { content: Some(content), last_read: Instant::now() }));
        held.push(Arc::downgrade(&reply));
        Some(reply)
    }
}

impl Reply {
    fn piece_at(&mut self, start: usize) -> Result<Bytes, &'static str> {
        self.last_read = Instant::now();
        let content = self.content.as_ref().ok_or("the client stopped reading")?;
        Ok(Bytes::copy_from_slice(&content[start..content.len().min(start + PIECE_BYTES)]))
    }
}

/// A reply that is streamed, and so has no known length, passes as it is.
pub(super) async fn within_budget(
    State(budget): State<Arc<ReplyBudget>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let response = next.run(request).await;
    let len = response.body().size_hint().exact().unwrap_or(0) as usize;
    if len <= PIECE_BYTES {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let content = axum::body::to_bytes(body, len)
        .await
        .map_err(|error| ErrorCode::Internal.because(error))?;
    let reply = budget.hold(content).ok_or_else(|| {
        let limit = limits::REPLIES_IN_FLIGHT_BYTES >> 20;
        ErrorCode::LimitReached
            .because(format!("{limit} MiB of replies are waiting to be read; try again"))
    })?;
    head.headers.insert(header::CONTENT_LENGTH, len.into());
    let pieces = (0..len).step_by(PIECE_BYTES).map(move |start| reply.lock().piece_at(start));
    Ok(Response::from_parts(head, Body::from_stream(stream::iter(pieces))))
}
