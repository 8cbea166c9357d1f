//! The JSON Schema of a whole line: each case of [`Event`], with the members that every line has.

use serde::Serialize;
use utoipa::openapi::{Object, Ref, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::{Event, EventType, LoggedEvent};
use crate::model::schema::{Components, open_case, union_of};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Place {
    /// Counts a session's events from 0.
    seq: u64,
    /// Unix milliseconds.
    time: i64,
    /// The earlier events that this one answers or replaces. Upstream may give `[first, last]`.
    #[schema(required = false)]
    source_event_seqs: Vec<serde_json::Value>,
    /// On a message: `"append"`, or `{"op":"replace","startSeq":…,"endSeq":…}`.
    #[schema(required = false)]
    surface_op: serde_json::Value,
}

/// Each case has a name, so that a generated client has a type for it.
fn named_cases() -> Components {
    let RefOr::T(Schema::OneOf(events)) = Event::schema() else { return Vec::new() };
    let mut cases = Vec::new();
    for (event_type, case) in EventType::ALL.iter().zip(events.items) {
        if let RefOr::T(Schema::Object(case)) = case {
            cases.push((format!("{event_type:?}Event"), with_place(case)));
        }
    }
    let mut unknown = open_case("type", EventType::ALL.iter().map(|known| known.name()));
    unknown.properties.insert("data".to_owned(), serde_json::Value::schema());
    cases.push(("UnknownEvent".to_owned(), with_place(unknown)));
    cases
}

fn with_place(mut case: Object) -> RefOr<Schema> {
    if let RefOr::T(Schema::Object(place)) = Place::schema() {
        case.properties.extend(place.properties);
        case.required.extend(place.required);
    }
    case.into()
}

impl PartialSchema for LoggedEvent {
    fn schema() -> RefOr<Schema> {
        union_of(named_cases().into_iter().map(|(name, _)| Ref::from_schema_name(name).into()))
    }
}

impl ToSchema for LoggedEvent {
    fn schemas(schemas: &mut Components) {
        schemas.extend(named_cases());
        Event::schemas(schemas);
    }
}
