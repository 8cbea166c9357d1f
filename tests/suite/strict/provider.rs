//! A mock that refuses what a real provider would, and otherwise answers as that one does.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::rules::{self, Rule, list};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub struct Strict {
    pub preset: &'static str,
    pub model: &'static str,
    pub protocol: Protocol,
    pub rules: &'static [Rule],
}

const fn strict(
    preset: &'static str,
    model: &'static str,
    protocol: Protocol,
    rules: &'static [Rule],
) -> Strict {
    Strict { preset, model, protocol, rules }
}

pub const CLAUDE: Strict = strict("anthropic", "claude-opus-5-6", Messages, rules::CLAUDE);
pub const OPENAI: Strict = strict("openai", "gpt-6-astra", Responses, rules::OPENAI);
pub const ALL: [Strict; 9] = [
    CLAUDE,
    strict("anthropic", "claude-haiku-4-5", Messages, rules::OLDER_CLAUDE),
    OPENAI,
    strict("gemini", "gemini-3.1-pro", Chat, rules::GEMINI),
    strict("mistral", "mistral-medium-latest", Chat, rules::MISTRAL),
    strict("deepseek", "deepseek-v4-pro", Chat, rules::DEEPSEEK),
    strict("moonshot", "kimi-k2.6", Chat, rules::KIMI),
    strict("llamacpp", "default", Chat, rules::LLAMA_CPP),
    strict("curt", "curt", Chat, rules::CURT),
];

/// A request, and the source of the rule that it broke.
type Judged = (Value, Option<&'static str>);

/// A server whose providers are all strict mocks.
pub struct World {
    pub dsh: Dsh,
    requests: Arc<Mutex<Vec<Judged>>>,
}

impl Strict {
    /// The same server under names that say nothing, so that all must be learnt from its refusals.
    pub fn unnamed(self) -> (String, String) {
        let position = ALL.iter().position(|it| it.model == self.model).unwrap();
        (format!("plain-{position}"), format!("model-{position}"))
    }

    fn answer(self, body: &Value) -> Reply {
        let messages = list(body.get("messages").unwrap_or(&body["input"]));
        let signature = match self.protocol {
            Messages => rules::signature_after(body, messages.len()),
            _ => "signed".to_owned(),
        };
        let answer = Answer::new(self.protocol).signed_reasoning(["Hm."], &signature);
        let last = messages.last().unwrap();
        let last_part =
            list(&last["content"]).last().map_or(&last["content"], |part| &part["text"]);
        if !last_part.as_str().is_some_and(|text| text.ends_with("Call.")) {
            return answer.text(["Fine."]).finish();
        }
        // No tool has this name, so the service itself answers the call.
        let id = format!("c{:08}", fastrand::u32(..99_999_999));
        let call = json!({"id": id, "function": {"name": "absent", "arguments": "{}"},
            "extra_content": {"google": {"thought_signature": "signed"}}});
        match self.preset {
            "gemini" => {
                answer.event(json!({"choices": [{"delta": {"tool_calls": [call]}}]})).finish()
            }
            "mistral" => answer.call(&id, "absent", "{}").finish(),
            "moonshot" => answer.call("functions.absent:0", "absent", "{}").finish(),
            _ => answer.call(&format!("call_{id}_{}", "x".repeat(20)), "absent", "{}").finish(),
        }
    }
}

impl World {
    pub async fn start(more_config: &str) -> Self {
        let entry = |name: &str, protocol: Protocol| {
            let protocol = json!(protocol);
            format!(
                "providers.{name} = {{ base_url = 'MOCK', api_key_env = 'DSH_API_KEY', protocol = {protocol} }}\n"
            )
        };
        let named = ALL[1..].iter().map(|it| entry(it.preset, it.protocol));
        let unnamed = ALL.iter().map(|it| entry(&it.unnamed().0, it.protocol));
        let config = named.chain(unnamed).collect::<String>() + more_config;
        let world = Self { dsh: Dsh::start(Chat, &config).await, requests: Arc::default() };
        let requests = world.requests.clone();
        world.dsh.mock.improvise(move |protocol, body| {
            let is_meant =
                |it: &Strict| body["model"] == it.model || body["model"] == it.unnamed().1;
            let strict = ALL.into_iter().find(is_meant).unwrap();
            let broken =
                strict.rules.iter().chain([&rules::FILTER]).find(|it| (it.is_broken_by)(body));
            requests.lock().push((body.clone(), broken.map(|rule| rule.source)));
            match broken {
                Some(rule) => {
                    Reply::raw(rule.status, json!({"error": {"message": rule.message}}).to_string())
                }
                None if !crate::history::is_valid(protocol, body) => {
                    Reply::raw(401, body.to_string())
                }
                None => strict.answer(body),
            }
        });
        world
    }

    pub async fn configure(&self, session: &str, mut settings: Value) {
        settings["sessionId"] = session.into();
        self.dsh.ok("session.configure", settings).await;
    }

    /// Runs a turn, and returns how it ended and its events.
    pub async fn turn(&self, session: &str, content: Value) -> (Value, Vec<Value>) {
        let mut viewer = self.dsh.follow(session).await;
        self.dsh.ok("session.prompt", json!({"sessionId": session, "content": content})).await;
        viewer.event("turn/start").await;
        let start = viewer.events.len();
        (viewer.turn_end().await, viewer.events.split_off(start))
    }

    /// Runs a turn that must complete, and returns the messages of its notices.
    pub async fn complete(&self, session: &str, content: Value) -> Vec<String> {
        let (end, events) = self.turn(session, content).await;
        assert_eq!(end["kind"], "completed", "{}: {end}", self.last_body()["model"]);
        let notices = of_type(&events, "request/notice");
        notices.iter().map(|notice| notice["message"].as_str().unwrap().to_owned()).collect()
    }

    pub fn last_body(&self) -> Value {
        self.requests.lock().last().unwrap().0.clone()
    }

    /// The sources of the rules that were broken since the last call.
    pub fn take_refusals(&self) -> Vec<&'static str> {
        self.requests.lock().iter_mut().filter_map(|(_, broken)| broken.take()).collect()
    }
}
