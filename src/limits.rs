//! Fixed limits, each well above real use. `docs/reliability.md` lists them with those of the
//! config file.

/// The body of a method call.
pub const BODY_BYTES: usize = 48 << 20;
/// The JSON values in that body.
pub const BODY_VALUES: usize = 250_000;
/// All bodies being read or handled at one time.
pub const BODIES_IN_FLIGHT_BYTES: usize = 192 << 20;
/// All large replies that their clients have yet to read.
pub const REPLIES_IN_FLIGHT_BYTES: usize = 192 << 20;
/// The text of one prompt.
pub const PROMPT_BYTES: usize = 8 << 20;
/// The text of all the prompts that are waiting in one session.
pub const WAITING_PROMPT_BYTES: usize = 32 << 20;
/// The parts of one prompt or tool result.
pub const CONTENT_PARTS: usize = 10_000;
/// One page of `session.briefs`.
pub const PAGE_BRIEFS: usize = 20_000;
/// The texts of one call to `markdown.render`, and the HTML that it gives.
pub const MARKDOWN_TEXTS: usize = 10_000;
pub const MARKDOWN_BYTES: usize = 8 << 20;
pub const HTML_BYTES: usize = 32 << 20;
/// A session's system prompt and tools.
pub use dsh_storage::limits::SETTINGS_BYTES;
pub const IMAGE_BYTES: usize = 20 << 20;
/// A text file also counts towards the text of its message.
pub const FILE_BYTES: usize = 20 << 20;
/// The images that are on their way to one provider. It must hold the largest attachment.
pub const IMAGES_IN_FLIGHT_BYTES: usize = 96 << 20;
pub const IMAGE_SIDE_PIXELS: usize = 16_384;
/// With its files.
pub const IMAGES_PER_MESSAGE: usize = 100;
/// The text of a tool result. The rest is cut off, and the model is told so.
pub const TOOL_RESULT_BYTES: usize = 256 << 10;
/// A frame from a WebSocket client.
pub const CLIENT_FRAME_BYTES: usize = 64 << 10;
/// The stored events held for all the viewers that are catching up.
pub const CATCH_UP_BYTES: usize = 128 << 20;
/// Imports and exports under way.
pub const TRANSFERS: usize = 16;
/// One event of a provider's stream.
pub const SSE_EVENT_BYTES: usize = 16 << 20;
/// The comments and blank lines of a provider's stream, beyond a little for each event.
pub const FILLER_BYTES: usize = 16 << 20;
/// One attempt, as its event would be written.
pub const ATTEMPT_BYTES: usize = 64 << 20;
/// A history page, unless it is a single event.
pub const PAGE_BYTES: usize = 1 << 20;
pub const LIST_ITEMS: usize = 1000;
/// Calls that read a session, and calls that read the whole store. Further ones wait.
pub const READS_AT_ONCE: usize = 4;
pub const SCANS_AT_ONCE: usize = 2;
pub const FALLBACKS: usize = 8;
pub const SEEDED_MESSAGES: usize = 10_000;
pub const TOKEN_SECONDS: u64 = 30 * 86_400;
/// The proxy passes on a longer response, and records this much of its bytes.
pub const KEPT_RESPONSE_BYTES: usize = 32 << 20;
/// A request that `session.request` gives back, with its attachments.
pub const SHOWN_REQUEST_BYTES: usize = 128 << 20;
/// The memory for the histories of idle sessions.
pub(crate) const REMEMBERED_BYTES: u64 = 32 << 20;
/// The pieces of idle sessions' last requests, at 16 bytes each.
pub(crate) const REMEMBERED_PIECES: u64 = 256 << 10;
