//! `dsh serve`.

mod logging;

use std::io::IsTerminal;
use std::num::NonZeroUsize;

use anyhow::{Context, bail, ensure};

use self::logging::Logging;
use super::args::{Global, Serve};
use super::backend::{Access, Found, find_store_or_server};
use super::signals::{Stop, StopSignals};
use super::terminal::{Terminal, note};
use crate::threads::TokenThreads;
use crate::{Server, Service};

pub async fn run(global: &Global, args: Serve, out: &mut Terminal) -> anyhow::Result<()> {
    let _logging = Logging::start();
    let (config, dir) = (global.config(&args.model)?, global.data_dir()?);
    if let Some(url) = &args.advertise {
        ensure!(global.database().is_some(), "--advertise is for nodes that share a --database");
        ensure!(
            ["http", "https"].contains(&url.scheme()) && !url.authority().contains('@'),
            "--advertise needs a URL such as http://node-a:3090"
        );
    }
    let bind = tokio::net::lookup_host((&args.host[..], args.port))
        .await
        .ok()
        .and_then(|mut found| found.next());
    let bind =
        bind.with_context(|| format!("--host {:?} is not an address of this machine", args.host))?;
    let mut signals = StopSignals::listen(true)?;
    // Every viewer and every call to a provider takes a descriptor, and 1,024 is a common default.
    rlimit::increase_nofile_limit(1 << 20).ok();
    let found = tokio::select! {
        found = find_store_or_server(global, Access::Serve) => found?,
        _ = signals.next() => return Ok(()),
    };
    let store = match found {
        Found::Store(store) => store,
        Found::Server(address) => bail!(
            "a dsh server is already running on {}, at {}; stop it, or give another --data-dir",
            dir.display(),
            address.url
        ),
    };
    let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let threads = TokenThreads::start(args.threads.unwrap_or(cores))?;
    let service = Service::with_token_runtimes(store, config, Vec::new(), threads.runtimes())?;
    service.ops.agents.carry_turns_over();
    let token = std::env::var("DSH_TOKEN").ok().filter(|token| !token.is_empty());
    let server =
        Server::start_advertising(service.clone(), &dir, bind, token, args.advertise).await?;
    tokio::spawn(crate::memory::keep_releasing());
    // Clients that connect once the URL is printed must find the cut turns closed, or going on.
    tokio::select! {
        resumed = service.resume() => resumed?,
        how = signals.next() => {
            stop(&service, server, how, signals).await;
            return Ok(());
        }
    }

    let url = server.address().page_url();
    out.result(&serde_json::json!({"url": url}), format_args!("dsh is ready at {url}"))?;
    out.flush()?;
    tracing::info!(%bind, provider = service.ops.providers.default_name(), "listening");
    if service.ops.providers.default_name() == crate::config::DEMO
        && std::io::stderr().is_terminal()
    {
        note(
            "No model is configured, so the demo provider answers. Set DEEPSEEK_API_KEY, or see `dsh serve --help`.",
        );
    }
    stop(&service, server, signals.next().await, signals).await;
    Ok(())
}

async fn stop(service: &Service, server: Server, how: Stop, mut signals: StopSignals) {
    tracing::info!(?how, "stopping");
    if how == Stop::AfterDraining {
        tokio::select! {
            () = service.ops.agents.drain() => {}
            _ = signals.next() => {}
        }
    }
    server.stop().await;
}
