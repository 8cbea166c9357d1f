//! A session that has been read to its end, and set aside. Exports write only these, so neither a
//! delete nor damage can leave half of a session in the output.

use std::io::{self, BufRead, Write};
use std::ops::Range;

use super::attachments::{self, Kind, Named};
use super::left_out::{self, LeftOut};
use super::spool::Spool;
use super::{ExportError, extras, heavy, ledger, settings};
use crate::codec::Streams;
use crate::log::{Envelope, Header};
use crate::store::Extras;
use crate::{ContentId, Store};

pub struct Parcel {
    pub(super) header: Header,
    /// The lines of the log, header first, and then the bytes of each attachment.
    pub(super) spool: Spool,
    pub(super) log: Range<u64>,
    /// Lines about the session that are not events, and so cannot be in upstream's file.
    pub(super) extras: String,
    pub(super) attachments: Vec<Attachment>,
}

pub(super) struct Attachment {
    pub id: ContentId,
    pub kind: Kind,
    pub bytes: Range<u64>,
}

/// What an export gets for each session that it was asked for.
pub enum Item {
    Whole(Box<Parcel>),
    LeftOut(LeftOut),
    /// The lines of the usage ledger, which end the export of a whole store.
    Ledger(String),
}

impl Parcel {
    pub fn read(store: &Store, id: &str) -> Result<Self, ExportError> {
        let session = store.session(id)?;
        let (mut parcel, mut named) = (Self::new(session.header()?)?, Named::default());
        let labels = Some(session.info().labels.clone());
        let title = session.info().title.clone().filter(|_| session.info().has_unlogged_title);
        parcel.extras =
            Extras { settings: settings::unlogged(&session)?, labels, title }.to_lines();
        let (mut cursor, mut seq) = (session.cursor(Streams::Include), 0);
        while seq < session.info().events {
            let line = cursor.line(seq)?;
            named.add_from(line.text);
            parcel.add_line(line.text)?;
            seq = line.seqs.end;
        }
        let mut lacks_any = false;
        for (id, kind) in named.0 {
            let _turn = heavy::permit();
            match store.attachment(id)? {
                Some(content) => parcel.attach(id, kind, &content)?,
                None => lacks_any = true,
            }
        }
        if lacks_any {
            // It was never imported, unless one of these fails.
            session.check_exists()?;
            store.check_no_attachment_is_mislaid()?;
        }
        Ok(parcel)
    }

    pub fn id(&self) -> &str {
        &self.header.id
    }

    fn new(header: Header) -> io::Result<Self> {
        let mut spool = Spool::default();
        writeln!(spool, "{}", header.line())?;
        let log = 0..spool.len();
        Ok(Self { header, spool, log, extras: String::new(), attachments: Vec::new() })
    }

    fn add_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.spool, "{line}")?;
        self.log.end = self.spool.len();
        Ok(())
    }

    fn attach(&mut self, id: ContentId, kind: Kind, content: &[u8]) -> io::Result<()> {
        let bytes = self.spool.append(content)?;
        self.attachments.push(Attachment { id, kind, bytes });
        Ok(())
    }
}

/// Takes a server's JSONL export apart again, so that a client can write it in any format.
pub struct ExportedBundle<R> {
    input: R,
    /// The line that is to be dealt with next. It is empty at the end of the input.
    line: String,
}

impl<R: BufRead> ExportedBundle<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let mut bundle = Self { input, line: String::new() };
        bundle.advance()?;
        Ok(bundle)
    }

    fn advance(&mut self) -> io::Result<()> {
        self.line.clear();
        if self.input.read_line(&mut self.line)? > 0 && self.line.pop() != Some('\n') {
            return Err(io::Error::other("the export ends in the middle of a line"));
        }
        Ok(())
    }

    fn read_item(&mut self) -> io::Result<Item> {
        if Envelope::parse(&self.line).map_err(io::Error::other)?.is_bare(left_out::LINE_TYPE) {
            let left_out = LeftOut::from_line(&self.line).map_err(io::Error::other)?;
            self.advance()?;
            return Ok(Item::LeftOut(left_out));
        }
        if Envelope::parse(&self.line).map_err(io::Error::other)?.is_bare(ledger::LINE_TYPE) {
            let mut lines = format!("{}\n", std::mem::take(&mut self.line));
            self.input.read_to_string(&mut lines)?;
            return Ok(Item::Ledger(lines));
        }
        let mut parcel = Parcel::new(Header::parse(&self.line).map_err(io::Error::other)?)?;
        let mut named = Named::default();
        loop {
            self.advance()?;
            if self.line.is_empty() {
                break;
            }
            let envelope = Envelope::parse(&self.line).map_err(io::Error::other)?;
            if ["session", left_out::LINE_TYPE, ledger::LINE_TYPE]
                .iter()
                .any(|it| envelope.is_bare(it))
            {
                break;
            } else if extras::is_extra(&envelope) {
                parcel.extras.extend([&self.line, "\n"]);
            } else if envelope.is_bare(attachments::LINE_TYPE) {
                let (id, content) = attachments::from_line(&self.line).map_err(io::Error::other)?;
                if let Some(kind) = named.0.remove(&id) {
                    parcel.attach(id, kind, &content)?;
                }
            } else {
                named.add_from(&self.line);
                parcel.add_line(&self.line)?;
            }
        }
        Ok(Item::Whole(Box::new(parcel)))
    }
}

impl<R: BufRead> Iterator for ExportedBundle<R> {
    type Item = Result<Item, ExportError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.line.is_empty() {
            return None;
        }
        let item = self.read_item();
        if item.is_err() {
            self.line.clear();
        }
        Some(item.map_err(Into::into))
    }
}
