//! What clients and tools say, checked and turned into the log's blocks.

use dsh_storage::model::Block;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ApiError, ErrorCode, images, limits};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum ContentPart {
    Text {
        text: String,
    },
    Image {
        /// `image/png`, `image/jpeg`, `image/webp` or `image/gif`. If the data is another of these,
        /// its true type is used.
        #[serde(rename = "mediaType")]
        media_type: String,
        /// Base64.
        data: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    },
}

#[derive(Debug, Default)]
pub struct Content {
    pub blocks: Vec<Block>,
    /// The bytes of its images.
    pub attachments: Vec<Vec<u8>>,
}

impl Content {
    pub fn text(text: impl Into<String>) -> Self {
        Self { blocks: vec![Block::text(text)], attachments: Vec::new() }
    }

    pub fn of_prompt(parts: Vec<ContentPart>) -> Result<Self, ApiError> {
        let (content, cut) = Self::within(parts, limits::PROMPT_BYTES)?;
        if cut > 0 {
            return Err(ErrorCode::TooLarge
                .because(format!("a prompt may hold {} MiB of text", limits::PROMPT_BYTES >> 20)));
        }
        if content
            .blocks
            .iter()
            .all(|block| matches!(block, Block::Text { text } if text.trim().is_empty()))
        {
            return Err(ErrorCode::BadRequest.because("the prompt is empty"));
        }
        Ok(content)
    }

    /// An oversized result is cut rather than refused: the tool has run, and must not run again.
    pub fn of_result(parts: Vec<ContentPart>) -> Result<Self, ApiError> {
        let (mut content, cut) = Self::within(parts, limits::TOOL_RESULT_BYTES)?;
        if cut > 0 {
            let limit = limits::TOOL_RESULT_BYTES >> 10;
            content.blocks.push(Block::text(format!(
                "[The result was truncated at {limit} KiB; {cut} more bytes were left out.]"
            )));
        }
        Ok(content)
    }

    /// Keeps up to `room` bytes of text, and says how many more there were.
    fn within(parts: Vec<ContentPart>, mut room: usize) -> Result<(Self, usize), ApiError> {
        if parts.len() > limits::CONTENT_PARTS {
            return Err(ErrorCode::TooLarge
                .because(format!("a message may have {} parts", limits::CONTENT_PARTS)));
        }
        let (mut content, mut cut) = (Self::default(), 0);
        for part in parts {
            match part {
                ContentPart::Text { mut text } => {
                    let kept = text.floor_char_boundary(room);
                    room = room.saturating_sub(text.len());
                    cut += text.len() - kept;
                    text.truncate(kept);
                    content.blocks.extend((!text.is_empty()).then_some(Block::Text { text }));
                }
                ContentPart::Image { .. }
                    if content.attachments.len() == limits::IMAGES_PER_MESSAGE =>
                {
                    return Err(ErrorCode::TooLarge.because(format!(
                        "a message may hold {} images",
                        limits::IMAGES_PER_MESSAGE
                    )));
                }
                ContentPart::Image { data, name, .. } => {
                    let (block, bytes) = images::check(&data, name)?;
                    content.blocks.push(block);
                    content.attachments.push(bytes);
                }
            }
        }
        Ok((content, cut))
    }
}
