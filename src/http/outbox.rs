//! The writing half of a WebSocket. Each method gives `None` when the socket is to be dropped: a
//! write failed, or the client has stopped reading.

use bytes::Bytes;
use futures_util::SinkExt;
use futures_util::stream::SplitSink;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame as Fragment;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use super::patience::Patience;
use crate::session::frames::Frame;

/// The socket copies what it is given into a buffer that never shrinks, so a larger message goes in
/// fragments of this size.
const FRAGMENT_BYTES: usize = 64 << 10;

pub(super) type Socket = WebSocketStream<TokioIo<Upgraded>>;

pub(super) struct Outbox<'a> {
    sink: SplitSink<Socket, Message>,
    patience: Patience<'a>,
}

impl<'a> Outbox<'a> {
    pub fn new(sink: SplitSink<Socket, Message>, patience: Patience<'a>) -> Self {
        Self { sink, patience }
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
