//! `dsh chat`: a client of the API like any other. With no server running, it starts one in this
//! process for as long as it lasts.

mod answer;
mod calls;
mod printer;

use std::io::{IsTerminal, Read};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustyline::error::ReadlineError;
use serde_json::json;

use super::args::{Chat, Global};
use super::backend::{Access, Backend, Holder, find_holder};
use super::serve::stop_signal;
use super::terminal::{Terminal, note};
use crate::agent::SettingsChange;
use crate::api::methods::{Configure, ContentPart, Create, Fork, LendProvider, ListProviders};
use crate::client::Client;
use crate::config::{Config, ModelChoice};
use crate::{Server, Service, Settings, images};

/// How long another client gets to answer one of the session's own tools.
const TOOL_WAIT: Duration = Duration::from_secs(10);

pub async fn run(global: &Global, args: Chat, out: &mut Terminal) -> anyhow::Result<()> {
    let (config, dir) = (global.config(&args.model)?, global.data_dir()?);
    let images = args.image.iter().map(|path| image(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let prompt = match args.prompt.as_deref() {
        Some("-") => Some(
            std::io::read_to_string(std::io::stdin().by_ref()).context("cannot read the prompt")?,
        ),
        prompt => prompt.map(str::to_owned),
    };
    let (server, address) = match find_holder(&dir, Access::Write).await? {
        Holder::Server(address) => (None, address),
        Holder::Us(store) => {
            let service = Service::new(store, config.clone(), Vec::new())?;
            let server =
                Server::start(service, &dir, (Ipv4Addr::LOCALHOST, 0).into(), None).await?;
            let address = server.address().clone();
            (Some(server), address)
        }
    };
    let (client, is_ours, stop) = (Client::new(address)?, server.is_some(), stop_signal(false)?);
    let conversation = async {
        let mut change = model_change(&client, &config, &args.model, is_ours).await?;
        change.extend(args.system.map(|system| ("system".to_owned(), system.into())));
        let tool_wait = match args.tool_wait {
            Some(seconds) => Duration::from_secs(seconds.into()),
            // No other client is connected to a server that this command has just started.
            None if is_ours => Duration::ZERO,
            None => TOOL_WAIT,
        };
        let mut session = Session { client: &client, id: None, change, images, tool_wait };
        if let Some(prefix) = &args.session {
            session.resume(prefix).await?;
        }
        match prompt {
            Some(prompt) => session.ask(prompt, out).await,
            None => session.converse(out).await,
        }
    };
    let outcome = tokio::select! {
        outcome = conversation => outcome,
        () = stop => Err(anyhow::anyhow!("terminated")),
    };
    if let Some(server) = server {
        server.stop().await;
    }
    outcome
}

fn image(path: &Path) -> anyhow::Result<ContentPart> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let media_type = images::media_type(&bytes)
        .with_context(|| format!("{} is not a PNG, JPEG, WebP or GIF file", path.display()))?;
    let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
    Ok(ContentPart::Image {
        media_type: media_type.to_owned(),
        data: BASE64_STANDARD.encode(bytes),
        name,
    })
}

/// The settings that put the command line's choice of model into effect.
async fn model_change(
    client: &Client,
    config: &Config,
    choice: &ModelChoice,
    server_is_ours: bool,
) -> anyhow::Result<SettingsChange> {
    let mut change = SettingsChange::new();
    if choice.provider.is_some() || choice.base_url.is_some() {
        let name = config.default_provider();
        let is_served = async || {
            let listed = client.call(ListProviders {}).await?.providers;
            anyhow::Ok(
                choice.base_url.is_none()
                    && listed.iter().any(|provider| provider.name == name && provider.ready),
            )
        };
        let provider = match config.provider_configs().remove(name) {
            // Our own server's default is the choice, and a URL's name means nothing to later ones.
            _ if server_is_ours && choice.base_url.is_some() => None,
            Some(config) if !is_served().await? => {
                let variables = config.values_in_environment();
                Some(
                    client
                        .call(LendProvider {
                            owner_key: client.address().owner_key.clone(),
                            config,
                            variables,
                        })
                        .await?
                        .provider,
                )
            }
            _ => Some(name.to_owned()),
        };
        let model = provider.as_ref().and(config.model.as_ref());
        change
            .extend([("model".to_owned(), json!(model)), ("provider".to_owned(), json!(provider))]);
    } else if let Some(model) = &choice.model {
        change.insert("model".to_owned(), json!(model));
    }
    Ok(change)
}

struct Session<'a> {
    client: &'a Client,
    /// A new session is made only once there is something to say in it.
    id: Option<String>,
    change: SettingsChange,
    /// For the first prompt.
    images: Vec<ContentPart>,
    tool_wait: Duration,
}

impl Session<'_> {
    async fn resume(&mut self, prefix: &str) -> anyhow::Result<()> {
        let found = Backend::Remote(self.client.clone()).find_to_change(prefix, "Continue").await?;
        let mut session_id = found.session_id;
        if found.version < dsh_storage::log::CURRENT_VERSION {
            session_id = self.client.call(Fork { session_id, at_seq: None }).await?.session_id;
            note(format_args!(
                "That session has format v{}, so it continues in its fork {session_id}.",
                found.version
            ));
        }
        if !self.change.is_empty() {
            self.client
                .call(Configure { session_id: session_id.clone(), change: self.change.clone() })
                .await?;
        }
        self.id = Some(session_id);
        Ok(())
    }

    async fn ask(&mut self, text: String, out: &mut Terminal) -> anyhow::Result<()> {
        if text.trim().is_empty() && self.images.is_empty() {
            bail!("the prompt is empty");
        }
        let id = match &mut self.id {
            Some(id) => id,
            none => {
                let settings = Settings::default().changed_by(self.change.clone())?;
                let id = self.client.call(Create { session_id: None, settings }).await?.session_id;
                note(format_args!("session {id}"));
                none.insert(id)
            }
        };
        let content =
            std::iter::once(ContentPart::Text { text }).chain(self.images.drain(..)).collect();
        answer::stream(self.client, id, content, self.tool_wait, out).await
    }

    /// Each line is a prompt, until the input ends.
    async fn converse(&mut self, out: &mut Terminal) -> anyhow::Result<()> {
        let is_interactive = std::io::stdin().is_terminal();
        let mut editor = rustyline::DefaultEditor::new()?;
        if is_interactive {
            note("Type a prompt. Ctrl-C stops an answer, and Ctrl-D leaves.");
        }
        loop {
            let reading = tokio::task::spawn_blocking(move || {
                (editor.readline(if is_interactive { "> " } else { "" }), editor)
            });
            let line;
            (line, editor) = reading.await?;
            match line {
                Ok(line) if line.trim().is_empty() => {}
                Ok(line) => {
                    editor.add_history_entry(&line)?;
                    match self.ask(line, out).await {
                        Err(error) if is_interactive => note(format_args!("[{error:#}]")),
                        outcome => outcome?,
                    }
                }
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
