use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use clap::{Parser, Subcommand, ValueEnum};
use etcetera::BaseStrategy;

use super::filters::Filters;
use crate::config::{Config, ModelChoice};
use crate::ops::AttemptKey;

const FOLDER: &str = "dsh-sessions";

/// Holds conversations with language models, streams them live, and keeps every token.
///
/// Any unique start of a session's id will do to read or fork it. To delete, rename or continue it,
/// give the whole id, or confirm it on a terminal.
#[derive(Parser)]
#[command(name = "dsh", version)]
pub struct Args {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Global {
    /// Where sessions are kept [default: dsh-sessions in the platform's data directory]
    #[arg(long, global = true, env = "DSH_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Keep sessions in this Postgres database, and not in the data directory
    #[arg(
        long,
        global = true,
        env = "DSH_DATABASE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    database: Option<String>,
    /// The config file [default: dsh-sessions/config.toml in the platform's config directory]
    #[arg(long, global = true, env = "DSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Args {
    /// Exits on wrong usage.
    pub fn from_command_line() -> Self {
        let matches = Self::command().get_matches();
        let args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if args.global.database().is_some()
            && matches.value_source("data_dir") == Some(ValueSource::CommandLine)
        {
            let cause = "--data-dir and a database name two stores; drop one, or set DSH_DATABASE_URL to nothing";
            Self::command().error(ErrorKind::ArgumentConflict, cause).exit();
        }
        args
    }
}

impl Global {
    pub fn database(&self) -> Option<&str> {
        self.database.as_deref().filter(|url| !url.is_empty())
    }

    pub fn data_dir(&self) -> anyhow::Result<PathBuf> {
        let default = || {
            Some(etcetera::base_strategy::choose_native_strategy().ok()?.data_dir().join(FOLDER))
        };
        self.data_dir
            .clone()
            .or_else(default)
            .context("there is no home directory; give --data-dir")
    }

    pub fn config(&self, choice: &ModelChoice) -> anyhow::Result<Config> {
        let default = || {
            Some(
                etcetera::choose_base_strategy()
                    .ok()?
                    .config_dir()
                    .join(FOLDER)
                    .join("config.toml"),
            )
        };
        let path = self.config.clone().or_else(|| default().filter(|path| path.exists()));
        let mut config = path.map_or_else(|| Ok(Config::default()), |path| Config::read(&path))?;
        config.choose(choice);
        Ok(config)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the service and its web page
    #[command(visible_alias = "web")]
    Serve(Serve),
    /// Stream one answer, or converse when no prompt is given
    Chat(Chat),
    /// Run a program, and record its calls to models
    Record(Record),
    /// Run a program against recordings, with no provider
    Playback(Playback),
    /// List sessions, most recently updated first
    List(List),
    /// Find text in prompts, answers, reasoning and tools' calls and results, newest first
    Search(Search),
    /// Print a session's transcript
    Show {
        /// The session
        id: String,
        /// Also what retries took back
        #[arg(long)]
        all: bool,
    },
    /// Print timing, token and storage figures, of one session or of all
    Stats(Stats),
    /// Print one row for each call to a model, for a spreadsheet, DuckDB or pandas
    Attempts(Attempts),
    /// Print the body of an attempt's request, as it was sent
    Request(Request),
    /// Run one step again in a fork, with the same model or another
    Rerun(Rerun),
    /// Play answers token by token, as they arrived
    Replay(Replay),
    /// Write sessions as DeepSeek Harness logs, or as Markdown or HTML
    Export(Export),
    /// Read logs, bundles, ZIP archives and directories, up to a whole DeepSeek Harness home
    Import(Import),
    /// Bring in what is new in logs that DeepSeek Harness is writing; deleted sessions stay deleted
    Sync(Sync),
    /// Start a new session from this one's history, and print its id
    Fork {
        /// The session
        id: String,
        /// The last event to inherit [default: all of them]
        #[arg(long, value_name = "N", visible_alias = "seq")]
        at_seq: Option<u64>,
    },
    /// Set a session's title
    Rename {
        /// The session
        id: String,
        /// The new title
        title: String,
    },
    /// Delete sessions; their forks keep what they inherited
    Delete(Delete),
    /// Check every record
    Verify,
    /// Compress everything, give free space back, and remove deleted text from the file
    Compact {
        /// Make it smaller still, and much slower to read; a plain compact undoes this
        #[arg(long)]
        archive: bool,
    },
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 picks a free one
    #[arg(long, default_value_t = 3090)]
    pub port: u16,
    /// How many threads read answers and send them to viewers [default: one for each core]
    #[arg(long, env = "DSH_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// With a database, where the other nodes reach this one [default: the address that it listens on]
    #[arg(long, env = "DSH_ADVERTISE", value_name = "URL")]
    pub advertise: Option<reqwest::Url>,
    #[command(flatten)]
    pub model: ModelChoice,
}

#[derive(clap::Args)]
pub struct Chat {
    /// `-` reads it from standard input
    pub prompt: Option<String>,
    /// Continue this session
    #[arg(long, short, value_name = "ID")]
    pub session: Option<String>,
    /// Set the system prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// Attach an image to the first prompt
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// How long another client gets to answer one of the session's own tools [default: 10 beside a
    /// server, and otherwise 0]
    #[arg(long, value_name = "SECONDS")]
    pub tool_wait: Option<u32>,
    #[command(flatten)]
    pub model: ModelChoice,
}

#[derive(clap::Args)]
pub struct List {
    /// Stop after this many
    #[arg(long, short = 'n')]
    pub limit: Option<usize>,
    /// Put forks and subagents under their parents
    #[arg(long)]
    pub tree: bool,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(clap::Args)]
pub struct Search {
    /// Case does not count
    pub text: String,
    /// TEXT is a regular expression
    #[arg(long)]
    pub regex: bool,
    /// Stop after this many
    #[arg(long, short = 'n')]
    pub limit: Option<usize>,
    /// Only in this session
    #[arg(long, short, value_name = "ID")]
    pub session: Option<String>,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(clap::Args)]
pub struct Stats {
    /// Only this session, with each of its attempts
    pub id: Option<String>,
    /// Compare attempts in groups
    #[arg(long, value_name = "KEY,…", value_delimiter = ',')]
    pub by: Vec<AttemptKey>,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(clap::Args)]
pub struct Attempts {
    /// Only this session's
    pub id: Option<String>,
    /// [default: csv, or jsonl with --json]
    #[arg(long)]
    pub format: Option<TableFormat>,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TableFormat {
    Csv,
    Jsonl,
}

#[derive(clap::Args)]
pub struct Delete {
    /// The sessions
    #[arg(required_unless_present = "Filters", conflicts_with = "Filters")]
    pub ids: Vec<String>,
    /// Do not ask first; each id must then be whole
    #[arg(long, short)]
    pub yes: bool,
    /// List what would go, and delete nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Also delete their forks and subagents, and theirs
    #[arg(long)]
    pub descendants: bool,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(clap::Args)]
pub struct Request {
    /// The session
    pub id: String,
    /// As `dsh attempts ID` lists it [default: the last attempt]
    #[arg(long, value_name = "N")]
    pub seq: Option<u64>,
    /// Print a command that sends it again, with the key in $API_KEY
    #[arg(long)]
    pub curl: bool,
}

#[derive(clap::Args)]
pub struct Rerun {
    /// The session
    pub id: String,
    /// As `dsh attempts ID` lists it [default: the last attempt]
    #[arg(long, value_name = "N")]
    pub seq: Option<u64>,
    #[command(flatten)]
    pub model: ModelChoice,
}

#[derive(clap::Args)]
pub struct Replay {
    /// The session
    pub id: String,
    /// Play only the attempt at this seq, as `dsh stats ID` lists it
    #[arg(long, value_name = "N")]
    pub seq: Option<u64>,
    /// 2 is twice as fast; 0 does not wait at all
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = speed)]
    pub speed: f64,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|speed| *speed == 0.0 || *speed >= 0.001)
        .ok_or("expected 0, or a number from 0.001 up")
}

#[derive(clap::Args)]
pub struct Record {
    /// Also export what was recorded
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Playback {
    /// An export, or a log or a home of DeepSeek Harness
    pub file: PathBuf,
    /// 1 is the recorded pace, and 0 does not wait
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    pub speed: f64,
    /// Also compare system prompts, tools and their output
    #[arg(long)]
    pub strict: bool,
    /// The program and its arguments
    #[arg(required = true, last = true)]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Export {
    /// The sessions
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    pub ids: Vec<String>,
    /// Every session, and the usage ledger
    #[arg(long)]
    pub all: bool,
    /// [default: standard output]
    #[arg(long, short, value_name = "PATH", required_if_eq("format", "dir"))]
    pub output: Option<PathBuf>,
    /// [default: inferred from PATH, or else jsonl]
    #[arg(long)]
    pub format: Option<Output>,
    /// Include forks and subagents [default: true for zip]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub subagents: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Jsonl,
    Zstd,
    Zip,
    /// A transcript, which cannot be imported
    #[value(alias = "markdown")]
    Md,
    /// One page with the transcript and the token inspector, which cannot be imported
    Html,
    /// Into a DeepSeek Harness home
    Dir,
}

#[derive(clap::Args)]
pub struct Import {
    /// `-` is standard input
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// Report what would happen, and store nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Keep what can be kept of a damaged log or store file, reporting each change
    #[arg(long)]
    pub salvage: bool,
    /// Give a new id to a log that differs from the stored session of the same id
    #[arg(long)]
    pub new_id: bool,
}

#[derive(clap::Args)]
pub struct Sync {
    /// Logs or directories, such as ~/.dsh
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// Go on following them until stopped
    #[arg(long)]
    pub watch: bool,
}
