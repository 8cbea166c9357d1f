//! `dsh delete`.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::ensure;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::args::{self, Global};
use super::backend::{Access, Backend, id_and_title, whole_id_needed};
use super::terminal::{Terminal, can_ask, confirm, note};
use crate::ops::{Delete, Filter, Info};

const SHOWN_BEFORE_ASKING: usize = 20;
const AT_ONCE: usize = 64;

type Sessions = BTreeMap<String, Info>;

pub async fn run(global: &Global, args: args::Delete, out: &mut Terminal) -> anyhow::Result<()> {
    let args::Delete { ids, yes, dry_run, descendants, filters } = args;
    let filter = filters.resolve()?;
    let has_filter = filter != Filter::default();
    ensure!(ids.is_empty() == has_filter, "give either ids or a filter, such as --before 30d");
    let backend = Backend::open(global, if dry_run { Access::Read } else { Access::Write }).await?;
    // All are found first, so that a mistyped id deletes nothing.
    let mut sessions = Sessions::new();
    for id in &ids {
        let session = backend.find(id).await?;
        if session.session_id != *id && !dry_run && (yes || !can_ask()) {
            return Err(whole_id_needed(id, &session));
        }
        sessions.insert(session.session_id.clone(), session);
    }
    if has_filter {
        add_matching(&backend, &filter, &mut sessions).await?;
    }
    let mut parents =
        if descendants { Vec::from_iter(sessions.keys().cloned()) } else { Vec::new() };
    while let Some(parent) = parents.pop() {
        let children = Filter { parent_session_id: Some(parent), ..Filter::default() };
        parents.extend(add_matching(&backend, &children, &mut sessions).await?);
    }
    if sessions.is_empty() {
        note("No session matches.");
    } else if dry_run {
        for (id, session) in &sessions {
            let text = format_args!("would delete {}", id_and_title(session));
            out.result(&json!({"sessionId": id, "deleted": false}), text)?;
        }
    } else {
        let count = sessions.len();
        ensure!(
            yes || !has_filter || can_ask(),
            "{count} sessions would go; give --yes to delete them, or --dry-run to list them"
        );
        if !yes && std::io::stdin().is_terminal() {
            ask(&sessions).await?;
        }
        delete(&backend, &sessions, out).await?;
    }
    Ok(())
}

/// Gives the ids of those that are new.
async fn add_matching(
    backend: &Backend,
    filter: &Filter,
    sessions: &mut Sessions,
) -> anyhow::Result<Vec<String>> {
    let mut added = Vec::new();
    let add = |page: Vec<Info>| {
        for session in page {
            let id = session.session_id.clone();
            added.extend(sessions.insert(id.clone(), session).is_none().then_some(id));
        }
        Ok(())
    };
    backend.list(filter, None, add).await?;
    Ok(added)
}

async fn ask(sessions: &Sessions) -> anyhow::Result<()> {
    sessions.values().take(SHOWN_BEFORE_ASKING).for_each(|session| note(id_and_title(session)));
    let question = match sessions.len() {
        1 => "Delete for good?".to_owned(),
        count => format!("Delete {count} sessions for good?"),
    };
    ensure!(confirm(question).await?, "nothing was deleted");
    Ok(())
}

async fn delete(backend: &Backend, sessions: &Sessions, out: &mut Terminal) -> anyhow::Result<()> {
    let delete = |id: &String| backend.call(Delete { session_id: id.clone(), descendants: None });
    let outcomes: Vec<_> =
        stream::iter(sessions.keys().map(delete)).buffered(AT_ONCE).collect().await;
    for (id, _) in sessions.keys().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
        out.result(&json!({"sessionId": id, "deleted": true}), format_args!("deleted {id}"))?;
    }
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}
