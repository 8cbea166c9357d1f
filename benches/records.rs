//! The steps that an attempt goes through, each on its own: `cargo bench --bench records`.
#![allow(clippy::unwrap_used)]

mod shared;

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dsh::storage::Store;
use dsh::storage::codec::{Effort, Encoder, Segment, Streams};
use dsh::storage::log::{Header, Row};
use dsh::storage::model::{assemble, expand, pack};
use dsh::storage::store::PageRequest;
use dsh::storage::view::Settled;
use shared::workload::Workload;

/// The median of real attempts.
const DELTAS: usize = 620;
const STEPS: usize = 100;

fn encode<'a>(lines: impl IntoIterator<Item = &'a str>, effort: Effort) -> Vec<u8> {
    let mut encoder = Encoder::default();
    lines.into_iter().for_each(|line| encoder.push(&Row::parse(line).unwrap()).unwrap());
    encoder.finish(effort).unwrap().segment.to_bytes()
}

fn decode(stored: &[u8]) -> Vec<u8> {
    let (rows, mut text) = (Segment::from_bytes(stored).unwrap().into_rows().unwrap(), Vec::new());
    rows.index().iter().for_each(|row| rows.render(row, Streams::Include, &mut text));
    text
}

fn attempt(criterion: &mut Criterion) {
    let chunks = Workload::new(1).answer(DELTAS, None);
    let (records, log) = (pack(&chunks), Workload::new(1).log("s", 1, DELTAS));
    let line = log.lines().find(|line| line.contains("assistant/message")).unwrap();
    let stored = encode([line], Effort::Plain);
    let mut group = criterion.benchmark_group("attempt");
    group.throughput(Throughput::Elements(DELTAS as u64));
    group.bench_function("pack", |bench| bench.iter(|| pack(black_box(&chunks))));
    group.bench_function("expand", |bench| bench.iter(|| expand(black_box(&records))));
    group.bench_function("assemble", |bench| bench.iter(|| assemble(black_box(&records)).blocks()));
    group.bench_function("encode", |bench| bench.iter(|| encode([black_box(line)], Effort::Plain)));
    group.bench_function("decode", |bench| bench.iter(|| decode(black_box(&stored))));

    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    store.create(Header::new("s", 0), None).wait().unwrap();
    let mut journal = store.session("s").unwrap().journal().unwrap();
    group.bench_function("append", |bench| {
        bench.iter(|| {
            journal.settle(&Settled::failed(&records));
            store.append(journal.take()).wait().unwrap();
        });
    });
}

fn segment(criterion: &mut Criterion) {
    let log = Workload::new(2).log("s", STEPS, DELTAS);
    let sealed = encode(log.lines().skip(1), Effort::Quick);
    let mut group = criterion.benchmark_group("segment");
    group.throughput(Throughput::Bytes(log.len() as u64)).sample_size(20);
    group.bench_function("seal", |bench| bench.iter(|| encode(log.lines().skip(1), Effort::Quick)));
    group.bench_function("decode", |bench| bench.iter(|| decode(black_box(&sealed))));
}

/// From a sealed session of a million deltas.
fn read(criterion: &mut Criterion) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    shared::import(&store, [Workload::new(3).log("s", 2000, 500)]);
    let attempts = store.session("s").unwrap().stats_of(0..u64::MAX).unwrap().attempts;
    let (mut rng, mut group) = (fastrand::Rng::with_seed(3), criterion.benchmark_group("read"));
    group.bench_function("attempt", |bench| {
        bench.iter(|| {
            store.session("s").unwrap().attempt(rng.choice(&attempts).unwrap().seq).unwrap()
        })
    });
    let request = PageRequest {
        before: None,
        max_messages: 50,
        max_bytes: dsh::limits::PAGE_BYTES,
        streams: Streams::Omit,
    };
    group.bench_function("last page", |bench| {
        bench.iter(|| store.session("s").unwrap().page(request).unwrap())
    });
}

criterion_group!(benches, attempt, segment, read);
criterion_main!(benches);
