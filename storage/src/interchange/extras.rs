//! The lines about a session that follow its log in an export: its labels, and any title or
//! settings that the log does not show.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reports::clip;
use super::settings;
use crate::log::{Envelope, LineError};
use crate::store::Extras;
use crate::view::Labels;
use crate::{json, limits};

const LABELS_TYPE: &str = "labels";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "labels")]
struct LabelsLine {
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    title: Option<String>,
}

pub(super) fn is_extra(envelope: &Envelope<'_>) -> bool {
    envelope.is_bare(LABELS_TYPE) || envelope.is_bare(settings::LINE_TYPE)
}

impl Extras {
    pub(super) fn to_lines(&self) -> String {
        let Labels { user, metadata } = self.labels.clone().unwrap_or_default();
        let has_any = user.is_some() || !metadata.is_empty() || self.title.is_some();
        let line = LabelsLine { user, metadata, title: self.title.clone() };
        let labels = has_any.then(|| json::to_string(&line) + "\n");
        labels.into_iter().chain(self.settings.as_deref().map(settings::to_line)).collect()
    }

    pub(super) fn add_line(
        &mut self,
        line: &str,
        envelope: &Envelope<'_>,
    ) -> Result<(), LineError> {
        if envelope.is_bare(settings::LINE_TYPE) {
            self.settings = Some(settings::from_line(line)?);
        } else if envelope.is_bare(LABELS_TYPE) {
            let LabelsLine { user, metadata, title } = json::parse(line)?;
            self.title = title.map(|title| title.chars().take(limits::TITLE_CHARS).collect());
            let labels = Labels { user, metadata };
            labels.check().map_err(LineError)?;
            self.labels = (labels != Labels::default()).then_some(labels);
        } else {
            return Err(LineError(format!("{:?} is not a known type", clip(&envelope.kind))));
        }
        Ok(())
    }
}
