//! Where a command's work is done: in the server that holds the data directory, or else here.
//! Either way it runs the same methods.

mod database;
mod imports;
mod migration;

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use dsh_storage::interchange::{ExportError, Item, Selection};
use dsh_storage::{Store, StoreError};

use super::Global;
use super::terminal::{can_ask, confirm, excerpt, note};
use crate::client::Client;
use crate::lane::apart;
use crate::ops::{Filter, Info, List, Method, Readable, SessionStats, ShareError};
use crate::users::Caller;
use crate::{Address, Service};

const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(20);
/// A killed process may give up the database file a moment after the directory. The store calls
/// that `Unavailable`, so that error is believed only when it has come this many times.
const UNAVAILABLE_TRIES: u32 = 10;

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
    /// To write, and to call models. Any number of processes may do so on one database.
    Serve,
}

pub enum Found {
    Store(Store),
    Server(Address),
}

/// Opens the store, or finds the server that has it. Another command that has it is waited for.
pub async fn find_store_or_server(global: &Global, access: Access) -> anyhow::Result<Found> {
    match global.database() {
        Some(url) => database::find(url, access).await,
        None => find_in(&global.data_dir()?, access).await,
    }
}

async fn find_in(dir: &Path, access: Access) -> anyhow::Result<Found> {
    let (started, mut told) = (Instant::now(), false);
    let mut tries_left = UNAVAILABLE_TRIES;
    loop {
        // On a thread of its own, so that a signal can end the wait. That loses nothing.
        let owned_dir = dir.to_owned();
        let migrated = apart(move || migration::migrate(&owned_dir)).await?;
        let opened = migrated.and_then(|()| match access {
            Access::Read => Store::open_for_reading(dir),
            Access::Write | Access::Serve => Store::open(dir),
        });
        match (opened, Address::visit(dir)) {
            (Ok(store), _) => {
                migration::mention_unused_file(dir);
                Address::forget(dir);
                return Ok(Found::Store(store));
            }
            (Err(StoreError::Locked(_)), Some(address)) if address.answers().await => {
                return Ok(Found::Server(address));
            }
            (Err(error @ StoreError::Locked(_)), _) if started.elapsed() < LOCK_PATIENCE => {
                if started.elapsed() > Duration::from_secs(1) && !std::mem::replace(&mut told, true)
                {
                    note(format_args!("waiting: {error}"));
                }
                tokio::time::sleep(LOCK_RETRY).await;
            }
            (Err(StoreError::Unavailable(_)), _) if tries_left > 1 => {
                tries_left -= 1;
                tokio::time::sleep(LOCK_RETRY).await;
            }
            (Err(error), _) => {
                return Err(error).with_context(|| format!("cannot open {}", dir.display()));
            }
        }
    }
}

pub enum Backend {
    Local(Arc<Service>),
    Remote(Client),
}

impl Backend {
    pub async fn open(global: &Global, access: Access) -> anyhow::Result<Self> {
        Ok(match find_store_or_server(global, access).await? {
            Found::Store(store) => {
                // A command that only reads ends no turn.
                if matches!(access, Access::Write) {
                    store.close_abandoned_turns();
                }
                let service = Service::without_providers(store);
                service.ops.agents.carry_turns_over();
                Self::Local(service)
            }
            Found::Server(address) => Self::Remote(Client::new(address)?),
        })
    }

    /// Each of the sessions in turn, or why it is left out. It blocks, as does the iterator.
    pub fn read_sessions(
        &self,
        selection: &Selection,
    ) -> anyhow::Result<Box<dyn Iterator<Item = Result<Item, ExportError>> + '_>> {
        Ok(match self {
            Self::Local(service) => Box::new(service.ops.read_sessions(selection)?),
            Self::Remote(client) => Box::new(client.read_sessions(selection)?),
        })
    }

    /// It blocks.
    pub fn share(
        &self,
        selection: &Selection,
        format: Readable,
        out: &mut dyn Write,
    ) -> anyhow::Result<()> {
        let service = match self {
            Self::Local(service) => service,
            Self::Remote(client) => {
                return Ok(
                    io::copy(&mut client.download(selection, format.into())?, out).map(drop)?
                );
            }
        };
        match service.ops.share(&Caller::Operator, selection, format, &mut BufWriter::new(out)) {
            // So that a closed pipe is known for what it is.
            Err(ShareError::Output(error)) => Err(error.into()),
            outcome => Ok(outcome?),
        }
    }

    pub async fn call<M: Method>(&self, method: M) -> anyhow::Result<M::Value> {
        match self {
            Self::Local(service) => Ok(service.call(method).await?),
            Self::Remote(client) => client.call(method).await,
        }
    }

    /// Gives `take` one page after another, until `limit` sessions have come.
    pub async fn list(
        &self,
        filter: &Filter,
        limit: Option<usize>,
        mut take: impl FnMut(Vec<Info>) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let (mut cursor, mut left) = (None, limit.unwrap_or(usize::MAX));
        while left > 0 {
            let list =
                List { cursor, limit: Some(left), filter: filter.clone(), ..List::default() };
            let page = self.call(list).await?;
            left = if page.next_cursor.is_some() { left - page.items.len() } else { 0 };
            cursor = page.next_cursor;
            take(page.items)?;
        }
        Ok(())
    }

    /// The session that a command is about to change. The start of an id must be confirmed, since
    /// it may be the whole id of a session that is gone. `verb` is what the command will do.
    pub async fn find_to_change(&self, given: &str, verb: &str) -> anyhow::Result<Info> {
        let session = self.find(given).await?;
        if session.session_id == given {
            return Ok(session);
        }
        if !can_ask() {
            return Err(whole_id_needed(given, &session));
        }
        note(id_and_title(&session));
        ensure!(confirm(format!("{verb} this session?")).await?, "nothing was changed");
        Ok(session)
    }

    /// The session's whole id, and `seq` or else that of its last attempt.
    pub async fn find_attempt(
        &self,
        prefix: &str,
        seq: Option<u64>,
    ) -> anyhow::Result<(String, u64)> {
        let session_id = self.find(prefix).await?.session_id;
        if let Some(seq) = seq {
            return Ok((session_id, seq));
        }
        let figures =
            self.call(SessionStats { session_id, from_seq: Some(0), before_seq: None }).await?;
        let last = figures.stats.attempts.last().context("that session has no attempt")?;
        Ok((figures.session_id, last.seq))
    }

    /// For commands that only read it: the session with this id, or the only one whose id starts with it.
    pub async fn find(&self, prefix: &str) -> anyhow::Result<Info> {
        const SHOWN: usize = 5;
        let list =
            List { id_prefix: Some(prefix.to_owned()), limit: Some(SHOWN), ..List::default() };
        let mut found = if prefix.is_empty() { Vec::new() } else { self.call(list).await?.items };
        match &found[..] {
            [] => bail!("there is no session {prefix:?}; `dsh list` shows their ids"),
            [first, others @ ..] if others.is_empty() || first.session_id == prefix => {
                Ok(found.swap_remove(0))
            }
            _ => {
                let ids: Vec<_> = found.iter().map(|session| &session.session_id[..]).collect();
                bail!("{prefix:?} is ambiguous; give more of the id. It starts {}", ids.join(", "))
            }
        }
    }
}

/// The refusal of the start of an id, when nobody can be asked to confirm it.
pub fn whole_id_needed(given: &str, matched: &Info) -> anyhow::Error {
    anyhow::anyhow!(
        "there is no session {given:?}; if you meant {:?}, give that whole id",
        matched.session_id
    )
}

/// A session as it is shown before a question about it.
pub fn id_and_title(session: &Info) -> String {
    let title = excerpt(session.title.as_deref().unwrap_or("(untitled)"), 70);
    format!("{}  {title}", session.session_id)
}
