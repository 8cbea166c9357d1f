use std::io;

use dsh_storage::store::Usage;
use dsh_storage::view::{AttemptStats, Pace, Totals};
use serde_json::json;

use super::args::{Global, Stats};
use super::backend::{Access, Backend};
use super::terminal::{Style, Terminal, excerpt, note, size};
use crate::ops::{
    AttemptKey, CompareAttempts, Filter, GroupFigures, SessionStats, StoreFigures, StoreStats,
};

pub async fn run(global: &Global, args: Stats, out: &mut Terminal) -> anyhow::Result<()> {
    let (filter, backend) = (args.filters.resolve()?, Backend::open(global, Access::Read).await?);
    let session_id = match args.id {
        Some(prefix) => Some(backend.find(&prefix).await?.session_id),
        None => None,
    };
    if !args.by.is_empty() || filter != Filter::default() {
        let found =
            backend.call(CompareAttempts { session_id, by: Some(args.by.clone()), filter }).await?;
        mention_damaged(found.damaged_sessions);
        return Ok(groups(out, &args.by, &found.items)?);
    }
    match session_id {
        Some(id) => of_session(&backend, id, out).await,
        None => of_store(&backend, out).await,
    }
}

pub fn mention_damaged(sessions: u64) {
    if sessions > 0 {
        note(format_args!("{sessions} damaged sessions are left out; `dsh verify` names them"));
    }
}

async fn of_store(backend: &Backend, out: &mut Terminal) -> anyhow::Result<()> {
    let StoreFigures(stats) = backend.call(StoreStats {}).await?;
    mention_damaged(stats.damaged_sessions);
    if out.json {
        return Ok(out.json_line(&stats)?);
    }
    figure(out, "sessions", stats.sessions)?;
    totals(out, &stats.totals, &stats.pace)?;
    Ok(storage(out, &stats.storage, Some(stats.database_overhead))?)
}

async fn of_session(
    backend: &Backend,
    session_id: String,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let figures =
        backend.call(SessionStats { session_id, from_seq: None, before_seq: None }).await?;
    if out.json {
        return Ok(out.json_line(&figures)?);
    }
    totals(out, &figures.stats.totals, &figures.pace)?;
    for (heading, share) in [("own", &figures.stats.own), ("inherited", &figures.stats.inherited)] {
        if let Some(share) = share {
            out.styled(Style::Bold, &format!("\n{heading}\n"))?;
            figure(out, "turns, steps", format_args!("{}, {}", share.turns, share.steps))?;
            tokens(out, share)?;
        }
    }
    storage(out, &figures.storage.unwrap_or_default(), None)?;
    Ok(attempts(out, &figures.stats.attempts)?)
}

fn figure(out: &mut Terminal, name: &str, value: impl std::fmt::Display) -> io::Result<()> {
    out.line(format_args!("{name:24}{value}"))
}

fn duration(ms: Option<u64>) -> String {
    match ms {
        None => "-".to_owned(),
        Some(ms @ ..10_000) => format!("{ms} ms"),
        Some(ms) => format!("{:.1} s", ms as f64 / 1000.0),
    }
}

fn first_token(pace: &Pace) -> String {
    [pace.first_token_median_ms, pace.first_token_p95_ms].map(duration).join(", ")
}

fn speed(pace: &Pace) -> String {
    let speeds = [pace.tokens_per_second_median, pace.tokens_per_second_p95];
    speeds.map(|speed| speed.map_or("-".to_owned(), |speed| format!("{speed:.1}"))).join(", ")
}

fn groups(out: &mut Terminal, by: &[AttemptKey], items: &[GroupFigures]) -> io::Result<()> {
    if out.json {
        return items.iter().try_for_each(|item| out.json_line(item));
    }
    let keys = Vec::from_iter(by.iter().filter_map(|key| Some(json!(key).as_str()?.to_owned())));
    let headings = [
        "attempts",
        "failures",
        "stalls",
        "first token: median, p95",
        "tokens a second: median, p95",
        "tokens in",
        "out",
    ];
    let mut rows = vec![Vec::from_iter(keys.iter().cloned().chain(headings.map(str::to_owned)))];
    for GroupFigures { group, pace, input_tokens, output_tokens, .. } in items {
        let group = json!(group);
        let mut row =
            Vec::from_iter(keys.iter().map(|key| excerpt(group[key].as_str().unwrap_or("-"), 80)));
        row.extend([pace.attempts, pace.failures, pace.stalls].map(|count| count.to_string()));
        row.extend([
            first_token(pace),
            speed(pace),
            input_tokens.to_string(),
            output_tokens.to_string(),
        ]);
        rows.push(row);
    }
    let width_of =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows[0].len()).map(width_of));
    for row in &rows {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < keys.len() { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        out.line(Vec::from_iter(cells).join("  "))?;
    }
    Ok(())
}

fn totals(out: &mut Terminal, totals: &Totals, pace: &Pace) -> io::Result<()> {
    figure(out, "turns, steps", format_args!("{}, {}", totals.turns, totals.steps))?;
    figure(out, "model time", duration(Some(totals.llm_ms)))?;
    figure(out, "tool time", duration(Some(totals.tool_ms)))?;
    figure(out, "attempts, failed", format_args!("{}, {}", pace.attempts, pace.failures))?;
    figure(out, "stalls", pace.stalls)?;
    figure(out, "first token", format_args!("{} (median, p95)", first_token(pace)))?;
    figure(out, "tokens a second", format_args!("{} (median, p95)", speed(pace)))?;
    tokens(out, totals)?;
    figure(out, "deltas", totals.deltas)
}

fn tokens(out: &mut Terminal, totals: &Totals) -> io::Result<()> {
    figure(
        out,
        "tokens in, out",
        format_args!("{}, {}", totals.input_tokens, totals.output_tokens),
    )?;
    figure(
        out,
        "cache read, written",
        format_args!("{}, {}", totals.cache_read_tokens, totals.cache_write_tokens),
    )
}

fn storage(out: &mut Terminal, usage: &Usage, overhead: Option<u64>) -> io::Result<()> {
    out.styled(Style::Bold, "\nstorage\n")?;
    let total = usage.stored() + overhead.unwrap_or(0);
    let parts = [
        ("generated text", usage.text),
        ("token boundaries (est.)", usage.token_boundaries),
        ("times", usage.times),
        ("other events", usage.other_events),
        ("attachments, settings", usage.shared),
    ];
    for (name, bytes) in parts.into_iter().chain(overhead.map(|bytes| ("database overhead", bytes)))
    {
        figure(
            out,
            name,
            format_args!(
                "{:>11} {:>4.0}%",
                size(bytes),
                100.0 * bytes as f64 / total.max(1) as f64
            ),
        )?;
    }
    figure(out, "total", format_args!("{:>11}", size(total)))?;
    figure(
        out,
        "as JSONL",
        format_args!(
            "{:>11}  {:.1}× the total",
            size(usage.jsonl),
            usage.jsonl as f64 / total.max(1) as f64
        ),
    )
}

fn attempts(out: &mut Terminal, attempts: &[AttemptStats]) -> io::Result<()> {
    let row = |[seq, step, deltas, first, text, end, outcome]: [&str; 7]| {
        format!("{seq:>7} {step:>9} {deltas:>7} {first:>12} {text:>11} {end:>9}  {outcome}\n")
    };
    out.styled(Style::Bold, "\nattempts, timed from the start of their step\n")?;
    out.styled(
        Style::Dim,
        &row(["seq", "turn.step", "deltas", "first delta", "first text", "end", "outcome"]),
    )?;
    for attempt in attempts {
        let [first, text, end] =
            [attempt.first_delta_ms, attempt.first_text_ms, Some(attempt.end_ms)].map(duration);
        let outcome =
            attempt.failure.as_ref().map_or(attempt.outcome.name().to_owned(), |failure| {
                format!("failed: {}", failure.code)
            });
        let step = format!("{}.{}", attempt.turn, attempt.step);
        out.text(&row([
            &attempt.seq.to_string(),
            &step,
            &attempt.deltas.to_string(),
            &first,
            &text,
            &end,
            &outcome,
        ]))?;
    }
    Ok(())
}
