//! Keeping up with logs that another program is writing.

use serde_json::{Value, json};

use crate::support::*;

/// Writes generation `version` of session `id`, with one prompt for each text.
fn write(dsh: &Dsh, id: &str, version: u8, texts: &[&str]) {
    let header = json!({"type": "session", "version": version, "id": id, "createdAt": 1});
    let prompt = |(seq, said): (usize, &&str)| {
        let data = json!({"id": format!("m{seq}"), "role": "user", "content": text(said), "source": {"kind": "user"}});
        json!({"type": "user/message", "seq": seq, "time": 10 + seq, "data": data, "surfaceOp": "append"})
    };
    let lines = [header].into_iter().chain(texts.iter().enumerate().map(prompt));
    let folder = dsh.path("home/sessions/_no-cwd").join(id);
    std::fs::create_dir_all(&folder).unwrap();
    let name =
        if version == 0 { "session.jsonl".to_owned() } else { format!("session.v{version}.jsonl") };
    std::fs::write(folder.join(name), lines.map(|line| format!("{line}\n")).collect::<String>())
        .unwrap();
}

async fn sync(dsh: &Dsh) -> String {
    let news = dsh.stdout(&["sync", "home"]).await;
    let again = dsh.run(&["sync", "home"]).await;
    assert_eq!((again.code, again.stdout + &again.stderr), (0, String::new()));
    news
}

async fn row(dsh: &Dsh, id: &str) -> Value {
    let rows = dsh.stdout(&["list", "--json"]).await;
    let mut rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    rows.find(|row| row["sessionId"] == id).unwrap_or_default()
}

#[tokio::test]
async fn a_deletion_a_rename_and_a_newer_generation_all_hold_with_or_without_a_server() {
    for dsh in [Dsh::new(Chat, "").await, Dsh::start(Chat, "").await] {
        for (id, version) in [("gone", 4), ("named", 4), ("old", 0)] {
            write(&dsh, id, version, &["One."]);
        }
        dsh.stdout(&["import", "home"]).await;
        dsh.stdout(&["delete", "--yes", "gone"]).await;
        dsh.stdout(&["rename", "named", "Mine"]).await;
        dsh.stdout(&["rename", "old", "Kept"]).await;
        let unfinished = json!({"type": "session", "version": 4, "id": "old", "createdAt": 1});
        std::fs::write(
            dsh.path("home/sessions/_no-cwd/old/session.migration.1.jsonl.tmp"),
            format!("{unfinished}\n"),
        )
        .unwrap();
        assert_eq!(sync(&dsh).await, "");

        for id in ["gone", "named", "old"] {
            write(&dsh, id, 4, &["One.", "Two."]);
        }
        assert_eq!(sync(&dsh).await, "replaced named (2 events)\nreplaced old (2 events)\n");
        write(&dsh, "named", 4, &["One.", "Two.", "Three."]);
        assert_eq!(sync(&dsh).await, "extended named (3 events)\n");

        let restored = Dsh::new(Chat, "").await;
        restored
            .run_with_input(&["import", "-"], dsh.stdout(&["export", "--all"]).await.as_bytes())
            .await;
        for dsh in [&dsh, &restored] {
            let (named, old) = (row(dsh, "named").await, row(dsh, "old").await);
            assert_eq!(
                json!([named["title"], old["title"], old["version"]]),
                json!(["Mine", "Kept", 4])
            );
            assert_eq!(dsh.stdout(&["search", "One."]).await.lines().count(), 2);
            dsh.stdout(&["verify"]).await;
        }
        assert!(dsh.stdout(&["import", "home"]).await.contains("imported gone (2 events)"));
    }
}

#[tokio::test]
async fn a_session_that_went_on_at_both_ends_gets_one_copy_which_is_followed() {
    let dsh = Dsh::start(Chat, "").await;
    write(&dsh, "s", 4, &["One."]);
    assert_eq!(sync(&dsh).await, "imported s (1 events)\n");
    dsh.ask("s", "Here.").await;
    let ours = dsh.events("s").await;
    write(&dsh, "s", 4, &["One.", "There."]);
    let copy = sync(&dsh).await.split(' ').nth(1).unwrap().to_owned();
    assert!(copy.starts_with("s-") && dsh.events("s").await == ours, "{copy}");
    dsh.stdout(&["delete", "--yes", "s"]).await;
    write(&dsh, "s", 4, &["One.", "There.", "Again."]);
    assert_eq!(sync(&dsh).await, format!("extended {copy} (3 events)\n"));
    dsh.stdout(&["delete", "--yes", &copy]).await;
    write(&dsh, "s", 4, &["One.", "There.", "Again.", "More."]);
    assert_eq!(sync(&dsh).await, "");
}

#[tokio::test]
async fn a_damaged_log_fails_each_sync_until_it_is_mended_and_stops_no_other() {
    let dsh = Dsh::new(Chat, "").await;
    write(&dsh, "good", 4, &["One."]);
    write(&dsh, "bad", 4, &[]);
    std::fs::write(dsh.path("home/sessions/_no-cwd/bad/session.v4.jsonl"), "junk\n").unwrap();
    for expected in ["imported good (1 events)\n", ""] {
        let output = dsh.run(&["sync", "home"]).await;
        assert_eq!((output.code, &output.stdout[..]), (1, expected));
    }
    write(&dsh, "bad", 4, &["One."]);
    assert_eq!(sync(&dsh).await, "imported bad (1 events)\n");
}

#[tokio::test]
async fn a_watch_feeds_viewers_also_of_a_server_that_starts_later() {
    let mut dsh = Dsh::new(Chat, "").await;
    write(&dsh, "s", 4, &["One."]);
    let _watch = dsh.command(&["sync", "--watch", "home"]).spawn().unwrap();
    eventually("the first sync", async || !row(&dsh, "s").await.is_null()).await;
    dsh.serve().await;
    let mut viewer = dsh.follow("s").await;
    write(&dsh, "s", 4, &["One.", "Two."]);
    viewer.until(|frame| frame["event"]["seq"] == 1).await;

    dsh.stdout(&["rename", "s", "Mine"]).await;
    viewer.until(|frame| frame["event"]["seq"] == 2).await;
    write(&dsh, "s", 4, &["One.", "Two.", "Three."]);
    viewer.until(|frame| frame["error"]["code"] == "conflict").await;
}

#[tokio::test]
async fn a_long_session_that_a_sync_replaces_with_as_many_events_is_read_again() {
    let (dsh, mut texts) = (Dsh::start(Chat, "").await, vec!["Earlier."; 300]);
    write(&dsh, "long", 4, &texts);
    sync(&dsh).await;
    dsh.stdout(&["rename", "long", "Mine"]).await;
    texts.push("The latest.");
    write(&dsh, "long", 4, &texts);
    assert_eq!(sync(&dsh).await, "replaced long (301 events)\n");
    dsh.ask("long", "First.").await;
    dsh.ask("long", "Second.").await;
    let said = said(&dsh.mock.last_body());
    assert!(
        said.contains("The latest.") && said.ends_with("First. | assistant: Fine. | user: Second.")
    );
}
