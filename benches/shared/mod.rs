//! What the benchmarks have in common. Each uses a part of it.
#![allow(dead_code)]

pub mod mock;
pub mod postgres;
pub mod process;
pub mod script;
pub mod workload;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use dsh::storage::Store;
use dsh::storage::interchange::{ImportOptions, Importer};

/// Imports logs that are known to be sound.
pub fn import(store: &Store, logs: impl IntoIterator<Item = String>) {
    let mut importer =
        Importer::new(store, ImportOptions::default(), |outcome| assert_eq!(outcome.error, None));
    logs.into_iter().for_each(|log| importer.import("generated", log.as_bytes(), None));
    importer.finish();
}

pub fn http_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .build()
}

/// The disk blocks that the files of a directory take, in bytes.
pub fn disk_bytes(dir: &Path) -> anyhow::Result<u64> {
    dir.read_dir()?.map(|entry| Ok(entry?.metadata()?.blocks() * 512)).sum()
}

pub fn percentile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_unstable_by(f64::total_cmp);
    samples
        .get((samples.len().saturating_sub(1) as f64 * share).round() as usize)
        .copied()
        .unwrap_or(f64::NAN)
}

pub async fn milliseconds<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<f64> {
    let started = Instant::now();
    work.await.map(|_| started.elapsed().as_secs_f64() * 1000.0)
}

pub async fn median_of(
    runs: usize,
    mut measure: impl AsyncFnMut() -> anyhow::Result<f64>,
) -> anyhow::Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..runs {
        samples.push(measure().await?);
    }
    Ok(percentile(&mut samples, 0.5))
}

/// A number to three significant figures.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.01).log10().floor()).max(0.0);
    format!("{value:.*}", decimals as usize)
}
