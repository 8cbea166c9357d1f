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
use crate::ops::{Cancel, History, Reran, Rerun, Retry};
use crate::passage::ending;

pub async fn run(global: &Global, args: args::Rerun, out: &mut Terminal) -> anyhow::Result<()> {
    let config = global.config(&args.model)?;
    let mut connection = Connection::new(global, &config, Some(&args.model))?;
    let outcome = rerun(&mut connection, &config, &args, out).await;
    connection.stop(stop_signal(true)?).await;
    outcome
}

async fn rerun(
    connection: &mut Connection<'_>,
    config: &Config,
    args: &args::Rerun,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let client = connection.connect().await?;
    let (provider, model) =
        lasting_choice(&client, config, &args.model, connection.is_own()).await?;
    let (backend, rpc_id) = (Backend::Remote(client.clone()), uuid::Uuid::new_v4().to_string());
    let (session_id, seq) = backend.find_attempt(&args.id, args.seq).await?;
    let stopped = stop_signal(true)?;
    let rerun = Rerun { session_id, seq, provider, model, wait: None };
    let session_id = client.call_as(Some(&rpc_id), rerun).await?.session_id;
    note(format_args!("session {session_id}"));
    // Under the same `rpcId`, this only waits for the step that has begun.
    let wait = Retry { session_id: session_id.clone(), wait: Some(true), ..Retry::default() };
    let reran = tokio::select! {
        prompted = client.call_as(Some(&rpc_id), wait) => Reran { prompted: prompted?, session_id },
        () = stopped => {
            client.call(Cancel { session_id, turn: None }).await?;
            bail!("stopped");
        }
    };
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
