//! Starting a server where something is in its way.

use std::os::unix::fs::{MetadataExt, chown};

use crate::support::*;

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
