//! One exchange in its session's log: the request before it is sent, and then what came of it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dsh_storage::log::{AttemptOutcome, Event, Executor, RequestSent, ResponseReceived};
use dsh_storage::model::{Chunk, FinishReason, Message, Record, assemble, finish_of};
use dsh_storage::view::{Journal, Settled, TurnEnd};
use futures_util::{FutureExt, StreamExt};
use memchr::memmem;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::Proxy;
use super::access::Sender;
use super::pump::{Kept, Relay};
use super::relay::{Call, Expected};
use super::runs::Run;
use super::seat::Seat;
use super::thread::Thread;
use super::transcribe::{model_of, transcribe};
use crate::ApiError;
use crate::exchange::{Asked, Entry, PieceIds, Quotes, describe_request, describe_response};
use crate::lane::{apart, apart_if_large};
use crate::session::{Recorder, Status};
use crate::wire::{Protocol, given_id};

const KEPT_HEADERS: [&str; 7] = [
    "content-type",
    "content-encoding",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "request-id",
    "x-request-id",
];
/// How long a provider gets to end its body once the answer is whole.
const LINGER: Duration = Duration::from_millis(250);
/// A node that is paused must not hold up the others' requests for long.
const PEERS_WITHIN: Duration = Duration::from_millis(500);

/// What is still needed of a request once it has been written.
struct Exchange {
    sender: Arc<Sender>,
    thread: Arc<Thread>,
    protocol: Protocol,
    provider: String,
    expected: Expected,
}

impl Proxy {
    pub(super) async fn record(
        self: Arc<Self>,
        sender: Sender,
        call: Call,
        body: Bytes,
    ) -> Result<(), ApiError> {
        let (_delays_the_run, sender) =
            (sender.run.as_ref().map(|run| run.recording.token()), Arc::new(sender));
        let own = sender.clone();
        let read = apart_if_large(body.len(), move || {
            let body = own.secrets.mask_bytes(&body);
            let asked = Asked::read(&body);
            (Arc::new(Thread::of(&own, &asked)), asked, body)
        });
        let (thread, asked, body) = read.await?;
        tokio::join!(self.endings.wait(thread.owner), self.endings_elsewhere(thread.owner));
        let stored = CancellationToken::new();
        let _once_the_seat_is_free = stored.clone().drop_guard();
        let seat = self.seat(&sender, &thread).await?;

        let url = self.providers.redactor().url(call.outgoing.request.url().clone());
        let sent = RequestSent {
            protocol: call.protocol.name().to_owned(),
            url,
            ..RequestSent::default()
        };
        let expected = Expected {
            model: model_of(&asked).to_owned(),
            is_streamed: asked.is_streamed,
            has_several_answers: asked.has_several_answers,
        };
        let provider = call.outgoing.provider.name.clone();
        let (name, run) = (provider.clone(), sender.run.clone());
        let write = apart_if_large(body.len(), move || {
            Self::write_request(seat, run.as_deref(), &asked, &name, sent, &body)
        });
        let (mut seat, pieces) = write.await?;
        let exchange = Exchange { sender, thread, protocol: call.protocol, provider, expected };

        let (proxy, owner) = (self.clone(), exchange.thread.owner);
        let on_ending = Box::new(move || proxy.endings.add(owner, &stored));
        let relay = Arc::new(Relay {
            kept: Default::default(),
            stop: Default::default(),
            ended: Default::default(),
            on_ending,
        });
        let stream = self.attempt(&mut seat, &exchange, &relay, call).await?;
        let (proxy, kept) = (self.clone(), std::mem::take(&mut *relay.kept.lock()));
        let write = apart(move || {
            proxy.write_response(&mut seat.recorder, exchange, &stream, kept);
            seat
        });
        let mut seat = write.await?;
        seat.recorder.commit(Status::default()).await?;
        self.leave(Seat { last_request: Some(pieces), ..seat });
        Ok(())
    }

    /// A client may have had its last answer through another node, which is still storing that.
    async fn endings_elsewhere(&self, owner: u128) {
        let Some(node) = self.hub.node() else { return };
        let peers = node.peers().borrow().clone();
        let calls = peers
            .iter()
            .filter(|it| !it.is_temporary)
            .map(|peer| node.call::<()>(peer, "endings", &owner));
        tokio::time::timeout(PEERS_WITHIN, futures_util::future::join_all(calls)).await.ok();
    }

    fn write_request(
        mut seat: Seat,
        run: Option<&Run>,
        asked: &Asked,
        provider: &str,
        mut sent: RequestSent,
        body: &[u8],
    ) -> (Seat, PieceIds) {
        let (previous, journal) = (seat.last_request.take(), seat.recorder.journal());
        transcribe(asked, seat.known, provider, run.is_none(), journal);
        let quotes = Quotes::of(journal.state().surface());
        let pieces = describe_request(&mut sent, body, &previous.unwrap_or_default(), &quotes);
        let seq = journal.write(Event::RequestSent(sent));
        let mark = run.and_then(|run| run.mark(&journal.unsaved().session_id));
        journal.unsaved().fingerprints.extend(mark.map(|mark| (mark, seq)));
        (seat, pieces)
    }

    async fn attempt(
        &self,
        Seat { recorder, tenancy, .. }: &mut Seat,
        exchange: &Exchange,
        relay: &Arc<Relay>,
        call: Call,
    ) -> Result<Vec<Record>, ApiError> {
        let sender = exchange.sender.clone();
        let mask = move |mut chunk: Chunk| {
            if let Chunk::Finish { reason: FinishReason::Error { failure }, .. } = &mut chunk {
                failure.message = sender.secrets.mask(&failure.message);
            }
            chunk
        };
        let opening = relay.clone().open(call, exchange.expected.clone(), self.allowed);
        let opening = opening.map(|chunks| chunks.map(mask).boxed());
        let relaying = async {
            recorder.set_relaying(true);
            let mut attempt = recorder
                .record(Status::default(), opening, self.allowed, CancellationToken::new())
                .await?;
            let stream = attempt.finished().await?;
            // What cannot be decoded is still passed on, and kept.
            let is_whole = finish_of(&stream).is_some_and(|reason| reason.failure().is_none());
            tokio::time::timeout(
                if is_whole { LINGER } else { self.allowed },
                relay.ended.cancelled(),
            )
            .await
            .ok();
            Ok(stream)
        };
        let stopping = async {
            tokio::select! {
                () = tenancy.evicted(exchange.sender.user.as_deref()) => {}
                _ = exchange.sender.caller.clone().lapse() => {}
            }
            relay.stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            stream = relaying => stream,
            never = stopping => never,
        }
    }

    /// After a failure or a call the step stays open, for the client's retry or result.
    fn write_response(
        &self,
        recorder: &mut Recorder,
        exchange: Exchange,
        stream: &[Record],
        kept: Kept,
    ) {
        let secrets = &exchange.sender.secrets;
        let masked = secrets.mask_answer(stream);
        let stream = masked.as_deref().unwrap_or(stream);
        let assembler = assemble(stream);
        let reason = assembler.finish().filter(|reason| reason.failure().is_none());
        let message = reason.map(|_| {
            Message::assistant(
                assembler.blocks(),
                &exchange.provider,
                &exchange.expected.model,
                assembler.replay_state(),
            )
        });
        let usage = assembler.usage().filter(|_| message.is_some());
        recorder.settle(&Settled { message: message.as_ref(), interrupted: false, usage, stream });
        let outcome = AttemptOutcome::of(message.is_some(), false).name();
        self.hub.metrics.attempts.get_or_create(&[("outcome", outcome)]).inc();
        let (journal, body) = (recorder.journal(), secrets.mask_bytes(&kept.body));
        // The events of such an answer would hold the secret in pieces.
        if let Some((status, headers)) = kept.head.filter(|_| masked.is_none()) {
            let header = |name: &str| {
                Some((name.to_owned(), secrets.mask(headers.get(name)?.to_str().ok()?)))
            };
            let headers = KEPT_HEADERS.into_iter().filter_map(header).collect();
            let mut received = ResponseReceived {
                status,
                headers,
                cut: kept.is_cut,
                ..ResponseReceived::default()
            };
            let (surface, seq) = (journal.state().surface(), journal.state().next_seq - 1);
            let quotes = Quotes::of(surface.first().into_iter().chain(surface.last()));
            describe_response(&mut received, &body, stream, &quotes, seq);
            journal.write(Event::ResponseReceived(received));
        }
        match &message {
            Some(message) if message.tool_calls().next().is_some() => {
                for call in message.tool_calls() {
                    journal.tool_call(call, Some(Executor::Client));
                }
            }
            Some(_) if reason == Some(&FinishReason::MaxTokens) => {
                journal.end_turn(&TurnEnd::MaxTokens)
            }
            Some(_) => journal.end_turn(&TurnEnd::Completed),
            None => {}
        }
        exchange.index(journal, message.as_ref(), &body);
        recorder.set_relaying(false);
    }
}

impl Exchange {
    fn index(&self, journal: &mut Journal, answer: Option<&Message>, body: &[u8]) {
        let as_given = |answer: &Message| {
            let mut entries = Entry::of_message(answer);
            for entry in &mut entries {
                if let Entry::Call(call) = entry {
                    let id = given_id(answer, call);
                    // A call that came with no id has been given one for the log.
                    let is_made_up =
                        id.starts_with("call_") && memmem::find(body, id.as_bytes()).is_none();
                    call.id = if is_made_up { String::new() } else { id.to_owned() };
                }
            }
            entries
        };
        let ids = if self.protocol == Protocol::Responses { ids_in(body) } else { Vec::new() };
        let (all, seq) =
            (self.thread.fingerprints(answer.map(as_given), ids), journal.state().next_seq - 1);
        journal
            .unsaved()
            .fingerprints
            .extend(all.into_iter().map(|fingerprint| (fingerprint, seq)));
    }
}

/// A later request may name the response, or end with the name of its last item, in place of sending it.
fn ids_in(body: &[u8]) -> Vec<String> {
    #[derive(Deserialize)]
    struct Named {
        id: Option<String>,
        output: Option<Vec<Named>>,
        response: Option<Box<Named>>,
    }
    let last_event =
        memmem::rfind(body, b"\ndata: {").map_or(body, |at| &body[at + "\ndata: ".len()..]);
    let Some(Ok(named)) =
        serde_json::Deserializer::from_slice(last_event).into_iter::<Named>().next()
    else {
        return Vec::new();
    };
    let Named { id, output, .. } =
        if let Some(response) = named.response { *response } else { named };
    id.into_iter().chain(output.and_then(|mut items| items.pop()?.id)).collect()
}
