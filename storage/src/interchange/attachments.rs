//! Attachments outside the store: how logs name them, and where bundles and homes keep them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::log::LineError;
use crate::{ContentId, json, limits};

/// The `type` of a bundle's attachment line.
pub(super) const LINE_TYPE: &str = "attachment";
pub(super) const HOME_FOLDER: &str = "attachments/v1";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Image {
        extension: &'static str,
    },
    /// The name is safe as one path segment.
    File {
        name: String,
    },
}

/// The attachments that a log names.
#[derive(Default)]
pub(super) struct Named(pub BTreeMap<ContentId, Kind>);

impl Named {
    pub fn add_from(&mut self, line: &str) {
        if line.contains(r#""attachmentId""#)
            && let Ok(event) = json::parse(line)
        {
            self.walk(&event);
        }
    }

    fn walk(&mut self, value: &Value) {
        if let Some(id) = value["attachmentId"].as_str().and_then(ContentId::parse) {
            let kind = match value["mediaType"].as_str() {
                Some("image/png") => Kind::Image { extension: "png" },
                Some("image/jpeg") => Kind::Image { extension: "jpg" },
                Some("image/webp") => Kind::Image { extension: "webp" },
                Some("image/gif") => Kind::Image { extension: "gif" },
                _ => Kind::File { name: safe_name(value["name"].as_str().unwrap_or_default()) },
            };
            self.0.entry(id).or_insert(kind);
        }
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.walk(item)),
            Value::Object(members) => members.values().for_each(|member| self.walk(member)),
            _ => {}
        }
    }
}

fn safe_name(name: &str) -> String {
    match name {
        "" | "." | ".." => "file".to_owned(),
        _ => name.replace(|c: char| c == '/' || c == '\\' || c.is_control(), "_"),
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    attachment_id: String,
    data: String,
}

pub(super) fn to_line(id: ContentId, content: &[u8]) -> String {
    let (attachment_id, data) = (id.to_string(), BASE64_STANDARD.encode(content));
    json::to_string(&Line { kind: LINE_TYPE.to_owned(), attachment_id, data })
}

pub(super) fn from_line(line: &str) -> Result<Vec<u8>, LineError> {
    let line: Line = serde_json::from_str(line)?;
    let content = BASE64_STANDARD.decode(line.data).map_err(|_| "the attachment is not base64")?;
    if ContentId::parse(&line.attachment_id) != Some(ContentId::of(&content)) {
        return Err("the attachment does not match its id".into());
    }
    Ok(content)
}

/// `<home>/attachments/v1/<shelf>/<first two digits>/<hash>`
pub(super) fn path_in_home(home: &Path, shelf: &str, id: ContentId) -> PathBuf {
    let hex = id.hex();
    home.join(HOME_FOLDER).join(shelf).join(&hex[..2]).join(hex)
}

/// An attachment's bytes, if an upstream home has them and they match the id.
pub fn find_in_home(home: &Path, id: ContentId) -> Option<Vec<u8>> {
    let file = |shelf| File::open(path_in_home(home, shelf, id)).ok();
    read_matching(file("objects").or_else(|| file("file-objects"))?, id)
}

pub(super) fn read_matching(source: impl Read, id: ContentId) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    io::copy(&mut source.take(limits::ATTACHMENT_BYTES as u64), &mut content).ok()?;
    (ContentId::of(&content) == id).then_some(content)
}
