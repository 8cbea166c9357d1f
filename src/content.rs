//! What clients and tools say, checked and turned into the log's blocks.

use dsh_storage::model::Block;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ApiError, ErrorCode, files, images, limits};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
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
    /// A PDF, or text in UTF-8 or UTF-16.
    File {
        /// The data decides which it is. One that starts with `image/` is taken as an image.
        #[serde(rename = "mediaType")]
        media_type: String,
        /// Base64.
        data: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Content {
    pub blocks: Vec<Block>,
    /// The bytes of its images and files.
    #[serde(with = "in_base64")]
    pub attachments: Vec<Vec<u8>>,
}

/// For attachments on their way to another node.
pub mod in_base64 {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(files: &[Vec<u8>], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(files.iter().map(|bytes| BASE64_STANDARD.encode(bytes)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Vec<u8>>, D::Error> {
        let decode = |text: String| BASE64_STANDARD.decode(text).map_err(de::Error::custom);
        Vec::deserialize(input)?.into_iter().map(decode).collect()
    }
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
        let (content, cut) = Self::within(parts, limits::TOOL_RESULT_BYTES)?;
        Ok(content.noting_cut(cut))
    }

    /// For a tool that cannot be told to send its result again. A part that would be refused
    /// becomes a note, and the rest is kept.
    pub fn of_any_result(parts: Vec<ContentPart>) -> Self {
        let (mut content, mut budget) =
            (Self::default(), TextBudget::of(limits::TOOL_RESULT_BYTES));
        for part in parts {
            let text = match part {
                ContentPart::Text { text } => text,
                ContentPart::Image { data, name, .. } | ContentPart::File { data, name, .. } => {
                    match content.add_image(&data, name) {
                        Ok(()) => continue,
                        Err(error) => format!("[An image was left out: {}.]", error.message),
                    }
                }
            };
            let text = budget.fit(text);
            // Each image still to come may need a block, and another for the text after it.
            let is_crowded =
                content.blocks.len() + 2 * limits::IMAGES_PER_MESSAGE + 2 >= limits::CONTENT_PARTS;
            match content.blocks.last_mut() {
                _ if text.is_empty() => {}
                Some(Block::Text { text: last }) if is_crowded => last.extend(["\n", &text]),
                _ => content.blocks.push(Block::Text { text }),
            }
        }
        content.noting_cut(budget.cut)
    }

    fn noting_cut(mut self, cut: usize) -> Self {
        if cut > 0 {
            let limit = limits::TOOL_RESULT_BYTES >> 10;
            self.blocks.push(Block::text(format!(
                "[The result was truncated at {limit} KiB; {cut} more bytes were left out.]"
            )));
        }
        self
    }

    /// Keeps up to `room` bytes of text, and says how many more there were.
    fn within(parts: Vec<ContentPart>, room: usize) -> Result<(Self, usize), ApiError> {
        if parts.len() > limits::CONTENT_PARTS {
            return Err(ErrorCode::TooLarge
                .because(format!("a message may have {} parts", limits::CONTENT_PARTS)));
        }
        let (mut content, mut budget) = (Self::default(), TextBudget::of(room));
        for part in parts {
            match part {
                ContentPart::Text { text } => {
                    let text = budget.fit(text);
                    content.blocks.extend((!text.is_empty()).then_some(Block::Text { text }));
                }
                ContentPart::Image { data, name, .. } => content.add_image(&data, name)?,
                ContentPart::File { media_type, data, name } => {
                    if media_type.starts_with("image/") && !media_type.ends_with("+xml") {
                        content.add_image(&data, name)?;
                    } else {
                        content.add_file(&data, name, &mut budget)?;
                    }
                }
            }
        }
        Ok((content, budget.cut))
    }

    fn add_image(&mut self, base64: &str, name: Option<String>) -> Result<(), ApiError> {
        let (block, bytes) = images::check(base64, name)?;
        self.attach(block, bytes)
    }

    fn add_file(
        &mut self,
        base64: &str,
        name: Option<String>,
        budget: &mut TextBudget,
    ) -> Result<(), ApiError> {
        let name = name.filter(|name| !name.is_empty()).unwrap_or_else(|| "file".to_owned());
        let (attachment, bytes) = files::check(base64, &name)?;
        if !files::is_pdf(&bytes) {
            let too_large = format!("file {name:.255} has more text than its message may hold");
            let room = budget.room.checked_sub(bytes.len());
            budget.room = room.ok_or_else(|| ErrorCode::TooLarge.because(too_large))?;
        }
        self.attach(Block::File { attachment }, bytes)
    }

    fn attach(&mut self, block: Block, bytes: Vec<u8>) -> Result<(), ApiError> {
        if self.attachments.len() == limits::IMAGES_PER_MESSAGE {
            let limit = limits::IMAGES_PER_MESSAGE;
            return Err(
                ErrorCode::TooLarge.because(format!("a message may hold {limit} images and files"))
            );
        }
        self.blocks.push(block);
        self.attachments.push(bytes);
        Ok(())
    }
}

/// How many more bytes of text a message may take, and how many did not fit.
struct TextBudget {
    room: usize,
    cut: usize,
}

impl TextBudget {
    fn of(room: usize) -> Self {
        Self { room, cut: 0 }
    }

    fn fit(&mut self, mut text: String) -> String {
        let kept = text.floor_char_boundary(self.room);
        self.room = self.room.saturating_sub(text.len());
        self.cut += text.len() - kept;
        text.truncate(kept);
        text
    }
}
