//! The lines about a session that follow its log in an export: its labels, and any settings that
//! the log does not show.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reports::clip;
use super::settings;
use crate::json;
use crate::log::{Envelope, LineError};
use crate::store::Extras;
use crate::view::Labels;

const LABELS_TYPE: &str = "labels";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "labels")]
struct LabelsLine {
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

pub(super) fn is_extra(envelope: &Envelope<'_>) -> bool {
    envelope.is_bare(LABELS_TYPE) || envelope.is_bare(settings::LINE_TYPE)
}

impl Extras {
    pub(super) fn to_lines(&self) -> String {
        let labels = self.labels.clone().filter(|labels| *labels != Labels::default());
        let labels = labels.map(|Labels { user, metadata }| {
            json::to_string(&LabelsLine { user, metadata }) + "\n"
        });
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
            let LabelsLine { user, metadata } = json::parse(line)?;
            let labels = Labels { user, metadata };
            labels.check().map_err(LineError)?;
            self.labels = Some(labels);
        } else {
            return Err(LineError(format!("{:?} is not a known type", clip(&envelope.kind))));
        }
        Ok(())
    }
}
