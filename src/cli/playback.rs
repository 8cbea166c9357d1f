//! `dsh playback`. It needs no store, so it listens by itself.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{bail, ensure};
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{header, request};
use axum::response::Response;
use axum::routing::any;
use axum::serve::ListenerExt;
use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::args::Playback;
use super::program::{self, BASE_URL_VARIABLES, Failed, NO_REQUEST};
use super::terminal::note;
use crate::limits;
use crate::playback::{Recordings, refusal};
use crate::wire::Protocol;
use crate::wire::known::Preset;

const FAKE_KEY: &str = "dsh-playback-has-no-key";
/// Besides the presets' variables. Programs act otherwise once one is set, so none is added.
const OTHER_KEY_VARIABLES: [&str; 4] =
    ["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY", "DSH_API_KEY"];

struct Player {
    recordings: Recordings,
    is_strict: bool,
    speed: f64,
    requests: AtomicUsize,
    misses: AtomicUsize,
}

async fn answer(State(player): State<Arc<Player>>, head: request::Parts, body: Bytes) -> Response {
    if head.headers.contains_key(header::UPGRADE) && body.is_empty() {
        return refusal(426, "upgrade_required", "playback takes no WebSocket; use HTTP");
    }
    let generates = Protocol::at(head.uri.path()).is_some();
    player.requests.fetch_add(generates.into(), Ordering::Relaxed);
    player.recordings.respond(&head, &body, player.is_strict, player.speed).unwrap_or_else(|why| {
        player.requests.fetch_add((!generates).into(), Ordering::Relaxed);
        player.misses.fetch_add(1, Ordering::Relaxed);
        why.lines().enumerate().for_each(|(at, line)| {
            note(format_args!("{}{line}", if at == 0 { "dsh: " } else { "" }))
        });
        Recordings::miss(&head.headers, &why)
    })
}

fn variables(url: &str) -> Vec<(&'static str, String)> {
    let base_urls = BASE_URL_VARIABLES.map(|(name, preset)| {
        (name, format!("{url}/{preset}{}", if preset == "openai" { "/v1" } else { "" }))
    });
    let key_of = |preset: &str| Preset::all().get(preset)?.key.as_deref();
    let others = Preset::all().keys().filter_map(|name| key_of(name)).chain(OTHER_KEY_VARIABLES);
    let keys = BASE_URL_VARIABLES.into_iter().filter_map(|(_, preset)| key_of(preset));
    let keys = keys.chain(others.filter(|name| std::env::var_os(name).is_some()));
    keys.map(|name| (name, FAKE_KEY.to_owned())).chain(base_urls).collect()
}

pub async fn run(Playback { file, speed, strict, command }: Playback) -> anyhow::Result<()> {
    ensure!(speed >= 0.0, "--speed must be 0 or more");
    let recordings = block_in_place(|| Recordings::load(&file))?;
    let player = Arc::new(Player {
        recordings,
        is_strict: strict,
        speed,
        requests: 0.into(),
        misses: 0.into(),
    });
    // Other users of the machine can reach the port, but do not know the path.
    let path = format!("/playback/{}", uuid::Uuid::new_v4().simple());
    let router = Router::new()
        .route(&format!("{path}/{{*rest}}"), any(answer))
        .layer(DefaultBodyLimit::max(limits::BODY_BYTES));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}{path}", listener.local_addr()?);
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let serving = axum::serve(listener, router.with_state(player.clone())).into_future();
    let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
    let ended = program::run(&command, variables(&url)).await?;
    let [requests, misses] =
        [&player.requests, &player.misses].map(|count| count.load(Ordering::Relaxed));
    if requests == 0 {
        note(format_args!("dsh: {NO_REQUEST}"));
        return Err(ended.err().unwrap_or(Failed(1)).into());
    }
    if misses > 0 && ended.is_ok() {
        bail!("{misses} of {requests} requests had no recording");
    }
    Ok(ended?)
}
