//! Answers requests from recorded sessions. They are matched by content, in any order.

mod load;
mod miss;
mod question;
mod reply;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsh_storage::log::{Attempt, ResponseReceived};
use dsh_storage::model::Message;
use parking_lot::Mutex;

pub(crate) use reply::refusal;

use self::question::{History, Lines, Question};
use crate::exchange::Asked;
use crate::wire::Protocol;

/// One attempt, and what it answered.
pub struct Recording {
    question: Question,
    session_id: String,
    seq: u64,
    asked_at: i64,
    pub attempt: Attempt,
    /// `None` unless it came through the proxy.
    original: Option<Original>,
    is_used: AtomicBool,
}

struct Original {
    protocol: Protocol,
    is_streamed: bool,
    has_several_answers: bool,
    response: ResponseReceived,
    /// What the response quotes.
    messages: HashMap<u64, Arc<Message>>,
}

pub struct Recordings {
    /// Each list is in the order of recording.
    by_gist: HashMap<[u128; 2], Vec<Arc<Recording>>>,
    lines: Lines,
    pub models: Vec<String>,
    choosing: Mutex<()>,
}

impl std::fmt::Debug for Recordings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recordings").finish_non_exhaustive()
    }
}

impl Recordings {
    /// A request that was made several times gets its answers in their order, and then the last again.
    /// The error explains a miss.
    pub fn answer(&self, asked: &Asked, is_strict: bool) -> Result<Arc<Recording>, String> {
        let mut lines = Lines::default();
        let history = History::default().with(&asked.entries, &mut lines);
        let question = Question::of(asked, history, &mut lines);
        let is_same = |it: &Recording| it.question.details == question.details;
        let candidates = self.by_gist.get(&question.gist).into_iter().flatten().enumerate();
        let candidates = candidates.filter(|(_, it)| is_same(it) || !is_strict);
        let _one_at_a_time = self.choosing.lock();
        let best = candidates.max_by_key(|(order, it)| {
            let (is_fresh, order) = (!it.is_used.load(Ordering::Relaxed), order.cast_signed());
            (
                it.question.has_tools == question.has_tools,
                is_same(it),
                it.question.rest == question.rest,
                is_fresh,
                if is_fresh { -order } else { order },
            )
        });
        let (_, best) = best.ok_or_else(|| miss::explain(&question.spelled(&lines), self))?;
        best.is_used.store(true, Ordering::Relaxed);
        Ok(best.clone())
    }
}
