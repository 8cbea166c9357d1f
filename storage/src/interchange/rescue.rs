//! A damaged store's file as a bundle, for an import to salvage. Lost events show in it as gaps.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::attachments::{self, Named};
use super::{ledger, settings};
use crate::StoreError;
use crate::backend::FoundSession;
use crate::log::{Header, Row};
use crate::store::{Extras, Rescue};

/// Writes every session that is left in the file. `report` is told of each thing that is lost.
pub fn rescue_store(
    path: &Path,
    out: impl Write,
    mut report: impl FnMut(String),
) -> Result<(), StoreError> {
    let (rescue, mut out) = (Rescue::open(path)?, BufWriter::with_capacity(64 << 10, out));
    let (sessions, lost) = rescue.remains.sessions();
    if sessions.is_empty() {
        return Err(StoreError::Invalid("no session was found in this file".to_owned()));
    }
    if rescue.remains.may_hold_deleted_sessions() {
        report("sessions that were deleted but not yet erased may be among these".to_owned());
    }
    for id in lost {
        report(format!("session {id:?} is lost"));
    }
    for session in &sessions {
        let mut report = |loss: String| report(format!("session {:?}: {loss}", session.id));
        write_session(&rescue, session, &mut out, &mut report)?;
    }
    out.write_all(ledger::to_lines(rescue.remains.ledger()).as_bytes())?;
    Ok(out.flush()?)
}

fn write_session(
    rescue: &Rescue,
    session: &FoundSession,
    out: &mut impl Write,
    report: &mut dyn FnMut(String),
) -> Result<(), StoreError> {
    let mut header_line = match &session.header_line {
        Some(line) => Some(line.clone()),
        None => {
            report("its header is lost, so one was made up".to_owned());
            Some(made_up_header(rescue, session)?)
        }
    };
    // A session that has lost every event must not come back as an empty one.
    let mut start =
        |out: &mut dyn Write| header_line.take().map_or(Ok(()), |line| writeln!(out, "{line}"));
    let mut named = Named::default();
    let lost = rescue.for_each_line(session, |line| {
        named.add_from(line);
        start(out)?;
        Ok(writeln!(out, "{line}")?)
    })?;
    match &lost[..] {
        [all] if all.start == 0 && session.parts.last().is_some_and(|own| own.end == all.end) => {
            report("all of its events are lost".to_owned());
            return Ok(());
        }
        _ => start(out)?,
    }
    for seqs in lost {
        report(format!("events {} to {} are lost", seqs.start, seqs.end - 1));
    }
    out.write_all(
        Extras { labels: Some(session.labels.clone()), ..Extras::default() }.to_lines().as_bytes(),
    )?;
    match session.settings.map(|id| rescue.blob(id)) {
        Some(Some(text)) => write_settings(&text, out)?,
        Some(None) => report("its settings are lost".to_owned()),
        None => {}
    }
    for id in named.0.into_keys() {
        if let Some(content) = rescue.blob(id) {
            attachments::write_line(id, &content[..], |piece| out.write_all(piece))?;
        }
    }
    Ok(())
}

/// The service passes over settings that it cannot read, and an import would refuse them.
fn write_settings(text: &[u8], out: &mut impl Write) -> io::Result<()> {
    let line = settings::to_line(&String::from_utf8_lossy(text));
    if settings::from_line(&line).is_ok() { out.write_all(line.as_bytes()) } else { Ok(()) }
}

/// Of the formats, it tells only those whose chunks are events from today's.
fn made_up_header(rescue: &Rescue, session: &FoundSession) -> Result<String, StoreError> {
    let (mut first_time, mut has_chunk_events) = (None, false);
    rescue.for_each_line(session, |line| {
        let row = Row::parse(line)?;
        first_time.get_or_insert(row.time);
        has_chunk_events |= row.class.is_stream();
        Ok(())
    })?;
    let header = Header::new(&session.id, first_time.unwrap_or(0));
    let header = if has_chunk_events { header.with_version(0)? } else { header };
    Ok(header.line().to_owned())
}
