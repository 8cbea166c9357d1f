//! Reads recordings from anything that can be imported.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use dsh_storage::Store;
use dsh_storage::codec::Streams;
use dsh_storage::interchange::{ImportOptions, Importer, discover};
use dsh_storage::log::{Event, Part};
use dsh_storage::model::Record;
use dsh_storage::view::{Entry, State};

use super::{Original, Question, Recording, Recordings};
use crate::exchange::{Asked, SentRequests};
use crate::wire::Protocol;

#[derive(Default)]
struct Loader {
    all: Vec<Recording>,
    lines: HashSet<Arc<str>>,
    models: Vec<String>,
}

/// Where the reading of one session stands.
#[derive(Default)]
struct Log {
    state: State,
    requests: SentRequests,
    /// The proxied request that has yet to get its attempt, with its time.
    sent: Option<(Asked, i64)>,
    /// Its protocol and whether it was streamed, until its response has come.
    form: Option<(Protocol, bool)>,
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
        let mut by_key = HashMap::<_, Vec<_>>::new();
        loader
            .all
            .into_iter()
            .for_each(|it| by_key.entry(it.question.key()).or_default().push(Arc::new(it)));
        Ok(Self { by_key, models: loader.models, choosing: Default::default() })
    }
}

fn asked_by(state: &State) -> Asked {
    let setup = state.request_header.as_ref().map(|it| it.header.clone()).unwrap_or_default();
    let mut asked =
        Asked::of_messages(&setup.config.model, state.surface().iter().map(|(_, it)| it));
    asked.system = state.system_prompt();
    asked.add_tools(&setup.tools.into());
    asked
}

impl Loader {
    fn read(&mut self, session_id: &str, log: &mut Log, entry: Entry) {
        log.requests.follow(&entry);
        match &entry.event {
            Event::RequestSent(sent) => {
                let protocol = Protocol::ALL.into_iter().find(|it| it.name() == sent.protocol);
                log.sent = log.requests.latest_body().map(|body| (Asked::read(&body), entry.time));
                log.form = protocol.zip(log.sent.as_ref().map(|(asked, _)| asked.is_streamed));
            }
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                let first_time = || attempt.stream.first().and_then(Record::first_time);
                let is_own_answer = attempt.message.is_some() && !attempt.stream.is_empty();
                let own = || {
                    is_own_answer
                        .then(|| (asked_by(&log.state), first_time().unwrap_or(entry.time)))
                };
                if let Some((asked, asked_at)) = log.sent.take().or_else(own) {
                    let (question, session_id) = (self.question(&asked), session_id.to_owned());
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
                if let (Some(recording), Some((protocol, is_streamed))) =
                    (answered, log.form.take())
                {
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
                    recording.original =
                        Some(Original { protocol, is_streamed, response, messages });
                }
            }
            _ => {}
        }
        log.state.apply(entry);
    }

    fn question(&mut self, asked: &Asked) -> Question {
        if !self.models.contains(&asked.model) {
            self.models.push(asked.model.clone());
        }
        Question::of(asked, |line| {
            self.lines.get(&line[..]).cloned().unwrap_or_else(|| {
                let line = Arc::<str>::from(line);
                self.lines.insert(line.clone());
                line
            })
        })
    }
}
