//! Real streams come in bursts, and sending one on as a whole costs little more than sending a delta.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::task::Poll;

use futures_util::{Stream, StreamExt};

/// Waits for an item, and gives `take` all that are ready with it, or `None` at the end. No timer holds any back.
pub(crate) async fn read_burst<S: Stream + Unpin>(
    stream: &mut S,
    mut take: impl FnMut(Option<S::Item>) -> ControlFlow<()>,
) {
    let mut may_have_more = None;
    poll_fn(|context| {
        while let Poll::Ready(next) = stream.poll_next_unpin(context) {
            let has_ended = next.is_none();
            if take(next).is_break() || has_ended {
                return Poll::Ready(());
            }
            may_have_more = Some(true);
        }
        // A connection's task hands over one piece of its buffer at a time, so it gets one turn to
        // show that it has more.
        match may_have_more.as_mut().map(std::mem::take) {
            Some(false) => return Poll::Ready(()),
            Some(true) => context.waker().wake_by_ref(),
            None => {}
        }
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn a_burst_takes_in_what_another_task_has_ready_and_waits_for_no_more() {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        tokio::spawn(async move {
            for piece in 0..3 {
                sender.send(piece).await.unwrap();
            }
            std::future::pending::<()>().await
        });
        let burst = tokio::spawn(async move {
            let (mut pieces, mut burst) =
                (stream::poll_fn(|it| receiver.poll_recv(it)), Vec::new());
            let take = |piece| {
                burst.extend(piece);
                ControlFlow::Continue(())
            };
            read_burst(&mut pieces, take).await;
            burst
        });
        assert_eq!(burst.await.unwrap(), [0, 1, 2]);
    }
}
