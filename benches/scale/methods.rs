//! The methods and routes that need no provider.

use anyhow::Context;
use serde_json::{Value, json};

use crate::place::{COMMON_AND_ABSENT, Figures, Place, RUNS, caller, of, serve};
use crate::shared::process::Running;
use crate::shared::{self, median_of, milliseconds};

const FIRST_ATTEMPT: u64 = 9;

/// Compacts the store through a server that is meanwhile given one write after another.
pub async fn compaction(place: &Place, figures: &mut Figures) -> anyhow::Result<()> {
    let (server, mut waits) = (serve(place).await?, Vec::new());
    let time = {
        let (call, none) = (caller(&server)?, json!({}));
        let writing = async {
            loop {
                let rename = json!({"sessionId": "short-9", "title": waits.len().to_string()});
                waits.push(milliseconds(call("session.rename", &rename)).await?);
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            time = milliseconds(call("store.compact", &none)) => time?,
            failure = writing => return failure,
        }
    };
    figures.push(("`store.compact`".to_owned(), time));
    figures.push(("the longest write meanwhile".to_owned(), shared::percentile(&mut waits, 1.0)));
    figures.push(("size after it, MB".to_owned(), place.megabytes()?));
    server.stop().await
}

/// The time to the first piece of each body.
async fn routes(server: &Running, figures: &mut Figures) -> anyhow::Result<()> {
    let (http, token) = (shared::http_client()?, server.token()?);
    for path in [
        "/api/session.events?sessionId=long&afterSeq=-1",
        "/api/ai-sdk/chat/short-8/messages",
        "/api/ai-sdk/chat/long/messages",
        "/metrics",
    ] {
        let get = async || {
            let request = http.get(format!("{}{path}", server.origin())).bearer_auth(&token);
            Ok(request.send().await?.error_for_status()?.chunk().await?)
        };
        figures.push((
            format!("`GET {path}`"),
            median_of(RUNS, async || milliseconds(get()).await).await?,
        ));
    }
    Ok(())
}

pub async fn methods(place: &Place, figures: &mut Figures) -> anyhow::Result<()> {
    let started = std::time::Instant::now();
    let server = serve(place).await?;
    figures.push(("`dsh serve` to ready".to_owned(), started.elapsed().as_secs_f64() * 1000.0));
    let call = caller(&server)?;
    let (prompt, none) = (json!({"content": [{"type": "text", "text": "Go on."}]}), || json!({}));
    let [common, absent] = COMMON_AND_ABSENT;
    let cases = [
        ("session.create", "", none()),
        ("session.list", "", none()),
        ("session.list", ", a query with no match", json!({"query": "no such title"})),
        ("session.list", ", a model with no match", json!({"model": "none"})),
        ("session.search", ", a common word", json!({"query": common})),
        ("session.search", ", one user, no match", json!({"query": absent, "user": "user-7"})),
        ("session.search", ", no match", json!({"query": absent})),
        (
            "session.search",
            ", a regex with no match",
            json!({"query": r"\w+-\d{4}\b", "regex": true}),
        ),
        ("session.search", ", long, a common word", of("long", json!({"query": common}))),
        ("attempt.list", "", none()),
        ("attempt.stats", ", by user", json!({"by": ["user"]})),
        ("session.request", ", long", of("long", json!({"seq": FIRST_ATTEMPT}))),
        ("session.rerun", ", long", of("long", json!({"seq": FIRST_ATTEMPT, "model": "other"}))),
        ("session.history", ", short", of("short-8", none())),
        ("session.history", ", long", of("long", none())),
        ("session.replay", ", long", of("long", json!({"seq": FIRST_ATTEMPT}))),
        ("session.briefs", ", long", json!({"sessionId": "long"})),
        ("session.stats", ", long", of("long", none())),
        ("session.get", ", long", of("long", none())),
        ("session.pending", ", long", of("long", none())),
        ("session.configure", ", short", of("short-8", json!({"temperature": 1}))),
        ("session.rename", ", short", of("short-8", json!({"title": "Renamed"}))),
        ("session.fork", ", long", of("long", none())),
        ("session.cancel", ", idle", of("long", none())),
        ("session.list", ", one user", json!({"user": "user-7"})),
        ("token.create", "", json!({"user": "user-7"})),
        ("token.revoke", "", json!({"user": "user-7"})),
        ("usage.list", "", json!({"by": ["user", "day"]})),
        ("provider.list", "", none()),
        ("markdown.render", ", 100 kB", json!({"texts": ["Some *text*.\n\n".repeat(7200)]})),
    ];
    for (method, case, payload) in cases {
        figures.push((
            format!("`{method}`{case}"),
            median_of(RUNS, async || milliseconds(call(method, &payload)).await).await?,
        ));
    }
    routes(&server, figures).await?;
    // On forks, so that the page is timed on the sessions as they were made.
    for (id, case) in [("short-8", "short"), ("long", "long")] {
        let mut deleting = Vec::new();
        for (method, payload) in [("session.prompt", &prompt), ("session.retry", &none())] {
            let starting = async || {
                let fork: Value =
                    serde_json::from_slice(&call("session.fork", &of(id, none())).await?)?;
                let fork = fork["result"]["value"]["sessionId"].as_str().context("no fork")?;
                let elapsed = milliseconds(call(method, &of(fork, payload.clone()))).await;
                deleting.push(milliseconds(call("session.delete", &of(fork, none()))).await?);
                elapsed
            };
            figures.push((format!("`{method}`, {case}"), median_of(RUNS, starting).await?));
        }
        figures.push((
            format!("`session.delete`, {case} and running"),
            shared::percentile(&mut deleting, 0.5),
        ));
    }
    let erasure = milliseconds(call("user.erase", &json!({"user": "user-11"}))).await?;
    figures.push(("`user.erase`".to_owned(), erasure));
    figures.push(("the server's peak memory, MiB".to_owned(), server.mebibytes("VmHWM")?));
    drop(call);
    server.kill().await?;
    let started = std::time::Instant::now();
    let server = serve(place).await?;
    figures.push((
        "`dsh serve` to ready, after `kill -9`".to_owned(),
        started.elapsed().as_secs_f64() * 1000.0,
    ));
    server.stop().await
}
