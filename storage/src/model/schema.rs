//! JSON Schemas that cannot be derived from the types themselves: utoipa knows neither a variant
//! that takes anything else, nor a hand-written `Serialize`. The enums here only describe.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa::openapi::schema::AdditionalProperties;
use utoipa::openapi::{Object, ObjectBuilder, OneOf, RefOr, Schema, Type};

use super::{Attachment, Block, Chunk, Failure, FinishReason, Record, Usage};

pub(crate) type Components = Vec<(String, RefOr<Schema>)>;

/// Gives `$open` the schema of the enum `$known`, with a last case for any other `$tag`.
macro_rules! open_union {
    ($open:ty, $known:ty, $tag:literal) => {
        impl utoipa::PartialSchema for $open {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                $crate::model::schema::opened(<$known as utoipa::PartialSchema>::schema(), $tag)
            }
        }

        impl utoipa::ToSchema for $open {
            fn schemas(schemas: &mut $crate::model::schema::Components) {
                <$known as utoipa::ToSchema>::schemas(schemas);
            }
        }
    };
}
pub(crate) use open_union;

pub(crate) fn opened(mut schema: RefOr<Schema>, tag: &str) -> RefOr<Schema> {
    if let RefOr::T(Schema::OneOf(union)) = &mut schema {
        let cases: Vec<_> = union.items.iter().map(|case| json!(case)).collect();
        let known = cases.iter().filter_map(|case| case["properties"][tag]["enum"][0].as_str());
        union.items.push(open_case(tag, known).into());
    }
    schema
}

/// Any object whose `tag` is not among `known`. A value must match just one case of a `oneOf`.
pub(crate) fn open_case<'a>(tag: &str, known: impl Iterator<Item = &'a str>) -> Object {
    let pattern = format!("^(?!({})$)", known.collect::<Vec<_>>().join("|"));
    ObjectBuilder::new()
        .property(tag, ObjectBuilder::new().schema_type(Type::String).pattern(Some(pattern)))
        .required(tag)
        .additional_properties(Some(AdditionalProperties::FreeForm(true)))
        .build()
}

pub(crate) fn union_of(cases: impl Iterator<Item = RefOr<Schema>>) -> RefOr<Schema> {
    let mut union = OneOf::new();
    union.items.extend(cases);
    Schema::OneOf(union).into()
}

/// One part of a message.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[expect(dead_code)]
enum KnownBlock {
    Text { text: String },
    Reasoning { text: String },
    ToolCall { id: String, name: String, arguments: String },
    Image { attachment: Attachment, offloaded: Option<bool> },
    File { attachment: Attachment },
}

open_union!(Block, KnownBlock, "type");

/// One piece of a streamed answer. `index` names a block within the attempt.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[expect(dead_code)]
enum KnownChunk {
    #[serde(rename_all = "camelCase")]
    BlockStart {
        index: u64,
        block_type: String,
    },
    TextDelta {
        index: u64,
        text: String,
    },
    ReasoningDelta {
        index: u64,
        text: String,
    },
    #[serde(rename_all = "camelCase")]
    ToolCallDelta {
        index: u64,
        id: String,
        name: Option<String>,
        arguments_delta: String,
    },
    BlockEnd {
        index: u64,
        block: Block,
    },
    Usage {
        usage: Usage,
    },
    #[serde(rename_all = "camelCase")]
    Finish {
        reason: FinishReason,
        replay_state: Option<Value>,
    },
}

open_union!(Chunk, KnownChunk, "type");

/// Why the model stopped.
#[derive(Serialize, ToSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[expect(dead_code)]
enum KnownFinishReason {
    Stop,
    ToolCalls,
    MaxTokens,
    Error { failure: Failure },
    Aborted { failure: Failure },
}

open_union!(FinishReason, KnownFinishReason, "kind");

/// One chunk, or a run of deltas. `time0` is the first delta's time, and `dt` the gaps after it.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[expect(dead_code)]
enum KnownRecord {
    Chunk {
        time: i64,
        chunk: Chunk,
    },
    TextChunks {
        time0: i64,
        index: u64,
        dt: Vec<i64>,
        texts: Vec<String>,
    },
    ReasoningChunks {
        time0: i64,
        index: u64,
        dt: Vec<i64>,
        texts: Vec<String>,
    },
    ToolCallChunks {
        time0: i64,
        index: u64,
        dt: Vec<i64>,
        id: String,
        name: Option<String>,
        args: Vec<String>,
    },
}

impl utoipa::PartialSchema for Record {
    fn schema() -> RefOr<Schema> {
        KnownRecord::schema()
    }
}

impl ToSchema for Record {
    fn schemas(schemas: &mut Components) {
        KnownRecord::schemas(schemas);
    }
}
