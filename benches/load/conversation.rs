//! One client's conversation, whichever side keeps its history.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dsh::provider::Protocol;
use serde_json::{Value, json};

use crate::server::{Server, Socket};
use crate::shared::http_client;
use crate::shared::script::{Pace, Script, TOOL};
use crate::shared::workload::Workload;
use crate::viewer::watch;

/// With these, an agent's request takes about 60 kB.
const SYSTEM_TOKENS: usize = 2000;
const TOOLS: usize = 15;
const TOOL_TOKENS: usize = 150;
const EARLIER_STEPS: usize = 20;
const EARLIER_DELTAS: usize = 100;
const RESULT_TOKENS: usize = 250;

/// Where a client sends its whole history with each request.
#[derive(Clone)]
pub struct Gateway {
    pub base_url: String,
    pub key: String,
    pub model: String,
    pub protocol: Protocol,
}

#[derive(Clone)]
pub enum Way<'a> {
    Api(&'a Server),
    Gateway(Gateway),
}

enum Keeper<'a> {
    Server { server: &'a Server, id: String, socket: Box<Socket> },
    Client { gateway: Gateway, http: reqwest::Client, request: Value },
}

pub struct Conversation<'a> {
    keeper: Keeper<'a>,
    workload: Workload,
    /// The call that the last answer ended in.
    call_id: Option<String>,
}

impl<'a> Conversation<'a> {
    /// An agent's has a system prompt, tools and a turn of many steps behind it.
    pub async fn start(way: &Way<'a>, is_agent: bool, seed: u64) -> anyhow::Result<Self> {
        let mut product = Workload::new(20);
        let system = product.text(SYSTEM_TOKENS);
        let tools = Vec::from_iter((0..TOOLS).map(|number| {
            let name = if number == 0 { TOOL.to_owned() } else { format!("tool_{number}") };
            let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
            json!({"name": name, "description": product.text(TOOL_TOKENS), "parameters": parameters})
        }));
        let keeper = match way.clone() {
            Way::Api(server) => {
                let id = server.create().await?;
                if is_agent {
                    let settings = json!({"sessionId": id, "system": system, "tools": tools});
                    server.call_ours("configure", settings).await?;
                }
                Keeper::Server { server, socket: server.follow(&id, false).await?.into(), id }
            }
            Way::Gateway(gateway) => {
                let mut request = json!({"model": gateway.model, "max_tokens": 9999, "stream": true, "messages": []});
                if is_agent {
                    let wrap = |tool| json!({"type": "function", "function": tool});
                    request["tools"] = tools.into_iter().map(wrap).collect();
                    request["messages"] = json!([{"role": "system", "content": system}]);
                }
                Keeper::Client { gateway, http: http_client()?, request }
            }
        };
        let mut conversation = Self { keeper, workload: Workload::new(seed), call_id: None };
        for left in (0..if is_agent { EARLIER_STEPS } else { 0 }).rev() {
            conversation.step(Pace::Fast, EARLIER_DELTAS, left > 0).await?;
        }
        Ok(conversation)
    }

    /// Sends a prompt, or the result that is due, and checks that all of the answer comes. Gives the
    /// time to a gateway's first byte.
    pub async fn step(
        &mut self,
        pace: Pace,
        deltas: usize,
        ends_in_call: bool,
    ) -> anyhow::Result<Option<Duration>> {
        let mut script = Script::new(pace, deltas);
        script.ends_in_call = ends_in_call;
        let call_id = std::mem::replace(&mut self.call_id, ends_in_call.then(|| script.call_id()));
        let text =
            self.workload.text(call_id.as_ref().map_or(20, |_| RESULT_TOKENS)) + &script.prompt();
        match &mut self.keeper {
            Keeper::Server { server, id, socket } => {
                let sending = async {
                    let Some(call_id) = call_id else { return server.prompt(id, &text).await };
                    let content = json!([{"type": "text", "text": text}]);
                    let result = json!({"sessionId": id, "callId": call_id, "content": content});
                    server.call_ours("toolResult", result).await
                };
                let (_, watched) = tokio::try_join!(sending, watch(socket))?;
                ensure!(watched.frames == deltas, "{} of {deltas} deltas came", watched.frames);
                Ok(None)
            }
            Keeper::Client { gateway, http, request } => {
                let add = |request: &mut Value, message| {
                    if let Value::Array(all) = &mut request["messages"] {
                        all.push(message);
                    }
                };
                add(
                    request,
                    match call_id {
                        Some(id) => json!({"role": "tool", "tool_call_id": id, "content": text}),
                        None => json!({"role": "user", "content": text}),
                    },
                );
                let (first_byte, text) = gateway.ask(http, request).await?;
                ensure!(text == script.text(), "another answer came: {text:.200}");
                let mut answer = json!({"role": "assistant", "content": text});
                if ends_in_call {
                    answer["tool_calls"] = json!([script.call()]);
                }
                add(request, answer);
                Ok(Some(first_byte))
            }
        }
    }
}

impl Gateway {
    async fn ask(
        &self,
        http: &reqwest::Client,
        body: &Value,
    ) -> anyhow::Result<(Duration, String)> {
        let url = format!("{}{}", self.base_url.trim_end_matches('/'), self.protocol.path());
        let (request, started) = (http.post(url).bearer_auth(&self.key).json(body), Instant::now());
        let mut response = request.send().await?.error_for_status()?;
        let first = response.chunk().await?.context("the answer is empty")?;
        let first_byte = started.elapsed();
        let events = String::from_utf8([first, response.bytes().await?].concat())?;
        let text = |line: &str| {
            let event: Value = serde_json::from_str(line.strip_prefix("data:")?).ok()?;
            let text = event["choices"][0]["delta"]["content"].as_str();
            text.or(event["delta"]["text"].as_str()).map(str::to_owned)
        };
        Ok((first_byte, events.lines().filter_map(text).collect()))
    }
}
