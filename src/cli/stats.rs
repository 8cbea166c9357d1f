use std::io;

use dsh_storage::store::Usage;
use dsh_storage::view::{AttemptStats, Totals};

use super::Global;
use super::backend::{Access, Backend};
use super::terminal::{Style, Terminal, note, size};
use crate::ops::{SessionStats, StoreFigures, StoreStats};

pub async fn run(global: &Global, id: Option<&str>, out: &mut Terminal) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Read).await?;
    let Some(id) = id else {
        let StoreFigures(stats) = backend.call(StoreStats {}).await?;
        if stats.damaged_sessions > 0 {
            note(format_args!(
                "{} damaged sessions are left out; `dsh verify` names them",
                stats.damaged_sessions
            ));
        }
        if out.json {
            return Ok(out.json_line(&stats)?);
        }
        figure(out, "sessions", stats.sessions)?;
        totals(out, &stats.totals)?;
        return Ok(storage(out, &stats.storage, Some(stats.database_overhead))?);
    };
    let figures = backend
        .call(SessionStats { session_id: backend.find(id).await?.session_id, from_seq: None })
        .await?;
    if out.json {
        return Ok(out.json_line(&figures)?);
    }
    totals(out, &figures.stats.totals)?;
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

fn totals(out: &mut Terminal, totals: &Totals) -> io::Result<()> {
    let speed = (totals.decode_ms > 0)
        .then(|| format!("{:.1}", totals.decode_tokens as f64 * 1000.0 / totals.decode_ms as f64));
    figure(out, "turns, steps", format_args!("{}, {}", totals.turns, totals.steps))?;
    figure(out, "model time", duration(Some(totals.llm_ms)))?;
    figure(out, "tool time", duration(Some(totals.tool_ms)))?;
    figure(out, "mean first token", duration(totals.ttft_ms.checked_div(totals.ttft_steps)))?;
    figure(
        out,
        "mean first visible text",
        duration(totals.first_text_ms.checked_div(totals.first_text_steps)),
    )?;
    figure(out, "tokens a second", speed.as_deref().unwrap_or("-"))?;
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
