//! Rewrites derived schemas where generators, or validators, would misread them.

use std::collections::BTreeMap;

use serde_json::Value;
use utoipa::openapi::{Object, RefOr, Schema};

/// Schemas by name, as in the document's `components`.
pub(super) type Components = BTreeMap<String, RefOr<Schema>>;

pub(super) fn simplify(components: &mut Components) {
    let derived = components.clone();
    for (name, schema) in components {
        simplify_one(name, schema, &derived);
    }
}

fn simplify_one(name: &str, schema: &mut RefOr<Schema>, components: &Components) {
    if matches!(schema, RefOr::T(Schema::AllOf(_)))
        && let Some(object) = as_one_object(schema, components)
    {
        *schema = object.into();
    }
    match schema {
        RefOr::T(Schema::OneOf(union)) => {
            for case in &mut union.items {
                simplify_one(name, case, components);
                title_by_tag(name, case);
            }
        }
        RefOr::T(Schema::Object(object)) => object.properties.values_mut().for_each(drop_default),
        _ => {}
    }
}

/// A type with a flattened part is derived as an `allOf`. No value fits that if a part refuses
/// unknown members, since it refuses the other parts' members too. Nor can openapi-python-client
/// read an `allOf` in a union. So the parts are joined, unless one of them is not an object.
pub(super) fn as_one_object(schema: &RefOr<Schema>, components: &Components) -> Option<Object> {
    match schema {
        RefOr::Ref(reference) => {
            let (_, name) = reference.ref_location.rsplit_once('/')?;
            as_one_object(components.get(name)?, components)
        }
        RefOr::T(Schema::Object(object)) => Some(object.clone()),
        RefOr::T(Schema::AllOf(parts)) => {
            let mut joined = Object::builder().description(parts.description.clone()).build();
            for part in &parts.items {
                let part = as_one_object(part, components)?;
                joined.properties.extend(part.properties);
                joined.required.extend(part.required);
                if part.additional_properties.is_some() {
                    joined.additional_properties = part.additional_properties;
                }
            }
            Some(joined)
        }
        RefOr::T(_) => None,
    }
}

/// Without a title, a generated class is named for the case's position in its union.
fn title_by_tag(union: &str, case: &mut RefOr<Schema>) {
    if let RefOr::T(Schema::Object(case)) = case
        && let Some(RefOr::T(Schema::Object(tag))) =
            case.properties.get("type").or(case.properties.get("kind"))
        && let Some([Value::String(name)]) = tag.enum_values.as_deref()
    {
        // openapi-python-client would drop whatever comes before a slash.
        case.title = Some(format!("{union} {}", name.replace('/', " ")));
    }
}

/// `#[serde(default)]` on a struct gives each member a `default`, and openapi-typescript takes a
/// member that has one to be always present.
fn drop_default(member: &mut RefOr<Schema>) {
    match member {
        RefOr::Ref(reference) => reference.default = None,
        RefOr::T(Schema::Object(object)) => object.default = None,
        RefOr::T(Schema::Array(array)) => array.default = None,
        RefOr::T(Schema::OneOf(union)) => union.default = None,
        RefOr::T(_) => {}
    }
}
