//! The signals that ask the process to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// SIGTERM or SIGHUP.
    AfterDraining,
    /// Ctrl-C.
    AtOnce,
}

pub struct StopSignals {
    terminate: Signal,
    hangup: Option<Signal>,
    interrupt: Signal,
    heeds_interrupt: bool,
}

impl StopSignals {
    pub fn listen(heeds_interrupt: bool) -> std::io::Result<Self> {
        // Once handled, a file-size limit is an error like a full disk, rather than the process's end.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            // A handler would undo `nohup`.
            hangup: if is_hangup_ignored() { None } else { Some(signal(SignalKind::hangup())?) },
            interrupt: signal(SignalKind::interrupt())?,
            heeds_interrupt,
        })
    }

    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Stop::AfterDraining,
            _ = self.terminate.recv() => Stop::AfterDraining,
            _ = self.interrupt.recv(), if self.heeds_interrupt => Stop::AtOnce,
        }
    }
}

/// Resolves when the process is asked to stop, by Ctrl-C too if `on_interrupt`.
pub fn stop_signal(on_interrupt: bool) -> std::io::Result<impl Future<Output = ()>> {
    let mut signals = StopSignals::listen(on_interrupt)?;
    Ok(async move {
        signals.next().await;
    })
}

/// Asking `sigaction` would take unsafe code.
pub fn is_hangup_ignored() -> bool {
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
