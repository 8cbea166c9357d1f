use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::generate::{Happening, write_log};
use crate::support::*;

async fn chat(dsh: &Dsh, args: &[&str]) -> Output {
    dsh.run(&[&["chat"], args, &dsh.model_args()].concat()).await
}

async fn json_of(dsh: &Dsh, args: &[&str]) -> Vec<Value> {
    dsh.stdout(&[args, &["--json"]].concat())
        .await
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[tokio::test]
async fn every_command_works_with_and_without_a_server() {
    for with_server in [false, true] {
        let mut dsh = Dsh::new(Messages, "").await;
        if with_server {
            dsh.serve_with(dsh.command(&["serve", "--port", "0"])).await;
        }
        fs::write(
            dsh.path("pixel.png"),
            base64::Engine::decode(&base64::prelude::BASE64_STANDARD, PIXEL).unwrap(),
        )
        .unwrap();
        dsh.mock
            .script([Answer::new(Messages).reasoning(["Hm."]).text(["Hello", " there."]).finish()]);
        assert_eq!(
            chat(&dsh, &["Greet me.", "--image", "pixel.png"]).await.stdout,
            "Hello there.\n"
        );
        let id = json_of(&dsh, &["list"]).await[0]["sessionId"].as_str().unwrap().to_owned();
        let lines = dsh
            .run_with_input(
                &[&["chat", "--session", &id][..], &dsh.model_args()].concat(),
                b"Two.\n\nThree.\n",
            )
            .await;
        assert_eq!((lines.code, &lines.stdout[..]), (0, "Fine.\nFine.\n"));

        assert!(dsh.stdout(&["show", &id]).await.contains("(thinking) Hm.\nHello there.\n"));
        assert_eq!(
            dsh.stdout(&["replay", &id, "--speed", "0"]).await,
            "Hm.\n\nHello there.\nFine.\nFine.\n"
        );
        let stats = json_of(&dsh, &["stats", &id]).await.remove(0);
        assert_eq!((&stats["turns"], &stats["outputTokens"]), (&json!(3), &json!(15)));
        assert_eq!(
            dsh.stdout(&["replay", &id, "--seq", &stats["attempts"][1]["seq"].to_string()]).await,
            "Fine.\n"
        );
        let fork = dsh.stdout(&["fork", &id]).await.trim().to_owned();
        dsh.stdout(&["rename", &fork, "A copy"]).await;
        assert!(dsh.stdout(&["list", "-n", "1"]).await.ends_with("A copy\n"));
        assert_eq!(json_of(&dsh, &["stats"]).await[0]["outputTokens"], 15);

        let bundle = dsh.stdout(&["export", "--all"]).await;
        for output in ["all.jsonl", "all.jsonl.zstd", "all.zip", "home/"] {
            dsh.stdout(&["export", "--all", "-o", output]).await;
            dsh.stdout(&["delete", "--yes", &id, &fork]).await;
            dsh.stdout(&["compact"]).await;
            assert_eq!(json_of(&dsh, &["import", output, "--dry-run"]).await.len(), 2);
            assert_eq!(dsh.stdout(&["list"]).await, "");
            dsh.stdout(&["import", output]).await;
            assert_eq!(dsh.stdout(&["export", "--all"]).await, bundle, "{output}");
        }
        assert_eq!(dsh.run(&["export", &id, "-o", "home"]).await.code, 1);
        dsh.stdout(&["verify"]).await;
    }
}

#[tokio::test]
async fn failures_exit_with_1_wrong_usage_with_2_and_both_name_the_fix() {
    let dsh = Dsh::new(Chat, "").await;
    fs::create_dir(dsh.path("logs")).unwrap();
    fs::write(dsh.path("logs/good.jsonl"), write_log("ab1", 4, &[]) + &write_log("ab2", 4, &[]))
        .unwrap();
    fs::write(dsh.path("logs/bad.jsonl"), write_log("bad", 4, &[]) + "oops\n").unwrap();
    fs::write(dsh.path("typo.toml"), "\n[limits]\napi_key = 'sk-secret'").unwrap();
    dsh.mock.script([Reply::raw(401, "Who are you?")]);
    for (args, code, says) in [
        (&["import", "logs", "missing"][..], 1, "logs/bad.jsonl: line 4: not valid JSON"),
        (&["import", "logs"], 1, "0 imported, 0 extended, 2 unchanged, 1 failed"),
        (&["show", "ab"], 1, "ambiguous; give more of the id. It starts ab1, ab2"),
        (&["delete", "--yes", "ab1", "none"], 1, "`dsh list` shows"),
        (&["export", "ab1", "-o", "no/such/dir.jsonl"], 1, "cannot write no/such/dir.jsonl"),
        (&["chat", "Hi.", "--provider", "acme"], 1, "choose one of demo, anthropic"),
        (&["chat", "Hi.", "--base-url", &dsh.mock.url], 1, "AUTH: Who are you?"),
        (&["serve", "--config", "typo.toml"], 1, "line 3: unknown field `api_key`"),
        (&["export"], 2, "Usage"),
        (&["replay", "ab1", "--speed", "fast"], 2, "expected 0, or a number"),
    ] {
        let output = dsh.run(args).await;
        assert!(
            output.code == code
                && output.stderr.contains(says)
                && !output.stderr.contains("sk-secret"),
            "{args:?}: {}",
            output.stderr
        );
    }
    assert!(dsh.stdout(&["list"]).await.contains("ab1"));
}

#[tokio::test]
async fn completions_work_under_the_name_that_the_command_has() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        eval "$("$0" completions bash)"
        COMP_WORDS=("${0##*/}" import --sal) COMP_CWORD=2
        "$(complete -p "${0##*/}" | sed 's/.*-F \([^ ]*\).*/\1/')" "${0##*/}" --sal import
        echo "${COMPREPLY[@]}""#;
    for name in ["dsh", "dsh-sessions"] {
        let link = folder.path().join(name);
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_dsh"), &link).unwrap();
        let output = std::process::Command::new("bash").args(["-c", script]).arg(link).output();
        assert_eq!(String::from_utf8(output.unwrap().stdout).unwrap(), "--salvage\n", "{name}");
    }
}

#[tokio::test]
async fn a_config_file_reads_the_same_however_it_was_saved() {
    let dsh = Dsh::new(Chat, "").await;
    let config = format!(
        "\u{feff}provider = 'mine'\r\n[providers.mine]\r\nbase_url = '{}'\r\nmodels = ['模型']",
        dsh.mock.url
    );
    for bytes in
        [config.clone().into_bytes(), config.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        fs::write(dsh.path("config.toml"), bytes).unwrap();
        dsh.stdout(&["chat", "Hi."]).await;
        assert_eq!(dsh.mock.last_body()["model"], "模型");
    }
}

#[tokio::test]
async fn model_text_cannot_drive_the_terminal() {
    const HOSTILE: &str = "\u{1b}]0;owned\u{7}\u{9b}2J\r";
    let dsh = Dsh::new(Chat, "").await;
    dsh.mock.script([
        Answer::new(Chat).text([HOSTILE]).call("c", HOSTILE, HOSTILE).finish(),
        Reply::raw(400, HOSTILE),
    ]);
    let mut outputs = vec![chat(&dsh, &["Hi."]).await];
    let id = json_of(&dsh, &["list"]).await[0]["sessionId"].as_str().unwrap().to_owned();
    dsh.stdout(&["rename", &id, HOSTILE]).await;
    for args in [
        &["show", &id][..],
        &["show", &id, "--json"],
        &["replay", &id],
        &["list"],
        &["show", HOSTILE],
    ] {
        outputs.push(dsh.run(args).await);
    }
    for printed in outputs.into_iter().map(|output| output.stdout + &output.stderr) {
        assert!(
            printed.contains("owned") && !printed.contains(|c: char| c.is_control() && c != '\n'),
            "{printed:?}"
        );
    }
}

#[tokio::test]
async fn ctrl_c_cancels_the_answer_and_keeps_what_was_shown() {
    let dsh = Dsh::new(Chat, "").await;
    dsh.mock.script([Answer::stalling(Chat, "So far")]);
    let mut child =
        dsh.command(&[&["chat", "Go.", "--json"][..], &dsh.model_args()].concat()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains(r#""far""#) {}
    // Other commands find the server inside `dsh chat`.
    let id = json_of(&dsh, &["list"]).await[0]["sessionId"].as_str().unwrap().to_owned();
    Dsh::signal(child.id().unwrap(), "INT").await;
    assert_eq!(Output::of(child).await.code, 1);
    assert!(dsh.stdout(&["show", &id]).await.ends_with("So far\n\n[stopped]\n\n"));
}

#[tokio::test]
async fn a_closed_pipe_ends_a_command_quietly() {
    let dsh = Dsh::new(Chat, "").await;
    dsh.run_with_input(
        &["import", "-"],
        write_log("s", 4, &vec![Happening::Prompt("word ".repeat(999)); 99]).as_bytes(),
    )
    .await;
    for command in ["export", "show"] {
        let mut child = dsh.command(&[command, "s"]).spawn().unwrap();
        drop(child.stdout.take());
        let output = Output::of(child).await;
        assert_eq!((output.code, &output.stderr[..]), (0, ""));
    }
}

#[tokio::test]
async fn replay_waits_as_the_model_did() {
    let dsh = Dsh::new(Chat, "").await;
    let chunks = [(0, "Then"), (1000, " later")].map(|(time, text)| {
        dsh::storage::model::TimedChunk { time, chunk: dsh::storage::model::Chunk::text(0, text) }
    });
    dsh.run_with_input(
        &["import", "-"],
        write_log("s", 0, &[Happening::Answer(chunks.to_vec())]).as_bytes(),
    )
    .await;
    let started = Instant::now();
    assert_eq!(dsh.stdout(&["replay", "s", "--speed", "2"]).await, "Then later\n");
    assert!(started.elapsed() >= Duration::from_millis(500));
}
