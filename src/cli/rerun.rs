//! `dsh rerun`.

use anyhow::bail;
use dsh_storage::codec::Streams;
use dsh_storage::log::{Event, Row};
use dsh_storage::view::Reader;

use super::args::{self, Global};
use super::backend::Backend;
use super::chat::lasting_choice;
use super::connection::Connection;
use super::signals::stop_signal;
use super::terminal::{Terminal, note};
use crate::config::Config;
use crate::ops::{History, Rerun};
use crate::passage::ending;

pub async fn run(global: &Global, args: args::Rerun, out: &mut Terminal) -> anyhow::Result<()> {
    let config = global.config(&args.model)?;
    let (mut connection, stopped) =
        (Connection::new(global.data_dir()?, &config), stop_signal(true)?);
    let outcome = tokio::select! {
        outcome = rerun(&mut connection, &config, args, out) => outcome,
        () = stopped => Err(anyhow::anyhow!("stopped")),
    };
    connection.stop(stop_signal(true)?).await;
    outcome
}

async fn rerun(
    connection: &mut Connection<'_>,
    config: &Config,
    args: args::Rerun,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let client = connection.connect().await?;
    let (provider, model) =
        lasting_choice(&client, config, &args.model, connection.is_own()).await?;
    let backend = Backend::Remote(client);
    let (session_id, seq) = backend.find_attempt(&args.id, args.seq).await?;
    let reran = backend.call(Rerun { session_id, seq, provider, model, wait: Some(true) }).await?;
    note(format_args!("session {}", reran.session_id));
    let failure = reran.prompted.answer.reason.as_ref().and_then(ending);
    if out.json {
        out.json_line(&reran)?;
    } else {
        out.text(reran.prompted.answer.text.as_deref().unwrap_or_default())?;
        out.end_line()?;
        if failure.is_none() {
            print_calls(&backend, reran.session_id, out).await?;
        }
    }
    match failure {
        Some(failure) => bail!(failure),
        None => Ok(()),
    }
}

/// Those of the session's last answer.
async fn print_calls(
    backend: &Backend,
    session_id: String,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let page =
        backend.call(History { session_id, max_messages: Some(1), ..History::default() }).await?;
    for item in &page.events {
        if let Event::AssistantMessage(answer) =
            Reader::new(Streams::Omit).event(&Row::parse(item.event.get())?)
        {
            for call in answer.message.iter().flat_map(|message| message.tool_calls()) {
                out.line(format_args!("→ {} {}", call.name, call.arguments))?;
            }
        }
    }
    Ok(())
}
