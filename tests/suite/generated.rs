//! What generators and a fuzzer make of the OpenAPI document.

use std::process::Stdio;
use std::time::Duration;

use dsh::config::Config;
use tokio::process::Command;

use crate::support::*;

/// The page and the JavaScript conversation are both checked against this file.
const PAGE_TYPES: &str = "src/web/api.d.ts";
/// These tools take many seconds even on an idle machine.
const TOOL_PATIENCE: Duration = Duration::from_secs(600);

/// A server with its document in `openapi.json`. Every preset points at the mock, so that no
/// request, however odd, can make it call another address.
async fn described_server() -> Dsh {
    let presets = Config::default().provider_configs().into_keys();
    let config: String = presets
        .map(|name| {
            format!("providers.{name} = {{ base_url = 'MOCK', api_key_env = 'DSH_API_KEY' }}\n")
        })
        .collect();
    let dsh = Dsh::start(Chat, &config).await;
    let document = dsh.get("/api/openapi.json").send().await.unwrap().bytes().await.unwrap();
    std::fs::write(dsh.path("openapi.json"), document).unwrap();
    dsh
}

fn node(dsh: &Dsh, script: &str) -> Command {
    let mut command = Command::new("node");
    command.arg(in_repository(script)).current_dir(dsh.path(""));
    command
}

/// A program from the Python environment. It can find the generated client, and the others.
fn python_tool(dsh: &Dsh, name: &str) -> Command {
    let program = provided("DSH_TEST_PYTHON").with_file_name(name);
    let path =
        format!("{}:{}", program.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut command = Command::new(program);
    command.current_dir(dsh.path("")).env("PATH", path).env("PYTHONPATH", dsh.path(""));
    command
}

/// All that a command printed. It must succeed.
async fn run(command: &mut Command) -> String {
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(TOOL_PATIENCE, running).await.unwrap().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{:?}:\n{printed}", command.as_std().get_args());
    printed
}

/// Runs a script that is to create a session with a tool, prompt, answer the call and print the answer.
async fn converse(dsh: &Dsh, script: &mut Command) {
    dsh.mock.script([
        Answer::calling(Chat, &[("c", "clock", "{}")]),
        Answer::saying(Chat, "It is noon."),
    ]);
    assert_eq!(run(script.args([&dsh.url, TOKEN])).await, "It is noon.\n");
    let request = dsh.mock.last_body();
    assert_eq!(request["messages"][0]["content"], "Be brief.");
    assert_eq!(request["messages"][3]["content"], "12:00");
}

#[tokio::test]
#[ignore = "needs npm ci"]
async fn the_pages_types_are_what_openapi_typescript_generates() {
    let dsh = described_server().await;
    let mut generator = node(&dsh, "node_modules/.bin/openapi-typescript");
    let printed = run(generator.args(["openapi.json", "--output", "api.d.ts"])).await;
    // It prints its version and what it wrote, and gives each warning a further line.
    assert_eq!(printed.lines().count(), 2, "{printed}");

    let types = std::fs::read_to_string(dsh.path("api.d.ts")).unwrap();
    if std::env::var_os("DSH_WRITE_TYPES").is_some() {
        std::fs::write(in_repository(PAGE_TYPES), &types).unwrap();
    }
    let committed = std::fs::read_to_string(in_repository(PAGE_TYPES)).unwrap();
    assert!(committed == types, "{PAGE_TYPES} is out of date: run `npm run types`");

    // This is what becomes of an object with no described members. Only empty payloads are such.
    let empty = types.lines().filter(|line| line.contains("Record<string, never>"));
    let expected = ["webhooks", "$defs", "ListProviders", "StoreStats", "Verify"];
    for line in empty {
        assert!(expected.iter().any(|name| line.contains(name)), "it has no members: {line}");
    }
}

#[tokio::test]
#[ignore = "needs npm ci"]
async fn a_typescript_client_type_checks_and_holds_a_conversation() {
    let dsh = described_server().await;
    run(node(&dsh, "node_modules/.bin/tsc").arg("--project").arg(in_repository(""))).await;
    converse(&dsh, &mut node(&dsh, "tests/tools/generated/conversation.js")).await;
}

#[tokio::test]
#[ignore = "needs DSH_TEST_PYTHON"]
async fn a_python_client_is_generated_type_checks_and_holds_a_conversation() {
    let dsh = described_server().await;
    let generate = ["generate", "--path", "openapi.json", "--meta", "none", "--fail-on-warning"];
    run(python_tool(&dsh, "openapi-python-client").args(generate)).await;

    let script = in_repository("tests/tools/generated/conversation.py");
    // Our use of the client is checked. The generator's own templates do not pass.
    run(python_tool(&dsh, "mypy").args(["--strict", "--follow-imports=silent"]).arg(&script)).await;
    converse(&dsh, python_tool(&dsh, "python").arg(&script)).await;
}

#[tokio::test]
#[ignore = "needs DSH_TEST_PYTHON"]
async fn schemathesis_gets_no_server_error_and_no_response_that_the_document_forbids() {
    let dsh = described_server().await;
    // Random ids name no session, so `schemathesis.toml` aims most requests at this one.
    dsh.ok("session.create", serde_json::json!({"sessionId": "s"})).await;
    dsh.prompt("s", "Hello").await;

    let mut fuzzer = python_tool(&dsh, "schemathesis");
    fuzzer.arg("--config-file").arg(in_repository("tests/tools/generated/schemathesis.toml"));
    fuzzer.args(["run", "openapi.json", "--url", &dsh.url]);
    run(fuzzer.env("DSH_TOKEN", TOKEN).env("NO_PROXY", "127.0.0.1")).await;

    let metrics = dsh.get("/metrics").send().await.unwrap().text().await.unwrap();
    assert!(metrics.contains(r#"method="session.history",outcome="ok""#), "{metrics}");
    assert!(!metrics.contains("provider.lend"));
}
