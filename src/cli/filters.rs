//! The options by which commands choose sessions.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::ensure;
use clap::builder::{
    NonEmptyStringValueParser as NotEmpty, PossibleValuesParser, TypedValueParser,
};
use dsh_storage::log::SessionKind;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use crate::ops::Filter;

#[derive(clap::Args)]
#[command(next_help_heading = "Choosing sessions")]
pub struct Filters {
    /// This user's
    #[arg(long, value_parser = NotEmpty::new())]
    user: Option<String>,
    /// Those that ran in this folder
    #[arg(long, value_name = "DIR")]
    project: Option<PathBuf>,
    /// Those that have asked this model
    #[arg(long, value_parser = NotEmpty::new())]
    model: Option<String>,
    /// A date such as 2027-01-31, a time, or how long ago, such as 3d or 2h
    #[arg(long, value_name = "WHEN", value_parser = time)]
    since: Option<i64>,
    /// In the same forms
    #[arg(long, value_name = "WHEN", value_parser = time, visible_alias = "until")]
    before: Option<i64>,
    /// Those of this kind
    #[arg(long, value_parser = kind())]
    kind: Option<SessionKind>,
    /// The forks and subagents of the session with this whole id
    #[arg(long, value_name = "ID", value_parser = NotEmpty::new())]
    parent: Option<String>,
    /// Those with this entry; it may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = entry)]
    metadata: Vec<(String, String)>,
}

fn time(text: &str) -> Result<i64, &'static str> {
    let local = || text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok();
    let ago = || {
        let now = Timestamp::now().to_zoned_datetime(TimeZone::system());
        now.checked_sub(text.parse::<Span>().ok()?.abs()).ok()
    };
    let time = text.parse().ok().or_else(|| Some(local().or_else(ago)?.timestamp()));
    time.map(Timestamp::as_millisecond)
        .ok_or("expected a date such as 2027-01-31, or a span such as 3d")
}

fn kind() -> impl TypedValueParser<Value = SessionKind> {
    PossibleValuesParser::new(["chat", "fork", "subagent", "recorded"])
        .try_map(|name| serde_json::from_value(name.into()))
}

fn entry(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Filters {
    pub fn resolve(self) -> anyhow::Result<Filter> {
        // A log's folder need not exist on this machine.
        let cwd = match self.project {
            Some(path) if path.is_relative() && path.is_dir() => Some(path.canonicalize()?),
            path => path,
        };
        let (count, metadata) = (self.metadata.len(), BTreeMap::from_iter(self.metadata));
        ensure!(metadata.len() == count, "--metadata gives one name twice");
        let filter = Filter {
            user: self.user,
            metadata: (count > 0).then_some(metadata),
            cwd: cwd.map(|path| path.to_string_lossy().into_owned()),
            parent_session_id: self.parent,
            kind: self.kind,
            model: self.model,
            updated_after: self.since.map(|time| time - 1),
            updated_before: self.before,
        };
        filter.check()?;
        Ok(filter)
    }
}
