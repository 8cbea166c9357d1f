//! Makes sense of a call's joined arguments. Mostly they are one JSON object. But servers also send
//! `{}` as a placeholder, all of them again at the end, each fragment with all the earlier ones in
//! front, several calls of one tool under one label, and the object encoded twice.

use dsh_storage::json;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub fn is_json(text: &str) -> bool {
    json::parse::<IgnoredAny>(text).is_ok()
}

/// Equal but for spacing.
pub fn are_same(a: &str, b: &str) -> bool {
    a == b || json::parse::<Value>(a).is_ok_and(|a| json::parse(b).is_ok_and(|b: Value| a == b))
}

/// The arguments of each call that `text` holds. What makes no sense is left as it came.
pub fn untangle(text: String) -> Vec<String> {
    let values = serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>();
    let values: Result<Vec<_>, _> = values.map(|value| value.map(RawValue::get)).collect();
    match values.as_deref() {
        Err(_) => vec![last_of_growing(&text).unwrap_or(&text).to_owned()],
        Ok([] | ["null" | "\"\""]) => vec!["{}".to_owned()],
        Ok([only]) => match json::parse::<String>(only) {
            Ok(inner) if inner.starts_with('{') && is_json(&inner) => vec![inner],
            _ => vec![text],
        },
        Ok(several) => without_repeats(several).unwrap_or_else(|| vec![text.clone()]),
    }
}

/// An object that only repeats another, or a part of its neighbour, is no call of its own.
fn without_repeats(objects: &[&str]) -> Option<Vec<String>> {
    const MOST_COMPARED: usize = 64;
    type Object = Map<String, Value>;
    let is_part = |part: &Object, of: &Object| part.iter().all(|(key, it)| of.get(key) == Some(it));
    let mut kept: Vec<(&str, Object)> = Vec::new();
    for text in objects {
        let object = json::parse(text).ok()?;
        let is_repeat = kept.last().is_some_and(|(_, last)| is_part(&object, last))
            || kept.iter().rev().take(MOST_COMPARED).any(|(_, earlier)| object == *earlier);
        if !is_repeat {
            kept.pop_if(|(_, last)| is_part(last, &object));
            kept.push((text, object));
        }
    }
    Some(kept.into_iter().map(|(text, _)| text.to_owned()).collect())
}

/// The whole object at the end of `text`, if all that comes before it are ever longer beginnings of it.
fn last_of_growing(text: &str) -> Option<&str> {
    /// Each try reads the rest of the text.
    const MOST_TRIES: usize = 64;
    let mut starts = text.rmatch_indices('{').take(MOST_TRIES).map(|(at, _)| text.split_at(at));
    let (mut before, whole) = starts.find(|(_, rest)| is_json(rest))?;
    let (mut last_len, mut are_all_open) = (0, true);
    while !before.is_empty() {
        let shared = before.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
        // What the two share may reach into the next beginning, which opens with a brace.
        let ends_beginning = |at: &usize| matches!(before.as_bytes().get(*at), None | Some(b'{'));
        let (beginning, rest) =
            before.split_at((last_len + 1..=shared).rev().find(ends_beginning)?);
        are_all_open &= beginning.trim_end().ends_with([':', '[', ',']);
        (before, last_len) = (rest, beginning.len());
    }
    // Then it is one call, cut short after a nested object, as in `{"a":{"a":1}`.
    (!are_all_open).then_some(whole)
}
