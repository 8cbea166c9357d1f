//! What an application says of a session, outside its log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A fork inherits these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    pub user: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

/// One thing that sessions can be found by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Label<'a> {
    User(&'a str),
    Metadata { name: &'a str, value: &'a str },
}

impl Labels {
    /// Each label is a key of an index, and is in every row of a listing, so they are small.
    pub fn check(&self) -> Result<(), String> {
        use crate::limits::{LABEL_BYTES, METADATA_ENTRIES, METADATA_NAME_BYTES};
        let is_sound = |(name, value): (&String, &String)| {
            (1..=METADATA_NAME_BYTES).contains(&name.len()) && value.len() <= LABEL_BYTES
        };
        if self.user.as_ref().is_some_and(|user| !(1..=LABEL_BYTES).contains(&user.len())) {
            return Err(format!("a user must be 1 to {LABEL_BYTES} bytes long"));
        }
        if self.metadata.len() > METADATA_ENTRIES || !self.metadata.iter().all(is_sound) {
            return Err(format!(
                "metadata may have {METADATA_ENTRIES} entries, each with a name of 1 to \
                 {METADATA_NAME_BYTES} bytes and a value of up to {LABEL_BYTES}"
            ));
        }
        Ok(())
    }

    /// Whether it has every label that `other` has.
    pub fn includes(&self, other: &Self) -> bool {
        other.iter().all(|wanted| self.iter().any(|label| label == wanted))
    }

    pub fn iter(&self) -> impl Iterator<Item = Label<'_>> {
        let metadata = self.metadata.iter().map(|(name, value)| Label::Metadata { name, value });
        self.user.as_deref().map(Label::User).into_iter().chain(metadata)
    }
}
