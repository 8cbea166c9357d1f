//! `dsh search`.

use dsh_storage::store::Hit;
use serde_json::json;

use super::args::{self, Global};
use super::backend::{Access, Backend};
use super::terminal::{Style, Terminal, excerpt, local_time, note};
use crate::ops::Search;

/// The first page is small, so that it comes at once.
const FIRST_PAGE: usize = 50;

pub async fn run(global: &Global, args: args::Search, out: &mut Terminal) -> anyhow::Result<()> {
    let (filter, backend) = (args.filters.resolve()?, Backend::open(global, Access::Read).await?);
    let mut search =
        Search { query: args.text, regex: Some(args.regex), filter, ..Search::default() };
    if let Some(prefix) = args.session {
        search.session_id = Some(backend.find(&prefix).await?.session_id);
    }
    let mut left = args.limit.unwrap_or(usize::MAX);
    while left > 0 {
        let is_first = search.cursor.is_none();
        search.limit = Some(if is_first { left.min(FIRST_PAGE) } else { left });
        let page = backend.call(search.clone()).await?;
        page.items.iter().try_for_each(|hit| print(hit, out))?;
        out.flush()?;
        for id in &page.damaged_sessions {
            note(format_args!("session {id:?} is damaged, and was not searched in full"));
        }
        if is_first && page.items.is_empty() && !out.json {
            note("Nothing matches.");
        }
        left = if page.next_cursor.is_some() { left - page.items.len() } else { 0 };
        search.cursor = page.next_cursor;
    }
    Ok(())
}

fn print(hit: &Hit, out: &mut Terminal) -> std::io::Result<()> {
    if out.json {
        return out.json_line(hit);
    }
    let (found, role) = (&hit.found, json!(hit.found.role));
    out.styled(Style::Bold, &format!("{} #{}", hit.session_id.replace('\n', " "), found.seq))?;
    out.styled(
        Style::Dim,
        &format!("  {}  {:9}  ", local_time(found.time), role.as_str().unwrap_or_default()),
    )?;
    out.line(excerpt(&found.excerpt, usize::MAX))
}
