//! Limits on what the store takes in. `docs/reliability.md` lists them for users.

/// The longest line of a log.
pub const LINE_BYTES: usize = 128 << 20;
/// The deepest JSON nesting. Common parsers stop at 128, and the API adds a few levels.
pub const NESTING: usize = 100;
/// The largest attachment. Its base64 form fits a bundle line.
pub const ATTACHMENT_BYTES: usize = 64 << 20;
/// The most that one input file may hold once decompressed.
pub const DECOMPRESSED_BYTES: u64 = 16 << 30;
/// The most blank lines in one input file, which would otherwise be a cheap way to stall an import.
pub const BLANK_LINES: u64 = 10_000_000;
/// The longest session id.
pub const SESSION_ID_BYTES: usize = 1024;
/// The longest title kept in a listing, in characters.
pub const TITLE_CHARS: usize = 200;
