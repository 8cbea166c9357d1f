//! Turns whatever a tool gave into a result of text and images only.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::messages::Members;
use crate::limits;

/// Longer JSON is cut off anyway, and would take many times its length in memory to compare.
const COMPARED_BYTES: usize = 4 * limits::TOOL_RESULT_BYTES;
/// An unknown part with more `data` than this is taken for a file, which a model cannot read.
const READABLE_DATA_BYTES: usize = 1 << 10;

enum Part {
    Text(String),
    /// In base64. The bytes tell its type.
    Image(String),
}

pub(super) fn is_tool_result(result: &Members<'_>) -> bool {
    ["content", "structuredContent", "isError"].iter().any(|key| result.raw(key).is_some())
        || result.has_only(&["content", "structuredContent", "isError", "_meta", "resultType"])
}

pub(super) fn mend(result: &Members<'_>) -> Value {
    let given: Vec<&str> = match result.get::<Vec<&RawValue>>("content") {
        Some(parts) => parts.into_iter().map(RawValue::get).collect(),
        None => result.raw("content").into_iter().collect(),
    };
    let mut parts = Vec::new();
    for part in given.into_iter().filter(|json| *json != "null").flat_map(read_with_caption) {
        let is_crowded = parts.len() >= limits::CONTENT_PARTS;
        match (parts.last_mut(), part) {
            (Some(Part::Text(last)), Part::Text(text)) if is_crowded => last.extend(["\n", &text]),
            (_, part) => parts.push(part),
        }
    }
    let repeats_content = |json: &&str| {
        Members::of(json).is_some_and(|structured| {
            structured.has_only(&["content"]) && structured.raw("content") == result.raw("content")
        })
    };
    if let Some(structured) = result.raw("structuredContent").filter(|json| !repeats_content(json))
    {
        let structured = without_images(structured, &parts);
        add_structured(&mut parts, &structured);
    }
    encode(parts, matches!(result.raw("isError"), Some("true" | "\"true\"" | "1")))
}

/// For a server that answers with its tool's value, in place of a result that holds it.
pub(super) fn of_bare_value(json: &str) -> Value {
    encode(vec![Part::Text(as_text(json))], false)
}

fn encode(parts: Vec<Part>, is_error: bool) -> Value {
    let block = |part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(data) => json!({"type": "image", "mimeType": "", "data": data}),
    };
    let mut result = json!({"resultType": "complete", "isError": is_error});
    result["content"] = parts.into_iter().map(block).collect();
    result
}

/// What a JSON string holds, or any other value as it is written.
pub(super) fn as_text(json: &str) -> String {
    serde_json::from_str(json).unwrap_or_else(|_| json.to_owned())
}

fn read_with_caption(json: &str) -> impl Iterator<Item = Part> {
    let part = read_part(json);
    let caption = match part {
        Part::Image(_) => Members::of(json).and_then(|image| image.raw("text")),
        Part::Text(_) => None,
    };
    std::iter::once(part).chain(caption.map(|text| Part::Text(as_text(text))))
}

fn read_part(json: &str) -> Part {
    let Some(part) = Members::of(json) else { return Part::Text(as_text(json)) };
    let kind = part.get::<String>("type").unwrap_or_default();
    // MCP nests a file under `resource`. Some servers nest an image as Anthropic does.
    let nested = ["resource", "source"].iter().find_map(|key| Members::of(part.raw(key)?));
    let file = nested.as_ref().unwrap_or(&part);
    let media_type = ["mimeType", "mime_type", "media_type"].iter().find_map(|key| file.get(key));
    let media_type: String = media_type.unwrap_or_default();
    let data = file.get::<String>("data").or_else(|| file.get("blob"));
    let text = part.raw("text").or(file.raw("text"));
    match (data, text) {
        (Some(data), _) if kind == "image" => Part::Image(standard_base64(&data)),
        (_, Some(text)) => Part::Text(as_text(text)),
        (Some(data), None) if media_type.starts_with("image/") => {
            Part::Image(standard_base64(&data))
        }
        (Some(data), None) if !media_type.is_empty() || data.len() > READABLE_DATA_BYTES => {
            Part::Text(text_of_file(&media_type, &data).unwrap_or_else(|| {
                let uri = file.get::<String>("uri").unwrap_or_default();
                let what = [kind, media_type, uri].join(" ");
                format!("[{:.500} content, which cannot be shown]", what.trim())
            }))
        }
        _ if kind == "text" && part.has_only(&["type", "text"]) => Part::Text(String::new()),
        // Links, and kinds that we do not know, are readable as they are.
        _ => Part::Text(json.to_owned()),
    }
}

fn text_of_file(media_type: &str, base64: &str) -> Option<String> {
    if !["text/", "json", "xml", "yaml"].iter().any(|word| media_type.contains(word)) {
        return None;
    }
    String::from_utf8(BASE64_STANDARD.decode(standard_base64(base64)).ok()?).ok()
}

/// Servers also send data URLs, wrapped lines, the URL-safe alphabet and no padding.
fn standard_base64(data: &str) -> String {
    let data = data.split_once(";base64,").map_or(data, |(_, data)| data);
    let standard = |c| match c {
        '-' => Some('+'),
        '_' => Some('/'),
        '=' | ' ' | '\r' | '\n' => None,
        other => Some(other),
    };
    let digits: String = data.chars().filter_map(standard).collect();
    let padding = digits.len().next_multiple_of(4) - digits.len();
    digits + &"=".repeat(padding)
}

/// As text, the copy of an image would only fill the model's context.
fn without_images(json: &str, parts: &[Part]) -> String {
    let images = parts.iter().filter_map(|part| match part {
        Part::Image(data) if !data.is_empty() => Some(format!("\"{data}\"")),
        _ => None,
    });
    let images = images.take(limits::IMAGES_PER_MESSAGE);
    images.fold(json.to_owned(), |json, image| json.replace(&image, r#""[the image]""#))
}

fn add_structured(parts: &mut Vec<Part>, json: &str) {
    let texts = parts.iter().filter_map(|part| match part {
        Part::Text(text) => Some(text.as_str()),
        Part::Image(_) => None,
    });
    let texts: Vec<_> = texts.collect();
    if texts.contains(&json) || parse(json).is_some_and(|value| is_repeated(&value, &texts)) {
        return;
    }
    let structured = compact(json);
    // A long result loses its end, so a short structure then goes first.
    let text_bytes: usize = texts.iter().map(|text| text.len()).sum();
    let goes_first = text_bytes + structured.len() > limits::TOOL_RESULT_BYTES
        && structured.len() < limits::TOOL_RESULT_BYTES / 2;
    parts.insert(if goes_first { 0 } else { parts.len() }, Part::Text(structured));
}

fn parse(json: &str) -> Option<Value> {
    if json.len() > COMPARED_BYTES { None } else { dsh_storage::json::parse(json).ok() }
}

/// Removes the space between tokens without parsing, which would round large numbers.
fn compact(json: &str) -> String {
    let (mut in_string, mut is_escaped) = (false, false);
    let is_kept = |next: &char| {
        in_string ^= *next == '"' && !is_escaped;
        is_escaped = *next == '\\' && !is_escaped;
        in_string || !next.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}

/// Whether the texts give the same value as the structure.
fn is_repeated(structured: &Value, texts: &[&str]) -> bool {
    if texts.iter().map(|text| text.len()).sum::<usize>() > COMPARED_BYTES {
        return false;
    }
    let equals = |value: &Value, text: &str| {
        value.as_str() == Some(text) || parse(text).as_ref() == Some(value)
    };
    let is_a_text = |value| texts.iter().any(|text| equals(value, text));
    // SDKs put a value that is not an object under `result`, and give a list as one text for each item.
    let wrapper = structured.as_object().filter(|members| members.len() == 1);
    let wrapped = wrapper.and_then(|members| members.get("result"));
    let is_itemized = |items: &Vec<Value>| {
        !items.is_empty()
            && items.len() == texts.len()
            && items.iter().zip(texts).all(|(item, text)| equals(item, text))
    };
    is_a_text(structured)
        || wrapped
            .is_some_and(|value| is_a_text(value) || value.as_array().is_some_and(is_itemized))
}
