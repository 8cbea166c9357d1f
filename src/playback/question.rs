//! A request, as lists of lines to compare. Each request repeats the one before, so a list is known
//! by its fingerprint, and is made from a shorter one.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::exchange::{Asked, Entry, chained, is_context};

/// The fingerprint of a list of lines. The empty one's is 0.
type List = u128;

/// The last line of each list, and the list before it.
#[derive(Default)]
pub(super) struct Lines(HashMap<List, (List, String)>);

impl Lines {
    fn push(&mut self, list: &mut List, line: String) {
        let before = std::mem::replace(list, chained(*list, &line));
        self.0.entry(*list).or_insert((before, line));
    }

    fn of(&self, lists: [List; 2]) -> Vec<&str> {
        let backwards =
            |list| std::iter::successors(self.0.get(&list), |(before, _)| self.0.get(before));
        let mut lines =
            Vec::from_iter(lists.into_iter().rev().flat_map(backwards).map(|it| &it.1[..]));
        lines.reverse();
        lines
    }
}

/// Without the ids and the folders, which a program makes anew for each run.
fn steady(text: &str) -> Cow<'_, str> {
    const ID: &str = "[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|[a-z]{3}_[0-9A-Za-z]{24,}";
    const FOLDERS: &str = r#"(?<before>^|[ \t\n"'`(=])(/[-._0-9A-Za-z]+){2,}/"#;
    static UNSTEADY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!("{FOLDERS}|{ID}")).expect("it is valid"));
    UNSTEADY.replace_all(text, "${before}…")
}

#[derive(Clone, Copy, Default)]
struct Said {
    /// Without what differs from run to run.
    gist: List,
    /// The tools' output, and the prompts that `gist` has changed.
    details: List,
}

impl Said {
    fn add(&mut self, entry: &Entry, lines: &mut Lines) {
        let mut gist = entry.gist();
        match entry {
            Entry::Result { text, .. } => {
                lines.push(&mut self.details, format!("tool output: {text}"))
            }
            Entry::User(_) => {
                if let Cow::Owned(steady) = steady(&gist) {
                    lines.push(&mut self.details, std::mem::replace(&mut gist, steady));
                }
            }
            _ => {}
        }
        lines.push(&mut self.gist, gist);
    }
}

/// A request's entries, up to some point.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    without_context: Said,
    /// Where there is no prompt, the context is all that was asked.
    with_context: Said,
    has_prompt: bool,
    context: u128,
}

impl History {
    pub fn with(mut self, entries: &[Entry], lines: &mut Lines) -> Self {
        for entry in entries {
            match entry {
                Entry::User(text) if is_context(text) => self.context = chained(self.context, text),
                _ => {
                    self.has_prompt |= matches!(entry, Entry::User(_));
                    self.without_context.add(entry, lines);
                }
            }
            if !self.has_prompt {
                self.with_context.add(entry, lines);
            }
        }
        self
    }
}

pub(super) struct Question {
    /// A recording matches if it has the same: the model, and the gist of the history.
    pub gist: [List; 2],
    /// The tools and the system prompt, and the details of the history.
    pub details: [List; 2],
    pub has_tools: bool,
    /// Of all that is left, which only decides between recordings that both match.
    pub rest: u128,
}

impl Question {
    /// The entries of `asked` are not read, since `history` stands for them.
    pub fn of(asked: &Asked, history: History, lines: &mut Lines) -> Self {
        let said = if history.has_prompt { history.without_context } else { history.with_context };
        let (mut model, mut setup) = (0, 0);
        lines.push(&mut model, format!("model: {}", asked.model));
        if said.gist == 0 {
            lines.push(&mut model, format!("request: {}", asked.rest));
        }
        // The tools come first, as they change less often than a system prompt with a date in it.
        asked.tools.iter().for_each(|tool| lines.push(&mut setup, format!("tool: {tool}")));
        lines.push(&mut setup, format!("system prompt: {}", asked.system));
        for message in &asked.later_system {
            lines.push(&mut setup, format!("system message: {message}"));
        }
        Self {
            gist: [model, said.gist],
            details: [setup, said.details],
            has_tools: !asked.tools.is_empty(),
            rest: chained(history.context, &asked.rest),
        }
    }

    /// The gist and then the details, each ended by an empty line.
    pub fn spelled<'a>(&self, lines: &'a Lines) -> Vec<&'a str> {
        [lines.of(self.gist), vec![""], lines.of(self.details), vec![""]].concat()
    }
}
