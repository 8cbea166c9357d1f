//! Reads recordings from anything that can be imported.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use dsh_storage::Store;
use dsh_storage::codec::Streams;
use dsh_storage::interchange::{ImportOptions, Importer, discover};
use dsh_storage::log::{Event, Part};
use dsh_storage::model::{Message, Record};
use dsh_storage::view::{Entry, State};

use super::question::{History, Lines, Question};
use super::{Original, Recording, Recordings};
use crate::exchange::{self, Asked, SentRequests};
use crate::wire::Protocol;

#[derive(Default)]
struct Loader {
    all: Vec<Recording>,
    lines: Lines,
    models: Vec<String>,
}

/// Where the reading of one session stands.
#[derive(Default)]
struct Log {
    state: State,
    requests: SentRequests,
    /// The proxied request that has yet to get its attempt, with its time.
    sent: Option<(Asked, i64)>,
    /// What it says of its response, until that has come.
    awaited: Option<Original>,
    proxied: LastHistory<exchange::Entry>,
    own: LastHistory<Arc<Message>>,
}

/// Each item of the last request, with the history up to it. The next request mostly starts with them.
struct LastHistory<Item>(Vec<(Item, History)>);

impl<Item> Default for LastHistory<Item> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Item> LastHistory<Item> {
    fn replace(
        &mut self,
        items: impl IntoIterator<Item = Item>,
        is_same: fn(&Item, &Item) -> bool,
        mut extended: impl FnMut(History, &Item) -> History,
    ) -> History {
        let mut history = History::default();
        for (position, item) in items.into_iter().enumerate() {
            if !self.0.get(position).is_some_and(|(known, _)| is_same(known, &item)) {
                self.0.truncate(position);
                let longer = extended(history, &item);
                self.0.push((item, longer));
            }
            history = self.0[position].1;
        }
        history
    }
}

impl Recordings {
    /// It blocks.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let name = path.display().to_string();
        let (dir, (sources, mut outcomes)) = (tempfile::tempdir()?, discover(&[path.to_owned()]));
        let store = Store::open(dir.path())?;
        let mut importer = Importer::new(&store, ImportOptions::default(), |it| outcomes.push(it));
        for source in sources {
            let input = source.open().with_context(|| format!("cannot read {name}"))?;
            importer.import(&name, input, source.home.as_deref());
        }
        importer.finish();
        if let Some(error) = outcomes.into_iter().find_map(|outcome| outcome.error) {
            anyhow::bail!("cannot read {name}: {error}");
        }
        let mut loader = Loader::default();
        for id in store.ids_starting_with("", usize::MAX)? {
            let (session, mut log) = (store.session(&id)?, Log::default());
            session.entries(0..session.info().events, Streams::Include, |entry| {
                loader.read(&id, &mut log, entry)
            })?;
        }
        ensure!(!loader.all.is_empty(), "{name} holds no answer of a model");
        loader.all.sort_by_key(|it| (it.asked_at, it.seq));
        // A fork repeats what it inherits.
        loader
            .all
            .dedup_by(|a, b| (a.asked_at, a.seq) == (b.asked_at, b.seq) && a.attempt == b.attempt);
        let mut by_gist = HashMap::<_, Vec<_>>::new();
        for recording in loader.all {
            by_gist.entry(recording.question.gist).or_default().push(Arc::new(recording));
        }
        Ok(Self {
            by_gist,
            lines: loader.lines,
            models: loader.models,
            choosing: Default::default(),
        })
    }
}

impl Loader {
    fn read(&mut self, session_id: &str, log: &mut Log, entry: Entry) {
        log.requests.follow(&entry);
        match &entry.event {
            Event::RequestSent(sent) => {
                let protocol = Protocol::ALL.into_iter().find(|it| it.name() == sent.protocol);
                log.sent = log.requests.latest_body().map(|body| (Asked::read(&body), entry.time));
                log.awaited =
                    protocol.zip(log.sent.as_ref()).map(|(protocol, (asked, _))| Original {
                        protocol,
                        is_streamed: asked.is_streamed,
                        has_several_answers: asked.has_several_answers,
                        response: Default::default(),
                        messages: HashMap::new(),
                    });
            }
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                let first_time = || attempt.stream.first().and_then(Record::first_time);
                let is_own_answer = attempt.message.is_some() && !attempt.stream.is_empty();
                let asked = match log.sent.take() {
                    Some((asked, time)) => Some((self.proxied_question(log, asked), time)),
                    None => is_own_answer
                        .then(|| (self.own_question(log), first_time().unwrap_or(entry.time))),
                };
                if let Some((question, asked_at)) = asked {
                    let session_id = session_id.to_owned();
                    let (seq, attempt) = (entry.seq, attempt.clone());
                    self.all.push(Recording {
                        question,
                        session_id,
                        seq,
                        asked_at,
                        attempt,
                        original: None,
                        is_used: false.into(),
                    });
                }
            }
            Event::ResponseReceived(response) => {
                let answered = self.all.last_mut().filter(|it| it.seq + 1 == entry.seq);
                if let (Some(recording), Some(awaited)) = (answered, log.awaited.take()) {
                    let quoted =
                        response.events.iter().flat_map(|(stencil, _)| stencil).filter_map(
                            |part| match part {
                                Part::Quote(seq, _) => {
                                    Some((*seq, log.requests.messages.get(seq)?.clone()))
                                }
                                _ => None,
                            },
                        );
                    let (messages, response) = (quoted.collect(), response.clone());
                    recording.original = Some(Original { response, messages, ..awaited });
                }
            }
            _ => {}
        }
        log.state.apply(entry);
    }

    fn proxied_question(&mut self, log: &mut Log, mut asked: Asked) -> Question {
        let history =
            log.proxied.replace(asked.entries.drain(..), PartialEq::eq, |history, entry| {
                history.with(std::slice::from_ref(entry), &mut self.lines)
            });
        self.question(&asked, history)
    }

    fn own_question(&mut self, Log { state, own, .. }: &mut Log) -> Question {
        let messages = state.surface().iter().map(|(_, message)| message.clone());
        let history = own.replace(messages, Arc::ptr_eq, |history, message| {
            history.with(&exchange::Entry::of_message(message), &mut self.lines)
        });
        let setup = state.request_header.as_ref().map(|it| it.header.clone()).unwrap_or_default();
        let mut asked =
            Asked { model: setup.config.model, system: state.system_prompt(), ..Asked::default() };
        asked.add_tools(&setup.tools.into());
        self.question(&asked, history)
    }

    fn question(&mut self, asked: &Asked, history: History) -> Question {
        if !self.models.contains(&asked.model) {
            self.models.push(asked.model.clone());
        }
        Question::of(asked, history, &mut self.lines)
    }
}
