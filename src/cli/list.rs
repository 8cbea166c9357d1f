//! `dsh list`.

use std::collections::HashMap;
use std::io;

use dsh_storage::log::SessionKind;
use serde::Serialize;

use super::args::{Global, List};
use super::backend::{Access, Backend};
use super::terminal::{Terminal, excerpt, local_time, note};
use crate::ops::{Filter, Info};

/// A chain of forks can be thousands long.
const DEEPEST_INDENT: usize = 12;

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    session: &'a Info,
    /// In a tree.
    #[serde(skip_serializing_if = "Option::is_none")]
    depth: Option<usize>,
}

pub async fn run(global: &Global, args: List, out: &mut Terminal) -> anyhow::Result<()> {
    let (filter, backend) = (args.filters.resolve()?, Backend::open(global, Access::Read).await?);
    let (mut count, mut held) = (0, Vec::new());
    let take = |page: Vec<Info>| {
        count += page.len();
        if args.tree {
            held.extend(page);
            return Ok(());
        }
        print(&Vec::from_iter(page.iter().map(|session| Row { session, depth: None })), out)
    };
    backend.list(&filter, args.limit, take).await?;
    print(&as_tree(&held), out)?;
    match count {
        0 if out.json || args.limit == Some(0) => {}
        0 if filter != Filter::default() => note("No session matches."),
        0 => note(
            "There are no sessions yet. Start one with `dsh chat`, or bring some in with `dsh import`.",
        ),
        _ => {}
    }
    Ok(())
}

/// Each session under its parent, if that is among them. The family that was updated last comes first.
fn as_tree(sessions: &[Info]) -> Vec<Row<'_>> {
    let places: HashMap<_, _> = sessions.iter().map(|it| &it.session_id).zip(0..).collect();
    let parent_of = |at: usize| {
        let (child, parent): (_, usize) =
            (&sessions[at], *places.get(sessions[at].parent_session_id.as_ref()?)?);
        // Otherwise the parent's id has passed to another's session.
        (child.user.is_none() || child.user == sessions[parent].user).then_some(parent)
    };
    let (mut roots, mut children) = (Vec::new(), vec![Vec::new(); sessions.len()]);
    let mut reached_from = vec![None; sessions.len()];
    for start in 0..sessions.len() {
        let mut next = Some(start);
        while let Some(at) = next.filter(|&at| reached_from[at].is_none()) {
            reached_from[at] = Some(start);
            // Imported logs may name each other as parents.
            next = parent_of(at).filter(|&parent| reached_from[parent] != Some(start));
            next.map_or(&mut roots, |parent| &mut children[parent]).push(at);
        }
    }
    let mut rows = Vec::new();
    let mut next = Vec::from_iter(roots.into_iter().rev().map(|at| (at, 0)));
    while let Some((at, depth)) = next.pop() {
        rows.push(Row { session: &sessions[at], depth: Some(depth) });
        next.extend(children[at].iter().rev().map(|&child| (child, depth + 1)));
    }
    rows
}

fn print(rows: &[Row<'_>], out: &mut Terminal) -> io::Result<()> {
    let name = |row: &Row<'_>| {
        "  ".repeat(row.depth.unwrap_or(0).min(DEEPEST_INDENT))
            + &row.session.session_id.replace('\n', " ")
    };
    let width = rows.iter().map(|row| name(row).chars().count().min(48)).max().unwrap_or(0);
    for row in rows {
        let state = match row.session {
            Info { damaged: true, .. } => "[damaged] ",
            Info { running: true, .. } => "[running] ",
            _ => "",
        };
        let title = excerpt(row.session.title.as_deref().unwrap_or("(untitled)"), 70);
        let kind = match row.session.kind {
            SessionKind::Fork if !title.ends_with("(fork)") => "[fork] ",
            SessionKind::Chat | SessionKind::Fork => "",
            SessionKind::Subagent => "[subagent] ",
            SessionKind::Recorded => "[recorded] ",
        };
        let text = std::fmt::from_fn(|f| {
            write!(
                f,
                "{:width$}  {}  {state}{kind}{title}",
                name(row),
                local_time(row.session.updated_at)
            )
        });
        out.result(row, text)?;
    }
    Ok(())
}
