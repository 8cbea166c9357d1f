//! Other programs that pass streams on. Each is looked for on the path, and sees only the mock.

use std::path::Path;

use clap::ValueEnum;
use tokio::process::Command;

use crate::shared::process::Running;
use crate::shared::script::MODEL;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Peer {
    Nginx,
    Tensorzero,
    Aimock,
    ClaudeTap,
    /// It has no provider, and is compared only for many viewers.
    DurableStreams,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx",
            Self::Tensorzero => "TensorZero",
            Self::Aimock => "aimock",
            Self::ClaudeTap => "claude-tap",
            Self::DurableStreams => "durable-streams",
        }
    }

    /// What a request to it calls the mock's model.
    pub fn model(self) -> String {
        let prefix = if self == Self::Tensorzero { "tensorzero::model_name::" } else { "" };
        format!("{prefix}{MODEL}")
    }

    /// Its URL is then the base for `/chat/completions`.
    pub async fn start(self, dir: &Path, mock_url: &str) -> anyhow::Result<Running> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let command = |line: &str| {
            let mut words = line.split(' ');
            let mut command = Command::new(words.next().unwrap_or_default());
            command.args(words).current_dir(dir).env_clear().env("HOME", dir);
            command.env("PATH", std::env::var_os("PATH").unwrap_or_default());
            command
        };
        let line = match self {
            Self::Nginx => {
                std::fs::write(dir.join("nginx.conf"), nginx_config(port, mock_url))?;
                "nginx -e stderr -p . -c nginx.conf".to_owned()
            }
            Self::Aimock => format!(
                "llmock --record --fixtures . --provider-openai {mock_url} --port {port} --log-level warn"
            ),
            Self::ClaudeTap => format!(
                "claude-tap --tap-target {mock_url} --tap-host 127.0.0.1 --tap-port {port} \
                 --tap-store-stream-events --tap-no-launch --tap-no-open --tap-no-live \
                 --tap-no-auto-update --tap-no-update-check"
            ),
            Self::DurableStreams => format!("durable-streams-server --data-dir data --port {port}"),
            Self::Tensorzero => {
                std::fs::write(dir.join("gateway.toml"), tensorzero_config(mock_url))?;
                let mut python = command("python");
                let script =
                    concat!(env!("CARGO_MANIFEST_DIR"), "/benches/load/tensorzero_gateway.py");
                python.args([script, "gateway.toml"]);
                return Running::start(python).await;
            }
        };
        Running::listening_at(command(&line), format!("http://127.0.0.1:{port}/v1/").parse()?).await
    }
}

/// One process, which buffers no answer and writes nothing to disk.
fn nginx_config(port: u16, mock_url: &str) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; client_body_buffer_size 1m; {temporary}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass {mock_url}; proxy_http_version 1.1; proxy_buffering off;
                    proxy_ssl_protocols TLSv1.3;
                }}
            }}
        }}"
    )
}

fn tensorzero_config(mock_url: &str) -> String {
    format!(
        "gateway.observability.enabled = false
        gateway.disable_pseudonymous_usage_analytics = true
        [models.{MODEL}]
        routing = ['mock']
        [models.{MODEL}.providers.mock]
        type = 'openai'
        model_name = '{MODEL}'
        api_base = '{mock_url}/v1'
        api_key_location = 'none'"
    )
}
