//! The CPU that a delta takes at the pace of a real model, and what the proxy adds to a request.

use std::time::Duration;

use clap::ValueEnum;
use dsh::provider::Protocol;
use futures_util::future::try_join_all;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::conversation::{Conversation, Gateway, Way};
use crate::peers::Peer;
use crate::server::{Product, Server};
use crate::shared::mock::Mock;
use crate::shared::process::Running;
use crate::shared::script::{EVEN_GAP, MODEL, Pace};
use crate::shared::{percentile, rounded};
use crate::{EVEN_DELTAS, SETTLE, report};

const STREAMS: u32 = 25;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Shape {
    /// First turns on Chat Completions over plain HTTP. The others each change one thing.
    Plain,
    Messages,
    Bursts,
    /// Two steps, with a tool call between them, after a history of 60 kB.
    Agent,
    /// With HTTP/2, for a relay that speaks it to a provider.
    Tls,
}

pub enum Relay {
    Api(Product),
    Proxy,
    Peer(Peer),
}

impl Relay {
    fn name(&self) -> &'static str {
        match self {
            Self::Api(Product::Upstream(_)) => "upstream",
            Self::Api(_) => "dsh, API",
            Self::Proxy => "dsh, proxy",
            Self::Peer(peer) => peer.name(),
        }
    }

    fn takes(&self, shape: Shape) -> bool {
        match self {
            Self::Api(Product::Upstream(_)) => shape == Shape::Messages,
            Self::Api(_) | Self::Proxy | Self::Peer(Peer::Nginx) => true,
            Self::Peer(Peer::DurableStreams) => false,
            Self::Peer(_) => shape == Shape::Plain,
        }
    }

    /// Runs `work` on a new process.
    async fn with<T>(
        &self,
        mock: &Mock,
        protocol: Protocol,
        work: impl AsyncFnOnce(&Way<'_>, &Running) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let dir = TempDir::new()?;
        let gateway =
            |base_url, key, model| Way::Gateway(Gateway { base_url, key, model, protocol });
        let product = match self {
            Self::Api(product) => product,
            Self::Proxy => &Product::Dsh,
            Self::Peer(peer) => {
                let process = peer.start(dir.path(), &mock.url()).await?;
                let way = gateway(process.url.to_string(), "not-a-key".to_owned(), peer.model());
                let value = work(&way, &process).await;
                return process.kill().await.and(value);
            }
        };
        let server =
            Server::with_command(product, product.command(dir.path(), mock, protocol)).await?;
        let way = match self {
            Self::Proxy => {
                let base_url = format!("{}/proxy/custom/v1", server.process.origin());
                gateway(base_url, server.process.token()?, MODEL.to_owned())
            }
            _ => Way::Api(&server),
        };
        let value = work(&way, &server.process).await;
        server.process.stop().await.and(value)
    }

    /// Microseconds a delta: until the last answer has ended, and with the work that was put off.
    async fn cost(&self, mock: &Mock, shape: Shape) -> anyhow::Result<[f64; 2]> {
        let protocol = if shape == Shape::Messages { Protocol::Messages } else { Protocol::Chat };
        let (is_agent, is_ours) =
            (shape == Shape::Agent, matches!(self, Self::Api(Product::Dsh) | Self::Proxy));
        let settle =
            async || sleep(if is_ours { SETTLE } else { Duration::from_millis(500) }).await;
        let pace = if shape == Shape::Bursts { Pace::Bursty } else { Pace::Even };
        self.with(mock, protocol, async |way, process| {
            Conversation::start(way, false, 0).await?.step(Pace::Fast, 2000, false).await?;
            let starts = (1..=STREAMS).map(|seed| Conversation::start(way, is_agent, seed.into()));
            let mut conversations = try_join_all(starts).await?;
            if is_agent {
                settle().await;
            }
            let before = process.cpu_seconds()?;
            let converse = async |(position, conversation): (u32, &mut Conversation<'_>)| {
                sleep(EVEN_GAP * position * (STREAMS + 1) / STREAMS).await;
                if is_agent {
                    conversation.step(pace, EVEN_DELTAS / 2, true).await?;
                }
                conversation.step(pace, EVEN_DELTAS / (1 + usize::from(is_agent)), false).await
            };
            try_join_all((0..).zip(&mut conversations).map(converse)).await?;
            let streamed = process.cpu_seconds()?;
            settle().await;
            let deltas = f64::from(STREAMS) * EVEN_DELTAS as f64;
            Ok([streamed, process.cpu_seconds()?].map(|now| (now - before) * 1e6 / deltas))
        })
        .await
    }
}

/// The relays take turns, so that a slow spell of the machine falls on them all.
pub async fn compare(relays: &[Relay], shapes: &[Shape], runs: usize) -> anyhow::Result<()> {
    let dir = TempDir::new()?;
    for &shape in shapes {
        let mock = Mock::start((shape == Shape::Tls).then(|| dir.path().join("ca.pem"))).await?;
        let relays = Vec::from_iter(relays.iter().filter(|relay| relay.takes(shape)));
        let mut samples = vec![[Vec::new(), Vec::new()]; relays.len()];
        for _ in 0..runs {
            for (relay, samples) in relays.iter().zip(&mut samples) {
                let costs = relay.cost(&mock, shape).await?;
                samples.iter_mut().zip(costs).for_each(|(all, cost)| all.push(cost));
            }
        }
        for (relay, [mut streamed, mut whole]) in relays.iter().zip(samples) {
            let [least, most] = [0.0, 1.0].map(|share| rounded(percentile(&mut whole, share)));
            let streamed = rounded(percentile(&mut streamed, 0.5));
            report(
                &format!("{shape:?}: {}", relay.name()),
                percentile(&mut whole, 0.5),
                &format!("µs ({least} to {most}), {streamed} while streaming"),
            );
        }
    }
    Ok(())
}

/// Of requests of 60 to 70 kB, each of which continues its conversation.
pub async fn first_byte(relays: &[Relay], mock: &Mock) -> anyhow::Result<()> {
    let median_ms = async |way: &Way<'_>| {
        let mut times = Vec::new();
        for seed in 0..20 {
            let mut conversation = Conversation::start(way, true, seed).await?;
            for _ in 0..5 {
                // A client's tool takes some time.
                sleep(Duration::from_millis(20)).await;
                let time = conversation.step(Pace::Fast, 50, true).await?;
                times.extend(time.map(|time| time.as_secs_f64() * 1000.0));
            }
        }
        anyhow::Ok(percentile(&mut times, 0.5))
    };
    let (base_url, protocol) = (format!("{}/v1", mock.url()), Protocol::Chat);
    let direct = Gateway { base_url, key: String::new(), model: MODEL.to_owned(), protocol };
    let direct_ms = median_ms(&Way::Gateway(direct)).await?;
    report("the mock, read directly", direct_ms, "ms");
    for relay in relays.iter().filter(|it| matches!(it, Relay::Proxy | Relay::Peer(Peer::Nginx))) {
        let through_ms = relay.with(mock, protocol, async |way, _| median_ms(way).await).await?;
        report(&format!("added by {}", relay.name()), through_ms - direct_ms, "ms");
    }
    Ok(())
}
