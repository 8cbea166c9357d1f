//! Writing a session of any size so that it appears in one step, or not at all.

use super::blobs::Blob;
use super::catalog::Digest;
use super::publication::{Held, Publication};
use super::segments::NewSegment;
use super::{Commit, Result, Session, SessionInfo, Store};
use crate::backend::{StoredSession, StrandId};
use crate::codec::{Effort, Encoder};
use crate::log::{Header, Row};
use crate::view::{Labels, Tallier, Tally};
use crate::{ContentId, limits};

/// How much is held in memory before it is written ahead of the final commit.
const HELD_BYTES: usize = 4 << 20;

/// A stored session whose first `events` events the new one has too.
pub(crate) struct Base<'a> {
    pub session: &'a Session<'a>,
    pub events: u64,
}

/// A strand that no session reads yet. If it is dropped, or the process dies, it is removed.
pub(crate) struct Staging<'s> {
    store: &'s Store,
    /// If the backend could not give one, that is reported at the first write.
    strand: Result<StrandId>,
    encoder: Encoder,
    /// What the rows say of the session: `info`, and then `digest` on top of it.
    info: SessionInfo,
    digest: Digest,
    seed_length: Option<u64>,
    /// `None` once a row has gone past it. The tally is then made later, from the stored rows.
    tallier: Option<Tallier>,
    held: Held,
    /// The latest write ahead, if there has been one.
    written: Option<Commit<()>>,
    dry_run: bool,
}

impl<'s> Staging<'s> {
    /// With `dry_run`, rows are checked and nothing is written.
    pub fn new(store: &'s Store, header: &Header, dry_run: bool) -> Self {
        Self {
            store,
            strand: store.backend.new_number(),
            encoder: Encoder::default(),
            info: StoredSession::new(header, 0).info,
            seed_length: header.seed_length,
            tallier: (!dry_run).then(|| Tallier::new(Tally::default(), header.seed_length)),
            digest: Digest::default(),
            held: Held::default(),
            written: None,
            dry_run,
        }
    }

    /// Takes note of a row that the base already holds.
    pub fn skip(&mut self, row: &Row<'_>) {
        self.digest.push(row);
        if let Some(length) =
            self.seed_length.filter(|length| (row.seq + 1..=row.end()).contains(length))
        {
            self.digest.end_inheritance(length);
        }
        // A digest holds a title at its full length, and an info row only the start of it.
        if row.line.len() > limits::LIGHT_LINE_BYTES {
            std::mem::take(&mut self.digest).apply_to(&mut self.info);
        }
    }

    pub fn push(&mut self, row: &Row<'_>) -> Result<()> {
        self.skip(row);
        self.encoder.push(row)?;
        self.tallier
            .take_if(|it| it.next_seq() != row.seq || row.line.len() > limits::LIGHT_LINE_BYTES);
        self.tallier.iter_mut().for_each(|tallier| tallier.push(row));
        if self.encoder.is_full() {
            self.end_segment()?;
        }
        Ok(())
    }

    /// Adds an attachment that an earlier row names.
    pub fn attach(&mut self, content: &[u8]) -> Result<ContentId> {
        self.end_segment()?;
        let blob = Blob::attachment(content)?;
        let id = blob.id;
        self.held.bytes += blob.compressed.len();
        self.held.attachments.push(blob);
        self.write_ahead().map(|()| id)
    }

    fn end_segment(&mut self) -> Result<()> {
        let encoder = std::mem::take(&mut self.encoder);
        if encoder.is_empty() || self.dry_run {
            return Ok(());
        }
        let segment = NewSegment::from(encoder.finish(Effort::Quick)?);
        self.held.bytes += segment.bytes.len();
        self.held.segments.push(segment);
        self.write_ahead()
    }

    fn write_ahead(&mut self) -> Result<()> {
        if self.held.bytes < HELD_BYTES {
            return Ok(());
        }
        let (held, strand) = (std::mem::take(&mut self.held), self.strand.clone()?);
        if self.dry_run {
            return Ok(());
        }
        self.wait_for_writes()?;
        let is_oversized = held.bytes > 2 * HELD_BYTES;
        let has_begun = self.written.is_some();
        self.written = Some(self.store.backend.submit(Box::new(move |txn| {
            if has_begun {
                txn.check_still_staged(strand)?;
            }
            txn.set_staged(strand, true)?;
            held.write(txn, strand)
        })));
        // Otherwise every import could leave a huge line or attachment in the backend's queue.
        if is_oversized { self.wait_for_writes() } else { Ok(()) }
    }

    fn wait_for_writes(&mut self) -> Result<()> {
        self.written
            .as_mut()
            .map_or(Ok(()), |last| std::mem::replace(last, Commit::ready(Ok(()))).wait())
    }

    /// For a log that adds no events to `session`: stores its attachments, and any `extras`.
    pub fn supplement(
        mut self,
        session: &Session<'_>,
        Extras { settings, labels, .. }: Extras,
    ) -> Result<Commit<()>> {
        self.wait_for_writes()?;
        let (held, strand) = (std::mem::take(&mut self.held), self.strand.clone()?);
        if self.dry_run || (held.attachments.is_empty() && settings.is_none() && labels.is_none()) {
            return Ok(Commit::ready(Ok(())));
        }
        let seen = session.stored.clone();
        let settings = settings.map(|settings| Blob::new(settings.as_bytes()));
        Ok(self.store.backend.submit(Box::new(move |txn| {
            if settings.is_some() || labels.is_some() {
                let mut stored = txn.check_unchanged(&seen)?;
                let previous = stored.info.clone();
                settings.iter().try_for_each(|settings| txn.set_settings(&mut stored, settings))?;
                stored.info.labels = labels.clone().unwrap_or(stored.info.labels);
                txn.put_session(&stored, Some(&previous))?;
            }
            held.write(txn, strand)
        })))
    }

    /// Makes the rows a session: a new one, or the base itself extended if it has the same id.
    /// Either way, its settings are now those of `extras`. It keeps its labels unless there are new ones.
    pub fn publish(
        mut self,
        header: &Header,
        base: Option<Base<'_>>,
        Extras { settings, labels, title }: Extras,
    ) -> Result<Commit<()>> {
        self.end_segment()?;
        self.wait_for_writes()?;
        if self.dry_run {
            return Ok(Commit::ready(Ok(())));
        }
        let mut stored = StoredSession::new(header, self.strand.clone()?);
        self.digest.apply_to(&mut self.info);
        // The header may have been given another id or parent meanwhile.
        let SessionInfo { id, parent, arrived_at, .. } = stored.info;
        stored.info = SessionInfo { id, parent, arrived_at, ..std::mem::take(&mut self.info) };
        if let Some(title) = title.filter(|title| Some(title) != stored.info.title.as_ref()) {
            (stored.info.title, stored.info.has_unlogged_title) = (Some(title), true);
        }
        stored.was_imported = true;
        let mut extends = None;
        if let Some(Base { session, events }) = base {
            stored.base = session.base_at(events)?;
            extends = (session.info().id == header.id).then(|| session.stored.clone());
        }
        // A log that is followed as it grows must not become a chain of tiny strands.
        let only_appends =
            |seen: &StoredSession| stored.base.is_some_and(|base| base.end == seen.info.events);
        let tally = self.tallier.take().filter(|it| it.next_seq() == stored.info.events);
        let was_written_ahead = self.written.take().is_some();
        let publication = Publication {
            was_written_ahead,
            is_in_place: !was_written_ahead && extends.as_ref().is_some_and(only_appends),
            held: std::mem::take(&mut self.held),
            settings: settings.map(|settings| Blob::new(settings.as_bytes())),
            tally: tally.map(|tallier| tallier.finish().0.to_bytes()),
            backlog: self.store.backlog.clone(),
            stored,
            extends,
            labels,
        };
        Ok(self.store.backend.submit(Box::new(move |txn| publication.write(txn))))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        if self.written.is_some()
            && let Ok(strand) = self.strand
        {
            drop(self.store.backend.submit_removal(Box::new(move |txn| txn.drop_staged(strand))));
        }
    }
}

/// What comes with a log that is not in it.
#[derive(Default)]
pub(crate) struct Extras {
    pub settings: Option<String>,
    pub labels: Option<Labels>,
    /// It stands over those in the log.
    pub title: Option<String>,
}
