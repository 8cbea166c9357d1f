//! The summary of each session. Listing reads nothing else.

use std::ops::Bound;

use redb::{ReadableTable, ReadableTableMetadata};
use serde::{Deserialize, Serialize};

use super::tables::{
    ACTIVE, Bytes, CHILDREN, LogId, RECENT, SESSIONS, Tables, frame, id_text, unframe,
};
use super::{Result, Store, StoreError};
use crate::codec::Streams;
use crate::log::{Header, Row};
use crate::view::{Body, Reader};
use crate::{ContentId, limits};

/// What a listing shows of a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionInfo {
    pub id: String,
    /// The log format that it arrived in, and leaves in.
    pub version: u8,
    pub parent: Option<String>,
    pub title: Option<String>,
    pub created_at: i64,
    /// The time of its last event.
    pub updated_at: i64,
    /// The number of events, which is also the next seq.
    pub events: u64,
    /// Its summary cannot be read, so only the id is known.
    #[serde(skip)]
    pub damaged: bool,
}

/// One page of sessions.
pub struct Listing {
    pub sessions: Vec<SessionInfo>,
    pub next_cursor: Option<String>,
}

/// A session reads `log` from where the previous part ended, up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub log: LogId,
    pub end: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SessionRecord {
    pub info: SessionInfo,
    pub header_line: String,
    /// Parts of other logs, which hold the first events.
    pub inherited: Vec<Part>,
    /// The log that takes new events.
    pub log: LogId,
    pub settings: Option<ContentId>,
}

/// What some rows change in a summary.
#[derive(Clone, Debug, Default)]
pub(super) struct Digest {
    title: Option<String>,
    /// Stands in until the log names a title.
    first_prompt: Option<String>,
    end: Option<(u64, i64)>,
}

impl Digest {
    pub fn push(&mut self, row: &Row<'_>) {
        self.end = Some((row.end(), row.time));
        let untitled = self.title.is_none() && self.first_prompt.is_none();
        if row.kind == "session/title" || (untitled && row.kind == "user/message") {
            Reader::new(Streams::Omit).push(row, |entry| match entry.body {
                Body::Title(title) => self.title = Some(title),
                Body::Message { message, .. } if message.is_prompt() => {
                    self.first_prompt = message.title()
                }
                _ => {}
            });
        }
    }

    pub fn apply_to(&self, info: &mut SessionInfo) {
        let title = self.title.as_ref().or(info.title.as_ref()).or(self.first_prompt.as_ref());
        info.title = title.map(|title| title.chars().take(limits::TITLE_CHARS).collect());
        if let Some(end) = self.end {
            (info.events, info.updated_at) = end;
        }
    }
}

impl SessionRecord {
    pub fn new(header: &Header, log: LogId) -> Self {
        let info = SessionInfo {
            id: header.id.clone(),
            version: header.version,
            parent: header.parent.clone(),
            created_at: header.created_at,
            updated_at: header.created_at,
            ..SessionInfo::default()
        };
        Self {
            info,
            header_line: header.line().to_owned(),
            inherited: Vec::new(),
            log,
            settings: None,
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.inherited.iter().copied().chain([Part { log: self.log, end: self.info.events }])
    }

    /// The parts that hold the events before `end`.
    pub fn parts_before(&self, end: u64) -> Vec<Part> {
        let mut start = 0;
        let clipped = self.parts().map(|part| Part { end: part.end.min(end), ..part });
        clipped.filter(|part| std::mem::replace(&mut start, part.end) < part.end).collect()
    }

    pub fn load(sessions: &impl ReadableTable<Bytes, Bytes>, id: &str) -> Result<Self> {
        let stored =
            sessions.get(id.as_bytes())?.ok_or_else(|| StoreError::NotFound(id.to_owned()))?;
        unframe(id.as_bytes(), stored.value())
            .and_then(|body| postcard::from_bytes(body).map_err(StoreError::damaged))
            .map_err(|error| error.at(id, None))
    }
}

impl Tables<'_> {
    /// Saves a record. `previous` is the summary that it replaces.
    pub fn save_session(
        &mut self,
        record: &SessionRecord,
        previous: Option<&SessionInfo>,
    ) -> Result<()> {
        let id = record.info.id.as_bytes();
        let body = postcard::to_stdvec(record).map_err(StoreError::damaged)?;
        self.sessions.insert(id, &*frame(id, &body))?;
        if let Some(previous) = previous {
            self.recent.remove((previous.updated_at, id))?;
        }
        self.recent.insert((record.info.updated_at, id), ())?;
        Ok(())
    }

    /// Refuses a new session whose id is taken, or whose inherited events have been deleted.
    pub fn check_new_session(&self, record: &SessionRecord) -> Result<()> {
        if self.sessions.get(record.info.id.as_bytes())?.is_some() {
            return Err(StoreError::Exists(record.info.id.clone()));
        }
        for part in &record.inherited {
            if self.needed_of(part.log)? < Some(part.end) {
                let cause = "the session that this one starts from has just been deleted";
                return Err(StoreError::Conflict(cause.to_owned()));
            }
        }
        Ok(())
    }

    /// Saves a record, and its claim on each of its logs.
    pub fn install_session(
        &mut self,
        record: &SessionRecord,
        previous: Option<&SessionInfo>,
    ) -> Result<()> {
        let id = record.info.id.as_bytes();
        for part in &record.inherited {
            self.readers.insert((part.log, id), part.end)?;
        }
        self.readers.insert((record.log, id), u64::MAX)?;
        if let Some(parent) = &record.info.parent {
            self.children.insert((parent.as_bytes(), id), ())?;
        }
        self.save_session(record, previous)
    }
}

fn foreign_cursor() -> StoreError {
    StoreError::Invalid("that cursor is not from this listing".to_owned())
}

fn summary(records: &impl ReadableTable<Bytes, Bytes>, id: String) -> Result<SessionInfo> {
    match SessionRecord::load(records, &id) {
        Ok(record) => Ok(record.info),
        Err(error @ StoreError::Unavailable(_)) => Err(error),
        Err(_) => Ok(SessionInfo { id, damaged: true, ..SessionInfo::default() }),
    }
}

impl Store {
    /// Up to `limit` sessions, most recently updated first, starting after the page that gave `cursor`.
    pub fn list(&self, cursor: Option<&str>, limit: usize) -> Result<Listing> {
        self.list_where(cursor, limit, |_| true)
    }

    /// The same, of the sessions that are `wanted`. It reads as many summaries as that takes.
    pub fn list_where(
        &self,
        cursor: Option<&str>,
        limit: usize,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        let before = match cursor {
            None => Bound::Unbounded,
            Some(cursor) => cursor
                .split_once(':')
                .and_then(|(time, id)| {
                    Some(Bound::Excluded((time.parse::<i64>().ok()?, id.as_bytes())))
                })
                .ok_or_else(foreign_cursor)?,
        };
        self.engine.read(|txn| {
            let (recent, records) = (txn.open_table(RECENT)?, txn.open_table(SESSIONS)?);
            let mut entries = recent.range((Bound::Unbounded, before))?.rev();
            let mut sessions = Vec::new();
            while sessions.len() < limit
                && let Some(entry) = entries.next()
            {
                let (key, _) = entry?;
                let info = summary(&records, id_text(key.value().1))?;
                sessions.extend(
                    wanted(&info).then(|| SessionInfo { updated_at: key.value().0, ..info }),
                );
            }
            let last = sessions.last().filter(|_| entries.next().is_some());
            Ok(Listing {
                next_cursor: last.map(|last| format!("{}:{}", last.updated_at, last.id)),
                sessions,
            })
        })
    }

    pub fn session_count(&self) -> Result<u64> {
        self.engine.read(|txn| Ok(txn.open_table(SESSIONS)?.len()?))
    }

    /// Up to `limit` ids that start with `prefix`, in order.
    pub fn ids_starting_with(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        self.engine.read(|txn| {
            let mut ids = Vec::new();
            for entry in txn.open_table(SESSIONS)?.range(prefix.as_bytes()..)?.take(limit) {
                let id = id_text(entry?.0.value());
                if !id.starts_with(prefix) {
                    break;
                }
                ids.push(id);
            }
            Ok(ids)
        })
    }

    /// As [`Self::list_where`], of the sessions whose id starts with `prefix`, in order of id.
    pub fn list_starting_with(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        const CURSOR_MARK: &str = "id:";
        let start = match cursor.map(|cursor| cursor.strip_prefix(CURSOR_MARK)) {
            None => Bound::Included(prefix.as_bytes()),
            Some(Some(last)) if last.starts_with(prefix) => Bound::Excluded(last.as_bytes()),
            Some(_) => return Err(foreign_cursor()),
        };
        self.engine.read(|txn| {
            let (records, mut sessions) = (txn.open_table(SESSIONS)?, Vec::<SessionInfo>::new());
            for entry in records.range((start, Bound::Unbounded))? {
                let id = id_text(entry?.0.value());
                if !id.starts_with(prefix) {
                    break;
                }
                if sessions.len() == limit {
                    let next_cursor =
                        sessions.last().map(|last| format!("{CURSOR_MARK}{}", last.id));
                    return Ok(Listing { sessions, next_cursor });
                }
                let info = summary(&records, id)?;
                if wanted(&info) {
                    sessions.push(info);
                }
            }
            Ok(Listing { sessions, next_cursor: None })
        })
    }

    /// The forks and subagents of a session.
    pub fn children(&self, parent: &str) -> Result<Vec<String>> {
        self.engine.read(|txn| {
            let mut ids = Vec::new();
            for entry in txn.open_table(CHILDREN)?.range((parent.as_bytes(), &[][..])..)? {
                let (key, _) = entry?;
                if key.value().0 != parent.as_bytes() {
                    break;
                }
                ids.push(id_text(key.value().1));
            }
            Ok(ids)
        })
    }

    /// The sessions last appended to with [`super::Append::active`] set.
    pub fn active_sessions(&self) -> Result<Vec<String>> {
        self.engine.read(|txn| {
            txn.open_table(ACTIVE)?.iter()?.map(|entry| Ok(id_text(entry?.0.value()))).collect()
        })
    }
}
