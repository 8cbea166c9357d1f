//! Prometheus metrics. No label holds anything from a conversation.

use std::collections::HashSet;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labelled<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;
type HistogramsByModel = Family<[(&'static str, String); 1], Histogram, fn() -> Histogram>;

/// Clients choose the names of models, so any beyond this many are counted as `other`.
const MOST_MODELS: usize = 100;

pub(crate) struct Metrics {
    registry: Registry,
    pub calls: Labelled<2>,
    pub turns: Labelled<1>,
    pub attempts: Labelled<1>,
    pub chunks: Counter,
    pub catch_ups: Counter,
    pub commit_seconds: Histogram,
    first_token_seconds: HistogramsByModel,
    models: Mutex<HashSet<String>>,
    pub running_turns: Gauge,
    pub sockets: Gauge,
    pub tasks: Gauge,
    pub store_writable: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("dsh");
        let into = &mut registry;
        Self {
            calls: add(into, "calls", "Method calls, by method and outcome", Family::default()),
            turns: add(into, "turns", "Turns ended, by reason", Family::default()),
            attempts: add(into, "attempts", "Calls to providers, by outcome", Family::default()),
            chunks: add(into, "chunks", "Chunks received from providers", Counter::default()),
            catch_ups: add(
                into,
                "catch_ups",
                "Times that a viewer fell behind",
                Counter::default(),
            ),
            commit_seconds: add(
                into,
                "commit_seconds",
                "Time to make events durable",
                Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
            ),
            first_token_seconds: add(
                into,
                "first_token_seconds",
                "Time from a request to its first token, by model",
                Family::new_with_constructor(|| {
                    Histogram::new(exponential_buckets(0.025, 2.0, 13))
                }),
            ),
            running_turns: add(
                into,
                "running_turns",
                "Sessions with a turn under way",
                Gauge::default(),
            ),
            sockets: add(into, "sockets", "Open WebSockets", Gauge::default()),
            tasks: add(into, "tasks", "Live async tasks", Gauge::default()),
            store_writable: add(
                into,
                "store_writable",
                "0 while the disk is full or failing",
                Gauge::default(),
            ),
            models: Mutex::default(),
            registry,
        }
    }
}

impl Metrics {
    pub fn observe_first_token(&self, model: &str, milliseconds: i64) {
        let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, '"' | '\\');
        let name: String =
            model.chars().take(100).map(|c| if is_plain(c) { c } else { '_' }).collect();
        let mut models = self.models.lock();
        let has_room = models.len() < MOST_MODELS || models.contains(&name);
        let label = if has_room { name } else { "other".to_owned() };
        models.insert(label.clone());
        self.first_token_seconds
            .get_or_create(&[("model", label)])
            .observe(milliseconds.max(0) as f64 / 1000.0);
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}
