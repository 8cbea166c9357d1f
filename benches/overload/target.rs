//! The server under load, and calls to it.

use anyhow::{Context, ensure};
use futures_util::{SinkExt, StreamExt};
use rlimit::Resource;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};

use crate::shared::process::{self, Running};
use crate::shared::script;

const MEMORY_CAP: u64 = 1536 << 20;
const DESCRIPTORS: u64 = 1024;
const TOKEN: &str = "overload-token";

pub type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

pub struct Target {
    pub process: Running,
    pub api: Api,
    /// Creating `flood` here sets the second MCP server off.
    pub dir: TempDir,
}

impl Target {
    /// Nobody ever reads its standard error.
    pub async fn start(mock_url: &str, flood_url: &str) -> anyhow::Result<Self> {
        let dir = TempDir::new()?;
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/scripted-mcp.sh");
        let config = format!(
            r#"
            providers.flood = {{ base_url = "{flood_url}", models = ["m"] }}
            mcp.hung = {{ command = "sleep", args = ["600"] }}
            [mcp.flooding]
            command = "sh"
            args = ["{script}"]
            env.AFTER_LIST = 'until [ -e flood ]; do sleep 0.2; done; timeout 5 yes "$LINE"'
            env.LINE = '{{"jsonrpc":"2.0","method":"notifications/message","params":{{"level":"info","data":1}}}}'
            "#
        );
        std::fs::write(dir.path().join("config.toml"), config)?;
        let model = ["--base-url", mock_url, "--protocol", "messages", "--model", script::MODEL];
        let mut command = process::dsh(&dir.path().join("data"), &["serve", "--port", "0"]);
        command.args(model).current_dir(dir.path()).env("PATH", std::env::var("PATH")?);
        command.envs([("DSH_CONFIG", "config.toml"), ("DSH_TOKEN", TOKEN)]);
        let process = Running::start_with_errors(command, std::process::Stdio::piped()).await?;
        for (resource, limit) in [(Resource::DATA, MEMORY_CAP), (Resource::NOFILE, DESCRIPTORS)] {
            rlimit::prlimit(process.id()?.cast_signed(), resource, Some((limit, limit)), None)?;
        }
        Ok(Self { api: Api::new(process.origin())?, process, dir })
    }
}

pub struct Api {
    pub origin: String,
    http: reqwest::Client,
}

impl Api {
    pub fn new(origin: String) -> anyhow::Result<Self> {
        Ok(Self { origin, http: crate::shared::http_client()? })
    }

    /// The status and body of the reply.
    pub async fn post(
        &self,
        route: &str,
        body: impl Into<reqwest::Body>,
    ) -> anyhow::Result<(u16, bytes::Bytes)> {
        let request = self.http.post(format!("{}/api/{route}", self.origin)).bearer_auth(TOKEN);
        let response = request.body(body).send().await?;
        Ok((response.status().as_u16(), response.bytes().await?))
    }

    pub async fn call(&self, method: &str, payload: Value) -> anyhow::Result<Value> {
        let (status, reply) = self.post(method, json!({"payload": payload}).to_string()).await?;
        ensure!(status == 200, "{method}: {}", String::from_utf8_lossy(&reply));
        Ok(serde_json::from_slice::<Value>(&reply)?["result"]["value"].take())
    }

    /// Creates a session, and gives its id and a socket that follows it.
    pub async fn create(&self, settings: Value) -> anyhow::Result<(Value, Socket)> {
        let id = self.call("session.create", settings).await?["sessionId"].take();
        let mut socket = self.subscribe(std::slice::from_ref(&id)).await?;
        socket.next().await.context("the socket closed")??;
        Ok((id, socket))
    }

    pub async fn prompt(&self, id: &Value, text: &str) -> anyhow::Result<Value> {
        self.call(
            "session.prompt",
            json!({"sessionId": id, "content": [{"type": "text", "text": text}]}),
        )
        .await
    }

    /// A socket that has asked for all the events of these sessions.
    pub async fn subscribe(&self, ids: &[Value]) -> anyhow::Result<Socket> {
        let url = format!("{}/api/events.mux?token={TOKEN}", self.origin.replace("http", "ws"));
        let config = WebSocketConfig::default().read_buffer_size(4 << 10);
        let (mut socket, _) = connect_async_with_config(url, Some(config), true).await?;
        for id in ids {
            let subscription = json!({"type": "subscribe", "sessionId": id, "afterSeq": -1});
            socket.send(Message::text(subscription.to_string())).await?;
        }
        Ok(socket)
    }

    pub async fn connect(&self) -> anyhow::Result<TcpStream> {
        Ok(TcpStream::connect(self.origin.trim_start_matches("http://")).await?)
    }

    /// A connection that has sent a call's head as far as `rest`, and then that.
    pub async fn begin_call(&self, method: &str, rest: &str) -> anyhow::Result<TcpStream> {
        let mut connection = self.connect().await?;
        let request = format!(
            "POST /api/{method} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n{rest}"
        );
        connection.write_all(request.as_bytes()).await?;
        Ok(connection)
    }
}

/// Reads up to the first frame whose opening bytes hold `wanted`, and gives the bytes read.
pub async fn read_until(socket: &mut Socket, wanted: &str) -> anyhow::Result<usize> {
    let mut bytes = 0;
    loop {
        let frame = socket.next().await.context("the socket closed")??.into_data();
        bytes += frame.len();
        if memchr::memmem::find(&frame[..frame.len().min(300)], wanted.as_bytes()).is_some() {
            return Ok(bytes);
        }
    }
}
