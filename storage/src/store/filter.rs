//! Which sessions a listing, a search or a set of figures is about.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Result, SessionInfo, StoreError};
use crate::log::SessionKind;
use crate::view::{Label, Labels};

/// A session must meet all that are given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    pub user: Option<String>,
    /// It has all of these entries.
    pub metadata: Option<BTreeMap<String, String>>,
    /// The folder of its project.
    pub cwd: Option<String>,
    pub parent_session_id: Option<String>,
    pub kind: Option<SessionKind>,
    /// It has asked this model.
    pub model: Option<String>,
    /// Its last event is later than this, in Unix milliseconds.
    pub updated_after: Option<i64>,
    /// Its last event is earlier than this.
    pub updated_before: Option<i64>,
}

impl Filter {
    /// An empty value is most likely a variable that was not set, and must not select everything.
    pub fn check(&self) -> Result<()> {
        let texts = [
            ("user", &self.user),
            ("cwd", &self.cwd),
            ("parentSessionId", &self.parent_session_id),
            ("model", &self.model),
        ];
        let texts = texts.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let metadata = self.metadata.iter().flatten().map(|(_, value)| ("metadata", value));
        if let Some((name, _)) = texts.chain(metadata).find(|(_, value)| value.is_empty()) {
            return Err(StoreError::Invalid(format!("the filter {name} has an empty value")));
        }
        if self.metadata.as_ref().is_some_and(BTreeMap::is_empty) {
            return Err(StoreError::Invalid("the filter metadata has no entry".to_owned()));
        }
        let (user, metadata) = (self.user.clone(), self.metadata.clone().unwrap_or_default());
        Labels { user, metadata }.check().map_err(StoreError::Invalid)
    }

    pub(super) fn labels(&self) -> impl Iterator<Item = Label<'_>> {
        let metadata = self.metadata.iter().flatten();
        let metadata = metadata.map(|(name, value)| Label::Metadata { name, value });
        self.user.as_deref().map(Label::User).into_iter().chain(metadata)
    }

    pub fn matches(&self, info: &SessionInfo) -> bool {
        let is_its_folder =
            |cwd| info.cwd.as_ref().is_some_and(|own| Path::new(own) == Path::new(cwd));
        self.labels().all(|wanted| info.labels.iter().any(|label| label == wanted))
            && self.cwd.as_ref().is_none_or(is_its_folder)
            && (self.parent_session_id.is_none() || self.parent_session_id == info.parent)
            && self.kind.is_none_or(|kind| kind == info.kind && !info.damaged)
            && self.model.as_ref().is_none_or(|model| info.models.contains(model))
            && self.spans(info.updated_at)
    }

    /// Whether `time` is within its bounds.
    pub fn spans(&self, time: i64) -> bool {
        self.updated_after.is_none_or(|after| after < time)
            && self.updated_before.is_none_or(|before| time < before)
    }
}

/// The sessions that a caller asks about, and may see.
pub struct Wanted {
    pub filter: Filter,
    /// Only this one.
    pub id: Option<String>,
    pub is_reachable: Box<dyn Fn(&SessionInfo) -> bool + Send + Sync>,
}

impl From<Filter> for Wanted {
    fn from(filter: Filter) -> Self {
        Self { filter, id: None, is_reachable: Box::new(|_| true) }
    }
}

impl Wanted {
    pub fn has(&self, info: &SessionInfo) -> bool {
        self.id.as_ref().is_none_or(|id| *id == info.id)
            && self.filter.matches(info)
            && (self.is_reachable)(info)
    }
}
