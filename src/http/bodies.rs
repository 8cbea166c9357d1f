//! Reading request bodies within one budget of memory. A body is charged for what has arrived, not
//! for what it announces, so clients that stop sending hold up nobody.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::Api;
use crate::{ApiError, ErrorCode, limits};

/// A body this small is never counted, so that uploads cannot hold up a cancel.
const SMALL_BYTES: usize = 64 << 10;
const WHOLE_WITHIN: Duration = Duration::from_secs(120);
/// For a body that holds some of the budget.
const NEXT_PIECE_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct BodyBudget {
    bytes: Arc<Semaphore>,
    /// Lets one body finish when `bytes` has run out. Without it, bodies that are each half read
    /// would wait for each other for ever.
    overdraft: Arc<Semaphore>,
}

impl Default for BodyBudget {
    fn default() -> Self {
        Self {
            bytes: Semaphore::new(limits::BODIES_IN_FLIGHT_BYTES - limits::BODY_BYTES).into(),
            overdraft: Semaphore::new(1).into(),
        }
    }
}

/// One body's share of the budget, given back when this is dropped.
#[derive(Default)]
pub(super) struct BodyMemory {
    permits: Vec<OwnedSemaphorePermit>,
    has_overdraft: bool,
}

impl BodyBudget {
    async fn charge(&self, memory: &mut BodyMemory, bytes: usize) {
        if memory.has_overdraft {
            return;
        }
        let permit = tokio::select! {
            biased;
            permit = self.bytes.clone().acquire_many_owned(bytes as u32) => permit,
            permit = self.overdraft.clone().acquire_owned() => {
                memory.has_overdraft = true;
                permit
            }
        };
        memory.permits.extend(permit);
    }
}

impl Api {
    /// Reads a body, having refused at once if its stated length is past `limit`.
    pub(super) async fn read_body(
        &self,
        body: Body,
        limit: usize,
    ) -> Result<(Bytes, BodyMemory), ApiError> {
        let too_large =
            || ErrorCode::TooLarge.because(format!("a request body may be {} MiB", limit >> 20));
        let late = |_| ErrorCode::LimitReached.because("the request body did not arrive in time");
        let most = body.size_hint().exact().map_or(limit, |stated| stated as usize);
        if most > limit {
            return Err(too_large());
        }
        let reading = async {
            let (mut pieces, mut whole) = (body.into_data_stream(), Vec::new());
            let mut memory = BodyMemory::default();
            loop {
                let patience =
                    if memory.permits.is_empty() { WHOLE_WITHIN } else { NEXT_PIECE_WITHIN };
                let Some(piece) = timeout(patience, pieces.next()).await.map_err(late)? else {
                    return Ok((whole.into(), memory));
                };
                let piece = piece
                    .map_err(|_| ErrorCode::BadRequest.because("the request body broke off"))?;
                let len = whole.len() + piece.len();
                if len > most {
                    return Err(too_large());
                }
                if len > whole.capacity() {
                    let capacity = len.next_power_of_two().min(most);
                    if capacity > SMALL_BYTES {
                        self.bodies.charge(&mut memory, capacity - whole.capacity()).await;
                    }
                    whole.reserve_exact(capacity - whole.len());
                }
                whole.extend_from_slice(&piece);
            }
        };
        timeout(WHOLE_WITHIN, reading).await.map_err(late)?
    }
}
