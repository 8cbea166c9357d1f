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
/// Imports read lines up to this long side by side, and take turns with longer ones.
pub const LIGHT_LINE_BYTES: usize = 1 << 20;
/// The most JSON values in an imported line. Each may take 70 bytes of memory for 2 of text.
pub const LINE_VALUES: usize = 1_000_000;
/// The event of an answer may have this many, if it is no longer than the service could log.
pub const ANSWER_VALUES: usize = 16_000_000;
pub const ANSWER_BYTES: usize = 65 << 20;
/// The longest header, which an import holds for as long as it reads the log.
pub const HEADER_BYTES: usize = LIGHT_LINE_BYTES;
/// A session's settings, as JSON.
pub const SETTINGS_BYTES: usize = 4 << 20;
/// The most attachments that one imported log may name.
pub const ATTACHMENTS_PER_LOG: usize = 100_000;
/// The most logs of one input file that may differ from stored sessions of the same ids.
pub const CONFLICTS: usize = 100_000;
/// The failures that are reported for one input file. Any more are counted.
pub const REPORTED_FAILURES: u64 = 100;
/// The same for notes.
pub const REPORTED_NOTES: usize = 1000;
/// The longest note or cause of a failure. The middle of a longer one is left out.
pub const MESSAGE_BYTES: usize = 500;
/// An input file is given up once this many of its logs have failed one after another.
pub const FAILURES_IN_A_ROW: u64 = 10_000;
/// The same for lines that are not JSON objects.
pub const UNREADABLE_LINES: u64 = 1_000_000;
/// The most lines in one log that is salvaged. Each takes some memory until the log ends.
pub const SALVAGED_LINES: usize = 1_000_000;
/// The largest log that salvage renumbers, which means holding its messages.
pub const MENDED_BYTES: u64 = 256 << 20;
/// The most that salvage may add to one input file in place of what was lost.
pub const MENDING_GROWTH_BYTES: u64 = 32 << 20;
/// The longest session id.
pub const SESSION_ID_BYTES: usize = 1024;
/// The longest title kept in a listing, in characters.
pub const TITLE_CHARS: usize = 200;
/// A session's user, and each value of its metadata.
pub const LABEL_BYTES: usize = 512;
pub const METADATA_NAME_BYTES: usize = 64;
pub const METADATA_ENTRIES: usize = 32;
/// What a search looks for.
pub const QUERY_BYTES: usize = 2000;
