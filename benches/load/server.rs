//! The server under test. The two APIs do the same things under other names.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use dsh::provider::Protocol;
use dsh::storage::Store;
use dsh::storage::interchange::{Home, Selection};
use futures_util::{SinkExt, StreamExt};
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderName, SET_COOKIE};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};

use crate::shared::http_client;
use crate::shared::mock::Mock;
use crate::shared::process::{self, Running};
use crate::shared::script::MODEL;

pub type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

#[derive(Clone)]
pub enum Product {
    Dsh,
    /// The URL of its database.
    Node(String),
    /// The path of its `dsh` command.
    Upstream(PathBuf),
}

impl Product {
    /// A directory that holds these logs as the product keeps them.
    pub fn directory(&self, logs: impl IntoIterator<Item = String>) -> anyhow::Result<TempDir> {
        let (ours, theirs) = (TempDir::new()?, TempDir::new()?);
        let store = Store::open(ours.path())?;
        crate::shared::import(&store, logs);
        if matches!(self, Self::Dsh) {
            return Ok(ours);
        }
        let home = Home::new(theirs.path());
        for id in (Selection { all: true, ..Selection::default() }).resolve(&store)? {
            home.add(&store, &id)?;
        }
        Ok(theirs)
    }

    pub fn command(&self, dir: &Path, mock: &Mock, protocol: Protocol) -> Command {
        let mock_url = mock.url();
        let Self::Upstream(program) = self else {
            let mut command = process::dsh(dir, &["serve", "--port", "0", "--model", MODEL]);
            command.args(["--base-url", &format!("{mock_url}/v1"), "--protocol", protocol.name()]);
            command.envs(mock.authority.iter().map(|path| ("SSL_CERT_FILE", path)));
            if let Self::Node(url) = self {
                command.env("DSH_DATABASE_URL", url);
            }
            return command;
        };
        let mut command = Command::new(program);
        command.args([
            "web",
            "--patch",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/upstream-patch.yaml"),
            "--no-open",
            "--port",
            "0",
        ]);
        command
            .current_dir(dir)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", dir)
            .env("DSH_HOME", dir);
        command.envs([
            ("DSH_TELEMETRY_DISABLED", "1"),
            ("DEEPSEEK_API_KEY", "not-a-key"),
            ("DEEPSEEK_BASE_URL", &mock_url),
        ]);
        command
    }
}

pub struct Server {
    pub process: Running,
    is_ours: bool,
    http: reqwest::Client,
    /// The header that opens its API.
    credential: (HeaderName, String),
}

impl Server {
    pub async fn start(product: &Product, dir: &Path, mock: &Mock) -> anyhow::Result<Self> {
        Self::with_command(product, product.command(dir, mock, Protocol::Messages)).await
    }

    pub async fn with_command(product: &Product, command: Command) -> anyhow::Result<Self> {
        let (http, process) = (http_client()?, Running::start(command).await?);
        let is_ours = !matches!(product, Product::Upstream(_));
        let credential = if is_ours {
            (AUTHORIZATION, format!("Bearer {}", process.token()?))
        } else {
            let login = http.get(process.url.clone()).send().await?;
            let cookie = login.headers().get(SET_COOKIE).context("no cookie")?.to_str()?;
            (COOKIE, cookie.split(';').next().unwrap_or_default().to_owned())
        };
        Ok(Self { process, is_ours, http, credential })
    }

    async fn call(&self, verb: &str, ours: Value, theirs: Value) -> anyhow::Result<Value> {
        let key = if verb == "list" { "_request" } else { "request" };
        let (method, payload) = if self.is_ours {
            (format!("session.{verb}"), ours)
        } else {
            (format!("session/{verb}"), json!({"args": {key: theirs}}))
        };
        let body = json!({"type": "client-request", "rpcId": uuid::Uuid::new_v4().to_string(), "method": method, "payload": payload});
        let request = self
            .http
            .post(format!("{}/api/{method}", self.process.origin()))
            .header(&self.credential.0, &self.credential.1)
            .json(&body);
        let mut reply: Value = request.send().await?.json().await?;
        ensure!(reply["result"]["ok"] == true, "{method}: {reply}");
        Ok(reply["result"]["value"].take())
    }

    pub async fn call_ours(&self, verb: &str, payload: Value) -> anyhow::Result<Value> {
        self.call(verb, payload, Value::Null).await
    }

    pub async fn create(&self) -> anyhow::Result<String> {
        let id = dsh::storage::log::short_id();
        self.call("create", json!({"sessionId": id}), json!({"sessionId": id, "cwd": "/tmp"}))
            .await
            .map(|_| id)
    }

    pub async fn prompt(&self, id: &str, text: &str) -> anyhow::Result<Value> {
        let mut prompt =
            json!({"sessionId": id, "mode": "queue", "content": [{"type": "text", "text": text}]});
        let ours = prompt.clone();
        prompt["requestId"] = uuid::Uuid::new_v4().to_string().into();
        self.call("prompt", ours, prompt).await
    }

    pub async fn list(&self, expected: usize) -> anyhow::Result<()> {
        let listed = self.call("list", json!({"limit": expected}), json!({})).await?["items"]
            .as_array()
            .map_or(0, Vec::len);
        ensure!(listed == expected, "{listed} sessions were listed");
        Ok(())
    }

    pub async fn fork(&self, id: &str) -> anyhow::Result<Value> {
        self.call("fork", json!({"sessionId": id}), json!({"sessionId": id})).await
    }

    pub async fn export_zip(&self, id: &str) -> anyhow::Result<bytes::Bytes> {
        let url = format!(
            "{}/api/session.export?sessionId={id}{}",
            self.process.origin(),
            if self.is_ours { "&format=zip" } else { "" }
        );
        Ok(self
            .http
            .get(url)
            .header(&self.credential.0, &self.credential.1)
            .send()
            .await?
            .error_for_status()?
            .bytes()
            .await?)
    }

    /// Upstream sends the last page as the first frame to whoever follows a session.
    pub async fn last_page(&self, id: &str) -> anyhow::Result<()> {
        if self.is_ours {
            self.call_ours("history", json!({"sessionId": id})).await.map(drop)
        } else {
            self.follow(id, false).await.map(drop)
        }
    }

    /// Returns once the subscription is live.
    pub async fn follow(&self, id: &str, packed: bool) -> anyhow::Result<Socket> {
        let (path, opening, confirmation) = if self.is_ours {
            (
                "events.mux",
                json!({"type": "subscribe", "sessionId": id, "packed": packed}),
                "session/subscribed",
            )
        } else {
            let request =
                json!({"address": {"kind": "session", "sessionId": id}, "assistantStream": true});
            (
                "remote.mux",
                json!({"type": "open", "streamId": "1", "endpoint": "session/follow", "payload": {"args": {"request": request}}}),
                "snapshot",
            )
        };
        let mut request = format!("{}/api/{path}", self.process.origin().replace("http", "ws"))
            .into_client_request()?;
        request.headers_mut().insert(&self.credential.0, self.credential.1.parse()?);
        // The buffer is zeroed before each read, which at the default size would be most of the work.
        let config = WebSocketConfig::default()
            .read_buffer_size(1 << 10)
            .max_frame_size(None)
            .max_message_size(None);
        let (mut socket, _) = connect_async_with_config(request, Some(config), true).await?;
        socket.send(Message::text(opening.to_string())).await?;
        let first = loop {
            if let Message::Text(text) = socket.next().await.context("closed")?? {
                break text;
            }
        };
        ensure!(first.contains(confirmation), "{first:.300}");
        Ok(socket)
    }
}
