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
    pub fn iter(&self) -> impl Iterator<Item = Label<'_>> {
        let metadata = self.metadata.iter().map(|(name, value)| Label::Metadata { name, value });
        self.user.as_deref().map(Label::User).into_iter().chain(metadata)
    }
}
