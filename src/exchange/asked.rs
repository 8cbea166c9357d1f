//! Reads a request of any of the three protocols. Their shapes do not clash, so one reader serves.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::model::{Message, Role, ToolCall};
use dsh_storage::{ContentId, json};
use serde_json::{Value, json};

use super::Entry;
use crate::content::ContentPart;

/// What a request asks. Whatever cannot be read is left out.
#[derive(Debug, Default)]
pub struct Asked {
    pub model: String,
    pub is_streamed: bool,
    pub has_several_answers: bool,
    /// What stands before the history.
    pub system: String,
    /// The system messages within it.
    pub later_system: Vec<String>,
    /// Every other member, such as the temperature; or the digest of a body that cannot be read.
    pub rest: String,
    /// Where the provider keeps the history.
    pub conversation: Option<String>,
    /// Each with a name, a description and parameters.
    pub tools: Vec<Value>,
    pub entries: Vec<Entry>,
    /// Upstream names a sub-agent's parent in the body.
    pub parent_session: Option<String>,
    /// It only warms the provider's cache.
    pub wants_no_answer: bool,
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Content is a string, or a list of blocks.
fn text_of(content: &Value) -> String {
    let blocks = || items(content).iter().filter_map(|block| block["text"].as_str());
    content.as_str().map_or_else(|| blocks().collect::<Vec<_>>().join("\n\n"), str::to_owned)
}

fn call(id: &Value, call: &Value) -> Entry {
    let given = if call["arguments"].is_null() { &call["input"] } else { &call["arguments"] };
    let arguments = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
    Entry::Call(ToolCall { id: string(id), name: string(&call["name"]), arguments })
}

fn result(call_id: &Value, content: &Value, is_error: bool) -> Entry {
    Entry::Result { call_id: string(call_id), text: text_of(content), is_error }
}

/// One that is given by a link, or is of an unknown kind, is known only by its JSON.
fn media(block: &Value) -> Entry {
    const DATA: [&str; 5] =
        ["/source/data", "/image_url/url", "/image_url", "/file/file_data", "/file_data"];
    let given = DATA.iter().find_map(|path| block.pointer(path)?.as_str()).unwrap_or_default();
    let (media_type, data) =
        match given.strip_prefix("data:").and_then(|it| it.split_once(";base64,")) {
            Some((media_type, data)) => (media_type.to_owned(), data),
            None => (string(&block["source"]["media_type"]), given),
        };
    match BASE64_STANDARD.decode(data).ok().filter(|bytes| !bytes.is_empty()) {
        Some(bytes) => {
            let part = ContentPart::File { media_type, data: data.to_owned(), name: None };
            Entry::Media(ContentId::of(&bytes).to_string(), Some(part))
        }
        None => {
            let members = block.as_object().into_iter().flatten();
            let rest: BTreeMap<_, _> =
                members.filter(|(name, _)| *name != "cache_control").collect();
            Entry::Media(ContentId::of(json::to_string(&rest).as_bytes()).to_string(), None)
        }
    }
}

impl Asked {
    pub fn read(bytes: &[u8]) -> Self {
        const READ: [&str; 6] = ["messages", "input", "system", "instructions", "tools", "stream"];
        let text =
            str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        let body: Value = json::parse(&text).unwrap_or_default();
        let Some(members) = body.as_object() else {
            return Self { rest: ContentId::of(bytes).to_string(), ..Self::default() };
        };
        let rest: BTreeMap<_, _> =
            members.iter().filter(|(name, _)| !READ.contains(&&name[..])).collect();
        let conversation = &body["conversation"];
        let mut asked = Self {
            rest: json::to_string(&rest),
            conversation: conversation
                .get("id")
                .unwrap_or(conversation)
                .as_str()
                .map(str::to_owned),
            model: string(&body["model"]),
            is_streamed: body["stream"] == true,
            has_several_answers: body["n"].as_u64() > Some(1),
            parent_session: body["dsh_session_log"]["session"]["parentSession"]
                .as_str()
                .map(str::to_owned),
            wants_no_answer: body["generate"] == false,
            ..Self::default()
        };
        asked.add_system(&body["system"]);
        asked.add_system(&body["instructions"]);
        asked.add_tools(&body["tools"]);
        let previous = body["previous_response_id"].as_str().map(str::to_owned);
        asked.entries.extend(previous.map(Entry::Reference));
        asked.entries.extend(body["input"].as_str().and_then(|it| Entry::of_text(Role::User, it)));
        items(&body["messages"]).iter().chain(items(&body["input"])).for_each(|it| asked.add(it));
        asked
    }

    /// What a session of our own asks with these messages.
    pub fn of_messages<'a>(model: &str, messages: impl Iterator<Item = &'a Arc<Message>>) -> Self {
        let entries = messages.flat_map(|message| Entry::of_message(message)).collect();
        Self { model: model.to_owned(), entries, ..Self::default() }
    }

    fn add_system(&mut self, content: &Value) {
        let text = text_of(content);
        if !self.entries.is_empty() {
            self.later_system.push(text);
        } else if !text.is_empty() {
            self.system += if self.system.is_empty() { "" } else { "\n\n" };
            self.system += &text;
        }
    }

    pub fn add_tools(&mut self, tools: &Value) {
        for tool in items(tools) {
            let tool = tool.get("function").unwrap_or(tool);
            let schema =
                [&tool["parameters"], &tool["input_schema"]].into_iter().find(|it| it.is_object());
            self.tools.push(json!({
                "name": string(tool.get("name").unwrap_or(&tool["type"])),
                "description": string(&tool["description"]),
                "parameters": schema.unwrap_or(&json!({"type": "object"})),
            }));
        }
    }

    fn add(&mut self, item: &Value) {
        let (kind, content) = (item["type"].as_str().unwrap_or_default(), &item["content"]);
        match (item["role"].as_str(), kind) {
            (_, "additional_tools") => self.add_tools(&item["tools"]),
            (Some("system" | "developer"), _) => self.add_system(content),
            (Some("tool" | "function"), _) => {
                self.entries.push(result(&item["tool_call_id"], content, false))
            }
            (Some("assistant"), _) => {
                self.add_content(Role::Assistant, content);
                let calls = items(&item["tool_calls"]).iter();
                self.entries.extend(calls.map(|it| call(&it["id"], &it["function"])));
            }
            (Some(_), _) => self.add_content(Role::User, content),
            (None, "function_call" | "custom_tool_call") => {
                self.entries.push(call(&item["call_id"], item))
            }
            (None, "function_call_output" | "custom_tool_call_output") => {
                self.entries.push(result(&item["call_id"], &item["output"], false))
            }
            (None, "item_reference" | "compaction") => {
                self.entries.push(Entry::Reference(string(&item["id"])))
            }
            (None, _) => {}
        }
    }

    fn add_content(&mut self, role: Role, content: &Value) {
        self.entries.extend(content.as_str().and_then(|text| Entry::of_text(role, text)));
        self.entries.extend(items(content).iter().filter_map(
            |block| match block["type"].as_str()? {
                "text" | "input_text" | "output_text" => {
                    Entry::of_text(role, block["text"].as_str()?)
                }
                "tool_use" => Some(call(&block["id"], block)),
                "tool_result" => Some(result(
                    &block["tool_use_id"],
                    &block["content"],
                    block["is_error"] == true,
                )),
                _ if role == Role::User => Some(media(block)),
                _ => None,
            },
        ));
    }
}
