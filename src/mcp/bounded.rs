//! Keeps a server that sends requests, and reads none of our answers, from piling those up in memory.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use rmcp::model::JsonRpcMessage;
use rmcp::service::{RoleClient, RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;

use super::messages::Mender;

/// The server's further requests are passed over.
const MOST_UNANSWERED: isize = 64;

pub(super) struct Bounded<T> {
    transport: T,
    /// Told of every message that is sent.
    mender: Mender,
    unanswered: Arc<AtomicIsize>,
}

impl<T> Bounded<T> {
    pub fn new(transport: T, mender: Mender) -> Self {
        Self { transport, mender, unanswered: Arc::default() }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Bounded<T> {
    type Error = T::Error;

    /// Errors quote this, and the default is the whole name of the type.
    fn name() -> Cow<'static, str> {
        "MCP".into()
    }

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleClient>,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        let is_answer = matches!(message, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_));
        let (request_id, mender) = (self.mender.note_sent(&message), self.mender.clone());
        let (sending, unanswered) = (self.transport.send(message), self.unanswered.clone());
        async move {
            let outcome = sending.await;
            if let (Some(id), Err(_)) = (request_id, &outcome) {
                mender.forget(&id);
            }
            if is_answer {
                unanswered.fetch_sub(1, Ordering::Relaxed);
            }
            outcome
        }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        loop {
            let message = self.transport.receive().await?;
            if !matches!(message, JsonRpcMessage::Request(_)) {
                return Some(message);
            }
            if self.unanswered.load(Ordering::Relaxed) < MOST_UNANSWERED {
                self.unanswered.fetch_add(1, Ordering::Relaxed);
                return Some(message);
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.transport.close()
    }
}
