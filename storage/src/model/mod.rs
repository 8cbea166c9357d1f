//! What a model says: chunks as they arrive, the compact records that keep them, and the message
//! that they add up to. Nothing here does I/O or reads a clock.

mod assemble;
mod chunk;
mod content;
mod record;
mod record_json;
pub(crate) mod schema;

pub use assemble::{Assembler, assemble};
pub use chunk::{Chunk, Delta, DeltaKind, Failure, FinishReason, TimedChunk, Usage};
pub use content::{Attachment, Block, Message, Role, Source, ToolCall};
pub use record::{Accumulator, Record, Run, expand, finish_of, pack};
