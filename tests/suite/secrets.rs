//! Whatever a provider or an MCP server echoes, no configured secret is kept or passed on.

use serde_json::json;

use crate::mcp::{run_scripted, scripted};
use crate::support::*;

/// A server with session `s`, and with these variables set.
async fn start_with(config: &str, variables: &[(&str, &str)]) -> (Dsh, Viewer) {
    let mut dsh = Dsh::new(Chat, config).await;
    let mut command = dsh.command(&[&["serve", "--port", "0"][..], &dsh.model_args()].concat());
    command.envs(variables.iter().copied());
    dsh.serve_with(command).await;
    dsh.ok("session.create", json!({"sessionId": "s"})).await;
    let viewer = dsh.follow("s").await;
    (dsh, viewer)
}

/// Every secret of these tests holds this word.
async fn assert_nothing_kept(dsh: &Dsh) {
    let sent: Vec<_> = dsh.mock.received().into_iter().map(|request| request.body).collect();
    for text in [dsh.stdout(&["export", "s"]).await, dsh.log(), json!(sent).to_string()] {
        assert!(!text.contains("hush"), "{text}");
    }
}

#[tokio::test]
async fn a_provider_gets_its_headers_and_its_errors_keep_no_secret() {
    let provider = Mock::start().await;
    let url = provider.url.replace("//", "//someone:hush%40pass@");
    let config = format!(
        "limits.retries = 0\n[providers.p]\nbase_url = '{url}/v1?key=hush-query'\nmodels = ['m']\n\
         headers_env = {{ X-Gateway = 'GATEWAY' }}\n\
         [providers.unset]\nbase_url = '{url}'\nmodels = ['m']\nheaders_env = {{ X-Gateway = 'UNSET' }}"
    );
    let variables = [("GATEWAY", "Bearer hush/header"), ("OPENAI_API_KEY", "hush-of-another")];
    let (dsh, mut viewer) = start_with(&config, &variables).await;
    let echo =
        r#"{"got":"hush@pass ?key=hush-query hush\/header hush\u002dof-another, and so refused"}"#;
    provider.script([
        Reply::raw(401, echo),
        Reply::raw(200, format!("event: error\ndata: {echo}\n\n")),
    ]);
    dsh.ok("session.configure", json!({"sessionId": "s", "provider": "p"})).await;
    for _ in 0..2 {
        dsh.prompt("s", "Hello.").await;
        assert!(
            viewer.turn_end().await.to_string().contains("[key] ?key=[key] [key] [key], and so")
        );
    }
    assert_eq!(provider.received()[0].headers["x-gateway"], "Bearer hush/header");
    assert_nothing_kept(&dsh).await;

    dsh.ok("session.configure", json!({"sessionId": "s", "provider": "unset"})).await;
    dsh.prompt("s", "Hello.").await;
    let error = viewer.turn_end().await["error"].take();
    assert!(error["code"] == "MISSING_CREDENTIAL" && error.to_string().contains("set UNSET"));
}

#[tokio::test]
async fn an_mcp_server_gets_its_headers_and_its_errors_keep_no_secret() {
    let (refusing, closed) =
        (Mock::start().await, std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let error = json!({"code": -32000, "message": "refused hush-token and hush-header"});
    let refusal = json!({"jsonrpc": "2.0", "id": 0, "error": error});
    refusing.script([Reply::raw(200, format!("data: {refusal}\n\n"))]);
    let config = format!(
        "[mcp.refusing]\nurl = '{}'\ntoken_env = 'MCP_TOKEN'\nheaders_env = {{ X-Team = 'TEAM' }}\n\
         [mcp.gone]\nurl = 'http://{}/mcp?k=hush-query'",
        refusing.url,
        closed.local_addr().unwrap()
    );
    drop(closed);
    let (dsh, _viewer) =
        start_with(&config, &[("MCP_TOKEN", "hush-token"), ("TEAM", "hush-header")]).await;
    eventually("both failures", async || dsh.log().matches("is unavailable").count() == 2).await;
    let headers = &refusing.received()[0].headers;
    assert!(headers["authorization"] == "Bearer hush-token" && headers["x-team"] == "hush-header");
    assert!(dsh.log().contains("refused [key] and [key]"), "{}", dsh.log());
    assert_nothing_kept(&dsh).await;
}

#[tokio::test]
async fn a_tools_result_keeps_its_data_and_no_secret() {
    let variables = "SERVICE_TOKEN = 'hush-variable'\nDATABASE = 'postgres://app:hush-pass@db/x'\n\
                     MODE = 'read-only-mode'\nON_CALL = 'text=\"$SERVICE_TOKEN $DATABASE $MODE\"'";
    let (dsh, mut viewer) = start_with(&scripted(variables), &[]).await;
    assert_eq!(
        run_scripted(&dsh, &mut viewer).await,
        "[key] postgres://app:[key]@db/x read-only-mode"
    );
    assert_nothing_kept(&dsh).await;
}

#[tokio::test]
async fn a_request_is_kept_without_a_key_that_its_history_holds() {
    let (dsh, _) = start_with("", &[("OPENAI_API_KEY", "hush-of-another")]).await;
    for prompt in ["Is hush-of-another mine?", "Or is hush-of-another not?"] {
        dsh.ask("s", prompt).await;
    }
    let sent = dsh.mock.last_body().to_string();
    assert_eq!(dsh.stdout(&["request", "s"]).await, sent.replace("hush-of-another", "[key]"));
}
