//! The providers that need no config.

use dsh::config::Config;
use serde_json::json;

use crate::support::*;

fn preset_at_mock(name: &str) -> String {
    format!("providers.{name} = {{ base_url = 'MOCK', api_key_env = 'DSH_API_KEY' }}")
}

#[test]
fn the_openai_preset_speaks_responses_only_at_its_own_host() {
    for (config, protocol) in [
        ("", Responses),
        ("providers.openai.base_url = 'https://api.openai.com/v1/'", Responses),
        ("providers.openai.base_url = 'http://127.0.0.1:1/v1'", Chat),
    ] {
        let config: Config = toml::from_str(config).unwrap();
        assert_eq!(config.provider_configs()["openai"].protocol, Some(protocol));
    }
}

#[tokio::test]
async fn azure_is_found_through_its_variables() {
    let dsh = Dsh::new(Chat, "").await;
    let mut chat = dsh.command(&["chat", "--provider", "azure", "--model", "mine", "Hello."]);
    chat.env("AZURE_OPENAI_API_KEY", KEY);
    let refused = Output::of(chat.spawn().unwrap()).await;
    assert!(refused.stderr.contains("AZURE_OPENAI_ENDPOINT"), "{}", refused.stderr);
    let answered =
        Output::of(chat.env("AZURE_OPENAI_ENDPOINT", &dsh.mock.url).spawn().unwrap()).await;
    assert_eq!(answered.stdout, "Fine.\n", "{}", answered.stderr);
    let request = dsh.mock.received().remove(0);
    assert_eq!(
        (&request.path[..], &request.headers["api-key"]),
        ("/openai/v1/responses", &KEY.parse().unwrap())
    );
}

#[tokio::test]
async fn the_user_is_told_when_ollama_drops_old_messages() {
    let dsh = Dsh::start(Chat, &preset_at_mock("ollama")).await;
    dsh.ok("session.create", json!({"sessionId": "s", "provider": "ollama", "model": "m"})).await;
    let mut viewer = dsh.follow("s").await;
    // Each prompt has about 1,000 tokens, and the window holds three.
    for (counted, notices) in [(1010, 0), (2020, 0), (3030, 0), (3030, 1), (3030, 2)] {
        let usage = json!({"usage": {"prompt_tokens": counted, "completion_tokens": 2}});
        let answer = Answer::new(Chat).text(["Fine."]).event(usage).unfinished();
        dsh.mock.script([answer.then(Step::Send("data: [DONE]\n\n".into()))]);
        dsh.prompt("s", &"word ".repeat(1000)).await;
        viewer.turn_end().await;
        assert_eq!(of_type(&viewer.events, "request/notice").len(), notices);
    }
    assert!(dsh.stdout(&["show", "s"]).await.contains("OLLAMA_CONTEXT_LENGTH"));
}
