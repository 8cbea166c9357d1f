//! `dsh chat`: a client of the API like any other. With no server running, it starts one in this
//! process for as long as it lasts.

mod answer;
mod calls;
mod model;
mod printer;

use std::io::{IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustyline::error::ReadlineError;

pub use self::model::lasting_choice;
use super::args::{Chat, Global};
use super::backend::Backend;
use super::connection::Connection;
use super::signals::stop_signal;
use super::terminal::{Terminal, note};
use crate::agent::SettingsChange;
use crate::client::Client;
use crate::config::Config;
use crate::ops::{Configure, ContentPart, Create, Fork};
use crate::{Settings, images};

/// How long another client gets to answer one of the session's own tools.
const TOOL_WAIT: Duration = Duration::from_secs(10);

pub async fn run(global: &Global, args: Chat, out: &mut Terminal) -> anyhow::Result<()> {
    let config = global.config(&args.model)?;
    let images = args.image.iter().map(|path| image(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let prompt = match args.prompt.as_deref() {
        Some("-") => Some(
            std::io::read_to_string(std::io::stdin().by_ref()).context("cannot read the prompt")?,
        ),
        prompt => prompt.map(str::to_owned),
    };
    let mut session = Session {
        connection: Connection::new(global, &config, Some(&args.model))?,
        config: &config,
        args: &args,
        id: None,
        applied: SettingsChange::new(),
        images,
    };
    let terminated = stop_signal(false)?;
    let outcome = tokio::select! {
        outcome = session.run(prompt, out) => outcome,
        () = terminated => {
            session.connection.stop(async {}).await;
            bail!("terminated");
        }
    };
    out.flush().ok();
    session.connection.stop(stop_signal(true)?).await;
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

struct Session<'a> {
    connection: Connection<'a>,
    config: &'a Config,
    args: &'a Chat,
    /// A new session is made only once there is something to say in it.
    id: Option<String>,
    /// The settings that we last gave the session.
    applied: SettingsChange,
    /// For the first prompt.
    images: Vec<ContentPart>,
}

impl Session<'_> {
    async fn run(&mut self, prompt: Option<String>, out: &mut Terminal) -> anyhow::Result<()> {
        // Connecting first reports a wrong directory or config before the user has typed anything.
        let client = self.connection.connect().await?;
        match &self.args.session {
            Some(prefix) => self.resume(client, prefix).await?,
            None => drop(client),
        }
        match prompt {
            Some(prompt) => self.ask(prompt, out).await,
            None => self.converse(out).await,
        }
    }

    async fn resume(&mut self, client: Client, prefix: &str) -> anyhow::Result<()> {
        let found = Backend::Remote(client.clone()).find_to_change(prefix, "Continue").await?;
        let mut session_id = found.session_id;
        if found.needs_fork {
            session_id = client.call(Fork { session_id, at_seq: None }).await?.session_id;
            note(format_args!(
                "That session has format v{}, so it continues in its fork {session_id}.",
                found.version
            ));
        }
        self.id = Some(session_id);
        Ok(())
    }

    async fn ask(&mut self, text: String, out: &mut Terminal) -> anyhow::Result<()> {
        if text.trim().is_empty() && self.images.is_empty() {
            bail!("the prompt is empty");
        }
        let client = self.connection.connect().await?;
        let id = self.configure(&client).await?;
        let rpc_id = uuid::Uuid::new_v4().to_string();
        model::lend_if_temporary(&client, self.config, &id, &rpc_id).await?;
        let tool_wait = match self.args.tool_wait {
            Some(seconds) => Duration::from_secs(seconds.into()),
            // No other client is connected to a server that this command has just started.
            None if self.connection.is_own() => Duration::ZERO,
            None => TOOL_WAIT,
        };
        let content =
            std::iter::once(ContentPart::Text { text }).chain(self.images.drain(..)).collect();
        answer::stream(&self.connection, &client, &id, rpc_id, content, tool_wait, out).await
    }

    /// Makes the session if need be, and gives its id. The server may be another than for the last
    /// prompt, and so need other settings for the same choice.
    async fn configure(&mut self, client: &Client) -> anyhow::Result<String> {
        let mut change = model::settings(client, self.config, &self.args.model).await?;
        change.extend(self.args.system.clone().map(|system| ("system".to_owned(), system.into())));
        let id = match &self.id {
            Some(id) if change == self.applied => id.clone(),
            Some(id) => {
                client
                    .call(Configure {
                        session_id: id.clone(),
                        metadata: None,
                        change: change.clone(),
                    })
                    .await?;
                id.clone()
            }
            None => {
                let settings = Settings::default().changed_by(change.clone())?;
                let id = client.call(Create { settings, ..Create::default() }).await?.session_id;
                note(format_args!("session {id}"));
                id
            }
        };
        self.id = Some(id.clone());
        self.applied = change;
        Ok(id)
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
