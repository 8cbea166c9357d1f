//! What a user must know about a request, and what later requests leave out because of it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The model was not sent all that the log shows, or its answer ended in an unknown way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Notice {
    pub turn: u64,
    pub step: u64,
    /// `LEFT_OUT`, `ADJUSTED`, `CONTEXT_TRUNCATED`, `UNKNOWN_FINISH` or `NOT_JSON`. The set is open.
    pub code: String,
    /// For the user.
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adjustment: Option<Adjustment>,
}

/// How requests differ from what the log shows. It holds until the next `request/header`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Adjustment {
    /// These images are left out.
    Images { images: Vec<ImagePlace> },
    /// The PDFs of these messages are left out.
    Pdfs { ids: Vec<String> },
    /// These messages are never sent to this provider again, whatever header follows.
    Messages { provider: String, ids: Vec<String> },
    /// The answers so far are sent without their signed reasoning.
    Signatures,
    /// These tools are not offered.
    Tools { names: Vec<String> },
    /// Requests take another form, which has this name.
    Remedy { name: String },
}

/// A message's id, and which of its images is meant, counting from 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct ImagePlace {
    pub message: String,
    pub index: usize,
}
