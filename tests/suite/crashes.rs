use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_kill_costs_at_most_a_second_of_tokens_and_a_signal_none_and_waiting_prompts_then_run() {
    for signal in ["KILL", "TERM", "INT"] {
        let (mut dsh, mut viewer) = start(Messages, "timeouts.drain = 0").await;
        dsh.mock.script([Answer::saying(Messages, &"word ".repeat(3000)).paced(10)]);
        dsh.prompt("s", "Go on for long.").await;
        dsh.prompt("s", "And then this.").await;
        viewer.until_deltas(170).await;
        let code = dsh.stop(signal).await;
        while viewer.next().await.is_some() {}
        let before = dsh.events("s").await;
        dsh.stdout(&["rename", "s", "A command must not use the prompt up"]).await;

        let events = dsh.events("s").await;
        let (seen, kept) = (&viewer.chunks, Viewer::stored_chunks(&events));
        assert!(seen.starts_with(&kept) || kept.starts_with(seen));
        if signal == "KILL" {
            assert!(seen.last().unwrap().time - kept.last().unwrap().time <= 1000);
        } else {
            assert_eq!((code, seen, &viewer.events), (Some(0), &kept, &before));
        }
        assert_eq!(
            (
                of_type(&events, "assistant/attempt").len(),
                of_type(&events, "assistant/message").len()
            ),
            (1, 0)
        );
        let interrupted = json!({"turn": 1, "reason": {"kind": "interrupted"}});
        assert_eq!(of_type(&events, "turn/end") == [&interrupted], signal == "INT");

        if signal == "INT" {
            continue;
        }
        dsh.serve().await;
        eventually("the waiting prompt", async || {
            of_type(&dsh.events("s").await, "turn/end").len() == 2
        })
        .await;
        assert!(dsh.mock.last_body().to_string().contains("And then this."));
    }
}

#[tokio::test]
async fn commands_that_only_read_change_no_session_after_a_kill() {
    let (mut dsh, mut viewer) = start(Messages, "").await;
    dsh.mock.script([Answer::saying(Messages, &"word ".repeat(3000)).paced(10)]);
    dsh.prompt("s", "Go on for long.").await;
    viewer.until_deltas(170).await;
    let before = dsh.events("s").await;
    dsh.stop("KILL").await;

    for command in [&["list"][..], &["export", "s"], &["verify"], &["stats"]] {
        dsh.stdout(command).await;
        assert_eq!(dsh.events("s").await, before, "{command:?}");
    }

    // The saved tokens are still there for whoever takes the lease.
    dsh.serve().await;
    let events = dsh.events("s").await;
    assert_ne!(of_type(&events, "assistant/attempt")[0]["stream"], json!([]));
}

/// What clients were told, by session.
#[derive(Default)]
struct Promises {
    prompts: BTreeSet<String>,
    events: BTreeMap<u64, Value>,
}

/// Prompts, watches and compacts until the server dies.
async fn keep_busy(dsh: &Dsh, id: &str, promises: &mut Promises) {
    let call = async |method: &str, body: Value| {
        dsh.post(&format!("/api/{method}"))
            .json(&body)
            .send()
            .await
            .is_ok_and(|response| response.status() == 200)
    };
    let Ok(mut viewer) = Viewer::connect(&dsh.url, "mux").await else { return };
    viewer.subscribe(json!({"sessionId": id})).await;
    let watching = async { while viewer.next().await.is_some() {} };
    let prompting = async {
        loop {
            let (rpc_id, mode) = (
                uuid::Uuid::new_v4().to_string(),
                if fastrand::bool() { "queue" } else { "steer" },
            );
            if !call("session.prompt", json!({"rpcId": rpc_id, "payload": {"sessionId": id, "content": text("Go."), "mode": mode}})).await {
                break;
            }
            promises.prompts.insert(rpc_id);
            if fastrand::u8(..60) == 0 {
                call("store.compact", json!({"payload": {}})).await;
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..150))).await;
        }
    };
    tokio::join!(watching, prompting);
    promises
        .events
        .extend(viewer.events.into_iter().map(|event| (event["seq"].as_u64().unwrap(), event)));
}

/// `DSH_KILLS` sets how many times.
#[tokio::test(flavor = "multi_thread")]
async fn a_busy_server_killed_at_random_keeps_every_promise() {
    const KILLS_PER_SESSION: u64 = 10;
    let (mut dsh, mut rng) = (Dsh::new(Chat, "").await, fastrand::Rng::with_seed(9));
    dsh.mock.improvise(|protocol, _| {
        Answer::saying(protocol, &"word ".repeat(fastrand::usize(1..30))).paced(1)
    });
    let mut sessions = BTreeMap::<String, Promises>::new();
    for kill in 0..number_from_env("DSH_KILLS", 5) {
        dsh.serve().await;
        let ids: Vec<_> = (0..4).map(|n| format!("s{}-{n}", kill / KILLS_PER_SESSION)).collect();
        for id in ids.iter().filter(|_| kill % KILLS_PER_SESSION == 0) {
            dsh.ok("session.create", json!({"sessionId": id})).await;
            sessions.insert(id.clone(), Promises::default());
        }
        let clients = sessions
            .iter_mut()
            .filter(|(id, _)| ids.contains(id))
            .map(|(id, promises)| keep_busy(&dsh, id, promises));
        let killing = async {
            tokio::time::sleep(Duration::from_millis(rng.u64(..1500))).await;
            Dsh::signal(dsh.pid(), "KILL").await;
        };
        tokio::join!(futures_util::future::join_all(clients), killing);
        dsh.stop("KILL").await;
        dsh.stdout(&["verify"]).await;
    }

    dsh.serve().await;
    for (id, promises) in &sessions {
        let ask = async |method| dsh.ok(method, json!({"sessionId": id})).await;
        let is_drained = async || {
            ask("session.pending").await["prompts"] == json!([])
                && ask("session.get").await["running"] == false
        };
        eventually("the queue to drain", is_drained).await;
        let events = dsh.events(id).await;
        assert!(promises.events.iter().all(|(seq, event)| events[*seq as usize] == *event));
        let asked: Vec<_> = of_type(&events, "user/message")
            .iter()
            .map(|message| message["source"]["rpcId"].as_str().unwrap().to_owned())
            .collect();
        let distinct = BTreeSet::from_iter(asked.clone());
        assert!(distinct.len() == asked.len() && distinct.is_superset(&promises.prompts));
        assert_eq!(of_type(&events, "turn/start").len(), of_type(&events, "turn/end").len());
    }
    let count = |of: fn(&Promises) -> usize| sessions.values().map(of).sum::<usize>();
    println!(
        "kept {} accepted prompts and {} published events",
        count(|p| p.prompts.len()),
        count(|p| p.events.len())
    );
    assert!(count(|promises| promises.events.len()) > 0);
}

#[tokio::test]
async fn a_second_server_is_refused_clearly() {
    let dsh = Dsh::start(Chat, "").await;
    let second = dsh.run(&["serve", "--port", "0"]).await;
    assert!(second.code == 1 && second.stderr.contains("already running"), "{}", second.stderr);
    assert_eq!(dsh.stdout(&["list"]).await, "");
}

#[tokio::test]
async fn compacting_under_load_loses_no_request() {
    let (dsh, mut viewer) = start(Chat, "").await;
    let talking = async {
        for _ in 0..40 {
            dsh.prompt("s", "Again.").await;
            dsh.ok("session.history", json!({"sessionId": "s"})).await;
            assert_eq!(viewer.turn_end().await["kind"], "completed");
        }
    };
    let compacting = async {
        loop {
            dsh.stdout(&["compact"]).await;
        }
    };
    tokio::select! { () = talking => {}, () = compacting => {} }
    assert_eq!(dsh.events("s").await, viewer.events);
}
