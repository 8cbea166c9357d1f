//! `dsh serve`.

mod logging;

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::pin::pin;

use anyhow::{Context, bail};
use tokio::signal::unix::{SignalKind, signal};

use self::logging::Logging;
use super::args::{Global, Serve};
use super::backend::{Access, Found, find_store_or_server};
use super::terminal::{Terminal, note};
use crate::threads::TokenThreads;
use crate::{Server, Service};

pub async fn run(global: &Global, args: Serve, out: &mut Terminal) -> anyhow::Result<()> {
    let _logging = Logging::start();
    let (config, dir) = (global.config(&args.model)?, global.data_dir()?);
    let bind = tokio::net::lookup_host((&args.host[..], args.port))
        .await
        .ok()
        .and_then(|mut found| found.next());
    let bind =
        bind.with_context(|| format!("--host {:?} is not an address of this machine", args.host))?;
    let mut stop = pin!(stop_signal(true)?);
    // Every viewer and every call to a provider takes a descriptor, and 1,024 is a common default.
    rlimit::increase_nofile_limit(1 << 20).ok();
    let found = tokio::select! {
        found = find_store_or_server(&dir, Access::Write) => found?,
        () = &mut stop => return Ok(()),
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
    let token = std::env::var("DSH_TOKEN").ok().filter(|token| !token.is_empty());
    let server = Server::start(service.clone(), &dir, bind, token).await?;
    tokio::spawn(crate::memory::keep_releasing());
    // Clients that connect once the URL is printed must find the cut turns closed.
    tokio::select! {
        resumed = service.resume() => resumed?,
        () = &mut stop => {
            server.stop().await;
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
    stop.await;
    tracing::info!("stopping");
    server.stop().await;
    Ok(())
}

/// Resolves when the process is asked to stop, by Ctrl-C too if `on_interrupt`.
pub fn stop_signal(on_interrupt: bool) -> std::io::Result<impl Future<Output = ()>> {
    // Once handled, a file-size limit is an error like a full disk, rather than the process's end.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let [mut terminate, mut interrupt] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    // A handler would undo `nohup`.
    let mut hangup = if is_hangup_ignored() { None } else { Some(signal(SignalKind::hangup())?) };
    Ok(async move {
        tokio::select! {
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv(), if on_interrupt => {}
        }
    })
}

/// Asking `sigaction` would take unsafe code.
fn is_hangup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(ignored) => ignored & (1 << (libc::SIGHUP - 1)) != 0,
        // A child inherits an ignored signal, and so survives it.
        None => std::process::Command::new("/bin/sh")
            .args(["-c", "kill -HUP $$"])
            .status()
            .is_ok_and(|exit| exit.success()),
    }
}
