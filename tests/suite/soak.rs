//! Rounds of reconnects, cancels, deletes and provider faults, watching for leaks.
//!
//! Memory under load follows the machine's timing. So each round does the same amount of work, and the
//! server is measured between rounds, once it has gone quiet and given back what it freed.
#![cfg(target_os = "linux")]

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const CLIENTS: usize = 12;
const SESSIONS_A_CLIENT: usize = 4;
const TURNS_A_SESSION: usize = 5;
/// Caches and pools fill during these.
const WARM_UP_ROUNDS: usize = 2;
const FEWEST_MEASURED_ROUNDS: usize = 6;
/// The same however many rounds there are, so a longer run finds a smaller leak.
const ALLOWED_GROWTH_KIB: u64 = 1024;
/// Each of the server's threads gives memory back every two seconds.
const SETTLED_AFTER: Duration = Duration::from_millis(2500);

fn any_reply(protocol: Protocol) -> Reply {
    let words = "word ".repeat(fastrand::usize(1..200));
    let begun = Answer::new(protocol).text(["So"]).unfinished().header("retry-after-ms", "5");
    match fastrand::u8(..12) {
        0 => Reply::raw(500, "").header("retry-after-ms", "5"),
        1 => begun,
        2 => begun.then(Step::Reset),
        3 => begun.then(Step::Hang),
        4 => begun.then(Step::Send(b"data: \xff\n\n"[..].into())),
        5 => Answer::calling(protocol, &[("c", "missing", "{}")]),
        _ => Answer::saying(protocol, &words).paced(1),
    }
}

async fn client(dsh: &Dsh) {
    for _ in 0..SESSIONS_A_CLIENT {
        let session = dsh.ok("session.create", json!({})).await;
        let id = session["sessionId"].as_str().unwrap();
        for _ in 0..TURNS_A_SESSION {
            // Each is dropped without a goodbye.
            let mut viewer = dsh.follow(id).await;
            dsh.prompt(id, "Go.").await;
            let _passer_by = dsh.follow_with(json!({"sessionId": id, "packed": true})).await;
            if fastrand::u8(..4) == 0 {
                dsh.ok("session.cancel", session.clone()).await;
            }
            viewer.turn_end().await;
        }
        dsh.prompt(id, "Deleted in mid-turn.").await;
        dsh.ok("session.delete", session).await;
    }
}

/// The server's own memory in KiB, once that has stopped falling. Pages of the binary are left out,
/// since the system loads and drops them as it likes.
async fn settled_memory(dsh: &Dsh) -> u64 {
    let (mut lowest, mut fell_at) = (u64::MAX, Instant::now());
    while fell_at.elapsed() < SETTLED_AFTER {
        let now = dsh.memory("RssAnon") + dsh.memory("VmSwap");
        if now < lowest {
            (lowest, fell_at) = (now, Instant::now());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    lowest
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes over a minute, or as long as DSH_SOAK_SECONDS says"]
async fn memory_stays_flat_and_no_task_or_descriptor_leaks() {
    let until = Instant::now() + Duration::from_secs(number_from_env("DSH_SOAK_SECONDS", 0));
    let dsh = Dsh::start(Chat, "timeouts.provider_idle = 0.5").await;
    dsh.mock.improvise(|protocol, _| any_reply(protocol));
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", dsh.pid())).unwrap().count();
    let (idle_tasks, idle_descriptors) = (dsh.metric("dsh_tasks").await, descriptors());
    // What remains is the pools of idle connections: ours to the server, and one to the mock for
    // each of its threads.
    let pooled = (2 + token_threads()) * CLIENTS;

    let mut kibibytes = Vec::new();
    while kibibytes.len() < WARM_UP_ROUNDS + FEWEST_MEASURED_ROUNDS || Instant::now() < until {
        join_all((0..CLIENTS).map(|_| client(&dsh))).await;
        eventually("sockets to close", async || dsh.metric("dsh_sockets").await == 0.0).await;
        let memory = settled_memory(&dsh).await;
        kibibytes.push(memory);
        let (tasks, open) = (dsh.metric("dsh_tasks").await as usize, descriptors());
        println!("round {}: {memory} KiB, {tasks} tasks, {open} descriptors", kibibytes.len());
        assert!(tasks <= idle_tasks as usize + pooled, "{idle_tasks} tasks became {tasks}");
        assert!(open <= idle_descriptors + pooled, "{idle_descriptors} descriptors became {open}");
    }

    // A leak raises every later figure, and bad luck only some.
    let measured = &kibibytes[WARM_UP_ROUNDS..];
    let early = measured[..2].iter().max().unwrap();
    let late = measured[measured.len() - 2..].iter().min().unwrap();
    assert!(*late <= early + ALLOWED_GROWTH_KIB, "KiB after each round: {kibibytes:?}");
    dsh.stdout(&["verify"]).await;
}
