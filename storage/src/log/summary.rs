//! The events around a summary. Upstream calls making one a compaction.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Block, Usage};

/// The start or the end of the work on a summary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SummaryEdge {
    pub compaction_id: String,
    /// Null between turns.
    #[schema(required)]
    pub turn: Option<u64>,
    /// At the end, why there is no summary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A summary, and the messages whose place it is about to take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub compaction_id: String,
    pub summary: Vec<Block>,
    pub shadowed_range: ShadowedRange,
    pub shadowed_seqs: Vec<u64>,
    /// An estimate.
    pub shadowed_token_count: u64,
    pub provider: String,
    pub model: String,
    /// Of all the calls that it took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// The seqs of the first and the last of those messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ShadowedRange {
    pub start: u64,
    pub end: u64,
}
