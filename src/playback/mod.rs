//! Answers requests from recorded sessions. They are matched by content, in any order.

mod load;
mod miss;
mod reply;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use dsh_storage::log::{Attempt, ResponseReceived};
use dsh_storage::model::Message;
use parking_lot::Mutex;
use regex::Regex;

pub(crate) use reply::refusal;

use crate::exchange::{Asked, Entry, chained, is_context};
use crate::wire::Protocol;

/// A request, as lines to compare.
struct Question {
    /// The model and the history, without what differs from run to run.
    gist: Vec<Arc<str>>,
    /// The system prompt, the tools, their output, and the prompts that `gist` has changed.
    details: Vec<Arc<str>>,
    has_tools: bool,
    /// Of all that is left, which only decides between recordings that both match.
    rest: u128,
}

/// Without the ids and the folders, which a program makes anew for each run.
fn steady(text: &str) -> Cow<'_, str> {
    const ID: &str = "[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|[a-z]{3}_[0-9A-Za-z]{24,}";
    const FOLDERS: &str = r#"(?<before>^|[ \t\n"'`(=])(/[-._0-9A-Za-z]+){2,}/"#;
    static UNSTEADY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!("{FOLDERS}|{ID}")).expect("it is valid"));
    UNSTEADY.replace_all(text, "${before}…")
}

impl Question {
    /// Requests repeat their history, so `line` may share the lines.
    fn of(asked: &Asked, mut line: impl FnMut(String) -> Arc<str>) -> Self {
        let mut gist = vec![line(format!("model: {}", asked.model))];
        let mut details = vec![line(format!("system prompt: {}", asked.system))];
        details.extend(asked.tools.iter().map(|tool| line(format!("tool: {tool}"))));
        details.extend(asked.later_system.iter().map(|it| line(format!("system message: {it}"))));
        if asked.entries.is_empty() {
            gist.push(line(format!("request: {}", asked.rest)));
        }
        let has_prompt =
            asked.entries.iter().any(|it| matches!(it, Entry::User(text) if !is_context(text)));
        let mut rest = chained(0, &asked.rest);
        for entry in &asked.entries {
            if has_prompt
                && let Entry::User(text) = entry
                && is_context(text)
            {
                rest = chained(rest, text);
                continue;
            }
            let mut said = entry.gist();
            match entry {
                Entry::Result { text, .. } => details.push(line(format!("tool output: {text}"))),
                Entry::User(_) => {
                    if let Cow::Owned(steady) = steady(&said) {
                        details.push(line(std::mem::replace(&mut said, steady)));
                    }
                }
                _ => {}
            }
            gist.push(line(said));
        }
        Self { gist, details, has_tools: !asked.tools.is_empty(), rest }
    }

    fn key(&self) -> u128 {
        self.gist.iter().fold(0, |key, line| chained(key, line))
    }
}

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
    response: ResponseReceived,
    /// What the response quotes.
    messages: HashMap<u64, Arc<Message>>,
}

pub struct Recordings {
    /// Each list is in the order of recording.
    by_key: HashMap<u128, Vec<Arc<Recording>>>,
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
        let question = Question::of(asked, Arc::from);
        let is_same = |it: &Recording| it.question.details == question.details;
        let candidates = self.by_key.get(&question.key()).into_iter().flatten().enumerate();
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
        let (_, best) =
            best.ok_or_else(|| miss::explain(&question, self.by_key.values().flatten()))?;
        best.is_used.store(true, Ordering::Relaxed);
        Ok(best.clone())
    }
}
