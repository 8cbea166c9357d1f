//! What the adapter targets share.

use std::time::Duration;

use bytes::Bytes;
use dsh::provider::{Protocol, decode};
use dsh::storage::model::{Chunk, TimedChunk, assemble, expand, pack};
use futures_util::{StreamExt, stream};

thread_local! {
    static RUNTIME: tokio::runtime::Runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
}

fn chunks(protocol: Protocol, body: &[u8], piece: usize) -> Vec<TimedChunk> {
    let pieces: Vec<_> =
        body.chunks(piece).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
    let decoding = async {
        let chunks = decode(protocol, "m", stream::iter(pieces), Duration::from_secs(60), |_| {});
        chunks.map(|chunk| TimedChunk { time: 0, chunk }).collect().await
    };
    RUNTIME.with(|runtime| runtime.block_on(decoding))
}

/// Any body ends in exactly one `finish`, however it is cut, and its calls can be told apart.
pub fn check_adapter(protocol: Protocol, body: &[u8]) {
    let whole = chunks(protocol, body, usize::MAX);
    let finish = whole.iter().position(|timed| matches!(timed.chunk, Chunk::Finish { .. }));
    assert_eq!(finish, Some(whole.len() - 1));
    assert_eq!(expand(&pack(&whole)), whole);

    let cut = chunks(protocol, body, 1 + body.len() % 13);
    let texts = |chunks: &[TimedChunk]| {
        Vec::from_iter(
            chunks.iter().map(|timed| timed.chunk.delta().map(|delta| delta.text.to_owned())),
        )
    };
    assert_eq!((texts(&cut), cut.last()), (texts(&whole), whole.last()));

    let answer = assemble(&pack(&whole));
    if answer.finish().is_some_and(|reason| reason.failure().is_none()) {
        let (message, mut ids) =
            (dsh::storage::model::Message::user(answer.blocks()), std::collections::HashSet::new());
        assert!(message.tool_calls().all(|call| !call.id.is_empty() && ids.insert(&call.id)));
        assert!(answer.replay_state().is_some());
    }
}
