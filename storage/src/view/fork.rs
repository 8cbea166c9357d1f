//! What a fork takes over from its parent, and the events with which it starts.

use super::settings::logged_settings;
use super::{Journal, State, TurnEnd, retell};
use crate::json;
use crate::log::{EventType, Row, Version};

/// The history cannot be told again, since an event changes it in a way that we do not know.
#[derive(Debug, thiserror::Error)]
#[error("event {seq} ({kind}) changes the history in a way that dsh cannot read; fork before it")]
pub(crate) struct Unreadable {
    seq: u64,
    kind: String,
}

/// Whether a fork begins with its parent's own events. The fork of an older format is told the
/// same history in new events instead.
pub(crate) fn shares_events(parent_version: u8) -> bool {
    Version(parent_version).is_current()
}

/// The first events of a fork that shares its parent's. They leave it idle.
pub(crate) fn start_shared(fork_id: &str, inherited: State) -> Journal {
    let mut journal = Journal::new(fork_id, inherited);
    journal.end_inheritance();
    journal
}

/// The first events of a fork that shares none. `inherited` must have its whole surface.
pub(crate) fn start_retold(
    fork_id: &str,
    inherited: &State,
    endings: &[(u64, TurnEnd)],
) -> Result<Journal, Unreadable> {
    if let Some((seq, kind)) = &inherited.unreadable {
        return Err(Unreadable { seq: *seq, kind: kind.to_string() });
    }
    let mut journal = Journal::new(fork_id, State::default());
    retell(inherited, endings, &mut journal);
    journal.end_inheritance();
    Ok(journal)
}

/// Whether the settings in force at `state` may show only in later events. A turn logs its settings
/// after its prompt, and before its first attempt.
pub(crate) fn settings_may_follow(state: &State) -> bool {
    state.request_header.is_none() || (state.turn_open && state.at.step <= 1)
}

/// Whether a turn has logged its settings by the time of this row.
pub(crate) fn comes_after_settings(row: &Row<'_>) -> bool {
    row.is(EventType::AssistantMessage)
        || row.is(EventType::AssistantAttempt)
        || row.is(EventType::TurnEnd)
}

/// Where a fork that starts in mid-history gets its settings.
pub(crate) enum SettingsSource {
    /// The events that it inherits show them.
    Inherited,
    /// The parent logged these just after the fork's start.
    Logged(String),
    /// The parent had logged none, so those stored with it are the best that is known.
    Parent,
}

/// `later` is the parent's state just before the next event that [`comes_after_settings`].
pub(crate) fn settings_source(inherited: &State, later: &State) -> SettingsSource {
    if later.request_header.is_none() {
        return SettingsSource::Parent;
    }
    let settings = logged_settings(later);
    if settings == logged_settings(inherited) {
        SettingsSource::Inherited
    } else {
        SettingsSource::Logged(json::to_string(&settings))
    }
}
