//! What one conversation takes when a client resends it whole through the proxy, beside the same
//! one held through the API. The provider is a second `dsh`, which plays a generated log back.

mod shared;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use clap::Parser;
use dsh::provider::{Dialect, Protocol, Request, ToolSpec, encode};
use dsh::storage::Store;
use dsh::storage::codec::Effort;
use dsh::storage::interchange::{Format, export};
use dsh::storage::model::{Message, Role};
use serde_json::{Value, json};
use shared::process::{self, Running};
use shared::workload::{MODEL, Workload};
use shared::{milliseconds, percentile, rounded};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 200)]
    steps: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

const TOKEN: &str = "the-token-of-a-benchmark";
const DELTAS_PER_STEP: usize = 200;
const SYSTEM_TOKENS: usize = 700;

struct Conversation {
    system: String,
    messages: Vec<Arc<Message>>,
    http: reqwest::Client,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let (args, scratch) = (Args::parse(), tempfile::tempdir()?);
    let (mut workload, path) = (Workload::new(args.seed), |name: &str| scratch.path().join(name));
    let log = workload.log("played", args.steps, DELTAS_PER_STEP);
    std::fs::write(path("log.jsonl"), &log)?;
    let config = format!("[providers.played]\nrecording = {:?}", path("log.jsonl"));
    std::fs::write(path("config.toml"), config)?;
    let store = Store::open(&path("source"))?;
    shared::import(&store, [log]);
    let state = store.session("played")?.state_at(u64::MAX)?;
    let messages = state.surface().iter().map(|(_, message)| message.clone());
    let conversation = Conversation {
        system: workload.text(SYSTEM_TOKENS),
        messages: messages.filter(|message| message.role != Role::System).collect(),
        http: shared::http_client()?,
    };
    let mut provider = process::dsh(&path("provider"), &["serve", "--port", "0"]);
    provider.env("DSH_CONFIG", path("config.toml")).env("DSH_TOKEN", TOKEN);
    let provider = Running::start(provider).await?;
    let played = format!("{}/proxy/played/v1", provider.origin());

    println!(
        "| protocol | own, bytes | proxied, bytes | ratio | direct, ms | proxied, ms | an own request, bytes |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for protocol in Protocol::ALL {
        let (name, direct_ms) = (protocol.name(), conversation.resend(protocol, &played).await?);
        let (own_dir, proxy_dir) = (path(&format!("own-{name}")), path(&format!("proxy-{name}")));
        let own = serve(&own_dir, protocol, &played).await?;
        conversation.hold(&own).await?;
        let own_bytes = conversation.compacted_size(own, &own_dir).await?;
        let request_bytes = bytes_of_requests(&own_dir)? / args.steps as u64;
        let proxy = serve(&proxy_dir, protocol, &played).await?;
        let proxied_ms =
            conversation.resend(protocol, &format!("{}/proxy/custom/v1", proxy.origin())).await?;
        let proxied_bytes = conversation.compacted_size(proxy, &proxy_dir).await?;
        let [ratio, direct_ms, proxied_ms] =
            [proxied_bytes as f64 / own_bytes as f64, direct_ms, proxied_ms].map(rounded);
        println!(
            "| {name} | {own_bytes} | {proxied_bytes} | {ratio} | {direct_ms} | {proxied_ms} | {request_bytes} |"
        );
    }

    provider.stop().await
}

async fn serve(dir: &Path, protocol: Protocol, base_url: &str) -> anyhow::Result<Running> {
    let mut command = process::dsh(dir, &["serve", "--port", "0", "--model", MODEL]);
    command.args(["--base-url", base_url, "--protocol", protocol.name()]);
    command.env("DSH_TOKEN", TOKEN).env("DSH_API_KEY", TOKEN);
    Running::start(command).await
}

/// An export leaves our own requests out, so they take what importing it saves.
fn bytes_of_requests(dir: &Path) -> anyhow::Result<u64> {
    let (with, mut log) = (Store::open_for_reading(dir)?, Vec::new());
    export(&with, &["s".to_owned()], Format::Jsonl, &mut log)?;
    let without = Store::open(&dir.with_extension("imported"))?;
    shared::import(&without, [String::from_utf8(log)?]);
    without.compact(Effort::Strong)?;
    let [with, without] =
        [with.stats()?.storage, without.stats()?.storage].map(|it| it.stored() - it.shared);
    Ok(with.saturating_sub(without))
}

fn tools() -> Value {
    json!([{"name": "read"}])
}

impl Conversation {
    async fn post(&self, url: String, body: &Value) -> anyhow::Result<bytes::Bytes> {
        let response = self.http.post(url).bearer_auth(TOKEN).json(body).send().await?;
        Ok(response.error_for_status()?.bytes().await?)
    }

    async fn call(&self, server: &Running, method: &str, payload: Value) -> anyhow::Result<Value> {
        let url = format!("{}/api/{method}", server.origin());
        let reply = self.post(url, &json!({"payload": payload})).await?;
        Ok(serde_json::from_slice::<Value>(&reply)?["result"]["value"].take())
    }

    async fn compacted_size(&self, server: Running, dir: &Path) -> anyhow::Result<u64> {
        self.call(&server, "store.compact", json!({})).await?;
        server.stop().await?;
        Ok(Store::open_for_reading(dir)?.stats()?.file_bytes)
    }

    /// Through the API, with a system prompt that does not change.
    async fn hold(&self, server: &Running) -> anyhow::Result<()> {
        let create = json!({"sessionId": "s", "system": self.system, "tools": tools()});
        self.call(server, "session.create", create).await?;
        for message in self.messages.iter().filter(|message| message.role != Role::Assistant) {
            let content = json!([{"type": "text", "text": message.text()}]);
            let mut payload = json!({"sessionId": "s", "content": content, "wait": true});
            let mut method = "session.prompt";
            if let Some(call_id) = &message.tool_call_id {
                (method, payload["callId"]) = ("session.toolResult", json!(call_id));
            }
            let value = self.call(server, method, payload).await?;
            anyhow::ensure!(value["reason"]["kind"] != "error", "{value}");
        }
        Ok(())
    }

    /// With a new date each time. Gives the median time of an exchange.
    async fn resend(&self, protocol: Protocol, base_url: &str) -> anyhow::Result<f64> {
        let (tools, mut times): (Vec<ToolSpec>, _) = (serde_json::from_value(tools())?, Vec::new());
        for (count, _) in self.messages.iter().enumerate().filter(|it| it.1.role == Role::Assistant)
        {
            let request = Request {
                model: MODEL.to_owned(),
                system: format!("Today is day {count}. {}", self.system),
                messages: self.messages[..count].to_vec(),
                tools: tools.clone(),
                ..Request::default()
            };
            let body = encode(protocol, Dialect::Generic, &request, &|_| None);
            let exchange = self.post(format!("{base_url}{}", protocol.path()), &body);
            times.push(milliseconds(exchange).await.context("a request was refused")?);
        }
        Ok(percentile(&mut times, 0.5))
    }
}
