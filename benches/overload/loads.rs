//! What the unruly callers do. Each load checks that it was met as the manual says.

use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, try_join_all};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::shared::script::{self, Pace};
use crate::target::{Api, Target, read_until};

pub type Load<'a> = LocalBoxFuture<'a, anyhow::Result<()>>;
type Named = (&'static str, fn(&Target) -> Load<'_>);

pub const ALL: [Named; 10] = [
    ("100 viewers of an 8 MiB prompt do not read", |target| Box::pin(stalled_viewers(&target.api))),
    ("5 sockets with 200 such subscriptions do not read", |target| {
        Box::pin(stalled_sockets(&target.api))
    }),
    ("1,000 prompts queue up, and run", |target| Box::pin(long_queue(&target.api))),
    ("bodies of millions of values, parts or texts", |target| Box::pin(dense_bodies(&target.api))),
    ("imports of two million bad headers or lines", |target| Box::pin(bad_imports(&target.api))),
    ("36 callers ask for store.stats, and leave", |target| Box::pin(abandoned_scans(&target.api))),
    ("chunked bodies never end", |target| Box::pin(unfinished_bodies(&target.api))),
    ("3,000 silent connections, with 1,024 descriptors", |target| {
        Box::pin(silent_connections(&target.api))
    }),
    ("providers flood comments and blank lines", |target| Box::pin(provider_floods(&target.api))),
    ("an MCP server floods notifications", |target| Box::pin(mcp_flood(target))),
];

pub fn pause<'a>(seconds: u64) -> Load<'a> {
    Box::pin(async move {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(())
    })
}

async fn large_session(api: &Api) -> anyhow::Result<Value> {
    let (id, mut socket) = api.create(json!({})).await?;
    api.prompt(&id, &"word ".repeat(dsh::limits::PROMPT_BYTES / 5)).await?;
    read_until(&mut socket, "turn/end").await.map(|_| id)
}

async fn stalled_viewers(api: &Api) -> anyhow::Result<()> {
    let ids = [large_session(api).await?];
    let _stalled = try_join_all((0..100).map(|_| api.subscribe(&ids))).await?;
    pause(3).await?;
    read_until(&mut api.subscribe(&ids).await?, "session/subscribed").await.map(drop)
}

async fn stalled_sockets(api: &Api) -> anyhow::Result<()> {
    let (parent, mut forks) = (large_session(api).await?, Vec::new());
    for _ in 0..200 {
        forks.push(
            api.call("session.fork", json!({"sessionId": parent})).await?["sessionId"].take(),
        );
    }
    let _stalled = try_join_all((0..5).map(|_| api.subscribe(&forks))).await?;
    pause(3).await
}

async fn long_queue(api: &Api) -> anyhow::Result<()> {
    const QUEUED: usize = 1000;
    let (id, mut socket) = api.create(json!({})).await?;
    let queueing = async {
        api.prompt(&id, &script::prompt(Pace::Stamped, 80 * 600)).await?;
        for _ in 0..QUEUED {
            api.prompt(&id, &script::prompt(Pace::Fast, 3)).await?;
        }
        api.call("session.cancel", json!({"sessionId": id})).await
    };
    let last_end = format!(r#""data":{{"turn":{},"reason""#, QUEUED + 1);
    let (_, bytes) = tokio::try_join!(queueing, read_until(&mut socket, &last_end))?;
    ensure!(bytes < 20 << 20, "its viewer was sent {} MiB", bytes >> 20);
    Ok(())
}

async fn dense_bodies(api: &Api) -> anyhow::Result<()> {
    let (id, _) = api.create(json!({})).await?;
    let list = |item: &str, count| format!("[{}{item}]", format!("{item},").repeat(count));
    let (zeros, parts) = (list("0", 20 << 20), list(r#"{"type":"text","text":"a"}"#, 1_000_000));
    for (method, body) in [
        ("session.configure", format!(r#"{{"payload":{{"sessionId":{id},"tools":{zeros}}}}}"#)),
        ("session.list", format!(r#"{{"rpcId":{zeros},"payload":{{}}}}"#)),
        ("session.prompt", format!(r#"{{"payload":{{"sessionId":{id},"content":{parts}}}}}"#)),
        ("markdown.render", format!(r#"{{"payload":{{"texts":{}}}}}"#, list(r#""a""#, 10 << 20))),
    ] {
        let body = Bytes::from(body);
        let replies = try_join_all((0..8).map(|_| api.post(method, body.clone()))).await?;
        ensure!(replies.iter().all(|(status, _)| *status == 413), "{method} was not refused");
    }
    Ok(())
}

async fn bad_imports(api: &Api) -> anyhow::Result<()> {
    let header = dsh::storage::log::Header::new("salvaged", 0).line().to_owned() + "\n";
    for (route, first, line) in [
        ("session.import", "", "{\"type\":\"session\"}\n"),
        ("session.import?salvage=true", &header[..], "x\n"),
    ] {
        let lines = first.to_owned() + &line.repeat(2_000_000);
        let compressed = zstd::encode_all(lines.as_bytes(), 3)?;
        let (_, reply) = api.post(route, compressed).await?;
        ensure!(reply.len() < 1 << 20, "{route} gave {} bytes", reply.len());
    }
    Ok(())
}

async fn abandoned_scans(api: &Api) -> anyhow::Result<()> {
    let call = "content-length: 14\r\n\r\n{\"payload\":{}}";
    let callers = try_join_all((0..36).map(|_| api.begin_call("store.stats", call))).await?;
    pause(1).await?;
    drop(callers);
    api.call("session.list", json!({})).await?;
    api.call("store.stats", json!({})).await.map(drop)
}

async fn unfinished_bodies(api: &Api) -> anyhow::Result<()> {
    let begun = "transfer-encoding: chunked\r\n\r\n1\r\n{\r\n";
    let _unfinished =
        try_join_all((0..16).map(|_| api.begin_call("session.prompt", begun))).await?;
    let (id, _) = api.create(json!({})).await?;
    let cancel = json!({"payload": {"sessionId": id}}).to_string();
    let chunked =
        reqwest::Body::wrap_stream(futures_util::stream::iter([std::io::Result::Ok(cancel)]));
    let (status, _) =
        tokio::time::timeout(Duration::from_secs(1), api.post("session.cancel", chunked)).await??;
    ensure!(status == 200, "the cancel gave {status}");
    pause(2).await
}

async fn silent_connections(api: &Api) -> anyhow::Result<()> {
    let mut silent = Vec::new();
    for _ in 0..3000 {
        silent.push(api.connect().await?);
    }
    pause(3).await
}

async fn provider_floods(api: &Api) -> anyhow::Result<()> {
    let flooded_turns = async |_| {
        let (id, mut socket) = api.create(json!({"provider": "flood"})).await?;
        for _ in 0..4 {
            api.prompt(&id, "Hello.").await?;
            read_until(&mut socket, r#""reason":{"kind":"error","error""#).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..4).map(flooded_turns)).await.map(drop)
}

async fn mcp_flood(target: &Target) -> anyhow::Result<()> {
    std::fs::write(target.dir.path().join("flood"), "")?;
    pause(5).await
}

/// Starts a provider that sends, by turns, comments and blank lines without end, and gives its URL.
pub async fn flooding_provider() -> anyhow::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        for filler in [": keep-alive\n\n", "\n"].into_iter().cycle() {
            let Ok((mut connection, _)) = listener.accept().await else { return };
            tokio::spawn(async move {
                let flood = filler.repeat(64 << 10);
                connection.read_u8().await.ok();
                connection.write_all(b"HTTP/1.1 200 OK\r\n\r\n: begun\n\n").await.ok();
                while connection.write_all(flood.as_bytes()).await.is_ok() {}
            });
        }
    });
    Ok(url)
}
