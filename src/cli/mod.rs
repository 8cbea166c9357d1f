//! The `dsh` command.

mod args;
mod attempts;
mod backend;
mod chat;
mod connection;
mod delete;
mod export;
mod filters;
mod import;
mod list;
mod manage;
mod playback;
mod program;
mod record;
mod replay;
mod request;
mod rerun;
mod search;
mod serve;
mod show;
mod signals;
mod stats;
mod sync;
mod terminal;
mod verify;

use std::process::ExitCode;

use clap::CommandFactory;

use args::{Args, Command, Global};
use terminal::{Terminal, note};

pub fn main(runtime: tokio::runtime::Runtime) -> ExitCode {
    let Args { global, command } = Args::from_command_line();
    let outcome = runtime.block_on(run(&global, command));
    // A thread may be waiting on the keyboard for good.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if terminal::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => match error.downcast_ref() {
            Some(program::Failed(code)) => ExitCode::from(*code),
            None => {
                note(format_args!("dsh: {error:#}"));
                ExitCode::FAILURE
            }
        },
    }
}

async fn run(global: &Global, command: Command) -> anyhow::Result<()> {
    let mut terminal = Terminal::new(global.json);
    let out = &mut terminal;
    let outcome = match command {
        Command::Serve(args) => serve::run(global, args, out).await,
        Command::Chat(args) => chat::run(global, args, out).await,
        Command::Record(args) => record::run(global, args).await,
        Command::Playback(args) => playback::run(args).await,
        Command::List(args) => list::run(global, args, out).await,
        Command::Search(args) => search::run(global, args, out).await,
        Command::Show { id, all } => show::run(global, &id, all, out).await,
        Command::Stats(args) => stats::run(global, args, out).await,
        Command::Attempts(args) => attempts::run(global, args, out).await,
        Command::Request(args) => request::run(global, args, out).await,
        Command::Rerun(args) => rerun::run(global, args, out).await,
        Command::Replay(args) => replay::run(global, args, out).await,
        Command::Export(args) => export::run(global, args).await,
        Command::Import(args) => import::run(global, args, out).await,
        Command::Sync(args) => sync::run(global, args, out).await,
        Command::Fork { id, at_seq } => manage::fork(global, &id, at_seq, out).await,
        Command::Rename { id, title } => manage::rename(global, &id, title).await,
        Command::Delete(args) => delete::run(global, args, out).await,
        Command::Verify => verify::run(global, out).await,
        Command::Compact { archive } => manage::compact(global, archive, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            // Beside upstream's command, ours has another name.
            let invoked = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
            let name = invoked.file_name().and_then(|name| name.to_str()).unwrap_or("dsh");
            // The library's script for bash does not work if it is given a name with a hyphen.
            clap_complete::generate(shell, &mut Args::command(), "dshname", &mut script);
            Ok(out.text(&String::from_utf8(script)?.replace("dshname", name))?)
        }
    };
    let flushed = terminal.flush();
    outcome.and(Ok(flushed?))
}
