//! The commands that are one method each.

use std::io::IsTerminal;

use anyhow::ensure;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::Global;
use super::backend::{Access, Backend, id_and_title, whole_id_needed};
use super::terminal::{Terminal, can_ask, confirm, excerpt, note, size};
use crate::limits;
use crate::ops::{Compact, Compacted, Delete, Fork, Info, List, Rename};

pub async fn list(global: &Global, limit: Option<usize>, out: &mut Terminal) -> anyhow::Result<()> {
    let (backend, zone) = (Backend::open(global, Access::Read).await?, TimeZone::system());
    let (mut cursor, mut left) = (None, limit.unwrap_or(usize::MAX));
    while left > 0 {
        let is_first = cursor.is_none();
        let page = backend
            .call(List { cursor, limit: Some(left.min(limits::LIST_ITEMS)), ..List::default() })
            .await?;
        if is_first && page.items.is_empty() && !out.json {
            note(
                "There are no sessions yet. Start one with `dsh chat`, or bring some in with `dsh import`.",
            );
        }
        let width = page
            .items
            .iter()
            .map(|session| session.session_id.chars().count().min(48))
            .max()
            .unwrap_or(0);
        for session in &page.items {
            out.result(session, std::fmt::from_fn(|f| f.write_str(&row(session, width, &zone))))?;
        }
        left -= page.items.len();
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    Ok(())
}

fn row(session: &Info, width: usize, zone: &TimeZone) -> String {
    let updated = Timestamp::from_millisecond(session.updated_at)
        .unwrap_or_default()
        .to_zoned_datetime(zone.clone());
    let state = match session {
        Info { damaged: true, .. } => "[damaged] ",
        Info { running: true, .. } => "[running] ",
        _ => "",
    };
    let title = excerpt(session.title.as_deref().unwrap_or("(untitled)"), 70);
    format!(
        "{:width$}  {}  {state}{title}",
        session.session_id.replace('\n', " "),
        updated.strftime("%Y-%m-%d %H:%M")
    )
}

pub async fn fork(
    global: &Global,
    id: &str,
    at_seq: Option<u64>,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Write).await?;
    let fork =
        backend.call(Fork { session_id: backend.find(id).await?.session_id, at_seq }).await?;
    Ok(out.result(&fork, &fork.session_id)?)
}

pub async fn rename(global: &Global, id: &str, title: String) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Write).await?;
    let session_id = backend.find_to_change(id, "Rename").await?.session_id;
    backend.call(Rename { session_id, title }).await.map(drop)
}

pub async fn delete(
    global: &Global,
    ids: &[String],
    yes: bool,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Write).await?;
    // All are found first, so that a mistyped id deletes nothing.
    let mut sessions = std::collections::BTreeMap::new();
    for id in ids {
        let session = backend.find(id).await?;
        if session.session_id != *id && (yes || !can_ask()) {
            return Err(whole_id_needed(id, &session));
        }
        sessions.insert(session.session_id.clone(), session);
    }
    if !yes && std::io::stdin().is_terminal() {
        for session in sessions.values() {
            note(id_and_title(session));
        }
        ensure!(confirm("Delete for good?".to_owned()).await?, "nothing was deleted");
    }
    let deletions = sessions.keys().map(|id| backend.call(Delete { session_id: id.clone() }));
    let outcomes: Vec<_> = futures_util::StreamExt::collect(futures_util::StreamExt::buffered(
        futures_util::stream::iter(deletions),
        64,
    ))
    .await;
    for (id, _) in sessions.keys().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
        out.result(&json!({"sessionId": id, "deleted": true}), format_args!("deleted {id}"))?;
    }
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}

pub async fn compact(global: &Global, archive: bool, out: &mut Terminal) -> anyhow::Result<()> {
    let Compacted(report) =
        Backend::open(global, Access::Write).await?.call(Compact { archive }).await?;
    if let Some(path) = &report.damaged_file {
        note(format_args!(
            "Damaged pages were left out, and the old file is kept as {}. `dsh verify` names any \
             session that was hurt.",
            path.display()
        ));
    }
    Ok(out.result(
        &report,
        format_args!(
            "compacted from {} to {}",
            size(report.bytes_before),
            size(report.bytes_after)
        ),
    )?)
}
