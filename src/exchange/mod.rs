//! Other programs' requests and their responses, with no I/O: what they say in no protocol's terms,
//! and how the log keeps their bytes.

mod asked;
mod entry;
mod folded;
mod requests;
mod responses;
mod spelling;
mod stencil;
mod streamed;
mod whole;

pub use asked::Asked;
pub use entry::Entry;
pub(crate) use entry::{chained, is_context};
pub(crate) use folded::folded;
pub(crate) use requests::{PieceIds, SentRequests, describe_masked_request, describe_request};
pub(crate) use responses::{Timed, describe_response, events_of};
pub(crate) use stencil::Quotes;
pub(crate) use streamed::as_stream;
pub(crate) use whole::as_whole;

/// For the fuzz target: reads `body` as a request and as a whole response, and checks that the log would give it back.
pub fn check_any_bytes(body: &[u8]) {
    use dsh_storage::log::{Event, RequestSent, SurfaceOp};
    use dsh_storage::view;

    Asked::read(body).entries.iter().for_each(|entry| drop(entry.identity()));
    let whole = serde_json::from_slice(body).unwrap_or_default();
    crate::wire::Protocol::ALL.into_iter().for_each(|it| drop(as_stream(it, &whole, &[])));
    let events = [Timed { time: None, bytes: body.to_vec() }];
    crate::wire::Protocol::ALL.into_iter().for_each(|it| drop(folded(it, true, &events, None)));
    let (mut log, mut previous, quotes) = (SentRequests::default(), Vec::new(), Quotes::of([]));
    describe_response(&mut Default::default(), body, &[], &quotes, 0);
    for _ in 0..2 {
        let mut sent = RequestSent::default();
        previous = describe_request(&mut sent, body, &previous, &quotes);
        log.follow(&view::Entry {
            seq: 0,
            time: 0,
            op: SurfaceOp::Append,
            event: Event::RequestSent(sent),
        });
        assert_eq!(log.latest_body().as_deref(), Some(body));
    }
}
