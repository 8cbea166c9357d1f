//! MCP servers over HTTP that change, restart, redirect, or speak only the newest revision.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Method, StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Barrier, Notify};
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[derive(Default)]
pub struct Behaviour {
    pub tools: Vec<Value>,
    /// What every call gives, as it is sent. Otherwise a call gives its tool's name.
    pub result: Option<Vec<u8>>,
    pub answers_in_events: bool,
    /// What follows the data of an answer's event, in place of a blank line in CRLF.
    event_end: Option<&'static str>,
    only_discovers: bool,
    next_cursor: Option<&'static str>,
    /// Requests in any other session are refused, with this status.
    session: Option<(&'static str, StatusCode)>,
    /// The answer to requests for `/mcp`.
    redirect: Option<(StatusCode, String)>,
    /// Calls are answered only once enough of them have arrived.
    quorum: Option<Arc<Barrier>>,
    /// Requests with this method fail with this status, after they have been counted.
    failing: Option<(&'static str, StatusCode)>,
    calls: usize,
    lists: usize,
}

#[derive(Clone)]
pub struct ToolServer {
    url: String,
    pub behaviour: Arc<Mutex<Behaviour>>,
    change: Arc<Notify>,
    stop: CancellationToken,
}

pub fn tools(names: &[&str]) -> Vec<Value> {
    names.iter().map(|name| json!({"name": name, "inputSchema": {"type": "object"}})).collect()
}

impl ToolServer {
    pub async fn offering(names: &[&str]) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            url: format!("http://{}/mcp", listener.local_addr().unwrap()),
            behaviour: Arc::new(Mutex::new(Behaviour {
                tools: tools(names),
                ..Default::default()
            })),
            change: Arc::default(),
            stop: CancellationToken::new(),
        };
        let router = Router::new().fallback(answer).with_state(server.clone());
        let stopped = server.stop.clone().cancelled_owned();
        tokio::spawn(axum::serve(listener, router).with_graceful_shutdown(stopped).into_future());
        server
    }

    /// A service that knows this server as `web`.
    pub async fn start(&self, more_config: &str) -> (Dsh, Viewer) {
        start(Chat, &format!("[mcp.web]\nurl = '{}'\nallow = ['*']\n{more_config}", self.url)).await
    }

    /// Events that start with `first`, and then announce each change.
    fn announcements(&self, first: String, params: Value) -> Response {
        let notice = event(&notification("tools/list_changed", &params));
        let changes = stream::unfold(self.change.clone(), async |change| {
            change.notified().await;
            Some(((), change))
        });
        let events = stream::iter([first]).chain(changes.map(move |()| notice.clone()));
        let events = events.take_until(self.stop.clone().cancelled_owned());
        (EVENT_STREAM, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
    }
}

const EVENT_STREAM: [(&str, &str); 1] = [("content-type", "text/event-stream")];

fn event(message: &Value) -> String {
    format!("data: {message}\n\n")
}

fn notification(name: &str, params: &Value) -> Value {
    json!({"jsonrpc": "2.0", "method": format!("notifications/{name}"), "params": params})
}

async fn answer(State(server): State<ToolServer>, head: Parts, body: Bytes) -> Response {
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let (id, method) = (&request["id"], request["method"].as_str().unwrap_or_default());
    let quorum = server.behaviour.lock().quorum.clone();
    if let (Some(quorum), "tools/call") = (quorum, method) {
        quorum.wait().await;
    }
    let mut behaviour = server.behaviour.lock();
    if let (Some((status, location)), "/mcp") = (&behaviour.redirect, head.uri.path()) {
        return (*status, [("location", location.clone())]).into_response();
    }
    if let Some((session, status)) = behaviour.session
        && method != "initialize"
        && head.headers["mcp-session-id"] != session
    {
        return (status, "No valid session ID").into_response();
    }
    let capabilities = json!({"tools": {"listChanged": true}});
    let result = match method {
        _ if head.method == Method::GET => return server.announcements(":\n\n".into(), json!({})),
        _ if id.is_null() => return StatusCode::ACCEPTED.into_response(),
        "initialize" if behaviour.only_discovers => {
            let error = json!({"code": -32601, "message": "no such method"});
            let refusal = json!({"jsonrpc": "2.0", "id": id, "error": error});
            return (StatusCode::BAD_REQUEST, axum::Json(refusal)).into_response();
        }
        "initialize" => json!({
            "protocolVersion": "2025-06-18",
            "capabilities": capabilities,
            "serverInfo": {"name": "mock", "version": "1"},
        }),
        "server/discover" => json!({
            "resultType": "complete",
            "supportedVersions": ["2026-07-28"],
            "capabilities": capabilities,
            "ttlMs": 0,
            "cacheScope": "private",
        }),
        "subscriptions/listen" => {
            let params = json!({
                "_meta": {"io.modelcontextprotocol/subscriptionId": id},
                "notifications": request["params"]["notifications"],
            });
            let first = event(&notification("subscriptions/acknowledged", &params));
            return server.announcements(first, json!({"_meta": params["_meta"]}));
        }
        "tools/list" => {
            behaviour.lists += 1;
            json!({"tools": behaviour.tools, "nextCursor": behaviour.next_cursor})
        }
        _ => {
            behaviour.calls += 1;
            json!({"content": [{"type": "text", "text": request["params"]["name"]}]})
        }
    };
    if let Some((_, status)) = behaviour.failing.filter(|(failing, _)| *failing == method) {
        let error = json!({"code": -32002, "message": "The checkout session has no receipt."});
        return (status, axum::Json(json!({"jsonrpc": "2.0", "id": id, "error": error})))
            .into_response();
    }
    let scripted = behaviour.result.clone().filter(|_| method == "tools/call");
    let result = scripted.unwrap_or_else(|| result.to_string().into_bytes());
    let message =
        [format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"#).as_bytes(), &result, b"}"].concat();
    let mut response = if behaviour.answers_in_events {
        let end = behaviour.event_end.unwrap_or("\r\n\r\n");
        (EVENT_STREAM, [b"event: message\r\ndata: ", &message[..], end.as_bytes()].concat())
    } else {
        ([("content-type", "application/json")], message)
    }
    .into_response();
    if let Some((session, _)) = behaviour.session {
        response.headers_mut().insert("mcp-session-id", session.parse().unwrap());
    }
    response
}

/// Has the model call a tool, and gives the result's message.
pub async fn call(dsh: &Dsh, viewer: &mut Viewer, tool: &str) -> Value {
    dsh.mock.script([Answer::calling(Chat, &[("", tool, "{}")])]);
    dsh.prompt("s", "Run it.").await;
    let mut result = viewer.event("tool/result").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    result["message"].take()
}

/// The MCP tools that the model is offered in a new turn.
async fn offered(dsh: &Dsh, viewer: &mut Viewer) -> Vec<String> {
    dsh.prompt("s", "Hello.").await;
    viewer.turn_end().await;
    let body = dsh.mock.last_body();
    let names = body["tools"].as_array().unwrap().iter().map(|tool| &tool["function"]["name"]);
    names.filter(|name| *name != "ls").map(|name| name.as_str().unwrap().to_owned()).collect()
}

async fn until_offered(dsh: &Dsh, viewer: &mut Viewer, names: &[&str]) {
    let started = std::time::Instant::now();
    while offered(dsh, viewer).await != names {
        assert!(started.elapsed() < PATIENCE, "never offered {names:?}: {}", dsh.log());
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn either_revision_connects_runs_a_tool_and_announces_changes() {
    for only_discovers in [false, true] {
        let server = ToolServer::offering(&["old"]).await;
        server.behaviour.lock().only_discovers = only_discovers;
        server.behaviour.lock().session = (!only_discovers).then_some(("1", StatusCode::NOT_FOUND));
        let (dsh, mut viewer) = server.start("").await;
        assert_eq!(call(&dsh, &mut viewer, "mcp__web__old").await["content"], text("old"));
        // The second change comes too late for the refreshes that follow a start.
        for name in ["new", "newer"] {
            server.behaviour.lock().tools = tools(&[name]);
            server.change.notify_one();
            until_offered(&dsh, &mut viewer, &[&format!("mcp__web__{name}")]).await;
        }
    }
}

#[tokio::test]
async fn a_new_session_finds_changes_that_were_not_announced() {
    let server = ToolServer::offering(&["old"]).await;
    let (dsh, mut viewer) = server.start("").await;
    assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__old"]);
    server.behaviour.lock().tools = tools(&["new"]);
    dsh.ok("session.create", json!({})).await;
    until_offered(&dsh, &mut viewer, &["mcp__web__new"]).await;
    let lists = server.behaviour.lock().lists;
    offered(&dsh, &mut viewer).await;
    assert_eq!(server.behaviour.lock().lists, lists, "a turn alone asks for no list");
}

#[tokio::test]
async fn a_server_that_restarted_runs_the_call_once_and_is_asked_for_its_tools() {
    for status in [StatusCode::NOT_FOUND, StatusCode::BAD_REQUEST] {
        let server = ToolServer::offering(&["run"]).await;
        server.behaviour.lock().session = Some(("before", status));
        let (dsh, mut viewer) = server.start("").await;
        assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__run"]);
        server.behaviour.lock().session = Some(("after", status));
        server.behaviour.lock().tools = tools(&["run", "new"]);
        assert_eq!(call(&dsh, &mut viewer, "mcp__web__run").await["content"], text("run"));
        assert_eq!(server.behaviour.lock().calls, 1);
        until_offered(&dsh, &mut viewer, &["mcp__web__run", "mcp__web__new"]).await;
    }
}

#[tokio::test]
async fn a_server_that_has_died_is_logged_and_its_tools_are_withdrawn() {
    let server = ToolServer::offering(&["run"]).await;
    let (dsh, mut viewer) = server.start("").await;
    assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__run"]);
    server.stop.cancel();
    eventually("its end", async || dsh.http.post(&server.url).send().await.is_err()).await;
    assert_eq!(call(&dsh, &mut viewer, "mcp__web__run").await["isError"], true);
    until_offered(&dsh, &mut viewer, &[]).await;
    eventually("the warning", async || dsh.log().contains("an MCP server is unavailable")).await;
    let log = dsh.log();
    let warning = log.lines().find(|line| line.contains("is unavailable")).unwrap();
    assert!(warning.matches("refused").count() == 1 && !warning.contains("rmcp"), "{warning}");
}

#[tokio::test]
async fn many_calls_run_at_once_on_a_server_that_answers_in_json() {
    const CALLS: usize = 50;
    let server = ToolServer::offering(&["run"]).await;
    server.behaviour.lock().quorum = Some(Arc::new(Barrier::new(CALLS)));
    let (dsh, mut viewer) = server.start("").await;
    let ids: Vec<_> = (0..CALLS).map(|n| format!("call{n}")).collect();
    let calls: Vec<_> = ids.iter().map(|id| (&id[..], "mcp__web__run", "{}")).collect();
    dsh.mock.script([Answer::calling(Chat, &calls)]);
    dsh.prompt("s", "Go.").await;
    viewer.turn_end().await;
    let results = of_type(&viewer.events, "tool/result");
    assert_eq!(results.iter().filter(|it| it["message"]["content"] == text("run")).count(), CALLS);
}

#[tokio::test]
async fn a_redirect_is_followed_within_its_origin() {
    for status in [301, 302, 307, 308] {
        let server = ToolServer::offering(&["run"]).await;
        server.behaviour.lock().redirect = Some((status.try_into().unwrap(), "/mcp/".to_owned()));
        let (dsh, mut viewer) = server.start("").await;
        assert_eq!(call(&dsh, &mut viewer, "mcp__web__run").await["content"], text("run"));
    }
}

#[tokio::test]
async fn a_redirect_to_another_origin_or_in_a_circle_is_not_followed() {
    let other = Mock::start().await;
    for (location, cause) in [(&other.url[..], "another origin"), ("/mcp", "more than 5 times")] {
        let server = ToolServer::offering(&["run"]).await;
        server.behaviour.lock().redirect = Some((StatusCode::TEMPORARY_REDIRECT, location.into()));
        let (dsh, _viewer) = server.start("").await;
        eventually(cause, async || dsh.log().contains(cause)).await;
    }
    // Only the slash is taken from this one.
    let server = ToolServer::offering(&["run"]).await;
    server.behaviour.lock().redirect = Some((StatusCode::FOUND, format!("{}/mcp/", other.url)));
    let (dsh, mut viewer) = server.start("").await;
    assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__run"]);
    assert!(other.received().is_empty());
}

#[tokio::test]
async fn tools_whose_names_collide_each_get_one_whatever_their_order() {
    let long = ["first", "second"].map(|end| "x".repeat(70) + end);
    let own_names = ["a.b", "a_b", "a/b", &long[0], &long[1]];
    let server = ToolServer::offering(&own_names).await;
    let (dsh, mut viewer) = server.start("").await;
    let names = offered(&dsh, &mut viewer).await;
    assert_eq!((names.len(), &names[1][..]), (own_names.len(), "mcp__web__a_b"));
    for (name, own_name) in names.iter().zip(own_names) {
        assert!(name.len() <= 64);
        assert_eq!(call(&dsh, &mut viewer, name).await["content"], text(own_name));
    }
    server.behaviour.lock().tools.reverse();
    let (dsh, mut viewer) = server.start("").await;
    assert!(offered(&dsh, &mut viewer).await.iter().rev().eq(&names));
}

#[tokio::test]
async fn the_config_chooses_which_tools_are_offered() {
    let server = ToolServer::offering(&["read", "write"]).await;
    let (dsh, mut viewer) = server.start("tools = ['read', 'misspelt']").await;
    assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__read"]);
    assert_eq!(call(&dsh, &mut viewer, "mcp__web__write").await["isError"], true);
    assert_eq!(server.behaviour.lock().calls, 0);
    eventually("the warning", async || dsh.log().contains("misspelt")).await;
}

#[tokio::test]
async fn one_odd_tool_does_not_hide_the_others() {
    let server = ToolServer::offering(&["plain", "plain"]).await;
    server.behaviour.lock().tools.extend([
        json!({"name": "bare"}),
        json!({"name": "odd", "inputSchema": null, "description": 1, "annotations": "none"}),
        json!({"description": "nameless"}),
    ]);
    let (dsh, mut viewer) = server.start("").await;
    let expected = ["plain", "bare", "odd"].map(|name| format!("mcp__web__{name}"));
    assert_eq!(offered(&dsh, &mut viewer).await, expected);
}

#[tokio::test]
async fn a_call_that_fails_like_an_ended_session_is_not_sent_again() {
    for status in [StatusCode::NOT_FOUND, StatusCode::BAD_REQUEST] {
        let server = ToolServer::offering(&["run"]).await;
        server.behaviour.lock().session = Some(("1", status));
        server.behaviour.lock().failing = Some(("tools/call", status));
        let (dsh, mut viewer) = server.start("").await;
        let result = call(&dsh, &mut viewer, "mcp__web__run").await.to_string();
        assert!(result.contains("has no receipt") && !result.contains("Transport"), "{result}");
        assert_eq!(server.behaviour.lock().calls, 1);
    }
}

#[tokio::test]
async fn a_list_that_is_refused_leaves_the_connection_and_the_tools() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        let server = ToolServer::offering(&["run"]).await;
        let (dsh, mut viewer) = server.start("").await;
        assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__run"]);
        server.behaviour.lock().failing = Some(("tools/list", status));
        dsh.ok("session.create", json!({})).await;
        eventually("the warning", async || dsh.log().contains("did not list its tools")).await;
        assert_eq!(call(&dsh, &mut viewer, "mcp__web__run").await["content"], text("run"));
        assert!(!dsh.log().contains("was lost"));
    }
}

#[tokio::test]
async fn an_event_may_end_in_carriage_returns_or_with_the_stream() {
    let server = ToolServer::offering(&["run"]).await;
    server.behaviour.lock().answers_in_events = true;
    let (dsh, mut viewer) = server.start("").await;
    for end in ["\r\r", "\r\r: more\r", "\n", ""] {
        server.behaviour.lock().event_end = Some(end);
        assert_eq!(call(&dsh, &mut viewer, "mcp__web__run").await["content"], text("run"));
    }
}

#[tokio::test]
async fn a_cursor_that_repeats_ends_the_list() {
    let server = ToolServer::offering(&["run"]).await;
    server.behaviour.lock().next_cursor = Some("same");
    let (dsh, mut viewer) = server.start("").await;
    assert_eq!(offered(&dsh, &mut viewer).await, ["mcp__web__run"]);
}
