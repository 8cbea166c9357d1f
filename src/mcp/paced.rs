//! Keeps an MCP server that floods us to a small share of one core. Reading pauses after each spell
//! of work, so the server's own writes block, and no message is lost.

use std::borrow::Cow;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::ready;
use std::time::Duration;

use rmcp::service::{RoleClient, RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::time::{Instant, Sleep, sleep};

const SPELL_OF_WORK: Duration = Duration::from_millis(5);
const REST_PER_WORK: u32 = 9;
/// Stands for the work on each message that other tasks do, which cannot be timed from here.
const WORK_PER_MESSAGE: Duration = Duration::from_micros(20);

pub(super) struct Paced<T> {
    transport: T,
    /// Since the last rest.
    worked: Duration,
    rest: Option<Pin<Box<Sleep>>>,
}

impl<T> Paced<T> {
    pub fn new(transport: T) -> Self {
        Self { transport, worked: Duration::ZERO, rest: None }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Paced<T> {
    type Error = T::Error;

    /// Errors quote this, and the default is the whole name of the type.
    fn name() -> Cow<'static, str> {
        "MCP".into()
    }

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleClient>,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        self.transport.send(message)
    }

    /// Polls are timed, and not only messages counted, since the transport skips junk by itself.
    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        let Self { transport, worked, rest } = self;
        let mut receiving = pin!(transport.receive());
        let message = poll_fn(|context| {
            if *worked >= SPELL_OF_WORK {
                *rest = Some(Box::pin(sleep(std::mem::take(worked) * REST_PER_WORK)));
            }
            if let Some(resting) = rest {
                ready!(resting.as_mut().poll(context));
                *rest = None;
            }
            let started = Instant::now();
            let polled = receiving.as_mut().poll(context);
            *worked += started.elapsed();
            polled
        });
        let message = message.await;
        *worked += WORK_PER_MESSAGE;
        message
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.transport.close()
    }
}
