//! Runs the program of `record` or `playback`, with this command's terminal, signals and exit status.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::signals::is_hangup_ignored;
use super::terminal::note;

/// Each variable that gives programs a base URL, and the preset whose URL they use without it.
pub const BASE_URL_VARIABLES: [(&str, &str); 4] = [
    ("OPENAI_BASE_URL", "openai"),
    ("OPENAI_API_BASE", "openai"),
    ("ANTHROPIC_BASE_URL", "anthropic"),
    ("DEEPSEEK_BASE_URL", "deepseek"),
];
pub const NO_REQUEST: &str = "no request arrived. The program must take its base URL from OPENAI_BASE_URL, \
    OPENAI_API_BASE, ANTHROPIC_BASE_URL or DEEPSEEK_BASE_URL; docs/proxy.md has the settings of those that do not";

/// The status to exit with. The program has said why.
#[derive(Debug, thiserror::Error)]
#[error("the program exited with {0}")]
pub struct Failed(pub u8);

/// The inner result is the program's.
pub async fn run(
    command: &[OsString],
    variables: Vec<(&str, String)>,
) -> anyhow::Result<Result<(), Failed>> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    let [mut interrupt, mut quit, mut terminate] = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::quit())?,
        signal(SignalKind::terminate())?,
    ];
    let [mut first_own, mut second_own] =
        [signal(SignalKind::user_defined1())?, signal(SignalKind::user_defined2())?];
    let mut hangup = (!is_hangup_ignored()).then(|| signal(SignalKind::hangup())).transpose()?;
    // The program is to record, and do nothing else in the service.
    let spawned = tokio::process::Command::new(program)
        .args(arguments)
        .envs(variables)
        .env_remove("DSH_TOKEN")
        .env_remove("DSH_DATABASE_URL")
        .spawn();
    // As a shell does.
    let mut child = spawned.map_err(|error| {
        note(format_args!("dsh: cannot run {}: {error}", program.display()));
        Failed(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    })?;
    let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    // A terminal sends these two to the program as well, and it must not get them twice.
    let has_terminal = io::stdin().is_terminal() || io::stderr().is_terminal();
    loop {
        let passed_on = tokio::select! {
            status = child.wait() => {
                let status = status?;
                let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
                return Ok(if code == 0 { Ok(()) } else { Err(Failed(code as u8)) });
            }
            _ = interrupt.recv(), if !has_terminal => Signal::INT,
            _ = quit.recv(), if !has_terminal => Signal::QUIT,
            _ = first_own.recv() => Signal::USR1,
            _ = second_own.recv() => Signal::USR2,
            _ = terminate.recv() => Signal::TERM,
            Some(()) = async { hangup.as_mut()?.recv().await } => Signal::HUP,
        };
        pid.map(|pid| kill_process(pid, passed_on));
    }
}
