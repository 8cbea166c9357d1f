use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::LineError;
use super::row::Integer;
use crate::{json, limits};

/// The log format that we write.
pub const CURRENT_VERSION: u8 = 4;

/// How a session came to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SessionKind {
    #[default]
    Chat,
    Fork,
    Subagent,
    /// It came through the proxy, and has no parent.
    Recorded,
}

/// The first line of a log: the fields that we use, and the line as it came.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub version: u8,
    pub id: String,
    pub created_at: i64,
    pub cwd: Option<String>,
    pub parent: Option<String>,
    /// A header cannot tell that its session is recorded.
    pub kind: SessionKind,
    /// In formats v0 and v1, how many events a fork inherited.
    pub seed_length: Option<u64>,
    line: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    id: String,
    created_at: Integer,
    cwd: Option<String>,
    parent_session: Option<String>,
    seed_length: Option<Integer>,
    origin: Option<Value>,
}

impl Header {
    pub fn new(id: &str, created_at: i64) -> Self {
        Self::compose(id, created_at, None)
    }

    /// The header of a fork of this session.
    pub fn fork(&self, id: &str, created_at: i64) -> Self {
        Self::compose(id, created_at, Some(self))
    }

    /// The header of a session that works for this one, and inherits nothing.
    pub fn subagent(&self, id: &str, created_at: i64) -> Result<Self, LineError> {
        let depth = json::Object::parse(&self.line).and_then(|it| it.get::<u32>("delegationDepth"));
        let header = Self::new(id, created_at).with_parent(&self.id)?.with("origin", "subagent")?;
        header.with("delegationDepth", depth.unwrap_or(0).saturating_add(1))
    }

    fn compose(id: &str, created_at: i64, parent: Option<&Self>) -> Self {
        let cwd = parent.and_then(|parent| parent.cwd.clone());
        let parent = parent.map(|parent| parent.id.clone());
        let mut fields = json!({
            "type": "session", "version": CURRENT_VERSION, "id": id, "createdAt": created_at,
            "cwd": cwd, "parentSession": parent, "isSeeded": parent.is_some(), "delegationDepth": 0,
        });
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let line = fields.to_string();
        Self {
            version: CURRENT_VERSION,
            id: id.to_owned(),
            created_at,
            cwd,
            kind: if parent.is_some() { SessionKind::Fork } else { SessionKind::Chat },
            parent,
            seed_length: None,
            line,
        }
    }

    pub fn parse(line: &str) -> Result<Self, LineError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Integer,
        }
        // The version comes first, since a newer format may have changed everything else.
        let Integer(version) = json::parse::<Versioned>(line)?.version;
        let Some(version) = u8::try_from(version).ok().filter(|&known| known <= CURRENT_VERSION)
        else {
            return Err(LineError(format!(
                "this log has format v{version}, and this dsh reads v0 to v{CURRENT_VERSION}"
            )));
        };
        let Fields { id, created_at, cwd, parent_session: parent, seed_length, origin } =
            json::parse(line)?;
        if id.is_empty() || id.len() > limits::SESSION_ID_BYTES {
            let limit = limits::SESSION_ID_BYTES;
            return Err(LineError(format!("a session id must be 1 to {limit} bytes long")));
        }
        let seed_length = seed_length.and_then(|length| length.0.try_into().ok());
        let kind = match (origin, &parent) {
            (Some(origin), _) if origin == "subagent" => SessionKind::Subagent,
            (_, Some(_)) => SessionKind::Fork,
            (_, None) => SessionKind::Chat,
        };
        Ok(Self {
            kind,
            version,
            id,
            created_at: created_at.0,
            cwd,
            parent,
            seed_length,
            line: line.to_owned(),
        })
    }

    /// Like [`Self::parse`], with the limit that an import puts on a header's length.
    pub(crate) fn parse_incoming(line: &str) -> Result<Self, LineError> {
        if line.len() > limits::HEADER_BYTES {
            let limit = limits::HEADER_BYTES >> 20;
            return Err(LineError(format!("the header is longer than the limit of {limit} MiB")));
        }
        Self::parse(line)
    }

    /// The same header under another id.
    pub fn with_id(&self, id: &str) -> Result<Self, LineError> {
        self.with("id", id)
    }

    /// The same header under another parent.
    pub fn with_parent(&self, parent: &str) -> Result<Self, LineError> {
        self.with("parentSession", parent)
    }

    pub(crate) fn with_version(&self, version: u8) -> Result<Self, LineError> {
        self.with("version", version)
    }

    fn with(&self, key: &str, value: impl serde::Serialize) -> Result<Self, LineError> {
        let mut fields = json::Object::parse(&self.line).ok_or("the header cannot be edited")?;
        fields.set(key, &value);
        Self::parse(&json::to_string(&fields))
    }

    pub fn line(&self) -> &str {
        &self.line
    }
}

/// Twelve random letters and digits (60 bits): short, as every live frame carries it.
pub fn short_id() -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    let bits = high ^ low;
    (0..12).map(|place| char::from(ALPHABET[(bits >> (5 * place)) as usize % 32])).collect()
}
