//! Three nodes, with clients and viewers on all of them, under faults chosen by a seed.
//! `DSH_FAULTS` is how many, and `DSH_SEED` chooses them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::database::sql;
use crate::mcp::scripted;
use crate::support::cluster::{Node, Passage, Postgres, cluster};
use crate::support::*;

const LEASE: Duration = Duration::from_secs(2);
const SESSIONS: usize = 6;

/// Has Postgres itself note any save of tokens, or of a turn's state, by a node that lacks the claim.
const AUDIT: &str = "CREATE TABLE strays (id bytea);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE written bytea; BEGIN
        IF TG_TABLE_NAME = 'dsh_active' THEN written = NEW.id;
        ELSE written = (SELECT session FROM dsh_strands WHERE id = NEW.strand); END IF;
        INSERT INTO strays SELECT written WHERE NOT EXISTS (SELECT FROM dsh_claims c JOIN dsh_nodes n ON n.id = node
            WHERE c.id = written AND url = convert_to('http://' || current_setting('application_name'), 'UTF8'));
        RETURN NEW;
    END $$;
    CREATE TRIGGER audit BEFORE INSERT ON dsh_scratch FOR EACH ROW EXECUTE FUNCTION audit();
    CREATE TRIGGER audit BEFORE INSERT ON dsh_active FOR EACH ROW EXECUTE FUNCTION audit()";

/// Each node's, as it is now.
type Urls = Arc<Mutex<Vec<String>>>;

/// A prompt gets a call to a tool that takes a while, and its result an answer that takes longer.
fn improvise(mock: &Mock) {
    let calls = AtomicU64::new(0);
    mock.improvise(move |protocol, body| {
        if body["messages"].as_array().unwrap().last().unwrap()["role"] == "tool" {
            return Answer::saying(protocol, &"word ".repeat(40)).paced(25);
        }
        let arguments = json!({"call": calls.fetch_add(1, Ordering::Relaxed)}).to_string();
        Answer::calling(protocol, &[("", "mcp__sh__run", &arguments)])
    });
}

/// Sends one prompt after another, each to any node and again until it has ended. Gives their ids.
async fn client(session: String, urls: Urls, seed: u64, stop: CancellationToken) -> Vec<String> {
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(2 * LEASE)
        .build()
        .unwrap();
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(seed), Vec::new());
    while !stop.is_cancelled() {
        let id = format!("prompt-{}", accepted.len());
        // One that is not waited for has the next queue behind it.
        let payload =
            json!({"sessionId": session, "content": text(&id), "wait": random.u8(..3) > 0});
        loop {
            let url = format!("{}/api/session.prompt", urls.lock()[random.usize(..3)]);
            let request =
                http.post(url).bearer_auth(TOKEN).json(&json!({"rpcId": id, "payload": payload}));
            match request.send().await {
                Ok(response) if response.status() == 200 => break,
                Ok(response) => assert_eq!(response.status(), 503, "{:?}", response.text().await),
                Err(_) => {}
            }
            sleep(Duration::from_millis(100)).await;
        }
        accepted.push(id);
    }
    accepted
}

/// Keeps to one node. The viewer itself checks each frame for a gap or a repeat.
async fn watch(session: String, node: usize, urls: Urls, seen: Arc<Mutex<Vec<Value>>>) {
    loop {
        let url = urls.lock()[node].clone();
        let Ok(mut viewer) = Viewer::connect(&url, "mux").await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        viewer.events.extend(seen.lock().last().cloned());
        let after = seen.lock().len() as i64 - 1;
        viewer
            .subscribe(json!({"sessionId": session, "afterSeq": after, "packed": node == 1}))
            .await;
        while let Some(mut frame) = viewer.next().await {
            assert_ne!(frame["type"], "stream/error", "{frame}");
            seen.lock().extend(frame.get_mut("event").map(Value::take));
        }
    }
}

async fn inflict(fault: &str, postgres: &Postgres, node: &mut Node, lasts: Duration) {
    match fault {
        "kill" | "drain" => {
            Dsh::signal(node.pid(), if fault == "kill" { "KILL" } else { "TERM" }).await;
            node.dsh.exited().await;
            node.serve().await;
        }
        "pause" => {
            Dsh::signal(node.pid(), "STOP").await;
            sleep(LEASE + lasts / 2).await;
            Dsh::signal(node.pid(), "CONT").await;
        }
        "restart Postgres" => {
            postgres.run("stop").await;
            sleep(lasts).await;
            postgres.run("start").await;
        }
        _ => {
            let link =
                if fault == "cut from Postgres" { &node.to_database } else { &node.from_peers };
            link.passage.send_replace(Passage::Silent);
            sleep(LEASE / 2 + lasts).await;
            link.passage.send_replace(Passage::Open);
        }
    }
    eventually("recovery", async || {
        node.get("/healthz").send().await.is_ok_and(|it| it.status() == 200)
    })
    .await;
}

/// Each prompt is in exactly one turn, and each turn has ended. Counts the turns by how they did.
fn check_turns(events: &[Value], accepted: &[String], endings: &mut BTreeMap<String, usize>) {
    let edges = events.iter().filter_map(|event| match event["type"].as_str().unwrap() {
        "user/message" => event["data"]["source"]["rpcId"].as_str(),
        edge @ ("turn/start" | "turn/end") => Some(edge),
        _ => None,
    });
    let expected = accepted.iter().flat_map(|id| ["turn/start", id, "turn/end"]);
    assert_eq!(Vec::from_iter(edges), Vec::from_iter(expected));
    for ending in of_type(events, "turn/end") {
        *endings.entry(ending["reason"]["kind"].as_str().unwrap().to_owned()).or_default() += 1;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn every_prompt_ends_once_no_tool_runs_twice_and_every_viewer_sees_the_same_log() {
    let (count, seed) = (number_from_env("DSH_FAULTS", 6), number_from_env("DSH_SEED", 1));
    let runs = tempfile::NamedTempFile::new().unwrap();
    let tool =
        scripted(&format!("ON_CALL = 'echo \"$line\" >>{}; sleep 0.2'", runs.path().display()));
    let (postgres, mut nodes) =
        cluster(&format!("[cluster]\nlease = {}\n{tool}", LEASE.as_secs())).await;
    improvise(&nodes[0].mock);
    sql(&postgres.url, AUDIT);
    let urls = Urls::new(Mutex::new(nodes.iter().map(|node| node.url.clone()).collect()));
    let (stop, mut sessions) = (CancellationToken::new(), Vec::new());
    for number in 0..SESSIONS {
        let id = format!("s{number}");
        nodes[number % 3].ok("session.create", json!({"sessionId": id})).await;
        let viewers = [0, 1, 2].map(|node| {
            let seen = Arc::<Mutex<Vec<Value>>>::default();
            (tokio::spawn(watch(id.clone(), node, urls.clone(), seen.clone())), seen)
        });
        let client =
            tokio::spawn(client(id.clone(), urls.clone(), seed + number as u64, stop.clone()));
        sessions.push((id, client, viewers));
    }

    let mut random = fastrand::Rng::with_seed(seed);
    let mut faults =
        ["kill", "pause", "cut from Postgres", "cut from its peers", "restart Postgres", "drain"];
    for number in 0..count as usize {
        if number % faults.len() == 0 {
            random.shuffle(&mut faults);
        }
        sleep(Duration::from_millis(random.u64(200..1500))).await;
        let (fault, node, lasts) =
            (faults[number % faults.len()], random.usize(..3), random.u64(..3000));
        println!("fault {number}: {fault}, node {node}, {lasts} ms");
        inflict(fault, &postgres, &mut nodes[node], Duration::from_millis(lasts)).await;
        urls.lock()[node].clone_from(&nodes[node].url);
    }

    stop.cancel();
    let mut endings = BTreeMap::new();
    for (id, client, viewers) in sessions {
        let accepted = tokio::time::timeout(PATIENCE, client).await.unwrap().unwrap();
        let is_idle =
            async || nodes[0].ok("session.get", json!({"sessionId": id})).await["running"] == false;
        eventually("the last turn's end", is_idle).await;
        let events = nodes[0].events(&id).await;
        check_turns(&events, &accepted, &mut endings);
        for (watching, seen) in viewers {
            eventually("the last event", async || {
                watching.is_finished() || seen.lock().len() >= events.len()
            })
            .await;
            assert!(
                !watching.is_finished() && *seen.lock() == events,
                "a viewer of {id} saw another log"
            );
            watching.abort();
        }
    }
    let runs = std::fs::read_to_string(runs.path()).unwrap();
    let call = |line| {
        serde_json::from_str::<Value>(line).unwrap()["params"]["arguments"]["call"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(HashSet::<u64>::from_iter(runs.lines().map(call)).len(), runs.lines().count());
    assert_eq!(sql(&postgres.url, "SELECT count(*) FROM strays"), "0", "writes got past the fence");
    assert_eq!(sql(&postgres.url, "SELECT count(*) FROM dsh_scratch"), "0");
    assert_eq!(nodes[0].ok("store.verify", json!({})).await["faults"], json!([]));
    println!("{count} faults: {endings:?}, and {} runs of a tool", runs.lines().count());
    assert!(endings["completed"] > SESSIONS && !endings.contains_key("error"));
}
