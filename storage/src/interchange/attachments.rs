//! Attachments outside the store: how logs name them, and where bundles and homes keep them.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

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
        if line.contains(r#""attachmentId""#) {
            let line = json::well_formed(line);
            // The line is known to be JSON. Only a number too large to read can end the walk early.
            Walk(self).deserialize(&mut serde_json::Deserializer::from_str(&line)).ok();
        }
    }
}

/// The longest name that a file can have.
const NAME_BYTES: usize = 255;

/// Finds the attachments in a JSON value without building it, which could take 30 times the memory
/// of its text. For a string, it gives the start of that string.
struct Walk<'a>(&'a mut Named);

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = Option<String>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = Option<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let (mut id, mut media_type, mut name) = (None, None, None);
        while let Some(key) = members.next_key_seed(Walk(self.0))? {
            let text = members.next_value_seed(Walk(self.0))?;
            match key.as_deref() {
                Some("attachmentId") => id = text.as_deref().and_then(ContentId::parse),
                Some("mediaType") => media_type = text,
                Some("name") => name = text,
                _ => {}
            }
        }
        if let Some(id) = id {
            let kind = match media_type.as_deref() {
                Some("image/png") => Kind::Image { extension: "png" },
                Some("image/jpeg") => Kind::Image { extension: "jpg" },
                Some("image/webp") => Kind::Image { extension: "webp" },
                Some("image/gif") => Kind::Image { extension: "gif" },
                _ => Kind::File { name: safe_name(&name.unwrap_or_default()) },
            };
            self.0.0.entry(id).or_insert(kind);
        }
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        while items.next_element_seed(Walk(self.0))?.is_some() {}
        Ok(None)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Some(text[..text.floor_char_boundary(NAME_BYTES)].to_owned()))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }
}

fn safe_name(name: &str) -> String {
    match name {
        "" | "." | ".." => "file".to_owned(),
        _ => name.replace(|c: char| c == '/' || c == '\\' || c.is_control(), "_"),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    attachment_id: String,
    data: String,
}

/// Gives `write` the line in pieces, so that a slow reader does not keep the whole of it in memory.
pub(super) fn write_line(
    id: ContentId,
    mut content: impl Read,
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    // A multiple of three, so that the base64 of the pieces adds up to that of the whole.
    const PIECE_BYTES: u64 = 192 << 10;
    let mut text = format!(r#"{{"type":"{LINE_TYPE}","attachmentId":"{id}","data":""#);
    loop {
        let mut piece = Vec::new();
        let len = content.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)?;
        BASE64_STANDARD.encode_string(piece, &mut text);
        if (len as u64) < PIECE_BYTES {
            return write((text + "\"}\n").as_bytes());
        }
        write(std::mem::take(&mut text).as_bytes())?;
    }
}

pub(super) fn from_line(line: &str) -> Result<(ContentId, Vec<u8>), LineError> {
    let line: Line = serde_json::from_str(line)?;
    let content = BASE64_STANDARD.decode(line.data).map_err(|_| "the attachment is not base64")?;
    let id = ContentId::of(&content);
    if ContentId::parse(&line.attachment_id) != Some(id) {
        return Err("the attachment does not match its id".into());
    }
    Ok((id, content))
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
