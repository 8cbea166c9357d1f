//! Mends a tool's schema into one that every provider takes: an object with properties, and no
//! choice between schemas at the top. A mended schema only ever allows more, and the tool itself
//! still checks its arguments.

use serde_json::{Map, Value, json};

use super::facts::Facts;

type Schema = Map<String, Value>;

const CHOICES: [&str; 3] = ["allOf", "anyOf", "oneOf"];
const REFUSED_AT_THE_TOP: [&str; 6] = ["enum", "const", "not", "if", "then", "else"];
const PLAIN_KEYWORDS: [&str; 6] =
    ["type", "description", "properties", "required", "items", "anyOf"];
/// References may form a circle.
const MOST_MERGES: usize = 256;

pub(super) fn mend(schema: &Value, facts: &Facts) -> Value {
    let mut top = flatten(schema, schema, &mut { MOST_MERGES });
    top.retain(|keyword, _| !REFUSED_AT_THE_TOP.contains(&&keyword[..]));
    top.insert("type".to_owned(), "object".into());
    if !top.get("properties").is_some_and(Value::is_object) {
        top.insert("properties".to_owned(), json!({}));
    }
    let mut mended = top.into();
    mend_parts(&mut mended, facts.plain_schemas);
    mended
}

/// `schema`, with the properties of whatever it refers to or chooses between.
fn flatten(schema: &Value, root: &Value, merges_left: &mut usize) -> Schema {
    let mut flat = schema.as_object().cloned().unwrap_or_default();
    let reference = flat.shift_remove("$ref");
    let target = reference.and_then(|path| root.pointer(path.as_str()?.strip_prefix('#')?));
    let mut groups = vec![("allOf", Vec::from_iter(target))];
    for keyword in CHOICES {
        flat.shift_remove(keyword);
        groups.push((keyword, schema[keyword].as_array().into_iter().flatten().collect()));
    }
    for (keyword, branches) in groups {
        let allowed = branches.len().min(*merges_left);
        *merges_left -= allowed;
        let branches: Vec<_> =
            branches[..allowed].iter().map(|branch| flatten(branch, root, merges_left)).collect();
        merge(&mut flat, &branches, keyword == "allOf");
    }
    flat
}

fn required(schema: &Schema) -> &[Value] {
    schema.get("required").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn merge(flat: &mut Schema, branches: &[Schema], all_hold: bool) {
    let mut names = required(flat).to_vec();
    for name in branches.iter().flat_map(required) {
        let is_needed = all_hold || branches.iter().all(|branch| required(branch).contains(name));
        if is_needed && !names.contains(name) {
            names.push(name.clone());
        }
    }
    if !names.is_empty() {
        flat.insert("required".to_owned(), names.into());
    }
    let offered = branches.iter().filter_map(|branch| branch.get("properties")?.as_object());
    for (name, new) in offered.flatten() {
        let Value::Object(properties) = flat.entry("properties").or_insert(json!({})) else {
            return;
        };
        let kept = properties.entry(name).or_insert_with(|| new.clone());
        if all_hold || kept == new {
            continue;
        }
        match kept.get_mut("anyOf") {
            Some(Value::Array(choices)) if choices.contains(new) => {}
            Some(Value::Array(choices)) => choices.push(new.clone()),
            _ => *kept = json!({"anyOf": [kept, new]}),
        }
    }
}

/// Mends what validators refuse at any depth.
fn mend_parts(schema: &mut Value, plain: bool) {
    let Value::Object(schema) = schema else { return };
    if plain {
        make_plain(schema);
    }
    let points_into_choice = |path: &Value| {
        path.as_str()
            .and_then(|path| path.split('/').nth(1))
            .is_some_and(|top| CHOICES.contains(&top))
    };
    if schema.get("$ref").is_some_and(points_into_choice) {
        schema.shift_remove("$ref");
    }
    if schema.get("required").is_some_and(|names| !names.is_array()) {
        schema.shift_remove("required");
    }
    let is_array = |kind: &Value| {
        kind == "array" || kind.as_array().is_some_and(|kinds| kinds.iter().any(|it| it == "array"))
    };
    if schema.get("type").is_some_and(is_array) {
        let items = schema.entry("items").or_insert(json!({}));
        // The old way to write a tuple.
        if let Value::Array(parts) = items {
            *items = if parts.is_empty() { json!({}) } else { json!({"anyOf": parts}) };
        }
    }
    for (keyword, value) in schema {
        match (&keyword[..], value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(|part| mend_parts(part, plain))
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(parts)) => {
                parts.iter_mut().for_each(|part| mend_parts(part, plain))
            }
            ("items" | "additionalProperties", part) => mend_parts(part, plain),
            _ => {}
        }
    }
}

fn make_plain(schema: &mut Schema) {
    if let Some(choices) = schema.shift_remove("oneOf") {
        schema.insert("anyOf".to_owned(), choices);
    }
    if let Some(only) = schema.shift_remove("const") {
        schema.insert("enum".to_owned(), json!([only]));
    }
    if let Some(Value::Array(kinds)) = schema.get("type") {
        let first = kinds.iter().find(|kind| *kind != "null").cloned();
        schema.insert("type".to_owned(), first.unwrap_or_else(|| "string".into()));
    }
    let are_words =
        |values: &Value| values.as_array().is_some_and(|it| it.iter().all(Value::is_string));
    schema.retain(|keyword, value| {
        PLAIN_KEYWORDS.contains(&&keyword[..]) || (keyword == "enum" && are_words(value))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_becomes_an_object_that_allows_all_that_it_did() {
        let branch = |kind: &str, own: &str| json!({"properties": {"kind": {"const": kind}, own: {}}, "required": ["kind", own]});
        let sound = json!({"type": "object", "properties": {"a": {"oneOf": [{"type": "null"}]}}});
        let defined = json!({"A": {"properties": {"a": {"type": "array"}}, "required": ["a"]}});
        for (schema, expected) in [
            (sound.clone(), sound),
            (
                json!({"anyOf": [{"properties": {"a": {"type": "array", "items": []}, "b": {"$ref": "#/anyOf/0/properties/a"}}}]}),
                json!({"type": "object", "properties": {"a": {"type": "array", "items": {}}, "b": {}}}),
            ),
            (json!(true), json!({"type": "object", "properties": {}})),
            (json!({"$ref": "#", "required": null}), json!({"type": "object", "properties": {}})),
            (
                json!({"oneOf": [branch("x", "a"), branch("y", "b")]}),
                json!({"type": "object", "required": ["kind"], "properties": {
                    "kind": {"anyOf": [{"const": "x"}, {"const": "y"}]}, "a": {}, "b": {},
                }}),
            ),
            (
                json!({"$ref": "#/other/A", "other": defined}),
                json!({"type": "object", "other": defined, "required": ["a"],
                    "properties": {"a": {"type": "array", "items": {}}}}),
            ),
        ] {
            assert_eq!(mend(&schema, &Facts::default()), expected);
        }
    }
}
