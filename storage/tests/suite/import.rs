use std::fs;
use std::io::{Cursor, Read, Write};

use dsh_storage::codec::Effort;
use dsh_storage::interchange::{
    ExportError, Format, Home, ImportOptions, Importer, Status, discover,
};
use dsh_storage::{ContentId, limits};
use proptest::prelude::*;

use crate::generate::{log, seeded};
use crate::support::{Scratch, image_turn, lines_of, noise, sample_log, turn};

fn error_of(scratch: &Scratch, input: impl AsRef<[u8]>) -> String {
    let outcomes = scratch.import(input);
    assert_eq!(outcomes[0].status, Status::Failed, "{outcomes:?}");
    outcomes[0].error.clone().unwrap()
}

pub fn frames(log: &str) -> Vec<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(3).unwrap();
    compressor.include_checksum(true).unwrap();
    log.split_inclusive('\n').map(|line| compressor.compress(line.as_bytes()).unwrap()).collect()
}

proptest! {
    #![proptest_config(seeded(10))]

    #[test]
    fn export_after_import_gives_the_same_bytes(logs in proptest::collection::vec(log(), 25)) {
        let logs: Vec<_> = (0..).zip(logs).map(|(n, (_, log))| (format!("s{n}"), log.replacen(r#""id":"s""#, &format!(r#""id":"s{n}""#), 1))).collect();
        let scratch = Scratch::holding(&logs.iter().map(|(_, log)| &log[..]).collect::<String>());
        for _ in ["imported", "compacted"] {
            for (id, log) in &logs {
                prop_assert_eq!(&scratch.export(id), log);
            }
            scratch.compact(Effort::Strong).unwrap();
        }
    }
}

#[test]
fn framing_changes_nothing_else() {
    let log = sample_log();
    let utf16: Vec<u8> =
        format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [
        format!("\u{feff}{log}").into_bytes(),
        log.replace('\n', "\r\n").into_bytes(),
        format!("\n{}", log.replace('\n', "\n \n\n")).into_bytes(),
        log.trim_end().as_bytes().to_vec(),
        zstd::encode_all(log.as_bytes(), 3).unwrap(),
        frames(&log).concat(),
        utf16,
    ] {
        let scratch = Scratch::new();
        assert_eq!(scratch.import(variant)[0].notes, [""; 0]);
        assert_eq!(scratch.export("s"), log);
    }
}

#[test]
fn a_torn_tail_is_imported_up_to_the_last_whole_event() {
    let log = sample_log();
    let whole = &log[..=log.trim_end().rfind('\n').unwrap()];
    let compressed = frames(&log).concat();
    for torn in [&log.as_bytes()[..log.len() - 9], &compressed[..compressed.len() - 9]] {
        let scratch = Scratch::new();
        assert!(scratch.import(torn)[0].notes[0].starts_with("torn tail"));
        assert_eq!(scratch.export("s"), whole);
    }
}

#[test]
fn the_same_log_is_a_no_op_and_a_longer_one_extends() {
    let log = sample_log();
    let start = lines_of(&log.lines().take(9).collect::<Vec<_>>());
    let scratch = Scratch::holding(&start);
    let statuses = [&start, &log, &log, &start].map(|input| scratch.import(input)[0].status);
    assert_eq!(
        statuses,
        [Status::Unchanged, Status::Extended, Status::Unchanged, Status::Unchanged]
    );
    assert_eq!(scratch.export("s"), log);
    scratch.write("s", |journal| turn(journal, "More?", "Yes."));
    assert!(scratch.export("s").starts_with(&log));
}

#[test]
fn a_log_that_differs_is_refused_or_takes_a_new_id() {
    let log = sample_log();
    let (scratch, other) = (Scratch::holding(&log), log.replace("morning", "evening"));
    assert!(error_of(&scratch, &other).contains("differs from the stored session at seq 6"));
    let outcome =
        &scratch.import_with(ImportOptions { new_id: true, ..Default::default() }, &other)[0];
    let id = outcome.session_id.as_ref().unwrap();
    assert_eq!(scratch.export(id), other.replacen(r#""id":"s""#, &format!(r#""id":"{id}""#), 1));
    assert_eq!(scratch.export("s"), log);
}

#[test]
fn damage_is_refused_with_its_line_and_spares_the_rest_of_the_bundle() {
    let log = sample_log();
    let mut lines: Vec<_> = log.lines().collect();
    lines.remove(5);
    let scratch = Scratch::new();
    let outcomes =
        scratch.import(lines_of(&lines) + &log.replacen(r#""id":"s""#, r#""id":"good""#, 1));
    assert!(outcomes[0].error.as_ref().unwrap().starts_with("line 6: expected seq 4, found 5"));
    assert_eq!(outcomes[1].status, Status::Imported);
    assert_eq!(scratch.ids_starting_with("", 9).unwrap(), ["good"]);
}

#[test]
fn a_large_import_that_fails_at_its_end_leaves_nothing() {
    let header = sample_log().lines().next().unwrap().to_owned();
    let event = |seq| {
        format!(
            "{{\"type\":\"x\",\"seq\":{seq},\"time\":1,\"data\":\"{}\"}}\n",
            noise(seq, 1 << 20)
        )
    };
    let scratch = Scratch::new();
    assert!(
        error_of(&scratch, header + "\n" + &(0..9).map(event).collect::<String>() + "oops\n")
            .starts_with("line 11")
    );
    assert!(scratch.compact(Effort::Strong).unwrap().bytes_after < 100 << 10);
}

#[test]
fn refusals_name_their_cause() {
    let (log, scratch) = (sample_log(), Scratch::new());
    let header = log.lines().next().unwrap();
    let nested = format!(
        "{header}\n{{\"type\":\"x\",\"seq\":0,\"time\":0,\"data\":{}{}}}\n",
        "[".repeat(9999),
        "]".repeat(9999)
    );
    let endless =
        zstd::encode_all(std::io::repeat(b'a').take(limits::LINE_BYTES as u64 + 9), 1).unwrap();
    let dangling = format!(
        "{header}\n{}\n",
        r#"{"type":"user/message","seq":0,"time":0,"data":{},"surfaceOp":{"op":"replace","startSeq":4,"endSeq":4}}"#
    );
    for (input, cause) in [
        (log.replace(r#""version":4"#, r#""version":5"#).into_bytes(), "format v5"),
        (nested.into_bytes(), "nesting is deeper than 100"),
        (endless, "longer than the limit"),
        (dangling.into_bytes(), "does not come before it"),
        (Vec::new(), "no session header"),
        (b"Dear diary\n".to_vec(), "not a session log"),
        ([header.as_bytes(), b"\n\xff\n"].concat(), "line 2: not valid UTF-8"),
        (b"PK\x03\x04 and no more".to_vec(), "bad ZIP"),
    ] {
        let error = error_of(&scratch, input);
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(scratch.session_count().unwrap(), 0);
}

#[test]
fn a_dry_run_stores_nothing() {
    let scratch = Scratch::new();
    let outcomes =
        scratch.import_with(ImportOptions { dry_run: true, ..Default::default() }, sample_log());
    assert_eq!((outcomes[0].status, scratch.session_count().unwrap()), (Status::Imported, 0));
}

fn with_image() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("a/../b", |journal| image_turn(journal, "", b"pixels"));
    scratch
}

#[test]
fn every_format_carries_attachments() {
    let source = with_image();
    for format in [Format::Jsonl, Format::Zstd, Format::Zip] {
        let target = Scratch::new();
        target.import(source.export_as(&["a/../b"], format));
        assert_eq!(target.attachment(ContentId::of(b"pixels")).unwrap().unwrap(), b"pixels");
        assert_eq!(target.export("a/../b"), source.export("a/../b"));
    }
}

#[test]
fn a_missing_attachment_is_reported_and_can_come_later() {
    let (bundle, target) = (with_image().export("a/../b"), Scratch::new());
    let log = &bundle[..=bundle.trim_end().rfind('\n').unwrap()];
    assert_eq!(target.import(log)[0].missing_attachments, [ContentId::of(b"pixels").to_string()]);
    assert_eq!(target.import(&bundle)[0].missing_attachments, [""; 0]);
    assert_eq!(target.export("a/../b"), bundle);
}

#[test]
fn the_header_is_alone_in_the_first_zstd_frame() {
    let log = sample_log();
    let compressed = Scratch::holding(&log).export_as(&["s"], Format::Zstd);
    let mut first = String::new();
    zstd::Decoder::new(&compressed[..]).unwrap().single_frame().read_to_string(&mut first).unwrap();
    assert_eq!(first, log.split_inclusive('\n').next().unwrap());
}

#[test]
fn archive_entry_names_never_become_paths() {
    let (scratch, log) = (Scratch::new(), sample_log());
    let target = scratch.dir.path().join("escaped.jsonl");
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(
        format!("../../../../../..{}", target.display()),
        zip::write::SimpleFileOptions::default(),
    )
    .unwrap();
    zip.write_all(log.as_bytes()).unwrap();
    scratch.import(zip.finish().unwrap().into_inner());
    assert_eq!(scratch.export("s"), log);
    assert!(!target.exists());
}

#[test]
fn a_home_gets_its_own_encoding_is_never_overwritten_and_imports_again() {
    let (source, home) = (with_image(), tempfile::tempdir().unwrap());
    let stale = home.path().join("sessions/_no-cwd/s");
    fs::create_dir_all(&stale).unwrap();
    fs::write(stale.join("session.jsonl"), "an older generation, which must not be read").unwrap();
    fs::write(stale.join("session.v4.jsonl"), sample_log()).unwrap();
    fs::write(home.path().join("history.jsonl"), "not a log").unwrap();

    let written = Home::new(home.path()).add(&source, "a/../b").unwrap();
    assert_eq!(written, home.path().join("sessions/_no-cwd/a~002F..~002Fb/session.v4.jsonl"));
    assert!(matches!(
        Home::new(home.path()).add(&source, "a/../b"),
        Err(ExportError::WouldOverwrite(_))
    ));

    let target = Scratch::new();
    let (sources, failures) = discover(&[home.path().to_owned()]);
    assert_eq!((sources.len(), failures.len()), (2, 0));
    let mut importer =
        Importer::new(&target, ImportOptions::default(), |outcome| assert_eq!(outcome.error, None));
    sources.iter().for_each(|source| {
        importer.import("log", fs::File::open(&source.path).unwrap(), source.home.as_deref())
    });
    importer.finish();
    assert_eq!(target.export("a/../b"), source.export("a/../b"));
}
