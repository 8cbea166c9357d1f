//! A future that waits beside a stream of tokens is polled for each token, though it is seldom due.
//! Polling a timer or a cancellation takes locks, which at a real pace are not in the cache.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};

use futures_util::stream::{FuturesUnordered, StreamFuture};
use futures_util::{Stream, StreamExt};

struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

/// Knows whether what was last polled through it has been woken since.
#[derive(Default)]
struct Alarm(Option<Arc<Bell>>);

impl Alarm {
    fn poll<T>(
        &mut self,
        context: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let is_silent = |bell: &Arc<Bell>| {
            !bell.has_rung.load(Ordering::Acquire) && bell.task.will_wake(context.waker())
        };
        if self.0.as_ref().is_some_and(is_silent) {
            return Poll::Pending;
        }
        let bell = Arc::new(Bell { has_rung: false.into(), task: context.waker().clone() });
        let polled = poll(&mut Context::from_waker(&bell.clone().into()));
        self.0 = polled.is_pending().then_some(bell);
        polled
    }
}

/// Polls `future` only when that has itself been woken.
pub(crate) async fn dormant<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut alarm) = (pin!(future), Alarm::default());
    poll_fn(|context| alarm.poll(context, |context| future.as_mut().poll(context))).await
}

/// Streams merged into one. The last to have spoken is polled directly, and the rest are dormant.
pub(crate) struct Merged<S> {
    last: Option<S>,
    rest: FuturesUnordered<StreamFuture<S>>,
    alarm: Alarm,
}

impl<S: Stream + Unpin> Merged<S> {
    pub fn new(streams: impl IntoIterator<Item = S>) -> Self {
        let rest = streams.into_iter().map(StreamExt::into_future).collect();
        Self { last: None, rest, alarm: Alarm::default() }
    }

    pub fn push(&mut self, stream: S) {
        self.rest.push(stream.into_future());
        self.alarm = Alarm::default();
    }
}

impl<S: Stream + Unpin> Stream for Merged<S> {
    type Item = S::Item;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = &mut *self;
        // These come first, so that a stream that is always ready cannot shut them out.
        while !this.rest.is_empty()
            && let Poll::Ready(woken) = this.alarm.poll(context, |it| this.rest.poll_next_unpin(it))
        {
            if let Some((Some(item), stream)) = woken {
                this.last.replace(stream).into_iter().for_each(|earlier| this.push(earlier));
                return Poll::Ready(Some(item));
            }
        }
        if let Some(last) = &mut this.last
            && let Some(item) = ready!(last.poll_next_unpin(context))
        {
            return Poll::Ready(Some(item));
        }
        this.last = None;
        if this.rest.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::{FutureExt, stream};

    use super::*;

    #[tokio::test]
    async fn a_future_is_polled_only_for_its_own_wake_ups() {
        let (polls, (sender, mut receiver)) = (Cell::new(0), tokio::sync::oneshot::channel());
        let counted = poll_fn(|context| {
            polls.set(polls.get() + 1);
            receiver.poll_unpin(context)
        });
        let busy = async {
            for _ in 0..100 {
                tokio::task::yield_now().await;
            }
            sender.send(7).unwrap();
        };
        assert_eq!(tokio::join!(dormant(counted), busy).0, Ok(7));
        assert_eq!(polls.get(), 2);
    }

    #[tokio::test]
    async fn merged_streams_take_turns_and_end_together() {
        let late = stream::once(tokio::task::yield_now()).map(|()| 'c').boxed();
        let mut merged = Merged::new([stream::repeat('a').take(3).boxed(), late]);
        assert_eq!(merged.next().await, Some('a'));
        merged.push(stream::repeat('b').take(3).boxed());
        assert_eq!(merged.collect::<String>().await, "bababc");
    }
}
