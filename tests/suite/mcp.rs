//! Host tools, served by the protocol's own reference server.

use std::process::Stdio;

use serde_json::json;

use crate::support::*;

fn server() -> String {
    in_repository("node_modules/.bin/mcp-server-everything").display().to_string()
}

/// Over stdio, with a copy of all that is sent to it kept in `sent`.
fn config(allow: &str) -> String {
    format!(
        "timeouts.host_tool = 2\n[mcp.all]\ncommand = 'sh'\nargs = ['-c', 'tee -a sent | \"$0\"', '{}']\nallow = {allow}",
        server()
    )
}

fn calls_sent(dsh: &Dsh) -> usize {
    std::fs::read_to_string(dsh.path("sent")).unwrap().matches("tools/call").count()
}

#[tokio::test]
#[ignore = "needs npm ci"]
async fn a_turn_of_several_steps_runs_allowed_tools_and_asks_about_the_others() {
    let (dsh, mut viewer) = start(
        Messages,
        &config("['echo', 'get-tiny-image', 'get-env', 'trigger-long-running-operation']"),
    )
    .await;
    dsh.mock.script([
        Answer::calling(
            Messages,
            &[
                ("echo", "mcp__all__echo", r#"{"message":"ping"}"#),
                ("image", "mcp__all__get-tiny-image", "{}"),
            ],
        ),
        Answer::calling(
            Messages,
            &[
                ("yes", "mcp__all__get-sum", r#"{"a":2,"b":40}"#),
                ("no", "mcp__all__get-sum", r#"{"a":1,"b":1}"#),
            ],
        ),
        Answer::calling(
            Messages,
            &[
                ("env", "mcp__all__get-env", "{}"),
                ("bad", "mcp__all__echo", "{}"),
                ("slow", "mcp__all__trigger-long-running-operation", r#"{"duration":30}"#),
            ],
        ),
    ]);
    dsh.prompt("s", "Use the tools.").await;
    viewer.until(|frame| frame["waiting"]["calls"][1]["needs"] == "approval").await;
    assert_eq!(calls_sent(&dsh), 2);
    assert_eq!(
        dsh.refusal(
            "session.toolResult",
            json!({"sessionId": "s", "callId": "yes", "content": []})
        )
        .await,
        "409 call-not-waiting"
    );
    for (call_id, approved) in [("yes", true), ("no", false)] {
        dsh.ok(
            "session.approve",
            json!({"sessionId": "s", "callId": call_id, "approved": approved}),
        )
        .await;
    }
    assert_eq!(viewer.turn_end().await["kind"], "completed");

    let results = of_type(&viewer.events, "tool/result");
    let result = |id: &str| {
        results.iter().find(|result| result["message"]["toolCallId"] == id).unwrap().to_string()
    };
    for (id, expected) in [
        ("echo", "ping"),
        ("image", "sha256:"),
        ("yes", "42"),
        ("no", "TOOL_DENIED"),
        ("env", "PATH"),
        ("bad", r#""isError":true"#),
        ("slow", "TOOL_TIMEOUT"),
    ] {
        assert!(result(id).contains(expected), "{}", result(id));
    }
    assert!(!result("env").contains(KEY) && !result("env").contains(TOKEN));
    assert_eq!(calls_sent(&dsh), 6);
    crate::history::check(Messages, &dsh.mock.last_body());
}

#[tokio::test]
#[ignore = "needs npm ci"]
async fn a_tool_that_was_running_at_a_crash_does_not_run_again() {
    let (mut dsh, _viewer) = start(Chat, &config("['*']")).await;
    dsh.mock.script([Answer::calling(
        Chat,
        &[("slow", "mcp__all__trigger-long-running-operation", r#"{"duration":3}"#)],
    )]);
    dsh.prompt("s", "Go.").await;
    eventually("the call", async || dsh.path("sent").exists() && calls_sent(&dsh) == 1).await;
    dsh.stop("KILL").await;
    dsh.serve().await;
    assert_eq!(dsh.stdout(&["chat", "--session", "s", "Well?"]).await, "Fine.\n");
    assert_eq!(
        of_type(&dsh.events("s").await, "tool/result")[0]["error"]["code"],
        "TOOL_OUTCOME_UNKNOWN"
    );
    assert_eq!(calls_sent(&dsh), 1);
}

#[tokio::test]
#[ignore = "needs npm ci"]
async fn a_server_is_reached_over_http_and_chat_denies_what_it_cannot_ask_about() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = tokio::process::Command::new("node");
    command
        .arg("--require")
        .arg(in_repository("tests/tools/loopback-only.cjs"))
        .args([&server(), "streamableHttp"]);
    let _server = command
        .env("PORT", port.to_string())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    eventually("the MCP server", async || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    })
    .await;

    let dsh = Dsh::start(
        Chat,
        &format!("[mcp.web]\nurl = 'http://127.0.0.1:{port}/mcp'\nallow = ['echo']"),
    )
    .await;
    dsh.mock.script([Answer::calling(
        Chat,
        &[("a", "mcp__web__echo", r#"{"message":"ping"}"#), ("b", "mcp__web__get-sum", "{}")],
    )]);
    assert_eq!(dsh.stdout(&["chat", "Go."]).await, "Fine.\n");
    let messages = dsh.mock.last_body()["messages"].take();
    assert!(
        messages[2]["content"] == "Echo: ping"
            && messages[3]["content"].as_str().unwrap().contains("denied"),
        "{messages}"
    );
}

#[tokio::test]
async fn a_server_that_cannot_start_is_logged_and_the_turn_goes_on_without_it() {
    let (dsh, mut viewer) = start(Chat, "[mcp.broken]\ncommand = './no-such-program'").await;
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    assert!(dsh.log().contains("an MCP server is unavailable"));
}

/// The config of server `sh`, which is `tests/tools/scripted-mcp.sh` with these variables.
pub fn scripted(variables: &str) -> String {
    let script = in_repository("tests/tools/scripted-mcp.sh");
    format!(
        "[mcp.sh]\ncommand = 'sh'\nargs = [{script:?}]\nallow = ['*']\n[mcp.sh.env]\n{variables}\n"
    )
}

/// Has the model call the scripted server's tool, and gives the result's text.
pub async fn run_scripted(dsh: &Dsh, viewer: &mut Viewer) -> String {
    dsh.mock.script([Answer::calling(Chat, &[("", "mcp__sh__run", "{}")])]);
    dsh.prompt("s", "Run it.").await;
    let result = viewer.event("tool/result").await;
    viewer.turn_end().await;
    result["message"]["content"][0]["text"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn turns_go_on_with_the_other_servers_while_one_hangs() {
    let config = scripted("") + "[mcp.hung]\ncommand = 'sleep'\nargs = ['100']";
    let (dsh, mut viewer) = start(Chat, &config).await;
    for _ in 0..2 {
        assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
    }
    assert!(dsh.log().contains("slow to connect") && !dsh.log().contains("is unavailable"));
}

#[tokio::test]
async fn a_server_that_stops_listing_its_tools_is_waited_for_once() {
    let dsh = Dsh::start(Chat, &scripted("AFTER_LIST = 'touch listed; sleep 100'")).await;
    eventually("the list", async || dsh.path("listed").exists()).await;
    for id in ["a", "b", "c"] {
        dsh.ok("session.create", json!({"sessionId": id})).await;
        let mut viewer = dsh.follow(id).await;
        dsh.prompt(id, "Hello.").await;
        viewer.turn_end().await;
        assert!(dsh.mock.last_body().to_string().contains("mcp__sh__run"));
    }
    assert_eq!(dsh.log().matches("slow to list").count(), 1, "{}", dsh.log());
}

#[tokio::test]
async fn a_server_that_exited_keeps_its_tools_while_it_starts_again() {
    let script = "ON_CALL = '[ -e crashed ] || { touch crashed; exit; }'\nAFTER_LIST = 'sleep 0.5'";
    let (dsh, mut viewer) = start(Chat, &scripted(script)).await;
    assert!(run_scripted(&dsh, &mut viewer).await.starts_with("The tool failed"));
    assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
}

#[tokio::test]
async fn a_child_and_its_own_children_get_sigterm_and_then_sigkill() {
    let script = "trap 'touch warned' TERM; echo $$ > pid; while :; do sleep 0.1; done";
    let config =
        format!("[mcp.deaf]\ncommand = 'sh'\nargs = ['-c', 'sh -c \"$0\"; :', {script:?}]");
    let mut dsh = Dsh::start(Chat, &config).await;
    let pid_file = dsh.path("pid");
    let pid = || std::fs::read_to_string(&pid_file).unwrap_or_default().trim().to_owned();
    eventually("its start", async || !pid().is_empty()).await;
    assert_eq!(dsh.stop("TERM").await, Some(0));
    assert!(dsh.path("warned").exists());
    eventually("its end", async || {
        let ps = std::process::Command::new("ps").args(["-o", "stat=", "-p", &pid()]).output();
        matches!(ps.unwrap().stdout.trim_ascii(), [] | [b'Z', ..])
    })
    .await;
}

#[tokio::test]
async fn a_child_that_announces_a_change_is_asked_for_its_tools_again() {
    let notice = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;
    let script = format!(
        "NOTICE = '{notice}'\nON_CALL = 'called=1; echo \"$NOTICE\"'\n\
         AFTER_LIST = '[ -z \"$called\" ] || touch listed'"
    );
    let (dsh, mut viewer) = start(Chat, &scripted(&script)).await;
    assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
    eventually("the second list", async || dsh.path("listed").exists()).await;
}

/// Watches a server that is being flooded, once it has used up its first burst.
#[cfg(target_os = "linux")]
async fn assert_flood_is_cheap(dsh: &Dsh, what: &str) {
    let pause = |seconds| tokio::time::sleep(std::time::Duration::from_secs(seconds));
    pause(1).await;
    let (cpu, memory) = (dsh.cpu_seconds(), dsh.memory("VmRSS"));
    pause(3).await;
    let share = (dsh.cpu_seconds() - cpu) / 3.0;
    assert!(share < 0.2 && dsh.memory("VmRSS") < memory + (8 << 10), "{what}: {share}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_flood_from_a_child_takes_a_small_share_of_a_core() {
    let notice = r#"{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"x"}}"#;
    let flood = async |line| {
        let script = format!("LINE = '{line}'\nAFTER_LIST = 'touch flooding; yes \"$LINE\"'");
        let dsh = Dsh::start(Chat, &scripted(&script)).await;
        eventually("the flood", async || dsh.path("flooding").exists()).await;
        assert_flood_is_cheap(&dsh, line).await;
    };
    tokio::join!(
        flood(notice),
        flood("junk"),
        flood(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#)
    );
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_flood_over_http_takes_a_small_share_of_a_core() {
    let mut dsh = Dsh::new(Chat, "mcp.web.url = 'MOCK'").await;
    dsh.mock.script([Reply::raw(200, "").then(Step::Flood(": filler\n\n".repeat(999).into()))]);
    dsh.serve().await;
    eventually("the request", async || !dsh.mock.received().is_empty()).await;
    assert_flood_is_cheap(&dsh, "comments").await;
    assert!(!dsh.log().contains("unavailable"), "the flood was not read: {}", dsh.log());
}

#[tokio::test]
async fn an_exit_is_noticed_while_a_grandchild_holds_the_output() {
    let script = r#"ON_CALL = """[ -e crashed ] || { touch crashed
        (trap 'touch ended; exit' TERM; sleep 100 & wait) & exit; }""""#;
    let (dsh, mut viewer) = start(Chat, &scripted(script)).await;
    assert!(run_scripted(&dsh, &mut viewer).await.starts_with("The tool failed"));
    assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
    eventually("the grandchild's end", async || dsh.path("ended").exists()).await;
}

#[tokio::test]
#[ignore = "waits 30 s"]
async fn a_child_that_ignores_initialize_is_asked_to_discover() {
    let script = in_repository("tests/tools/scripted-mcp.sh");
    let config = format!(
        r#"[mcp.sh]
        command = 'sh'
        args = ['-c', '''read -r line; case $line in *server/discover*) ;; *) exec sleep 100 ;; esac
            id=${{line#*'"id":'}}; printf "$GREETING" "${{id%%[!0-9]*}}"; exec sh "$0"''', {script:?}]
        allow = ['*']
        env.AFTER_LIST = 'touch listed'
        env.GREETING = '{{"jsonrpc":"2.0","id":%s,"result":{{"resultType":"complete","supportedVersions":["2026-07-28"],"capabilities":{{"tools":{{}}}},"ttlMs":0,"cacheScope":"private"}}}}\n'"#
    );
    let (dsh, mut viewer) = start(Chat, &config).await;
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
    eventually("the list", async || dsh.path("listed").exists()).await;
    assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
}

#[tokio::test]
async fn sighup_stops_the_service_and_its_child() {
    let script = r#"AFTER_LIST = "trap 'touch ended; exit' TERM; touch listed; sleep 100 & wait""#;
    let mut dsh = Dsh::start(Chat, &scripted(script)).await;
    eventually("the list", async || dsh.path("listed").exists()).await;
    assert_eq!(dsh.stop("HUP").await, Some(0));
    assert!(dsh.path("ended").exists());
}

#[tokio::test]
async fn an_odd_error_a_batch_of_one_or_a_message_after_junk_answers_the_call() {
    let script = r#"ON_CALL = 'sed "s/ID/$id/" answer; continue'"#;
    let (dsh, mut viewer) = start(Chat, &scripted(script)).await;
    for answer in [
        r#"{"jsonrpc":"2.0","id":ID,"error":"disk full"}"#,
        r#"{"jsonrpc":"2.0","id":ID,"error":{"code":"E1","message":"disk full"}}"#,
        r#"{"id":ID,"result":null,"error":{"code":1,"message":"disk full"}}"#,
        r#"[{"jsonrpc":"2.0","id":ID,"result":{"content":["disk full"]}}]"#,
        r#"{"a"} saving... {"jsonrpc":"2.0","id":ID,"result":{"content":["disk full"]}}"#,
        r#"got {"jsonrpc":"2.0","id":ID,"method":"tools/call"}
           the node said {"jsonrpc":"2.0","id":ID,"result":"0x10"}
           {"jsonrpc":"2.0","id":ID,"result":{"content":["disk full"]}}"#,
    ] {
        std::fs::write(dsh.path("answer"), format!("{answer}\n")).unwrap();
        assert!(run_scripted(&dsh, &mut viewer).await.contains("disk full"), "{answer}");
    }
}

#[tokio::test]
async fn a_child_that_announces_a_change_after_every_list_is_not_polled() {
    let notice = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;
    let script = format!("NOTICE = '{notice}'\nAFTER_LIST = 'echo >> lists; echo \"$NOTICE\"'");
    let (dsh, mut viewer) = start(Chat, &scripted(&script)).await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert!(std::fs::read(dsh.path("lists")).unwrap().len() < 10);
    assert_eq!(run_scripted(&dsh, &mut viewer).await, "ran");
}
