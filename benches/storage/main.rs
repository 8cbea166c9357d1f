//! What the same sessions take in each way of storing them.
//!
//! `cargo bench --bench storage` uses a seeded workload; add `-- DIR` for logs of your own.

mod chart;
mod layouts;
mod live;
#[path = "../shared/mod.rs"]
mod shared;

use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::ensure;
use clap::Parser;
use dsh::storage::Store;
use dsh::storage::codec::Effort;
use dsh::storage::interchange::{Format, ImportOptions, Importer, Selection, discover, export};
use shared::workload::Workload;

#[derive(Parser)]
struct Args {
    /// Logs, or directories of them
    paths: Vec<PathBuf>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Also play the conversations through a server's API, all at once
    #[arg(long)]
    live: bool,
    /// Also write the result as an SVG chart
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let (mut args, scratch) = (Args::parse(), tempfile::tempdir()?);
    if args.paths.is_empty() {
        let mut workload = Workload::new(args.seed);
        for id in (1..=8).map(|number| format!("generated-{number}")) {
            args.paths.push(scratch.path().join(&id));
            std::fs::write(scratch.path().join(&id), workload.log(&id, 60, 900))?;
        }
    }
    let (dir, sources) = (scratch.path().join("store"), discover(&args.paths).0);
    let (store, started) = (Store::open(&dir)?, Instant::now());
    let mut importer = Importer::new(&store, ImportOptions::default(), |outcome| {
        outcome.error.iter().for_each(|error| eprintln!("left out {}: {error}", outcome.source));
    });
    for source in &sources {
        importer.import(&source.path.display().to_string(), File::open(&source.path)?, None);
    }
    importer.finish();
    store.reclaim()?;
    let (import_time, imported) = (started.elapsed(), shared::disk_bytes(&dir)?);

    let (ids, started) =
        (Selection { all: true, ..Selection::default() }.resolve(&store)?, Instant::now());
    ensure!(!ids.is_empty(), "no log could be imported");
    export(&store, &ids, Format::Jsonl, std::io::sink())?;
    let export_time = started.elapsed();

    let sizes = layouts::measure(&store, &ids)?;
    let upstream = sizes.upstream_frames;
    let mut rows = sizes.rows();
    rows.push(("dsh, after import", imported));
    if args.live {
        rows.push(("dsh, played live", live::play(&store, &ids, &scratch.path().join("live"))?));
    }
    for (name, effort) in
        [("dsh, after compact", Effort::Strong), ("dsh, after compact --archive", Effort::Archive)]
    {
        store.compact(effort)?;
        rows.push((name, store.stats()?.file_bytes));
    }

    println!("{} sessions, {} deltas\n", ids.len(), sizes.deltas);
    println!("| stored as | bytes | bytes a delta | smaller than upstream |\n|---|--:|--:|--:|");
    for &(name, bytes) in &rows {
        println!(
            "| {name} | {bytes} | {:.2} | {:.2}× |",
            bytes as f64 / sizes.deltas as f64,
            upstream as f64 / bytes as f64
        );
    }
    let found: u64 = sources
        .iter()
        .filter_map(|source| source.path.metadata().ok())
        .map(|file| file.len())
        .sum();
    let speed = |time: std::time::Duration| sizes.jsonl as f64 / 1e6 / time.as_secs_f64();
    println!(
        "\nThe input files take {found} bytes. Import: {:.0} MB/s of JSONL. Export: {:.0} MB/s.",
        speed(import_time),
        speed(export_time)
    );
    if let Some(path) = args.chart {
        std::fs::write(path, chart::draw(&rows, sizes.deltas))?;
    }
    Ok(())
}
