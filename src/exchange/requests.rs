//! A request's bytes in the log. Its body is cut into pieces, one for each member and each message,
//! and only those that the request before it did not have are written.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::ContentId;
use dsh_storage::log::{Event, Pieces, RequestSent};
use dsh_storage::model::Message;
use dsh_storage::view::Entry;
use rustc_hash::FxHashMap;
use serde_json::value::RawValue;

use super::spelling::escaping_of;
use super::stencil::{Quotes, cut, filled};
use crate::limits;

/// Of a request's pieces, in order.
pub type PieceIds = Vec<u128>;

/// They add up to `body`, whatever it is.
fn pieces_of(body: &str) -> Vec<&str> {
    let start_of = |value: &RawValue| value.get().as_ptr().addr() - body.as_ptr().addr();
    let mut ends = vec![0, body.len()];
    for (name, value) in
        serde_json::from_str::<HashMap<String, &RawValue>>(body).unwrap_or_default()
    {
        let history =
            matches!(&name[..], "messages" | "input").then(|| serde_json::from_str(value.get()));
        let items: Vec<&RawValue> = history.and_then(Result::ok).unwrap_or_default();
        ends.extend(items.into_iter().chain([value]).map(|it| start_of(it) + it.get().len()));
    }
    ends.sort_unstable();
    ends.dedup();
    ends.windows(2).map(|pair| &body[pair[0]..pair[1]]).collect()
}

/// Fills in the body of `sent`. `previous` is empty if the log's last request is not known.
pub fn describe_request(
    sent: &mut RequestSent,
    body: &[u8],
    previous: &[u128],
    quotes: &Quotes<'_>,
) -> PieceIds {
    let Ok(body) = str::from_utf8(body) else {
        sent.base64 = Some(BASE64_STANDARD.encode(body));
        return Vec::new();
    };
    describe_masked_request(sent, body, previous, quotes, str::to_owned)
}

/// The same, with each piece as `mask` gives it. Only the new pieces are shown to that.
pub fn describe_masked_request(
    sent: &mut RequestSent,
    body: &str,
    previous: &[u128],
    quotes: &Quotes<'_>,
    mask: impl Fn(&str) -> String,
) -> PieceIds {
    let places: FxHashMap<_, _> = previous.iter().copied().zip(0..).collect();
    let mut ids = Vec::new();
    sent.escaping = escaping_of(body);
    for piece in pieces_of(body) {
        let id = ContentId::of(piece.as_bytes()).fingerprint();
        ids.push(id);
        match (sent.body.last_mut(), places.get(&id)) {
            (Some(Pieces::Repeated(first, count)), _)
                if previous.get(*first + *count) == Some(&id) =>
            {
                *count += 1
            }
            (_, Some(place)) => sent.body.push(Pieces::Repeated(*place, 1)),
            (_, None) => {
                let piece = &mask(piece);
                sent.body.push(Pieces::New { new: cut(piece, quotes.holes(piece, sent.escaping)) });
            }
        }
    }
    ids
}

/// Follows a log from its start, to give its requests back.
#[derive(Default)]
pub struct SentRequests {
    pub messages: HashMap<u64, Arc<Message>>,
    /// Of the latest request. `None` if it refers to something that the log lacks.
    pieces: Option<Vec<Arc<[u8]>>>,
}

impl SentRequests {
    pub fn follow(&mut self, entry: &Entry) {
        self.messages.extend(entry.event.message().map(|message| (entry.seq, message.clone())));
        if let Event::RequestSent(sent) = &entry.event {
            self.add(sent);
        }
    }

    /// Takes `sent` as the request that follows the latest.
    pub fn add(&mut self, sent: &RequestSent) {
        let previous = self.pieces.take().unwrap_or_default();
        self.pieces = self.rebuild(sent, &previous);
    }

    pub fn latest_body(&self) -> Option<Vec<u8>> {
        self.pieces.as_ref().map(|pieces| pieces.concat())
    }

    /// An imported log may say anything, so the size is checked as it grows.
    fn rebuild(&self, sent: &RequestSent, previous: &[Arc<[u8]>]) -> Option<Vec<Arc<[u8]>>> {
        if let Some(base64) = &sent.base64 {
            return Some(vec![BASE64_STANDARD.decode(base64).ok()?.into()]);
        }
        let (mut all, mut room) = (Vec::<Arc<[u8]>>::new(), 2 * limits::BODY_BYTES);
        for pieces in &sent.body {
            match pieces {
                Pieces::Repeated(first, count) => {
                    let repeated = previous.get(*first..first.checked_add(*count)?)?;
                    room = room.checked_sub(repeated.iter().map(|it| it.len().max(1)).sum())?;
                    all.extend_from_slice(repeated);
                }
                Pieces::New { new } => {
                    let mut piece = String::new();
                    for part in new {
                        piece += &filled(part, &self.messages, sent.escaping)?;
                        room.checked_sub(piece.len())?;
                    }
                    room -= piece.len();
                    all.push(piece.into_bytes().into());
                }
            }
        }
        Some(all)
    }
}

#[cfg(test)]
mod tests {
    use dsh_storage::log::SurfaceOp;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_text_is_stored_once_however_its_sender_escapes_it() {
        let text = "<b>Café</b> & crème 😀\n";
        let message = Arc::new(Message::user(vec![dsh_storage::model::Block::text(text)]));
        for literal in [
            r#""<b>Café</b> & crème 😀\n""#,
            r#""<b>Caf\u00e9</b> & cr\u00e8me \ud83d\ude00\n""#,
            r#""\u003cb\u003eCafé\u003c/b\u003e \u0026 crème 😀\n""#,
        ] {
            let (body, mut sent) =
                (format!(r#"{{"messages": [{literal}]}}"#), RequestSent::default());
            describe_request(&mut sent, body.as_bytes(), &[], &Quotes::of([&(7, message.clone())]));
            assert!(!dsh_storage::json::to_string(&sent).contains("Caf"));
            let log = SentRequests { messages: [(7, message.clone())].into(), pieces: None };
            assert_eq!(log.rebuild(&sent, &[]).unwrap().concat(), body.as_bytes());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bodies_come_back_as_they_were(
            bodies in prop::collection::vec(r#"( ?\{"a":"é\\"",)?(\{)?"messages": ?\[(\{"t":[12]\}, ?){0,4}3\]\}?|["\\é]{0,5}"#, 1..6)
        ) {
            let (mut log, mut previous) = (SentRequests::default(), Vec::new());
            for body in bodies {
                let mut sent = RequestSent::default();
                previous = describe_request(&mut sent, body.as_bytes(), &previous, &Quotes::of([]));
                log.follow(&Entry { seq: 0, time: 0, op: SurfaceOp::Append, event: Event::RequestSent(sent) });
                prop_assert_eq!(log.latest_body(), Some(body.into_bytes()));
            }
        }
    }
}
