//! Exports and imports as backups: nothing lost, nothing left behind, and nothing passed off as whole.

use std::fs;

use dsh::storage::ContentId;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::support::*;

const OUTPUTS: [&str; 4] = ["all.jsonl", "all.jsonl.zstd", "all.zip", "home/"];

async fn dsh_with(server: bool) -> Dsh {
    if server { Dsh::start(Chat, "").await } else { Dsh::new(Chat, "").await }
}

fn header(id: &str, created_at: u64, parent: Option<&str>) -> String {
    let mut header = json!({"type": "session", "version": 4, "id": id, "createdAt": created_at});
    if let Some(parent) = parent {
        header["parentSession"] = parent.into();
    }
    format!("{header}\n")
}

fn event(seq: usize, text: &str) -> String {
    format!("{{\"type\":\"note\",\"seq\":{seq},\"time\":1,\"data\":\"{text}\"}}\n")
}

/// A log of about this many megabytes, which compresses well.
fn long_log(id: &str, created_at: u64, megabytes: usize) -> String {
    let events = (0..megabytes).map(|seq| event(seq, &format!("{seq:04}").repeat(250_000)));
    header(id, created_at, None) + &events.collect::<String>()
}

fn noise(len: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| rng.alphanumeric()).collect()
}

async fn import(dsh: &Dsh, input: impl AsRef<[u8]>) -> Output {
    let output = dsh.run_with_input(&["import", "-"], input.as_ref()).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    output
}

async fn settings(dsh: &Dsh, id: &str) -> Value {
    dsh.ok("session.get", json!({"sessionId": id})).await["settings"].take()
}

async fn take_turn(dsh: &Dsh, id: &str) {
    let mut viewer = dsh.follow_with(json!({"sessionId": id})).await;
    dsh.prompt(id, "Hello.").await;
    viewer.turn_end().await;
}

async fn error_of(request: reqwest::RequestBuilder) -> String {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    let body: Value = response.json().await.unwrap_or_default();
    format!("{status} {}", body["result"]["error"]["message"].as_str().unwrap_or_default())
}

#[tokio::test]
async fn a_name_that_promises_another_format_is_refused() {
    let dsh = dsh_with(false).await;
    let log = header("s", 1, None);
    import(&dsh, &log).await;
    for name in ["t.csv", "t.JSON", "t.md.zst", "t.jsonl.gz", "t.tar.zst"] {
        let output = dsh.run(&["export", "s", "-o", name]).await;
        assert!(output.code == 1 && output.stderr.contains("--format"), "{name}");
        assert!(!dsh.path(name).exists());
    }
    for name in ["backup", "backup.2027-01-01", "t.ndjson", "t.jsonl.bak", "t.txt", "t.log"] {
        dsh.stdout(&["export", "s", "-o", name]).await;
        assert_eq!(fs::read_to_string(dsh.path(name)).unwrap(), log);
    }
    dsh.stdout(&["export", "s", "-o", "t.csv", "--format", "jsonl"]).await;
    assert_eq!(fs::read_to_string(dsh.path("t.csv")).unwrap(), log);
}

#[tokio::test]
async fn unknown_query_parameters_are_refused_by_name() {
    let dsh = dsh_with(true).await;
    for (request, name) in [
        (dsh.post("/api/session.import?dryrun=true").body(header("s", 1, None)), "dryrun"),
        (dsh.get("/api/session.export?all=true&owner=x"), "owner"),
        (dsh.get("/api/attachment?id=x&size=1"), "size"),
        (dsh.post("/api/attachment?name=x").body("bytes"), "name"),
    ] {
        let error = error_of(request).await;
        assert!(error.starts_with("400") && error.contains(&format!("{name:?}")), "{error}");
    }
    let export = dsh.get("/api/session.export?all=true&token=any").send().await.unwrap();
    assert_eq!((export.status().as_u16(), &export.text().await.unwrap()[..]), (200, ""));
}

#[tokio::test]
async fn the_attachment_route_takes_and_serves_only_attachments() {
    let dsh = dsh_with(true).await;
    let get = |bytes: &str| {
        dsh.get("/api/attachment").query(&[("id", ContentId::of(bytes.as_bytes()).to_string())])
    };
    let supply = |bytes: &str| dsh.post("/api/attachment").body(bytes.to_owned());
    let refusal = error_of(supply("a file")).await;
    assert!(refusal.starts_with("400 no stored log names"), "{refusal}");

    let system = noise(600);
    let tools = json!([{"name": "t", "description": system, "parameters": {"type": "object"}}]);
    dsh.ok("session.create", json!({"sessionId": "s", "system": system, "tools": tools})).await;
    take_turn(&dsh, "s").await;
    let private = [settings(&dsh, "s").await.to_string(), system, tools.to_string()];

    // Naming their hashes as attachments does not make attachments of them.
    let names = private.iter().map(String::as_str).chain(["a file"]);
    let names =
        names.map(|bytes| json!({"attachmentId": ContentId::of(bytes.as_bytes()).to_string()}));
    let naming = json!({"type": "note", "seq": 0, "time": 1, "data": names.collect::<Value>()});
    import(&dsh, format!("{}{naming}\n", header("names", 1, None))).await;
    for bytes in &private {
        assert!(error_of(get(bytes)).await.starts_with("404"), "{bytes}");
    }
    // Of those, only settings are stored under their hash.
    assert!(error_of(supply(&private[0])).await.starts_with("400"));
    assert_eq!(supply("a file").send().await.unwrap().status(), 200);
    assert_eq!(get("a file").send().await.unwrap().text().await.unwrap(), "a file");
}

/// The parent of each session, by its creation time, since new ids are random.
async fn parents(dsh: &Dsh) -> Vec<(u64, Option<u64>)> {
    let listed = dsh.stdout(&["list", "--json"]).await;
    let sessions: Vec<Value> =
        listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let time = |session: &Value| session["createdAt"].as_u64().unwrap();
    let parent = |child: &Value| {
        sessions.iter().find(|session| session["sessionId"] == child["parentSessionId"]).map(time)
    };
    let mut parents: Vec<_> = sessions.iter().map(|child| (time(child), parent(child))).collect();
    parents.sort();
    parents
}

#[tokio::test]
async fn a_child_follows_its_parent_to_a_new_id() {
    let stored = header("main", 1, None) + &header("sub", 2, Some("main"));
    // The children are older than their parents, so that no order by time can help.
    let family = [
        header("main", 14, None),
        header("sub", 13, Some("main")),
        header("leaf", 12, Some("sub")),
        header("own", 11, Some("main")),
    ];
    let source = dsh_with(false).await;
    import(&source, family.concat()).await;
    source.stdout(&["export", "main", "-o", "family.zip"]).await;
    source.stdout(&["export", "own", "leaf", "sub", "main", "-o", "reversed.zip"]).await;
    source.stdout(&["export", "--all", "-o", "home/"]).await;
    fs::write(source.path("family.jsonl"), family.concat()).unwrap();
    fs::write(source.path("reversed.jsonl"), family.iter().rev().cloned().collect::<String>())
        .unwrap();

    for server in [false, true] {
        for input in ["family.zip", "reversed.zip", "home", "family.jsonl", "reversed.jsonl"] {
            let (dsh, path) = (dsh_with(server).await, source.path(input));
            let path = path.to_str().unwrap();
            import(&dsh, &stored).await;
            assert_eq!(dsh.run(&["import", path]).await.code, 1);
            assert_eq!(parents(&dsh).await, [(1, None), (2, Some(1))], "{input}, {server}");
            dsh.stdout(&["import", "--new-id", path]).await;
            assert_eq!(
                parents(&dsh).await,
                [
                    (1, None),
                    (2, Some(1)),
                    (11, Some(14)),
                    (12, Some(13)),
                    (13, Some(14)),
                    (14, None)
                ],
                "{input}, {server}"
            );
        }
    }
}

#[tokio::test]
async fn two_families_with_the_same_ids_stay_apart_in_one_directory() {
    for server in [false, true] {
        let dsh = dsh_with(server).await;
        for (folder, parent, child) in [("logs/a", 1, 4), ("logs/b", 2, 3)] {
            let folder = dsh.path(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("main.jsonl"), header("main", parent, None)).unwrap();
            fs::write(folder.join("sub.jsonl"), header("sub", child, Some("main"))).unwrap();
        }
        dsh.stdout(&["import", "--new-id", "logs"]).await;
        assert_eq!(parents(&dsh).await, [(1, None), (2, None), (3, Some(2)), (4, Some(1))]);
    }
}

#[tokio::test]
async fn a_session_deleted_during_an_export_is_named_and_fails_nothing() {
    let dsh = dsh_with(true).await;
    // The first fills the pipe, and the second every buffer between the server and the command.
    let kept = header("first", 1, None) + &event(0, &noise(600_000)) + &long_log("second", 2, 24);
    import(&dsh, kept.clone() + &header("last", 4, None)).await;
    for format in ["jsonl", "zip"] {
        import(&dsh, header("gone", 3, None)).await;
        let mut export = dsh.command(&["export", "--all", "--format", format]).spawn().unwrap();
        let (mut stdout, mut backup) = (export.stdout.take().unwrap(), vec![0]);
        stdout.read_exact(&mut backup).await.unwrap();
        dsh.ok("session.delete", json!({"sessionId": "gone"})).await;
        stdout.read_to_end(&mut backup).await.unwrap();
        let output = Output::of(export).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
        assert!(output.stderr.contains(r#""gone" was deleted"#), "{}", output.stderr);

        let restored = dsh_with(false).await;
        import(&restored, backup).await;
        assert!(
            restored.stdout(&["export", "--all"]).await == kept.clone() + &header("last", 4, None)
        );
    }
}

#[tokio::test]
async fn a_damaged_session_is_named_and_every_other_is_saved() {
    let (mut dsh, needle) = (dsh_with(false).await, noise(50));
    let good = header("first", 1, None) + &event(0, "one") + &header("last", 9, None);
    // The damage lies after megabytes that can be read.
    import(&dsh, good.clone() + &long_log("hurt", 2, 2) + &event(2, &needle)).await;
    import(&dsh, header("headless", 3, None).replace('}', r#","cwd":"/nowhere"}"#)).await;
    let mut file = fs::read(dsh.path("data/sessions.v2.redb")).unwrap();
    for needle in [&needle[..], "/nowhere"] {
        let places: Vec<_> = memchr::memmem::find_iter(&file, needle).collect();
        assert!(!places.is_empty());
        places.into_iter().for_each(|place| file[place] ^= 1);
    }
    fs::write(dsh.path("data/sessions.v2.redb"), file).unwrap();

    for folder in ["local", "served"] {
        if folder == "served" {
            dsh.serve().await;
        }
        fs::create_dir(dsh.path(folder)).unwrap();
        for name in OUTPUTS {
            let path = dsh.path(&format!("{folder}/{name}"));
            let path = path.to_str().unwrap();
            let Output { code, stderr, .. } = dsh.run(&["export", "--all", "-o", path]).await;
            let names = |id| stderr.contains(&format!("{id:?} is damaged"));
            assert!(code == 1 && names("hurt") && names("headless"), "{path}: {stderr}");

            let restored = dsh_with(false).await;
            let Output { code, stderr, .. } = restored.run(&["import", path]).await;
            assert!(code == 0 && (name == "home/" || stderr.contains("hurt")), "{path}: {stderr}");
            assert_eq!(restored.stdout(&["export", "--all"]).await, good, "{path}");
        }
        let alone = dsh.run(&["export", "hurt", "-o", "hurt.jsonl"]).await;
        assert!(alone.code == 1 && alone.stderr.contains("damaged at seq 2"), "{}", alone.stderr);
        assert!(!dsh.path("hurt.jsonl").exists());
    }

    let download = async |query: &str| {
        dsh.get(&format!("/api/session.export?{query}")).send().await?.text().await
    };
    for format in ["jsonl", "zstd", "zip"] {
        assert!(download(&format!("all=true&format={format}")).await.is_err());
    }
    let partial = download("all=true&skipDamaged=true").await.unwrap();
    let (left_out, saved): (Vec<_>, Vec<_>) =
        partial.split_inclusive('\n').partition(|line| line.starts_with(r#"{"type":"left-out""#));
    assert_eq!((left_out.len(), saved.concat()), (2, good));
    let refusal = error_of(dsh.get("/api/session.export?sessionId=hurt")).await;
    assert!(refusal.starts_with(r#"500 session "hurt" is damaged"#), "{refusal}");
    // In HTTP/1.0 a body that breaks off looks like one that ends.
    let old = dsh.get("/api/session.export?all=true").version(reqwest::Version::HTTP_10);
    assert!(error_of(old).await.starts_with("400"));
}

#[tokio::test]
async fn settings_survive_a_backup_in_every_format() {
    let mut source = dsh_with(true).await;
    let first = json!({"system": "Be brief.", "temperature": 0.5, "tools": [{"name": "ls"}]});
    let ids = ["changed", "logged", "reset", "unused"];
    for id in ids {
        let mut payload = first.clone();
        payload["sessionId"] = id.into();
        source.ok("session.create", payload).await;
        if id != "unused" {
            take_turn(&source, id).await;
        }
    }
    source.ok("session.configure", json!({"sessionId": "changed", "system": "Be kind."})).await;
    let reset = json!({"sessionId": "reset", "system": null, "temperature": null, "tools": null});
    source.ok("session.configure", reset).await;
    let mut expected = Vec::new();
    for id in ids {
        expected.push(settings(&source, id).await);
    }
    assert!(!source.stdout(&["export", "logged"]).await.contains(r#""type":"settings""#));
    let bundle = source.stdout(&["export", "--all"]).await;

    for (folder, server) in [("served", true), ("local", false)] {
        if !server {
            source.stop("TERM").await;
        }
        fs::create_dir(source.path(folder)).unwrap();
        for name in OUTPUTS {
            let path = source.path(&format!("{folder}/{name}"));
            let path = path.to_str().unwrap();
            source.stdout(&["export", "--all", "-o", path]).await;
            let mut restored = dsh_with(server).await;
            restored.stdout(&["import", path]).await;
            assert_eq!(restored.stdout(&["export", "--all"]).await, bundle, "{path}");
            if !server {
                restored.serve().await;
            }
            for (id, expected) in ids.iter().zip(&expected) {
                assert_eq!(&settings(&restored, id).await, expected, "{id} in {path}");
            }
        }
    }
}

#[tokio::test]
async fn a_restore_takes_newer_settings_and_never_older_ones() {
    let (source, copy) = (dsh_with(true).await, dsh_with(true).await);
    let configure = async |system: &str| {
        source.ok("session.configure", json!({"sessionId": "s", "system": system})).await;
        source.stdout(&["export", "s"]).await
    };
    source.ok("session.create", json!({"sessionId": "s"})).await;
    let bare = source.stdout(&["export", "s"]).await;
    let (one, _) = (configure("One.").await, configure("Two.").await);
    assert!(import(&source, &one).await.stderr.contains("kept the stored session's settings"));
    assert_eq!(settings(&source, "s").await["system"], "Two.");
    take_turn(&source, "s").await;
    let two = source.stdout(&["export", "s"]).await;
    take_turn(&source, "s").await;
    let three = configure("Three.").await;

    for (backup, system) in
        [(&bare, None), (&one, Some("One.")), (&two, Some("Two.")), (&three, Some("Three."))]
    {
        import(&copy, backup).await;
        assert_eq!(&copy.stdout(&["export", "s"]).await, backup);
        for older in [&bare, &one] {
            if system.is_some() {
                import(&copy, older).await;
            }
            assert_eq!(settings(&copy, "s").await["system"].as_str(), system);
        }
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_export_leaves_no_file() {
    for server in [false, true] {
        let dsh = dsh_with(server).await;
        import(&dsh, long_log("s", 1, 24)).await;
        let scratch = dsh.path("scratch");
        fs::create_dir(&scratch).unwrap();
        for name in ["scratch/all.zip", "scratch/"] {
            // The file-size limit kills the command in mid-write, with no race to win.
            let mut command = tokio::process::Command::new("sh");
            command.args(["-c", r#"ulimit -c 0; ulimit -f 1; exec "$0" export --all -o "$1""#]);
            command.args([env!("CARGO_BIN_EXE_dsh"), name]).current_dir(dsh.path("")).env_clear();
            command.env("DSH_DATA_DIR", "data").env("DSH_TOKEN", TOKEN).env("TMPDIR", &scratch);
            assert!(!command.output().await.unwrap().status.success());
            assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0, "{name}, {server}");
        }
    }
}

/// The status and body of an import of `input`, compressed.
async fn upload(dsh: &Dsh, query: &str, input: &str) -> (u16, String) {
    let bomb = zstd::encode_all(input.as_bytes(), 1).unwrap();
    let response = dsh.post(&format!("/api/session.import?{query}")).body(bomb).send().await;
    let response = response.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn the_reply_to_an_import_is_small_whatever_the_input() {
    let dsh = dsh_with(true).await;
    let bad_headers = "{\"type\":\"session\"}\n".repeat(200_000);
    let bad_lines = header("lines", 1, None) + &"x\n".repeat(200_000);
    let long_cause = format!("{{\"type\":\"session\",\"version\":\"{}\"}}\n", "v".repeat(900_000));
    for (query, input, status, says) in [
        ("", &bad_headers, 422, "9900 more failures are not listed"),
        ("salvage=true", &bad_headers, 422, "the rest was not read"),
        ("salvage=true", &bad_lines, 200, "199000 more notes are not listed"),
        ("", &long_cause, 422, "vvv…"),
    ] {
        let (got, reply) = upload(&dsh, query, input).await;
        assert!(got == status && reply.len() < 200_000, "{says}: {got}, {} bytes", reply.len());
        assert!(reply.contains(says), "{says}: {reply}");
    }

    let repeats = header(&"i".repeat(1000), 1, None).repeat(8000);
    let (_, reply) = upload(&dsh, "", &repeats).await;
    assert!(reply.len() < 5 << 20, "{} bytes", reply.len());
    assert!(import(&dsh, repeats).await.stderr.contains("8000 unchanged"));
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn sixteen_imports_of_the_longest_line_fit_under_a_memory_cap() {
    const CAP: u64 = 1536 << 20;
    let dsh = dsh_with(true).await;
    rlimit::prlimit(dsh.pid().cast_signed(), rlimit::Resource::DATA, Some((CAP, CAP)), None)
        .unwrap();
    let line = "a".repeat(dsh::storage::limits::LINE_BYTES - 100);
    let compress = |text: &str, window_log| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(window_log).unwrap();
        std::io::Write::write_all(&mut encoder, text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let bombs = [compress(&line, 20), compress(&line, 27)];
    for bomb in bombs {
        let uploads = (0..16).map(|_| dsh.post("/api/session.import").body(bomb.clone()).send());
        for response in futures_util::future::join_all(uploads).await {
            assert_eq!(response.unwrap().status(), 422);
        }
    }
    // A line that is stored takes several times its size, so even two could not share the memory.
    let sound = compress(&event(0, &line), 20);
    let uploads = ["a", "b", "c"].map(|id| {
        let log = [compress(&header(id, 1, None), 20), sound.clone()].concat();
        dsh.post("/api/session.import").body(log).send()
    });
    for response in futures_util::future::join_all(uploads).await {
        assert_eq!(response.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_refused_log_has_a_code_that_says_which_option_would_let_it_in() {
    let dsh = Dsh::start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "s"})).await;
    let header = |id| dsh::storage::log::Header::new(id, 1).line().to_owned();
    for (log, code, advice) in [
        (format!("{}\nnot an event\n", header("new")), "damaged", "--salvage"),
        (header("s"), "differs", "--new-id"),
        ("not a log\n".to_owned(), "other", "not a session log"),
    ] {
        let output = dsh.run_with_input(&["import", "--json", "-"], log.as_bytes()).await;
        let outcome: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
        assert!(outcome["code"] == code && !output.stdout.contains("--"), "{outcome}");
        assert!(output.stderr.contains(advice), "{}", output.stderr);
    }
}
