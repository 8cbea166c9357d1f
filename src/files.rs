//! Checks the PDF and text files that clients hand in.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::ContentId;
use dsh_storage::model::Attachment;

use crate::{ApiError, ErrorCode, limits};

const PLAIN_TEXT: &str = "text/plain";

/// Web scripts that make PDFs often print a byte-order mark or a blank line first.
pub fn is_pdf(bytes: &[u8]) -> bool {
    bytes
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(bytes)
        .trim_ascii_start()
        .starts_with(b"%PDF-")
}

/// `None` unless the bytes are UTF-8, or UTF-16 with a byte-order mark.
pub fn text(bytes: &[u8]) -> Option<String> {
    let mut text = String::new();
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    decoder.utf8_passthru(true).strip_bom(true).build(bytes).read_to_string(&mut text).ok()?;
    Some(text).filter(|text| !text.contains('\0'))
}

/// How a log names the file, and its bytes. Senders guess the type from the name, so the bytes decide.
pub fn check(base64: &str, name: &str) -> Result<(Attachment, Vec<u8>), ApiError> {
    let name: String = name.chars().take(255).collect();
    if base64.len() / 4 * 3 > limits::FILE_BYTES + 2 {
        let limit = limits::FILE_BYTES >> 20;
        return Err(
            ErrorCode::TooLarge.because(format!("file {name:?} is larger than {limit} MiB"))
        );
    }
    let bad = |cause: &str| ErrorCode::BadRequest.because(format!("file {name:?} {cause}"));
    let bytes = BASE64_STANDARD.decode(base64).map_err(|_| bad("is not in base64"))?;
    let media_type = match text(&bytes) {
        _ if is_pdf(&bytes) => Attachment::PDF,
        Some(_) => PLAIN_TEXT,
        None => return Err(bad("is neither a PDF nor text in UTF-8 or UTF-16; save it as one")),
    };
    let attachment = Attachment {
        attachment_id: ContentId::of(&bytes).to_string(),
        media_type: Some(media_type.to_owned()),
        bytes: bytes.len() as u64,
        width: None,
        height: None,
        name: Some(name),
    };
    Ok((attachment, bytes))
}
