//! The commands, on the store that release 0.1 wrote and on a file that no longer opens.

use std::fs;

use crate::support::*;

const OLD_FILE: &str = "data/sessions.v1.redb";

fn released(name: &str) -> Vec<u8> {
    fs::read(in_repository("storage/tests/fixtures/0.1").join(name)).unwrap()
}

async fn with_old_file(meddle: impl FnOnce(&mut Vec<u8>)) -> Dsh {
    let mut file = zstd::decode_all(&released("sessions.v1.redb.zst")[..]).unwrap();
    meddle(&mut file);
    let dsh = Dsh::new(Chat, "").await;
    fs::create_dir_all(dsh.path("data")).unwrap();
    fs::write(dsh.path(OLD_FILE), file).unwrap();
    dsh
}

#[tokio::test]
async fn the_first_of_several_commands_migrates_and_the_server_then_closes_the_cut_turn() {
    let mut dsh = with_old_file(|_| {}).await;
    let outputs = futures_util::future::join_all([(); 4].map(|()| dsh.run(&["list"]))).await;
    assert!(outputs.iter().all(|output| output.code == 0 && output.stdout == outputs[0].stdout));
    assert_eq!(outputs.iter().filter(|output| output.stderr.contains("migrating")).count(), 1);
    // Release 0.1 refuses a directory with a higher number in such a name.
    assert!(!dsh.path(OLD_FILE).exists() && dsh.path("data/sessions.v2.redb").exists());

    dsh.serve().await;
    assert!(dsh.stdout(&["export", "--all"]).await.as_bytes() == released("expected.jsonl"));
}

#[tokio::test]
async fn a_damaged_session_is_named_and_left_in_the_old_file() {
    let dsh = with_old_file(|file| {
        let places: Vec<_> = memchr::memmem::find_iter(file, br#""id":"live""#).collect();
        places.into_iter().for_each(|place| file[place] ^= 1);
    })
    .await;
    let before = fs::read(dsh.path(OLD_FILE)).unwrap();
    let Output { code, stdout, stderr } = dsh.run(&["list", "--json"]).await;
    assert!(code == 0 && stderr.contains(r#"not migrated: session "live" is damaged"#), "{stderr}");
    assert!(stderr.contains("sessions.v1.redb is kept"), "{stderr}");
    assert!(stdout.lines().count() > 3 && !stdout.contains(r#""live""#));
    assert!(fs::read(dsh.path(OLD_FILE)).unwrap() == before);
}

#[tokio::test]
async fn a_directory_that_cannot_be_written_gets_advice_and_stays_as_it_was() {
    let dsh = with_old_file(|_| {}).await;
    let Output { code, stderr, .. } =
        Output::of(crate::disk::unable_to_write(&dsh, "list").spawn().unwrap()).await;
    assert!(code == 1 && stderr.contains("writable, with room for a second copy"), "{stderr}");
    assert_eq!(fs::read_dir(dsh.path("data")).unwrap().count(), 1);
}

#[tokio::test]
async fn a_file_that_is_one_byte_short_is_salvaged_with_and_without_a_server() {
    let source = Dsh::new(Chat, "").await;
    source.run_with_input(&["import", "-"], &released("expected.jsonl")).await;
    let backup = source.stdout(&["export", "--all"]).await;
    let file =
        fs::OpenOptions::new().write(true).open(source.path("data/sessions.v2.redb")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();

    let damaged = source.path("data");
    for dsh in [Dsh::new(Chat, "").await, Dsh::start(Chat, "").await] {
        let refused = dsh.run(&["import", damaged.to_str().unwrap()]).await;
        assert!(refused.code == 1 && refused.stderr.contains("--salvage"), "{}", refused.stderr);
        dsh.stdout(&["import", "--salvage", damaged.to_str().unwrap()]).await;
        assert!(dsh.stdout(&["export", "--all"]).await == backup);
    }
}
