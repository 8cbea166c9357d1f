//! Times every command and method on a small store and on a large one, to show what grows with it.
//!
//! `cargo bench --bench scale` builds both under `target/tmp/scale`, where it leaves them for
//! `benches/page.js`.

mod commands;
mod methods;
mod place;
#[path = "../shared/mod.rs"]
mod shared;
mod turns;

use std::path::Path;

use clap::Parser;
use commands::{beside_upstreams_files, commands};
use methods::{compaction, methods};
use place::Place;
use serde_json::json;
use shared::mock::{self, Mock};
use shared::postgres::Postgres;
use shared::rounded;
use shared::workload::Workload;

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
    /// Be the mock provider
    #[arg(long, hide = true)]
    mock: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

const SMALL_SESSIONS: usize = 100;
const USERS: usize = 1000;
/// So many logs are in each project's folder, and one of those is synced.
const LOGS_PER_PROJECT: usize = 2000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let (args, mut columns) = (Args::parse(), Vec::new());
    if args.mock {
        return mock::serve(None).await;
    }
    let mock = Mock::start(None).await?;
    // A run on Postgres must leave the files that `page.js` reads.
    let folder = if args.postgres { "scale-postgres" } else { "scale" };
    for (name, sessions) in [("small", SMALL_SESSIONS), ("large", args.sessions)] {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(folder).join(name);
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
        turns::with_provider(place, &mock, &mut figures).await?;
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
