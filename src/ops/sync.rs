//! What lets `dsh sync` pass over the files that it has read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Accepted, Context, Method, Scope};
use crate::ApiError;

/// Names the files whose stamps are not those that `sync.note` was last given.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckStamps {
    /// By the name of each file, any text that changes when the file does.
    pub stamps: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangedFiles {
    pub changed: Vec<String>,
}

impl Method for CheckStamps {
    const NAME: &str = "sync.check";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = ChangedFiles;

    async fn run(self, Context { ops, .. }: Context) -> Result<ChangedFiles, ApiError> {
        Ok(ChangedFiles {
            changed: ops.store.read(move |store| store.changed_files(&self.stamps)).await?,
        })
    }
}

/// Notes the stamps of files that have been imported.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NoteStamps {
    pub stamps: BTreeMap<String, String>,
}

impl Method for NoteStamps {
    const NAME: &str = "sync.note";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Accepted, ApiError> {
        ops.store.blocking(move |store| store.note_stamps(&self.stamps).wait()).await?;
        Ok(Accepted { accepted: true })
    }
}
