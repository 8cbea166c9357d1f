//! The row of a session. A store of short chats is mostly these, so it says nothing twice.

use serde::{Deserialize, Serialize};

use crate::ContentId;
use crate::backend::{Part, SessionInfo, StoredSession, StrandId};
use crate::log::SessionKind;
use crate::view::Labels;

/// Part of the format: in a header, each stands as the control character of its position.
const COMMON_PHRASES: [&str; 6] = [
    r#"{"type":"session","version":"#,
    r#","id":""#,
    r#"","createdAt":"#,
    r#","parentSession":""#,
    r#","isSeeded":false"#,
    r#","delegationDepth":0}"#,
];
/// No line of JSON holds these. They follow the tab and the line endings, which it may.
const FIRST_STAND_IN: u8 = 14;

#[derive(Serialize, Deserialize)]
pub(super) struct SessionRow {
    version: u8,
    parent: Option<String>,
    kind: SessionKind,
    cwd: Option<String>,
    title: Option<String>,
    has_unlogged_title: bool,
    models: Vec<String>,
    created_at: i64,
    updated_after: i64,
    arrived_after: i64,
    labels: Labels,
    events: u64,
    inherited: u64,
    short_header: String,
    first_strand: StrandId,
    strands_later: u64,
    base: Option<Part>,
    opens_idle: bool,
    was_imported: bool,
    settings: Option<ContentId>,
    epoch: u64,
}

/// The parts of a header that need not be stored, each with the character that stands for it.
fn phrases(info: &SessionInfo) -> impl DoubleEndedIterator<Item = (String, String)> {
    let [parent, cwd] = [&info.parent, &info.cwd].map(|text| text.clone().unwrap_or_default());
    let own = [info.id.clone(), parent, cwd, info.created_at.to_string()];
    let phrases = COMMON_PHRASES.map(str::to_owned).into_iter().chain(own);
    let phrases: Vec<_> = (FIRST_STAND_IN..).zip(phrases).collect();
    let phrases = phrases.into_iter().filter(|(_, phrase)| !phrase.is_empty());
    phrases.map(|(stand_in, phrase)| (char::from(stand_in).to_string(), phrase))
}

impl SessionRow {
    pub fn new(session: &StoredSession) -> Self {
        let info = &session.info;
        let shorten =
            |line: String, (stand_in, phrase): (String, String)| line.replace(&phrase, &stand_in);
        Self {
            version: info.version,
            parent: info.parent.clone(),
            kind: info.kind,
            cwd: info.cwd.clone(),
            title: info.title.clone(),
            has_unlogged_title: info.has_unlogged_title,
            models: info.models.clone(),
            created_at: info.created_at,
            updated_after: info.updated_at.wrapping_sub(info.created_at),
            arrived_after: info.arrived_at.wrapping_sub(info.created_at),
            labels: info.labels.clone(),
            events: info.events,
            inherited: info.inherited,
            short_header: phrases(info).fold(session.header_line.clone(), shorten),
            first_strand: session.first_strand,
            strands_later: session.strand.wrapping_sub(session.first_strand),
            base: session.base,
            opens_idle: session.opens_idle,
            was_imported: session.was_imported,
            settings: session.settings,
            epoch: session.epoch,
        }
    }

    pub fn info(&self, id: String) -> SessionInfo {
        SessionInfo {
            id,
            version: self.version,
            parent: self.parent.clone(),
            kind: self.kind,
            cwd: self.cwd.clone(),
            title: self.title.clone(),
            has_unlogged_title: self.has_unlogged_title,
            models: self.models.clone(),
            created_at: self.created_at,
            updated_at: self.created_at.wrapping_add(self.updated_after),
            arrived_at: self.created_at.wrapping_add(self.arrived_after),
            labels: self.labels.clone(),
            events: self.events,
            inherited: self.inherited,
            damaged: false,
        }
    }

    pub fn into_session(self, id: String) -> StoredSession {
        let info = self.info(id);
        let restore =
            |line: String, (stand_in, phrase): (String, String)| line.replace(&stand_in, &phrase);
        StoredSession {
            header_line: phrases(&info).rev().fold(self.short_header, restore),
            info,
            first_strand: self.first_strand,
            strand: self.first_strand.wrapping_add(self.strands_later),
            base: self.base,
            opens_idle: self.opens_idle,
            was_imported: self.was_imported,
            settings: self.settings,
            epoch: self.epoch,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Header;

    #[test]
    fn a_header_comes_back_whatever_its_ids_hold() {
        for id in ["plain", "1", "\"", "\u{f}", "\u{e}4\u{f}", r#","id":""#] {
            let header = Header::new("4", 14).fork(id, 1);
            let row = SessionRow::new(&StoredSession::new(&header, 0));
            assert!(row.short_header.len() < header.line().len() - 60);
            assert_eq!(row.into_session(id.to_owned()).header_line, header.line());
        }
    }
}
