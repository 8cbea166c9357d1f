//! How `dsh` alone does with more threads, and with a very long conversation.

use anyhow::ensure;
use dsh::provider::Protocol;
use futures_util::future::try_join_all;
use serde_json::json;
use tempfile::TempDir;

use crate::report;
use crate::server::{Product, Server};
use crate::shared::mock::Mock;
use crate::shared::script::{self, MODEL, Pace};
use crate::shared::workload::Workload;
use crate::shared::{median_of, milliseconds};

/// Returns when the turn has ended.
async fn answer(server: &Server, id: &str, deltas: usize) -> anyhow::Result<()> {
    let content = json!([{"type": "text", "text": script::prompt(Pace::Fast, deltas)}]);
    let prompt = json!({"sessionId": id, "content": content, "wait": true});
    let answer = server.call_ours("prompt", prompt).await?;
    ensure!(answer["reason"]["kind"] == "completed", "{answer}");
    Ok(())
}

/// Floods with no viewer, so that the load takes little of the cores.
pub async fn threads(mock: &Mock, runs: usize) -> anyhow::Result<()> {
    const STREAMS: usize = 8;
    const ANSWERS: usize = 10;
    const DELTAS: usize = 20_000;
    for (threads, cores) in [("1", "0"), ("1", "0,1"), ("2", "0,1")] {
        let once = async || {
            let dir = TempDir::new()?;
            let mut command = Product::Dsh.command(dir.path(), mock, Protocol::Chat);
            command.env("DSH_THREADS", threads);
            let server = Server::with_command(&Product::Dsh, command).await?;
            let mut taskset = tokio::process::Command::new("taskset");
            taskset.args(["-acp", cores, &server.process.id()?.to_string()]);
            ensure!(taskset.output().await?.status.success(), "{taskset:?} failed");
            let stream = async |_| {
                for _ in 0..ANSWERS {
                    answer(&server, &server.create().await?, DELTAS).await?;
                }
                anyhow::Ok(())
            };
            let elapsed = milliseconds(try_join_all((0..STREAMS).map(stream))).await?;
            server.process.stop().await.map(|()| (STREAMS * ANSWERS * DELTAS) as f64 / elapsed)
        };
        let speed = median_of(runs, once).await?;
        report(
            &format!("{STREAMS} floods, {threads} token threads on cores {cores}"),
            speed,
            "thousand deltas/s",
        );
    }
    Ok(())
}

/// The model's window is not known, so each request holds the whole history.
pub async fn late_turn(mock: &Mock) -> anyhow::Result<()> {
    const TURNS: usize = 50;
    let dir = Product::Dsh.directory([Workload::new(3).log_in_turns_of(1, "long", 3000, 40)])?;
    let server = Server::start(&Product::Dsh, dir.path(), mock).await?;
    let first_turn = async {
        let model = json!({"sessionId": "long", "provider": "custom", "model": MODEL});
        server.call_ours("configure", model).await?;
        answer(&server, "long", 5).await
    };
    report("turn 3,000: the first after a start", milliseconds(first_turn).await?, "ms");
    let before = server.process.cpu_seconds()?;
    let time = median_of(TURNS, async || milliseconds(answer(&server, "long", 5)).await).await?;
    report("turn 3,000: from prompt to end", time, "ms");
    let cpu = (server.process.cpu_seconds()? - before) * 1000.0 / TURNS as f64;
    report("turn 3,000: CPU", cpu, "ms");
    server.process.stop().await
}
