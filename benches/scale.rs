//! Times every command and method on a small store and on a large one, to show what grows with it.
//!
//! `cargo bench --bench scale` builds both under `target/tmp/scale`, where it leaves them for
//! `benches/page.js`.

mod shared;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::Parser;
use dsh::storage::Store;
use serde_json::{Value, json};
use shared::postgres::Postgres;
use shared::process::{self, Running};
use shared::workload::Workload;
use shared::{median_of, milliseconds, rounded};
use tokio::process::Command;

#[derive(Parser)]
struct Args {
    /// Of about 1,000 deltas each, in the large store
    #[arg(long, default_value_t = 100_000)]
    sessions: usize,
    #[arg(long, default_value_t = 77)]
    seed: u64,
    /// Keep the stores in Postgres
    #[arg(long)]
    postgres: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

const SMALL_SESSIONS: usize = 100;
const USERS: usize = 1000;
/// So many logs are in each project's folder, and one of those is synced.
const LOGS_PER_PROJECT: usize = 2000;
/// The second is in no text, though its letters are.
const COMMON_AND_ABSENT: [&str; 2] = ["ne", "tonalised"];
const FIRST_ATTEMPT: u64 = 9;
const RUNS: usize = 5;

type Figures = Vec<(String, f64)>;

/// Where a store is.
struct Place {
    dir: PathBuf,
    postgres: Option<Postgres>,
}

impl Place {
    fn open(&self) -> anyhow::Result<Store> {
        Ok(match &self.postgres {
            Some(postgres) => Store::connect(&postgres.url)?,
            None => Store::open(&self.dir)?,
        })
    }

    fn dsh(&self, args: &[&str]) -> Command {
        let mut command = process::dsh(&self.dir, args);
        command.envs(self.postgres.iter().map(|postgres| ("DSH_DATABASE_URL", &postgres.url)));
        command
    }

    fn megabytes(&self) -> anyhow::Result<f64> {
        Ok(match &self.postgres {
            Some(postgres) => postgres.table_bytes()?,
            None => shared::disk_bytes(&self.dir)? as f64,
        } / 1e6)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let (args, mut columns) = (Args::parse(), Vec::new());
    for (name, sessions) in [("small", SMALL_SESSIONS), ("large", args.sessions)] {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("scale").join(name);
        std::fs::remove_dir_all(&dir).ok();
        eprintln!("building the {name} store");
        let mut workload = Workload::new(args.seed);
        let long = workload.log("long", 2000, 500);
        let home = dir.with_extension("home");
        std::fs::remove_dir_all(&home).ok();
        let short = (0..sessions).map(|number| {
            let log = workload.log(&format!("short-{number}"), 2, 500);
            write_as_upstream(&home, number, &log).expect("the disk has room");
            let labels = json!({"type": "labels", "user": format!("user-{}", number % USERS)});
            format!("{log}{labels}\n")
        });
        let place = &Place { dir, postgres: args.postgres.then(Postgres::start).transpose()? };
        let store = place.open()?;
        shared::import(&store, [long].into_iter().chain(short));
        store.reclaim()?;
        drop(store);
        let mut figures = vec![("size, MB".to_owned(), place.megabytes()?)];
        methods(place, &mut figures).await?;
        commands(place, &mut workload, &mut figures).await?;
        beside_upstreams_files(place, &home, &mut figures).await?;
        compaction(place, &mut figures).await?;
        columns.push(figures);
    }
    println!(
        "| ms, unless stated | {SMALL_SESSIONS} sessions | {} sessions |\n|---|--:|--:|",
        args.sessions
    );
    for ((name, small), (_, large)) in columns[0].iter().zip(&columns[1]) {
        println!("| {name} | {} | {} |", rounded(*small), rounded(*large));
    }
    Ok(())
}

/// Each log is one zstd frame, which favours the peer: upstream writes hundreds.
fn write_as_upstream(home: &Path, number: usize, log: &str) -> std::io::Result<()> {
    let folder = home.join(format!("sessions/--{}--/short-{number}", number / LOGS_PER_PROJECT));
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("session.v4.jsonl.zstd"), zstd::bulk::compress(log.as_bytes(), 3)?)
}

async fn time_of(mut command: Command, expected_code: i32) -> anyhow::Result<f64> {
    let run = async {
        let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status().await?;
        ensure!(status.code() == Some(expected_code), "{command:?} failed");
        Ok(())
    };
    milliseconds(run).await
}

/// It needs `rg` and `zstd`.
async fn beside_upstreams_files(
    place: &Place,
    home: &Path,
    figures: &mut Figures,
) -> anyhow::Result<()> {
    if place.postgres.is_none() {
        let mut ripgrep = Command::new("rg");
        ripgrep.args(["-z", "-i", "-F", "--no-ignore", COMMON_AND_ABSENT[1]]).arg(home);
        let name = "`rg -z` over upstream's files, no match";
        figures.push((name.to_owned(), time_of(ripgrep, 1).await?));
    }
    let project = home.join("sessions/--0--").display().to_string();
    let sync = async || time_of(place.dsh(&["sync", &project]), 0).await;
    figures.push(("`dsh sync` of up to 2,000 logs that were imported".to_owned(), sync().await?));
    figures.push(("the same again".to_owned(), median_of(RUNS, sync).await?));
    Ok(())
}

async fn commands(
    place: &Place,
    workload: &mut Workload,
    figures: &mut Figures,
) -> anyhow::Result<()> {
    let log = place.dir.with_extension("jsonl");
    std::fs::write(&log, workload.log("imported", 60, 900))?;
    let import = format!("import {}", log.display());
    let [common, absent] = COMMON_AND_ABSENT;
    let searches = [format!("search {common} -n 50"), format!("search {absent}")];
    let repeatable = [
        &searches[0],
        &searches[1],
        "list --user user-7 --tree",
        "delete --user user-7 --dry-run",
        "request long",
        "export long --format md",
        "export long --format html",
        "stats",
        "stats --by model,day",
        "list -n 20",
        "show short-7",
        "show long",
        "stats short-7",
        "stats long",
        "replay short-7 --speed 0",
        "replay long --speed 0",
        "export short-7",
        "export long",
        "rename short-7 Renamed",
        "fork short-7",
        "fork long",
    ];
    let once = [&import, "delete --yes imported", "list", "export --all", "attempts", "verify"];
    for (command, runs) in repeatable
        .map(|command| (command, RUNS))
        .into_iter()
        .chain(once.map(|command| (command, 1)))
    {
        let run = async || time_of(place.dsh(&Vec::from_iter(command.split(' '))), 0).await;
        let name = if command == import { "import FILE" } else { command };
        figures.push((format!("`dsh {name}`"), median_of(runs, run).await?));
    }
    Ok(())
}

async fn serve(place: &Place) -> anyhow::Result<Running> {
    // Nothing listens there, so a turn gets as far as its request and no further.
    let args = ["serve", "--port", "0", "--base-url", "http://127.0.0.1:1"];
    Running::start(place.dsh(&args)).await
}

fn caller(server: &Running) -> anyhow::Result<impl AsyncFn(&str, &Value) -> anyhow::Result<Bytes>> {
    let http = shared::http_client()?;
    let token = server.token()?;
    Ok(async move |method: &str, payload: &Value| {
        let request = http
            .post(format!("{}/api/{method}", server.origin()))
            .bearer_auth(&token)
            .json(&json!({"payload": payload}));
        Ok(request.send().await?.error_for_status()?.bytes().await?)
    })
}

/// Compacts the store through a server that is meanwhile given one write after another.
async fn compaction(place: &Place, figures: &mut Figures) -> anyhow::Result<()> {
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

async fn methods(place: &Place, figures: &mut Figures) -> anyhow::Result<()> {
    let started = std::time::Instant::now();
    let server = serve(place).await?;
    figures.push(("`dsh serve` to ready".to_owned(), started.elapsed().as_secs_f64() * 1000.0));
    let call = caller(&server)?;
    let of = |id: &str, mut payload: Value| {
        payload["sessionId"] = id.into();
        payload
    };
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
