//! Keeps each attempt's request as it was sent, as the proxy does: as pieces of the one before, and
//! what is new with holes for the log's own texts.

use std::sync::Arc;

use dsh_storage::json;
use dsh_storage::log::{OwnRequest, RequestSent};
use dsh_storage::model::Message;
use memchr::memmem;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::runner::Runner;
use crate::exchange::{PieceIds, Quotes, describe_masked_request};
use crate::lane::apart;
use crate::limits;
use crate::provider::{ATTACHMENT_MARK, Sent};
use crate::redact::Redactor;

/// The last request that was kept of a session. Without it, the next is written whole.
#[derive(Clone)]
pub(super) struct LastRequest {
    /// Of its attempt.
    pub seq: u64,
    pub pieces: Arc<PieceIds>,
}

/// The work of describing a request, which goes on beside its attempt.
pub(super) struct Describing {
    task: AbortOnDropHandle<Option<PieceIds>>,
    attempt_ended: CancellationToken,
}

fn describe(
    sent: &Sent,
    last: Option<LastRequest>,
    history: &[(u64, Arc<Message>)],
    redactor: &Redactor,
) -> (String, PieceIds) {
    let body = str::from_utf8(&sent.json).expect("it was encoded as text");
    let mut own = OwnRequest {
        sent: RequestSent {
            protocol: sent.protocol.name().to_owned(),
            url: sent.url.clone(),
            ..RequestSent::default()
        },
        after: last.as_ref().map(|last| last.seq),
        mark: memmem::find(&sent.json, ATTACHMENT_MARK.as_bytes()).map(|_| ATTACHMENT_MARK.clone()),
    };
    let previous = last.map(|last| last.pieces).unwrap_or_default();
    let (quotes, mask) = (Quotes::of(history), |piece: &str| redactor.output(piece));
    let pieces = describe_masked_request(&mut own.sent, body, &previous, &quotes, mask);
    (json::to_string(&own), pieces)
}

impl Runner<'_> {
    /// For the attempt that has just begun. It has its annex once its request has come and been described.
    pub fn describe_request(&self, request: oneshot::Receiver<Sent>) -> Describing {
        let (annex, last) = (self.recorder.annex(), self.last_request.clone());
        let (history, redactor) =
            (self.recorder.state().surface().to_vec(), self.agents.providers.redactor().clone());
        let attempt_ended = CancellationToken::new();
        let ended = attempt_ended.clone();
        let describing = async move {
            let sent = tokio::select! {
                biased;
                sent = request => sent.ok()?,
                () = ended.cancelled() => return None,
            };
            let (text, pieces) =
                apart(move || describe(&sent, last, &history, &redactor)).await.ok()?;
            (text.len() <= limits::BODY_BYTES && annex.set(text).is_ok()).then_some(pieces)
        };
        Describing { task: AbortOnDropHandle::new(tokio::spawn(describing)), attempt_ended }
    }
}

impl Describing {
    /// `None` if the attempt sent nothing, as when a middleware answered it.
    pub async fn finish(self) -> Option<PieceIds> {
        self.attempt_ended.cancel();
        self.task.await.ok()?
    }
}
