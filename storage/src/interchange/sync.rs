//! Which stored session a log is synced into. A log that has parted from its session goes on in a
//! copy, whose id follows from the log and its place, so that the next sync finds the same one.

use std::path::Path;

use super::home::generation;
use crate::codec::Streams;
use crate::log::{Event, EventType, Header, Row};
use crate::view::Reader;
use crate::{ContentId, Session, Store, StoreError, limits};

/// The ids that a log may be stored under: first its own, and then one for each time that it parts.
pub(super) struct Copies {
    own_id: String,
    created_at: i64,
    place: String,
    /// That of the one in use.
    number: u64,
}

impl Copies {
    /// `None` if the last that the log was stored under has been deleted.
    pub fn find(store: &Store, header: &Header, source: &str) -> Result<Option<Self>, StoreError> {
        // A newer generation has another name in the same folder.
        let path = Path::new(source);
        let place = path.parent().filter(|_| generation(path).is_some()).unwrap_or(path);
        let (own_id, place) = (header.id.clone(), place.display().to_string());
        let mut copies = Self { own_id, created_at: header.created_at, place, number: 0 };
        let is_stored = |id: &str| match store.session(id) {
            Err(StoreError::NotFound(_)) => Ok(false),
            found => found.map(|session| session.info().created_at == header.created_at),
        };
        let was_deleted = |id: &str| store.was_deleted(id, header.created_at);
        let is_known = |id: &str| Ok::<_, StoreError>(is_stored(id)? || was_deleted(id)?);
        while is_known(&copies.id_of(copies.number + 1))? {
            copies.number += 1;
        }
        let id = copies.id();
        Ok((is_stored(&id)? || !was_deleted(&id)?).then_some(copies))
    }

    fn id_of(&self, number: u64) -> String {
        if number == 0 {
            return self.own_id.clone();
        }
        let seed = format!("{number} {} {} {}", self.created_at, self.own_id, self.place);
        let start = &self.own_id[..self.own_id.floor_char_boundary(limits::SESSION_ID_BYTES - 9)];
        format!("{start}-{:08x}", ContentId::of(seed.as_bytes()).fingerprint() as u32)
    }

    pub fn id(&self) -> String {
        self.id_of(self.number)
    }

    pub fn next_id(&mut self) -> String {
        self.number += 1;
        self.id()
    }
}

pub(super) fn title_in(row: &Row<'_>) -> Option<String> {
    let event = row.is(EventType::Title).then(|| Reader::new(Streams::Omit).event(row))?;
    if let Event::Title(named) = event { Some(named.title) } else { None }
}

/// Where a stored session ends, if the titles at its end are left out. Only those can have been added
/// here without continuing it.
pub(super) struct EndBeforeTitles {
    pub events: u64,
    pub time: i64,
}

impl EndBeforeTitles {
    pub fn of(session: &Session<'_>) -> Result<Self, StoreError> {
        let (mut cursor, mut events) = (session.cursor(Streams::Omit), session.info().events);
        while events > 0 {
            let row = cursor.row(events - 1)?;
            if !row.is(EventType::Title) {
                return Ok(Self { events, time: row.time });
            }
            events = row.seq;
        }
        Ok(Self { events, time: i64::MIN })
    }
}
