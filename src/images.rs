//! Checks the images that clients and tools hand in.

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::ContentId;
use dsh_storage::model::{Attachment, Block};
use imagesize::ImageType;

use crate::{ApiError, ErrorCode, limits};

/// The type that the bytes really have, if it is one that providers take.
pub fn media_type(bytes: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(bytes).ok()? {
        ImageType::Png => Some("image/png"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Webp => Some("image/webp"),
        ImageType::Gif => Some("image/gif"),
        _ => None,
    }
}

/// The block that names an image, and its bytes. Senders guess the type from a file's name, so it is
/// read from the bytes instead.
pub fn check(base64: &str, name: Option<String>) -> Result<(Block, Vec<u8>), ApiError> {
    let bad = |message: &str| ErrorCode::BadRequest.because(message);
    if base64.len() / 4 * 3 > limits::IMAGE_BYTES + 2 {
        return Err(ErrorCode::TooLarge
            .because(format!("an image is larger than {} MiB", limits::IMAGE_BYTES >> 20)));
    }
    let bytes = BASE64_STANDARD.decode(base64).map_err(|_| bad("an image's data is not base64"))?;
    let (Some(found), Ok(size)) = (media_type(&bytes), imagesize::blob_size(&bytes)) else {
        return Err(bad("an image is not a PNG, JPEG, WebP or GIF file"));
    };
    let sides = 1..=limits::IMAGE_SIDE_PIXELS;
    if !sides.contains(&size.width) || !sides.contains(&size.height) {
        return Err(bad(&format!("each side of an image must be 1 to {} pixels", sides.end())));
    }
    let attachment = Attachment {
        attachment_id: ContentId::of(&bytes).to_string(),
        media_type: Some(found.to_owned()),
        bytes: bytes.len() as u64,
        width: Some(size.width as u64),
        height: Some(size.height as u64),
        name: name.map(|name| name.chars().take(255).collect()),
    };
    Ok((Block::Image { attachment, offloaded: false }, bytes))
}
