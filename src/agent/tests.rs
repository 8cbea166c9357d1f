//! The agent loop against a scripted model, with a real store and no process or socket.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dsh_storage::codec::Streams;
use dsh_storage::log::Header;
use dsh_storage::model::{Block, Chunk, Failure, FinishReason, Message, ToolCall};
use dsh_storage::{Store, json};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Action, Agents, Models};
use crate::config::Config;
use crate::content::Content;
use crate::mcp::McpServers;
use crate::provider::Providers;
use crate::provider::middleware::{Chain, Middleware, Next};
use crate::session::Hub;
use crate::session::frames::Mode;
use crate::shared_store::SharedStore;
use crate::wire::{ChunkStream, Request};

/// Gives each of its answers in turn. One with no `finish` then hangs.
struct Script {
    answers: Mutex<VecDeque<Vec<Chunk>>>,
    store: SharedStore,
    /// At each call, the last message of the request and the last that the store held.
    calls: Arc<Mutex<Vec<(String, String)>>>,
}

impl Middleware for Script {
    fn call<'a>(
        &'a self,
        request: Request,
        _: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>> {
        let stored = self.store.session("s").unwrap().journal().unwrap();
        let stored = stored.state().surface().last().map(|(_, message)| message.text());
        self.calls
            .lock()
            .push((request.messages.last().unwrap().text(), stored.unwrap_or_default()));
        let chunks = self.answers.lock().pop_front().expect("the script has run out");
        Box::pin(async { Ok(stream::iter(chunks).chain(stream::pending()).boxed()) })
    }
}

struct Rig {
    agents: Arc<Agents>,
    calls: Arc<Mutex<Vec<(String, String)>>>,
    _dir: tempfile::TempDir,
}

impl Rig {
    /// With session `s`, which has the tool `ls`.
    fn new(answers: impl IntoIterator<Item = Vec<Chunk>>) -> Self {
        let (dir, config) =
            (tempfile::tempdir().unwrap(), Config::parse("provider = 'demo'").unwrap());
        let store = SharedStore::new(Store::open(dir.path()).unwrap());
        store
            .create(Header::new("s", 0), Some(r#"{"tools":[{"name":"ls"}]}"#.to_owned()))
            .wait()
            .unwrap();
        let (answers, calls) = (Mutex::new(answers.into_iter().collect()), Arc::default());
        let script = Box::new(Script { answers, store: store.clone(), calls: Arc::clone(&calls) });
        let providers = Arc::new(Providers::new(&config, Arc::default()).unwrap());
        let models = Models {
            chain: Chain::new(vec![script], providers.clone(), Arc::clone(&store), Duration::MAX),
            mcp: McpServers::default(),
        };
        let hub = Arc::new(Hub::new(store, Arc::default(), Default::default()));
        let agents = Agents::new(hub, providers, Some(models), config.limits, config.timeouts);
        Self { agents, calls, _dir: dir }
    }

    async fn act(&self, action: Action) {
        self.agents.act(crate::users::Caller::Operator, "s", action).await.unwrap();
    }

    async fn prompt(&self, text: &str, mode: Mode) {
        let message = Box::new(Message::user(vec![Block::text(text)]));
        self.act(Action::Prompt { message, attachments: Vec::new(), mode, stops_turn: false })
            .await;
    }

    /// The data of the stored events of this type, once there are `count` of them.
    async fn events(&self, kind: &str, count: usize) -> Vec<Value> {
        for _ in 0..6000 {
            let session = self.agents.hub.store.session("s").unwrap();
            let lines = session.page_from(0..u64::MAX, Streams::Omit, usize::MAX).unwrap().events;
            let events = lines.iter().map(|line| json::parse::<Value>(line).unwrap());
            let found: Vec<_> = events.filter(|event| event["type"] == kind).collect();
            if found.len() >= count {
                return found.into_iter().map(|mut event| event["data"].take()).collect();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("there were never {count} of {kind}");
    }

    fn last_messages_sent(&self) -> Vec<String> {
        self.calls.lock().iter().map(|(sent, _)| sent.clone()).collect()
    }
}

fn finish(reason: FinishReason) -> Chunk {
    Chunk::Finish { reason, replay_state: None }
}

fn saying(text: &str) -> Vec<Chunk> {
    vec![Chunk::text(0, text), finish(FinishReason::Stop)]
}

fn calling(id: &str) -> Vec<Chunk> {
    let call = ToolCall { id: id.to_owned(), name: "ls".to_owned(), arguments: "{}".to_owned() };
    vec![
        Chunk::BlockEnd { index: 0, block: Block::ToolCall(call).into() },
        finish(FinishReason::ToolCalls),
    ]
}

fn result(call_id: &str, text: &str) -> Action {
    Action::ToolResult {
        call_id: call_id.to_owned(),
        content: Content::text(text),
        is_error: false,
    }
}

#[tokio::test]
async fn what_a_request_holds_is_in_the_store_before_the_model_is_called() {
    let rig = Rig::new([calling("a"), saying("Done."), saying("Again.")]);
    rig.prompt("First.", Mode::Queue).await;
    rig.prompt("Second.", Mode::Queue).await;
    rig.events("tool/call", 1).await;
    rig.act(result("a", "Listed.")).await;
    rig.events("turn/end", 2).await;
    let both = |text: &str| (text.to_owned(), text.to_owned());
    assert_eq!(*rig.calls.lock(), ["First.", "Listed.", "Second."].map(both));
}

#[tokio::test]
async fn a_steering_prompt_joins_the_turn_and_a_queued_one_waits_for_its_own() {
    let rig = Rig::new([calling("a"), saying("Steered."), saying("Queued.")]);
    rig.prompt("Go.", Mode::Queue).await;
    rig.events("tool/call", 1).await;
    rig.prompt("Later.", Mode::Queue).await;
    rig.prompt("Now.", Mode::Steer).await;
    rig.act(result("a", "Listed.")).await;
    assert_eq!(rig.events("turn/end", 2).await.len(), 2);
    assert_eq!(rig.last_messages_sent(), ["Go.", "Now.", "Later."]);
}

#[tokio::test]
async fn a_failed_attempt_is_retried_and_its_text_is_not_history() {
    let failure = Failure { provider_retry_after_ms: Some(1.into()), ..Failure::new("SERVER", "") };
    let rig = Rig::new([vec![Chunk::text(0, "Half"), Chunk::failed(failure)], saying("Whole.")]);
    rig.prompt("Go.", Mode::Queue).await;
    assert_eq!(rig.events("turn/end", 1).await[0]["reason"]["kind"], "completed");
    assert_eq!(rig.last_messages_sent(), ["Go.", "Go."]);
    assert_eq!(rig.events("assistant/attempt", 1).await.len(), 1);
}

#[tokio::test]
async fn a_cancel_keeps_the_visible_text_and_a_shutdown_does_not() {
    let rig = Rig::new([vec![Chunk::text(0, "Kept")], vec![Chunk::text(0, "Cut")]]);
    let chunks_read = async |count| {
        while rig.agents.hub.metrics.chunks.get() < count {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    rig.prompt("One.", Mode::Queue).await;
    rig.prompt("Two.", Mode::Queue).await;
    chunks_read(1).await;
    rig.act(Action::Cancel { turn: Some(1) }).await;
    chunks_read(2).await;
    rig.agents.stop().await;
    let endings = rig.events("turn/end", 2).await;
    assert!(
        endings[0]["reason"]["kind"] == "aborted" && endings[1]["reason"]["kind"] == "interrupted"
    );
    let messages = rig.events("assistant/message", 1).await;
    assert!(messages.len() == 1 && messages[0]["message"]["content"][0]["text"] == "Kept");
}
