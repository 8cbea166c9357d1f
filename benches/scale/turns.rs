//! What calls a provider, each to the end of a short answer that the mock gives at once.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::place::{Figures, Place, RUNS, caller, of, time_of};
use crate::shared::mock::Mock;
use crate::shared::process::Running;
use crate::shared::script::{MODEL, Pace, Script, TOOL, prompt};
use crate::shared::{self, median_of, milliseconds};

const DELTAS: usize = 20;

fn saying(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}], "wait": true})
}

pub async fn with_provider(
    place: &Place,
    mock: &Mock,
    figures: &mut Figures,
) -> anyhow::Result<()> {
    let url = format!("{}/v1", mock.url());
    let serve = place.dsh(&["serve", "--port", "0", "--base-url", &url, "--model", MODEL]);
    let server = Running::start(serve).await?;
    for (id, case) in [("short-8", "short"), ("long", "long")] {
        let mut runs = Vec::new();
        for _ in 0..RUNS {
            runs.push(on_a_fork(&server, id).await?);
        }
        for (position, (name, _)) in runs[0].iter().enumerate() {
            let mut times = Vec::from_iter(runs.iter().map(|run| run[position].1));
            figures.push((format!("{name}, {case}"), shared::percentile(&mut times, 0.5)));
        }
    }
    server.stop().await?;
    programs(place, &url, figures).await
}

async fn on_a_fork(server: &Running, parent: &str) -> anyhow::Result<[(&'static str, f64); 4]> {
    let call = caller(server)?;
    let value = async |method: &str, payload: Value| {
        let mut reply: Value = serde_json::from_slice(&call(method, &payload).await?)?;
        Ok::<_, anyhow::Error>(reply["result"]["value"].take())
    };
    let fork = value("session.fork", of(parent, json!({}))).await?;
    let id = fork["sessionId"].as_str().context("no fork")?;
    let time = async |method, payload| milliseconds(value(method, of(id, payload))).await;
    let tools = json!([{"name": TOOL, "description": "", "parameters": {"type": "object"}}]);
    time("session.configure", json!({"provider": "custom", "model": MODEL, "tools": tools}))
        .await?;

    let message = json!({"id": "m", "role": "user", "parts": [{"type": "text", "text": prompt(Pace::Fast, DELTAS)}]});
    let request = shared::http_client()?.post(format!("{}/api/ai-sdk/chat", server.origin()));
    let request =
        request.bearer_auth(server.token()?).json(&json!({"id": id, "messages": [message]}));
    let posting = milliseconds(async {
        let chunks = request.send().await?.error_for_status()?.text().await?;
        ensure!(chunks.contains("text-delta"), "no answer came: {chunks}");
        Ok(())
    });
    let posting = posting.await?;

    let mut calling = Script::new(Pace::Fast, DELTAS);
    calling.ends_in_call = true;
    time("session.prompt", saying(&calling.prompt())).await?;
    time("session.prompt", json!({"content": [{"type": "text", "text": "Later."}]})).await?;
    let pending = value("session.pending", of(id, json!({}))).await?;
    let waiting = json!({"promptId": pending["prompts"][0]["promptId"]});
    let mut result = saying(&prompt(Pace::Fast, DELTAS));
    result["callId"] = calling.call_id().into();
    let figures = [
        ("`POST /api/ai-sdk/chat`", posting),
        ("`session.withdraw`", time("session.withdraw", waiting).await?),
        ("`session.toolResult`", time("session.toolResult", result).await?),
        ("`session.summarise`", time("session.summarise", json!({})).await?),
    ];
    time("session.delete", json!({})).await?;
    Ok(figures)
}

/// The program is `curl`, with one request.
async fn programs(place: &Place, url: &str, figures: &mut Figures) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let [recording, long, both] =
        ["run.jsonl", "long.jsonl", ""].map(|name| folder.path().join(name).display().to_string());
    time_of(place.dsh(&["export", "long", "-o", &long]), 0).await?;
    let text = prompt(Pace::Fast, DELTAS);
    let body =
        json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": text}]});
    let program = format!("curl -sf $OPENAI_BASE_URL/chat/completions --json '{body}'");
    let run = async |args: &[&str]| {
        let mut command = place.dsh(&[args, &["--", "/bin/sh", "-c", &program]].concat());
        command.env("OPENAI_BASE_URL", url);
        time_of(command, 0).await
    };
    let record = async || {
        std::fs::remove_file(&recording).ok();
        run(&["record", "-o", &recording]).await
    };
    figures.push(("`dsh record`, one request".to_owned(), median_of(RUNS, record).await?));
    for (name, path) in
        [("`dsh playback` of that", &recording), ("the same, with long loaded too", &both)]
    {
        let play = async || run(&["playback", path]).await;
        figures.push((name.to_owned(), median_of(RUNS, play).await?));
    }
    Ok(())
}
