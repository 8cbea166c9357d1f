//! A viewer's frames as typed values, for viewers inside the service.

use std::sync::Arc;

use dsh_storage::StoreError;
use dsh_storage::codec::Streams;
use dsh_storage::log::Row;
use dsh_storage::model::Record;
use dsh_storage::view::{Entry, Reader};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::frames::Waiting;
use super::live::Batch;
use super::{Delivery, Hub, PageSlot, Subscription, follow};
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

pub enum News {
    /// Without its token stream.
    Event(Box<Entry>),
    /// The stored events have all been given. It comes again after falling behind.
    Joined {
        is_running: bool,
        waiting: Waiting,
        /// The attempt in flight, as far as it has come.
        attempt: Option<Vec<Record>>,
    },
    Chunks(Arc<Batch>),
    Waiting(Waiting),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AnyFrame<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    event: Option<&'a RawValue>,
    running: Option<bool>,
    waiting: Option<Waiting>,
    active_attempt: Option<Snapshot>,
    #[serde(default)]
    frame: Value,
    error: Option<ApiError>,
}

#[derive(Deserialize)]
struct Snapshot {
    stream: Vec<Record>,
}

/// Everything from event `first_seq` on. It ends only after an error.
pub fn news(
    hub: Arc<Hub>,
    caller: Caller,
    session_id: String,
    first_seq: u64,
) -> impl Stream<Item = Result<News, ApiError>> {
    let after_seq = Some(first_seq.cast_signed() - 1);
    let subscription = Subscription {
        session_id: session_id.clone(),
        after_seq,
        packed: false,
        streams: Some(false),
    };
    follow(hub, caller, subscription, PageSlot::default()).flat_map(move |delivery| {
        let read = |frame: &super::Frame| read(&session_id, frame).transpose();
        stream::iter(match delivery {
            Delivery::Chunks { batch, .. } => vec![Ok(News::Chunks(batch))],
            other => other.frames().iter().filter_map(read).collect(),
        })
    })
}

fn read(session_id: &str, frame: &str) -> Result<Option<News>, ApiError> {
    let AnyFrame { kind, event, running, waiting, active_attempt, frame, error } =
        serde_json::from_str(frame).map_err(|error| ErrorCode::Internal.because(error))?;
    if let Some(event) = event {
        let (row, mut news) = (Row::parse(event.get()).map_err(StoreError::from)?, None);
        Reader::new(Streams::Omit).push(&row, |entry| news = Some(News::Event(entry.into())));
        return Ok(news);
    }
    match (error, waiting, running) {
        (Some(error), ..) => Err(error),
        (_, Some(waiting), Some(is_running)) => Ok(Some(News::Joined {
            is_running,
            waiting,
            attempt: active_attempt.map(|it| it.stream),
        })),
        (_, Some(waiting), None) => Ok(Some(News::Waiting(waiting))),
        _ if kind == "session/removed" => Err(StoreError::NotFound(session_id.to_owned()).into()),
        _ if frame["outcome"]["kind"] == "abandoned" => {
            Err(ErrorCode::StorageUnavailable.because("the answer could not be saved"))
        }
        _ => Ok(None),
    }
}
