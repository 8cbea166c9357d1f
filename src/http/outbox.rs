//! The writing half of a WebSocket. Each method gives `None` when the socket is to be dropped: a
//! write failed, or the client has stopped reading.

use std::time::Duration;

use bytes::Bytes;
use futures_util::SinkExt;
use futures_util::future::poll_immediate;
use futures_util::stream::SplitSink;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::Frame as Fragment;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::session::frames::Frame;
use crate::session::{Hub, PageSlot};

/// The socket copies what it is given into a buffer that never shrinks, so a larger message goes in
/// fragments of this size.
const FRAGMENT_BYTES: usize = 64 << 10;
/// How long a stuck socket may keep a page while other viewers wait for that memory.
const PATIENCE_WHEN_SHORT: Duration = Duration::from_secs(2);

pub(super) type Socket = WebSocketStream<TokioIo<Upgraded>>;

pub(super) struct Outbox<'a> {
    sink: SplitSink<Socket, Message>,
    patience: Patience<'a>,
}

/// Decides when a write has been stuck for too long.
struct Patience<'a> {
    longest: Duration,
    hub: &'a Hub,
    page_slot: PageSlot,
}

impl<'a> Outbox<'a> {
    pub fn new(
        sink: SplitSink<Socket, Message>,
        patience: Duration,
        hub: &'a Hub,
        page_slot: PageSlot,
    ) -> Self {
        Self { sink, patience: Patience { longest: patience, hub, page_slot } }
    }

    pub async fn push(&mut self, message: Message) -> Option<()> {
        self.patience.wait_for(self.sink.feed(message)).await
    }

    pub async fn push_frame(&mut self, frame: &Frame) -> Option<()> {
        if frame.len() <= FRAGMENT_BYTES {
            return self.push(Message::Text(frame.clone())).await;
        }
        let (mut rest, mut kind) = (Bytes::from(frame.clone()), Data::Text);
        while !rest.is_empty() {
            let piece = rest.split_to(FRAGMENT_BYTES.min(rest.len()));
            self.push(Message::Frame(Fragment::message(
                piece,
                OpCode::Data(kind),
                rest.is_empty(),
            )))
            .await?;
            kind = Data::Continue;
            self.patience.hub.budget.pause_between_fragments().await;
        }
        Some(())
    }

    pub async fn flush(&mut self) -> Option<()> {
        self.patience.wait_for(self.sink.flush()).await
    }
}

impl Patience<'_> {
    async fn wait_for(
        &self,
        mut write: impl Future<Output = tungstenite::Result<()>> + Unpin,
    ) -> Option<()> {
        // Most writes finish at once, and need no timer.
        match poll_immediate(&mut write).await {
            Some(written) => written.ok(),
            None => Box::pin(self.wait_for_stuck(write)).await,
        }
    }

    async fn wait_for_stuck(
        &self,
        mut write: impl Future<Output = tungstenite::Result<()>> + Unpin,
    ) -> Option<()> {
        let started = Instant::now();
        loop {
            if let Ok(written) = timeout(PATIENCE_WHEN_SHORT.min(self.longest), &mut write).await {
                return written.ok();
            }
            let is_in_the_way = self.page_slot.is_taken() && self.hub.budget.is_exhausted();
            if is_in_the_way || started.elapsed() >= self.longest {
                return None;
            }
        }
    }
}
