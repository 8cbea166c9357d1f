//! The example clients, through a proxy that drops their socket, and the API document for others.

use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Breaks each connection to `url` that carries the word "drop" as a live token.
async fn flaky_proxy(url: &str) -> String {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), url[7..].to_owned());
    let address = listener.local_addr().unwrap();
    let relay = async |mut client: TcpStream, mut server: TcpStream| {
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let responses = async {
            let mut buffer = [0; 1 << 16];
            while let Ok(len @ 1..) = from_server.read(&mut buffer).await
                && !String::from_utf8_lossy(&buffer[..len]).contains(r#""text":"drop "}"#)
                && to_client.write_all(&buffer[..len]).await.is_ok()
            {}
        };
        tokio::select! { _ = tokio::io::copy(&mut from_client, &mut to_server) => {}, () = responses => {} }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, TcpStream::connect(&target).await.unwrap()));
        }
    });
    format!("http://{address}")
}

#[tokio::test]
#[ignore = "needs npm ci and DSH_TEST_PYTHON"]
async fn both_clients_prompt_stream_answer_a_tool_reconnect_and_leave_out_a_failed_attempt() {
    for (program, script) in
        [("node".into(), "examples/client.js"), (provided("DSH_TEST_PYTHON"), "examples/client.py")]
    {
        let dsh = Dsh::start(Chat, "").await;
        let answer =
            format!("It is 世界 {}drop {}drop now.", "tick ".repeat(20), "tock ".repeat(30));
        dsh.mock.script([
            Answer::calling(Chat, &[("c", "clock", "{}")]),
            Answer::new(Chat).text(["This attempt fails."]).unfinished(),
            Answer::saying(Chat, &answer).paced(15),
        ]);
        let mut command = tokio::process::Command::new(program);
        command.arg(in_repository(script)).args([
            &flaky_proxy(&dsh.url).await,
            TOKEN,
            "What time is it?",
        ]);
        let output = Output::of(
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
                .unwrap(),
        )
        .await;
        assert_eq!(
            output.stdout,
            format!("{answer}\n[completed]\n"),
            "{script}: {}",
            output.stderr
        );
        assert!(dsh.mock.last_body()["messages"][2]["content"].as_str().unwrap().contains('T'));
    }
}

#[tokio::test]
#[ignore = "needs DSH_TEST_PYTHON"]
async fn the_openapi_document_is_valid() {
    let dsh = Dsh::start(Chat, "").await;
    let document = dsh.get("/api/openapi.json").send().await.unwrap().bytes().await.unwrap();
    std::fs::write(dsh.path("openapi.json"), document).unwrap();
    let mut command = std::process::Command::new(provided("DSH_TEST_PYTHON"));
    assert!(
        command
            .args(["-m", "openapi_spec_validator"])
            .arg(dsh.path("openapi.json"))
            .status()
            .unwrap()
            .success()
    );
}
