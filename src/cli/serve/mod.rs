//! `dsh serve`.

mod logging;

use std::io::IsTerminal;
use std::pin::pin;

use anyhow::{Context, bail};
use tokio::signal::unix::{SignalKind, signal};

use self::logging::Logging;
use super::args::{Global, Serve};
use super::backend::{Access, Holder, find_holder};
use super::terminal::{Terminal, note};
use crate::token_thread::TokenThread;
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
    let holder = tokio::select! {
        holder = find_holder(&dir, Access::Write) => holder?,
        () = &mut stop => return Ok(()),
    };
    let store = match holder {
        Holder::Us(store) => store,
        Holder::Server(address) => bail!(
            "a dsh server is already running on {}, at {}; stop it, or give another --data-dir",
            dir.display(),
            address.url
        ),
    };
    let token_thread = TokenThread::start()?;
    let service = Service::with_token_thread(store, config, &token_thread)?;
    let token = std::env::var("DSH_TOKEN").ok().filter(|token| !token.is_empty());
    let server = Server::start(service.clone(), &dir, bind, token).await?;
    tokio::spawn(crate::memory::keep_releasing());
    service.resume()?;
    tokio::spawn({
        let service = service.clone();
        async move { service.mcp.tools().await }
    });

    let url = server.address().page_url();
    out.result(&serde_json::json!({"url": url}), format_args!("dsh is ready at {url}"))?;
    out.flush()?;
    tracing::info!(%bind, provider = service.default_provider, "listening");
    if service.default_provider == crate::config::DEMO && std::io::stderr().is_terminal() {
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
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv(), if on_interrupt => {}
        }
    })
}
