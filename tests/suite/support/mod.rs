mod answer;
pub mod cluster;
mod mock;
mod process;
mod viewer;

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

pub use answer::Answer;
pub use mock::{Mock, Reply, Step};
pub use process::{Dsh, KEY, Output, TOKEN};
pub use viewer::Viewer;

pub use dsh::provider::Protocol::{self, Chat, Messages, Responses};

/// No test waits longer than this for anything.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A PNG of one pixel.
pub const PIXEL: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";

/// A server with session `s`, and a viewer of it.
pub async fn start(protocol: Protocol, config: &str) -> (Dsh, Viewer) {
    let dsh = Dsh::start(protocol, config).await;
    dsh.ok("session.create", json!({"sessionId": "s", "tools": [{"name": "ls"}]})).await;
    let viewer = dsh.follow("s").await;
    (dsh, viewer)
}

pub fn text(text: &str) -> Value {
    json!([{"type": "text", "text": text}])
}

pub fn of_type<'a>(events: &'a [Value], kind: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["type"] == kind).map(|event| &event["data"]).collect()
}

pub async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let started = std::time::Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A path that `.ci/run` provides. Suites that need one are ignored by default, and fail without it.
pub fn provided(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}, as .ci/run does")).into()
}

pub fn in_repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn number_from_env(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// Several, whatever the machine has, unless the run asks for another number.
pub fn token_threads() -> usize {
    number_from_env("DSH_THREADS", 3) as usize
}

/// The seqs of the events of one type.
pub fn seqs_of(events: &[Value], kind: &str) -> Vec<Value> {
    events.iter().filter(|event| event["type"] == kind).map(|event| event["seq"].clone()).collect()
}

/// What a request on Chat says, as in `system: Be brief. | user: Hello.`
pub fn said(body: &Value) -> String {
    let line = |it: &Value| {
        format!("{}: {}", it["role"].as_str().unwrap(), it["content"].as_str().unwrap())
    };
    body["messages"].as_array().unwrap().iter().map(line).collect::<Vec<_>>().join(" | ")
}
