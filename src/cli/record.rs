//! `dsh record`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Context;

use super::args::Record;
use super::backend::Backend;
use super::connection::Connection;
use super::program::{self, BASE_URL_VARIABLES, Failed, NO_REQUEST};
use super::signals::stop_signal;
use super::terminal::note;
use super::{Global, export};
use crate::config::variables::from_environment;
use crate::config::{DEMO, ModelChoice};
use crate::ops::{CloseRun, OpenRun};
use crate::wire::known::Preset;

/// Often, since a server that has restarted refuses the program until then.
const RENEW_EVERY: Duration = Duration::from_millis(250);

pub async fn run(global: &Global, args: Record) -> anyhow::Result<()> {
    let mut config = global
        .config(&ModelChoice { provider: Some(DEMO.to_owned()), ..ModelChoice::default() })?;
    config.mcp.clear();
    let mut connection = Connection::new(global, &config, None)?;
    let outcome = record(&mut connection, args).await;
    connection.stop(stop_signal(true)?).await;
    outcome
}

/// Fills in where each variable led until now, and gives the variables' new values.
fn redirect(server_url: &str, run: &mut OpenRun) -> anyhow::Result<Vec<(&'static str, String)>> {
    let mut variables = Vec::new();
    for (variable, preset) in BASE_URL_VARIABLES {
        let twin = || {
            BASE_URL_VARIABLES
                .iter()
                .filter(|it| it.1 == preset)
                .find_map(|it| from_environment(it.0))
        };
        let usual = || Some(Preset::all().get(preset)?.base_url.clone());
        let before = from_environment(variable)
            .or_else(twin)
            .or_else(usual)
            .context("there is no such preset")?;
        // Programs and their users expect to find `/v1` at the end, if it was there.
        let before = before.trim_end_matches('/');
        let (root, version) = before.strip_suffix("/v1").map_or((before, ""), |root| (root, "/v1"));
        let is_free = run.base_urls.get(preset).is_none_or(|taken| taken == root);
        let name = if is_free { preset.to_owned() } else { variable.to_lowercase() };
        variables.push((variable, format!("{server_url}/record/{}/{name}{version}", run.secret)));
        run.base_urls.insert(name, root.to_owned());
    }
    Ok(variables)
}

async fn record(
    connection: &mut Connection<'_>,
    Record { output, command }: Record,
) -> anyhow::Result<()> {
    let save = output.map(export::saver).transpose()?;
    let client = connection.connect().await?;
    let (address, secret) = (client.address(), uuid::Uuid::new_v4().simple().to_string());
    let mut run = OpenRun {
        owner_key: address.owner_key.clone(),
        secret: secret.clone(),
        base_urls: BTreeMap::new(),
    };
    let variables = redirect(&address.url, &mut run)?;
    client.call(run.clone()).await?;
    // A lasting server's token must not end up in the log of a build.
    let shows_token = connection.is_own() || io::stderr().is_terminal();
    note(format_args!(
        "dsh: recording; watch at {}",
        if shows_token { address.page_url() } else { address.url.clone() }
    ));

    let renewing = async {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            // A server that has restarted has another key, and has forgotten the run.
            let owner_key = connection.owner_key().unwrap_or_else(|| run.owner_key.clone());
            client.call(OpenRun { owner_key, ..run.clone() }).await.ok();
        }
    };
    let ended = tokio::select! {
        ended = program::run(&command, variables) => ended,
        never = renewing => never,
    };
    // The server may have gone, or have come back elsewhere.
    drop(client);
    let client = connection.connect().await?;
    let sessions = client.call(CloseRun { secret }).await?.session_ids;
    let ended = ended?;
    if sessions.is_empty() {
        note(format_args!("dsh: {NO_REQUEST}"));
        return Err(ended.err().unwrap_or(Failed(1)).into());
    }
    let sessions = Vec::from_iter(sessions);
    note(format_args!("dsh: recorded {}", sessions.join(" ")));
    if let Some(save) = save {
        save(&Backend::Remote(client), sessions)?;
    }
    Ok(ended?)
}
