//! Reconnects, cancels, deletes and provider faults for `DSH_SOAK_SECONDS`, watching for leaks.
#![cfg(target_os = "linux")]

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

const CLIENTS: usize = 12;
const SAMPLES: u32 = 10;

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

/// Returns how many turns it saw end.
async fn client(dsh: &Dsh, until: Instant) -> u64 {
    let mut turns = 0;
    while Instant::now() < until {
        let session = dsh.ok("session.create", json!({})).await;
        let id = session["sessionId"].as_str().unwrap();
        for _ in 0..fastrand::usize(1..10) {
            // Each is dropped without a goodbye.
            let mut viewer = dsh.follow(id).await;
            dsh.prompt(id, "Go.").await;
            let _passer_by = dsh.follow_with(json!({"sessionId": id, "packed": true})).await;
            if fastrand::u8(..4) == 0 {
                dsh.ok("session.cancel", session.clone()).await;
            }
            viewer.turn_end().await;
            turns += 1;
        }
        dsh.prompt(id, "Deleted in mid-turn.").await;
        dsh.ok("session.delete", session).await;
    }
    turns
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes as long as DSH_SOAK_SECONDS says"]
async fn memory_stays_flat_and_no_task_or_descriptor_leaks() {
    let length = Duration::from_secs(number_from_env("DSH_SOAK_SECONDS", 20));
    let dsh = Dsh::start(Chat, "timeouts.provider_idle = 0.5").await;
    dsh.mock.improvise(|protocol, _| any_reply(protocol));
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", dsh.pid())).unwrap().count();
    let (idle_tasks, idle_descriptors, until) =
        (dsh.metric("dsh_tasks").await, descriptors(), Instant::now() + length);
    let sampling = async {
        let mut samples = Vec::new();
        for _ in 0..SAMPLES {
            tokio::time::sleep(length / SAMPLES).await;
            samples.push(dsh.memory("VmRSS") >> 10);
        }
        samples
    };
    let (turns, mebibytes) = tokio::join!(
        futures_util::future::join_all((0..CLIENTS).map(|_| client(&dsh, until))),
        sampling
    );
    eventually("sockets to close", async || dsh.metric("dsh_sockets").await == 0.0).await;
    let (tasks, open) = (dsh.metric("dsh_tasks").await, descriptors());
    println!(
        "{} turns; MiB {mebibytes:?}; tasks {idle_tasks} to {tasks}; descriptors {idle_descriptors} to {open}",
        turns.iter().sum::<u64>()
    );

    // What remains is the pools of idle connections, ours to the server and its own to the mock.
    assert!(tasks <= idle_tasks + 3.0 * CLIENTS as f64 && open <= idle_descriptors + 3 * CLIENTS);
    let (early, late) = mebibytes.split_at(mebibytes.len() / 2);
    assert!(*late.iter().min().unwrap() <= early.iter().max().unwrap() + 8);
    dsh.stdout(&["verify"]).await;
}
