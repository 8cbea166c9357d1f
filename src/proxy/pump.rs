//! Moves a response's body from the provider to the client, and hands a copy to the decoder.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::LazyLock;

use axum::http::HeaderMap;
use bytes::Bytes;
use dsh_storage::model::Failure;
use parking_lot::Mutex;
use regex::bytes::Regex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::burst::read_burst;
use crate::dormant::dormant;
use crate::limits;
use crate::provider::transport;
use crate::wire::failure;

/// One of these is in a stream's last event. In any other it costs only a short wait.
static LAST_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[DONE\]|message_stop|response\.(?:completed|incomplete|failed)|event: error")
        .expect("it is a valid pattern")
});
/// The server writes no more than this at once.
const BURST_PIECES: usize = 16;

type Piece = Result<Bytes, Failure>;

/// What has come of a response.
#[derive(Default)]
pub(super) struct Kept {
    /// `None` until the provider has answered.
    pub head: Option<(u16, HeaderMap)>,
    pub body: Vec<u8>,
    pub is_cut: bool,
}

pub(super) struct Relay {
    pub kept: Mutex<Kept>,
    pub stop: CancellationToken,
    pub ended: CancellationToken,
    /// Called once the client may have all that it needs for its next request.
    pub on_ending: Box<dyn Fn() + Send + Sync>,
}

pub(super) fn client_left() -> Failure {
    Failure::new(failure::CANCELLED, "the client left before the answer had ended")
}

pub(super) fn stopped() -> Failure {
    Failure::new(failure::CANCELLED, "the request was stopped in dsh")
}

struct Pump<'a> {
    relay: &'a Relay,
    decoder: mpsc::UnboundedSender<Piece>,
    /// What has been read, and not yet given to the client.
    burst: Vec<Bytes>,
    /// `None` if the provider stated no length.
    bytes_to_come: Option<u64>,
    is_ending: bool,
    /// Set once the provider has no more to send.
    outcome: Option<Result<(), Failure>>,
}

pub(super) async fn pump(
    relay: &Relay,
    response: reqwest::Response,
    client: mpsc::Sender<Piece>,
    decoder: mpsc::UnboundedSender<Piece>,
) {
    let (burst, bytes_to_come) = (Vec::new(), response.content_length());
    let mut pump = Pump { relay, decoder, burst, bytes_to_come, is_ending: false, outcome: None };
    let outcome = tokio::select! {
        biased;
        () = dormant(relay.stop.cancelled()) => Err(stopped()),
        outcome = pump.run(response, &client) => outcome,
        () = dormant(client.closed()) => Err(client_left()),
    };
    (relay.on_ending)();
    if let Err(failure) = outcome {
        // A client may hang up as soon as it has the last event.
        relay.kept.lock().is_cut |= !(pump.is_ending && client.is_closed());
        pump.decoder.send(Err(failure.clone())).ok();
        // A client that has stopped reading must not hold up the session.
        tokio::spawn(async move { client.send(Err(failure)).await });
    }
}

impl Pump<'_> {
    async fn run(
        &mut self,
        response: reqwest::Response,
        client: &mpsc::Sender<Piece>,
    ) -> Result<(), Failure> {
        let mut pieces = response.bytes_stream();
        loop {
            read_burst(&mut pieces, |next| self.take(next)).await;
            for piece in self.burst.drain(..) {
                if client.send(Ok(piece)).await.is_err() {
                    self.outcome.get_or_insert_with(|| Err(client_left()));
                    break;
                }
            }
            if let Some(outcome) = self.outcome.take() {
                return outcome;
            }
        }
    }

    fn take(&mut self, next: Option<reqwest::Result<Bytes>>) -> ControlFlow<()> {
        let Some(Ok(piece)) = next else {
            self.outcome = Some(next.transpose().map(drop).map_err(transport));
            return Break(());
        };
        let has_last_words = self.keep(&piece, |end| LAST_WORDS.is_match(end));
        if has_last_words && !std::mem::replace(&mut self.is_ending, true) {
            (self.relay.on_ending)();
        }
        self.bytes_to_come = self.bytes_to_come.map(|it| it.saturating_sub(piece.len() as u64));
        self.outcome = (self.bytes_to_come == Some(0)).then_some(Ok(()));
        self.decoder.send(Ok(piece.clone())).ok();
        self.burst.push(piece);
        if self.outcome.is_some() || self.burst.len() == BURST_PIECES {
            Break(())
        } else {
            Continue(())
        }
    }

    /// Also looks at the piece, together with the few bytes before it.
    fn keep(&self, piece: &[u8], look: impl Fn(&[u8]) -> bool) -> bool {
        const OVERLAP: usize = 20;
        let mut kept = self.relay.kept.lock();
        let start = kept.body.len();
        if start + piece.len() > limits::KEPT_RESPONSE_BYTES || kept.is_cut {
            kept.is_cut = true;
            return look(piece);
        }
        kept.body.extend_from_slice(piece);
        look(&kept.body[start.saturating_sub(OVERLAP)..])
    }
}
