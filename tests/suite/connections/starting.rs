//! Starting a server where something is in its way.

use std::os::unix::fs::{MetadataExt, chown};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::time::timeout;

use crate::support::*;

/// Starts a second server, and returns once it says that it is waiting for the directory.
async fn waiting_server(dsh: &Dsh, port: &str) -> Child {
    let mut child = dsh.command(&["serve", "--port", port]).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    let said = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
    assert!(said.starts_with("waiting"), "{said}");
    child
}

#[tokio::test]
async fn a_running_server_refuses_a_second_but_a_dying_one_is_waited_for() {
    let mut dsh = Dsh::start(Chat, "").await;
    let refused = dsh.run(&["serve", "--port", "0"]).await;
    assert_eq!(refused.code, 1);
    assert!(refused.stderr.starts_with("dsh: a dsh server is already"), "{}", refused.stderr);

    // Like a dying process, a paused one holds its lock and its port, and answers nothing.
    Dsh::signal(dsh.pid(), "STOP").await;
    let mut successor = waiting_server(&dsh, dsh.url.rsplit(':').next().unwrap()).await;
    dsh.stop("KILL").await;
    let mut lines = BufReader::new(successor.stdout.take().unwrap()).lines();
    let ready = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
    assert!(ready.contains(&dsh.url), "{ready}");
}

#[tokio::test]
async fn a_signal_ends_the_wait_for_the_directory() {
    let dsh = Dsh::new(Chat, "").await;
    let _held = dsh::storage::Store::open(&dsh.path("data")).unwrap();
    for signal in ["INT", "TERM"] {
        let server = waiting_server(&dsh, "0").await;
        Dsh::signal(server.id().unwrap(), signal).await;
        let output = Output::of(server).await;
        assert_eq!((output.code, &output.stdout[..]), (0, ""), "{signal}");
    }
}

/// A directory in the file's place stands in for the full disk. A limit on file size would not do,
/// as any limit that stops so small a file also stops the store from opening.
#[tokio::test]
async fn a_server_that_could_not_write_its_address_is_found_once_it_can() {
    let mut dsh = Dsh::new(Chat, "").await;
    let address = dsh.path("data/server.json");
    std::fs::create_dir_all(&address).unwrap();
    dsh.serve().await;
    dsh.ok("session.create", serde_json::json!({"sessionId": "s"})).await;

    std::fs::remove_dir(&address).unwrap();
    assert!(dsh.stdout(&["list"]).await.starts_with("s "));
    dsh.stop("TERM").await;
    assert!(!address.exists());
}

#[tokio::test]
#[ignore = "needs root"]
async fn files_that_root_makes_belong_to_the_owner_of_the_directory() {
    const OWNER: u32 = 12345;
    let mut dsh = Dsh::new(Chat, "").await;
    std::fs::create_dir(dsh.path("data")).unwrap();
    chown(dsh.path("data"), Some(OWNER), Some(OWNER)).unwrap();
    let mut command = dsh.command(&["serve", "--port", "0"]);
    command.env_remove("DSH_TOKEN");
    dsh.serve_with(command).await;
    for name in ["data/token", "data/server.json"] {
        let file = dsh.path(name).metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o777), (OWNER, 0o600), "{name}");
    }
}
