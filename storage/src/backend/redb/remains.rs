//! What is left in a damaged file, of either format. The file is only read.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use redb::backends::FileBackend;
use redb::{ReadableDatabase, StorageBackend, TableDefinition};

use super::disk::{PAGE_BYTES, builder};
use super::format1::{self, OldSession};
use super::frame::FRAME_HEAD;
use super::keys::{Fields, Key, Kind, TableId};
use super::leaves::FoundRows;
use super::names;
use super::overlay::Overlay;
use super::panics::{drop_as_if_panicking, guarded};
use super::salvage::visit_readable;
use super::tables::decode;
use crate::ContentId;
use crate::backend::session_row::SessionRow;
use crate::backend::{PackId, Part, Result, Strand, StrandId};
use crate::view::{Labels, LedgerRow};

/// Whether a file is a store's, by its first bytes or, as those may be lost, by its name.
pub(crate) fn is_store_file(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = |magic: &mut [u8]| File::open(path).and_then(|mut file| file.read_exact(magic));
    path.is_file()
        && (path.extension().is_some_and(|extension| extension == "redb")
            || (read(&mut magic).is_ok() && magic == *b"redb"))
}

pub(crate) struct FoundSession {
    pub id: String,
    /// `None` if its row is lost. Its last part then ends at `u64::MAX`.
    pub header_line: Option<String>,
    pub parts: Vec<Part>,
    pub settings: Option<ContentId>,
    pub labels: Labels,
}

pub(crate) struct Remains {
    file: File,
    rows: FoundRows,
    /// The pieces of values, if the file has format 1.
    old_pieces: Option<FoundRows>,
    /// Whether redb could say which sessions were live. If not, free pages may have given others.
    is_listing_whole: bool,
}

impl Remains {
    pub fn search(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let mut rows = FoundRows::search(&file, None)?;
        let is_old_session =
            |key: &[u8]| !rows.decoded(&file, key, |row| old_session(key, row)).is_empty();
        let old_pieces = if rows.keys(&[]).any(is_old_session) {
            let mut pieces = FoundRows::search(&file, Some(format1::PIECE_KEY_BYTES))?;
            // Format 1 gave a deleted strand's number out again, so an old version may be another's.
            mark_live(path, format1::SEGMENTS, &mut pieces, |key| !format1::is_blob_piece(key));
            Some(pieces)
        } else {
            mark_live(path, TableId::Data.definition(), &mut rows, |_| false);
            None
        };
        let is_session =
            |key: &[u8]| old_pieces.is_some() || key.first() == Some(&(Kind::Session as u8));
        let is_listing_whole = mark_live(path, format1::SESSIONS, &mut rows, is_session);
        Ok(Self { file, rows, old_pieces, is_listing_whole })
    }

    pub fn has_format_1(&self) -> bool {
        self.old_pieces.is_some()
    }

    /// Format 2 notes each deletion until it is erased, but that note can be lost too.
    pub fn may_hold_deleted_sessions(&self) -> bool {
        !self.is_listing_whole
    }

    /// The newest version of each, in the order in which they were made, and the ids of those that
    /// are known to be lost.
    pub fn sessions(&self) -> (Vec<FoundSession>, Vec<String>) {
        let mut sessions =
            if self.has_format_1() { self.old_sessions() } else { self.new_sessions() };
        sessions.sort_by_key(|session| session.parts.last().map(|own| own.strand));
        let found: BTreeSet<_> = sessions.iter().map(|session| &session.id).collect();
        let (prefix, skipped) =
            if self.has_format_1() { (Vec::new(), 0) } else { (Kind::Session.key().0, 1) };
        let listed = self.rows.keys(&prefix).filter(|_| self.is_listing_whole);
        let ids = listed.map(|key| String::from_utf8_lossy(&key[skipped..]).into_owned());
        let lost = ids.filter(|id| !found.contains(id)).collect();
        (sessions, lost)
    }

    pub fn ledger(&self) -> Vec<LedgerRow> {
        let rows = self.all(Kind::Ledger).filter(|_| !self.has_format_1());
        rows.map(|(_, row)| row).collect()
    }

    fn old_sessions(&self) -> Vec<FoundSession> {
        let newest = |key| {
            let sessions =
                self.rows.decoded(&self.file, key, |row| old_session(key, row)).into_iter();
            let newest =
                sessions.max_by_key(|it| it.parts.last().map(|own| (own.strand, own.end)))?;
            let OldSession { info, header_line, parts, settings } = newest;
            Some(FoundSession {
                id: info.id,
                header_line: Some(header_line),
                parts,
                settings,
                labels: info.labels,
            })
        };
        self.rows.keys(&[]).filter_map(newest).collect()
    }

    fn new_sessions(&self) -> Vec<FoundSession> {
        let deleted: BTreeSet<Option<StrandId>> =
            self.all(Kind::Deletion).map(|(_, strand)| strand).collect();
        let strands = self.all::<Strand>(Kind::Strand);
        let strands: Vec<_> =
            strands.filter_map(|(mut key, it)| Some((key.number().ok()?, it))).collect();
        let bases: HashMap<_, _> = strands.iter().map(|(id, strand)| (*id, strand.base)).collect();
        let parts = |own: Part, base: Option<Part>| {
            let earlier = |part: &Part| bases.get(&part.strand).copied().flatten();
            let mut parts: Vec<_> =
                std::iter::successors(base, earlier).take(bases.len() + 1).collect();
            parts.reverse();
            parts.push(own);
            parts
        };

        let mut rows: Vec<_> = self
            .all::<SessionRow>(Kind::Session)
            .map(|(key, row)| row.into_session(key.last()))
            .collect();
        let mut accounted_for: BTreeSet<_> = rows.iter().map(|stored| stored.strand).collect();
        rows.retain(|stored| !deleted.contains(&Some(stored.first_strand)));
        rows.sort_by_key(|stored| (stored.strand, stored.info.events));
        let mut sessions = HashMap::new();
        for stored in rows {
            let parts = parts(Part { strand: stored.strand, end: stored.info.events }, stored.base);
            let (id, header_line) = (stored.info.id, Some(stored.header_line));
            sessions.insert(
                id.clone(),
                FoundSession {
                    id,
                    header_line,
                    parts,
                    settings: stored.settings,
                    labels: stored.info.labels,
                },
            );
        }
        // A strand still names a session whose row is lost. Strands were given ascending numbers.
        accounted_for.extend(deleted.into_iter().flatten());
        for (strand, Strand { base, session }) in strands.iter().rev() {
            let is_listed = |id: &str| {
                !self.is_listing_whole || self.rows.0.contains_key(&names::session(id).0)
            };
            if let Some(id) =
                session.clone().filter(|id| is_listed(id) && !accounted_for.contains(strand))
            {
                let parts = parts(Part { strand: *strand, end: u64::MAX }, *base);
                let found = FoundSession {
                    id: id.clone(),
                    header_line: None,
                    parts,
                    settings: None,
                    labels: Labels::default(),
                };
                sessions.entry(id).or_insert(found);
            }
        }
        sessions.into_values().collect()
    }

    /// The live version of each row of a kind, or else every sound one.
    fn all<T: serde::de::DeserializeOwned>(
        &self,
        kind: Kind,
    ) -> impl Iterator<Item = (Fields<'_>, T)> {
        let keys = self.rows.0.range(vec![kind as u8]..vec![kind as u8 + 1]).map(|(key, _)| key);
        keys.flat_map(|key| {
            self.rows
                .decoded(&self.file, key, |row| Some((Fields::of(key), decode(key, row).ok()?)))
        })
    }

    /// The seqs at which loose segments of a strand may start.
    pub fn segment_starts(&self, strand: StrandId) -> BTreeSet<u64> {
        let start = |key| {
            let mut fields = Fields::of(key);
            fields.number().and_then(|_strand| fields.number()).ok()
        };
        match &self.old_pieces {
            Some(pieces) => {
                pieces.keys(&strand.to_le_bytes()).map(format1::second_of_name).collect()
            }
            None => self.rows.keys(&names::segments(strand).0).filter_map(start).collect(),
        }
    }

    pub fn segments(&self, strand: StrandId, first_seq: u64) -> Vec<Vec<u8>> {
        self.values(names::segments(strand).number(first_seq), (strand, first_seq))
    }

    pub fn blob(&self, id: ContentId) -> Option<Vec<u8>> {
        self.values(names::blob(id), format1::blob_name(id)).pop()
    }

    pub fn pack_ids(&self) -> BTreeSet<PackId> {
        let keys = self.rows.keys(&[Kind::Pack as u8]).filter(|_| !self.has_format_1());
        keys.filter_map(|key| Fields::of(key).number().ok()).collect()
    }

    pub fn pack(&self, id: PackId) -> Option<Vec<u8>> {
        self.new_values(names::pack(id)).pop()
    }

    fn values(&self, name: Key, old_name: (u64, u64)) -> Vec<Vec<u8>> {
        let Some(pieces) = &self.old_pieces else { return self.new_values(name) };
        let key_of = |number| format1::piece_key(old_name, number);
        pieces.values(&self.file, &format1::checked_name(old_name), 0, key_of)
    }

    fn new_values(&self, name: Key) -> Vec<Vec<u8>> {
        self.rows
            .values(&self.file, &name.0, FRAME_HEAD, |number| name.clone().number(number.into()).0)
    }
}

fn old_session(key: &[u8], row: &[u8]) -> Option<OldSession> {
    OldSession::decode(key, row).ok().filter(|session| session.info.id.as_bytes() == key)
}

/// Marks the versions that redb can still reach in `table`. Returns whether it could read all of
/// that, and so has also dropped the rows that are gone from it, if they are `to_drop`.
fn mark_live<K: redb::Key + 'static>(
    path: &Path,
    table: TableDefinition<K, &'static [u8]>,
    found: &mut FoundRows,
    to_drop: impl Fn(&[u8]) -> bool,
) -> bool {
    let mut live = HashMap::new();
    let is_whole = guarded(|| {
        let overlay = Overlay::new(FileBackend::new(File::open(path)?))?;
        // redb refuses a file that ends within a page.
        let whole_pages = overlay.len().map_err(std::io::Error::from)?.next_multiple_of(PAGE_BYTES);
        overlay.set_len(whole_pages).map_err(std::io::Error::from)?;
        let database = builder().create_with_backend(overlay)?;
        let is_whole = visit_readable(&database.begin_read()?, table, &mut |key, value| {
            live.insert(K::as_bytes(&key).as_ref().to_vec(), crc32fast::hash(value));
            Ok(())
        });
        drop_as_if_panicking(database);
        is_whole
    }) == Ok(true);
    found.0.retain(|key, versions| match live.get(key) {
        Some(checksum) => {
            versions.iter_mut().for_each(|version| version.is_live = version.checksum == *checksum);
            true
        }
        None => !is_whole || !to_drop(key),
    });
    is_whole
}
