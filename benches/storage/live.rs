//! Plays conversations through the API, all at once and with their recorded gaps.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dsh::api::methods::{ContentPart, Create, Prompt, ToolResult};
use dsh::client::{Client, Frame};
use dsh::config::{Config, DEMO};
use dsh::provider::{Request, ToolSpec};
use dsh::runtime::{ChunkStream, Middleware, Next};
use dsh::storage::codec::Streams;
use dsh::storage::model::{Failure, Message, Record, TimedChunk, expand};
use dsh::storage::view::Event;
use dsh::storage::{Store, StoreError};
use dsh::{Server, Service, Settings};
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

type Answers = VecDeque<Vec<Record>>;

/// Answers each session's requests with its recorded attempts, in order.
struct Recordings(Mutex<HashMap<String, Answers>>);

impl Middleware for Recordings {
    fn call<'a>(
        &'a self,
        request: Request,
        _: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>> {
        let recorded = self.0.lock().get_mut(&request.session_id).and_then(VecDeque::pop_front);
        Box::pin(async move {
            let chunks = expand(
                &recorded.ok_or_else(|| Failure::new("UNKNOWN", "the recording has run out"))?,
            );
            let (started, first) = (Instant::now(), chunks.first().map_or(0, |timed| timed.time));
            let paced = move |TimedChunk { time, chunk }| async move {
                sleep_until(
                    started + Duration::from_millis((time - first).clamp(0, 600_000) as u64),
                )
                .await;
                chunk
            };
            Ok(stream::iter(chunks).then(paced).boxed())
        })
    }
}

#[derive(Default)]
pub struct Script {
    pub id: String,
    /// What the user and the tools said, and the model's messages that call those tools.
    pub messages: Vec<Arc<Message>>,
    pub answers: Answers,
}

impl Script {
    pub fn of(store: &Store, id: &str) -> Result<Self, StoreError> {
        let (mut messages, mut answers) = (Vec::new(), VecDeque::new());
        store.session(id)?.entries(0..u64::MAX, Streams::Include, |entry| match entry.event {
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                answers.extend(attempt.message.is_some().then_some(attempt.stream));
                messages.extend(attempt.message);
            }
            event => messages.extend(event.message().cloned()),
        })?;
        Ok(Self { id: id.to_owned(), messages, answers })
    }
}

async fn converse(client: &Client, id: &str, messages: &[Arc<Message>]) -> anyhow::Result<()> {
    let content = |message: &Message| vec![ContentPart::Text { text: message.text() }];
    let names: std::collections::BTreeSet<_> = messages
        .iter()
        .flat_map(|message| message.tool_calls())
        .map(|call| call.name.clone())
        .collect();
    let tools = names.into_iter().map(|name| ToolSpec {
        strict: false,
        name,
        description: String::new(),
        parameters: serde_json::json!({}),
    });
    let tools = Some(Vec::from_iter(tools)).filter(|tools| !tools.is_empty());
    let settings = Settings { tools, ..Settings::default() };
    client.call(Create { session_id: Some(id.to_owned()), settings, ..Create::default() }).await?;
    let mut socket = client.follow(id).await?;
    socket.next().await?;
    for prompt in messages.iter().filter(|message| message.is_prompt()) {
        client
            .call(Prompt {
                session_id: id.to_owned(),
                content: content(prompt),
                ..Prompt::default()
            })
            .await?;
        loop {
            let Frame::Event { event } = socket.next().await? else { continue };
            if event["type"] == "turn/end" {
                break;
            }
            if let (Some(call_id), true) =
                (event["data"]["callId"].as_str(), event["data"]["executor"] == "client")
            {
                let result = messages
                    .iter()
                    .find(|message| message.tool_call_id.as_deref() == Some(call_id));
                let content = result.map(|result| content(result)).unwrap_or_default();
                client
                    .call(ToolResult {
                        wait: None,
                        session_id: id.to_owned(),
                        call_id: call_id.to_owned(),
                        content,
                        is_error: None,
                    })
                    .await?;
            }
        }
    }
    Ok(())
}

/// Takes as long as the longest conversation did. Returns the size that the idle server reaches.
#[tokio::main(flavor = "current_thread")]
pub async fn play(scripts: Vec<Script>, dir: &Path) -> anyhow::Result<u64> {
    let (mut conversations, mut recordings) = (Vec::new(), HashMap::new());
    for Script { id, messages, answers } in scripts {
        recordings.insert(id.clone(), answers);
        conversations.push((id, messages));
    }
    let config = Config { provider: Some(DEMO.to_owned()), ..Config::default() };
    let service =
        Service::new(Store::open(dir)?, config, vec![Box::new(Recordings(recordings.into()))])?;
    let server = Server::start(service, dir, "127.0.0.1:0".parse()?, None).await?;
    let client = Client::new(server.address().clone())?;
    try_join_all(conversations.iter().map(|(id, messages)| converse(&client, id, messages)))
        .await?;
    let bytes = crate::size_when_idle(dir);
    server.stop().await;
    bytes
}
