//! `dsh attempts`.

use serde_json::{Value, json};

use super::args::{Attempts, Global, TableFormat};
use super::backend::{Access, Backend};
use super::stats::mention_damaged;
use super::terminal::Terminal;
use crate::limits;
use crate::ops::{AttemptRow, ListAttempts};

pub async fn run(global: &Global, args: Attempts, out: &mut Terminal) -> anyhow::Result<()> {
    let (filter, backend) = (args.filters.resolve()?, Backend::open(global, Access::Read).await?);
    let mut list =
        ListAttempts { filter, limit: Some(limits::LIST_ITEMS), ..ListAttempts::default() };
    if let Some(prefix) = args.id {
        list.session_id = Some(backend.find(&prefix).await?.session_id);
    }
    let is_csv = args.format.map_or(!out.json, |format| format == TableFormat::Csv);
    if is_csv {
        out.text(&csv_lines([columns(&AttemptRow::default()).map(|(name, _)| name)])?)?;
    }
    loop {
        let page = backend.call(list.clone()).await?;
        mention_damaged(page.damaged_sessions);
        if is_csv {
            let rows = page.items.iter().map(|row| columns(row).map(|(_, value)| cell(value)));
            out.text(&csv_lines(rows)?)?;
        } else {
            page.items.iter().try_for_each(|row| out.json_line(row))?;
        }
        list.cursor = page.next_cursor;
        if list.cursor.is_none() {
            return Ok(());
        }
    }
}

fn columns(row: &AttemptRow) -> impl Iterator<Item = (String, Value)> + use<> {
    let Value::Object(columns) = json!(row) else { unreachable!("a row is a struct") };
    columns.into_iter()
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn cell(value: Value) -> String {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.starts_with(FORMULA_STARTS) || text.starts_with(char::is_whitespace) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text,
        number => number.to_string(),
    }
}

fn csv_lines(rows: impl IntoIterator<Item: Iterator<Item = String>>) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}
