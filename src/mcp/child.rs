//! An MCP server that is our child process, from its start to its end.

use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::stream::{self, Stream};
use rmcp::service::RoleClient;
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::messages::{MESSAGE_BYTES, Mender, read_line};
use super::thread::Shutdown;
use crate::config::McpConfig;

/// A child gets only these of our variables, so that it cannot hand a provider's key to a model.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "TERM"];
/// Its input is closed first. Each signal follows if it has not exited within the time beside it.
const SIGNALS: [(Duration, Signal); 2] =
    [(Duration::from_millis(500), Signal::TERM), (Duration::from_secs(2), Signal::KILL)];
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How long the output of a child that has exited may pause before it counts as closed.
const LAST_OUTPUT_WITHIN: Duration = Duration::from_millis(100);

/// The child is ended when the transport is dropped, or when the service stops.
pub(super) fn start(
    config: &McpConfig,
    shutdown: &Shutdown,
    mender: Mender,
) -> anyhow::Result<impl Transport<RoleClient> + use<>> {
    let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let mut child = Command::new(config.command.as_deref().unwrap_or_default())
        .args(&config.args)
        .env_clear()
        .envs(inherited)
        .envs(&config.env)
        // In a group of its own, it is spared the Ctrl-C that only cancels an answer.
        .process_group(0)
        .kill_on_drop(true)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // Its log may hold conversation text, which ours must not.
        .stderr(Stdio::null())
        .spawn()
        .context("its command cannot be run")?;
    let (output, input) = child.stdout.take().zip(child.stdin.take()).context("it has no pipes")?;
    let unwanted = shutdown.begun.child_token();
    let exited = CancellationToken::new();
    let lines = mended_lines(output, mender, exited.clone(), unwanted.clone().drop_guard());
    let lines = StreamReader::new(Box::pin(lines));
    let group =
        child.id().and_then(|id| Pid::from_raw(id.cast_signed())).context("it has no id")?;
    shutdown.children.spawn(async move {
        tokio::select! {
            () = unwanted.cancelled() => {}
            _ = child.wait() => exited.cancel(),
        }
        end(child, group).await
    });
    Ok(AsyncRwTransport::new(lines, input).with_max_line_length(MESSAGE_BYTES))
}

/// A line that is too long passes unchanged, in pieces. rmcp then fails the call that it answers.
fn mended_lines(
    output: ChildStdout,
    mender: Mender,
    exited: CancellationToken,
    in_use: DropGuard,
) -> impl Stream<Item = std::io::Result<Bytes>> {
    let state = (BufReader::new(output), mender, exited, in_use);
    stream::try_unfold(state, async |(mut output, mender, exited, in_use)| {
        // A process that the child started may hold the pipe open after the child's exit.
        let abandoned = async {
            exited.cancelled().await;
            sleep(LAST_OUTPUT_WITHIN).await;
        };
        let mut line = tokio::select! {
            biased;
            line = read_line(&mut output) => line?,
            () = abandoned => return Ok(None),
        };
        if line.is_empty() {
            return Ok(None);
        }
        if line.ends_with(b"\n") {
            line = (mender.mend(&line) + "\n").into_bytes();
        }
        Ok(Some((line.into(), (output, mender, exited, in_use))))
    })
}

/// Signals go to the whole group, since the child is often a launcher such as `npx`.
async fn end(mut child: Child, group: Pid) {
    for (patience, signal) in SIGNALS {
        let all_exited = async {
            child.wait().await.ok();
            while test_kill_process_group(group).is_ok() {
                sleep(LOOK_EVERY).await;
            }
        };
        if timeout(patience, all_exited).await.is_ok() {
            break;
        }
        kill_process_group(group, signal).ok();
    }
}
