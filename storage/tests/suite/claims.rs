//! Several processes on one database, each as a store of its own.

use std::time::Duration;

use dsh_storage::codec::Effort;
use dsh_storage::store::{Claimed, Member, NodeId};
use dsh_storage::view::{Append, Claim};
use dsh_storage::{Store, StoreError};

use crate::database::{new_schema, sql};
use crate::support::{Scratch, image_turn, noise, words};

fn database() -> String {
    new_schema().expect("set DSH_TEST_DATABASE, as .ci/run does")
}

fn join(store: &Store) -> NodeId {
    let member = Member { id: 0, url: String::new(), secret: String::new(), is_temporary: false };
    store.roster().unwrap().join(&member, Duration::from_secs(600)).unwrap()
}

fn claim(store: &Store, node: NodeId) -> Option<Claim> {
    match pollster::block_on(store.claim("s", node)).unwrap() {
        Claimed::Ours(claim) => Some(claim),
        Claimed::Theirs(_) => None,
    }
}

/// Whether an append, a save of tokens and a delete each get past the fence.
fn may_write(store: &Store, claim: Option<Claim>) -> [bool; 3] {
    let mut journal = store.session("s").unwrap().journal().unwrap();
    journal.title("Mine", None);
    let appended = store.append(Append { claim, ..journal.take() }).wait();
    let saved = store.save_in_flight("s", claim, 0, &words("a")).wait();
    [appended, saved, store.delete_if("s", claim, |_| true).wait()].map(|outcome| outcome.is_ok())
}

#[test]
#[ignore = "needs Postgres"]
fn a_node_whose_lease_has_run_out_can_write_nothing() {
    let url = database();
    let [first, second] = [(); 2].map(|()| Scratch::at(Some(url.clone())));
    first.write("s", |journal| journal.title("Old", None));
    let (paused, successor) = (join(&first), join(&second));
    let stale = claim(&first, paused);
    assert!(stale.is_some() && claim(&second, successor).is_none());
    assert_eq!(may_write(&second, None), [false; 3]);

    sql(&url, &format!("UPDATE dsh_nodes SET expires = now() WHERE id = {paused}"));
    assert_eq!(may_write(&first, stale), [false; 3]);
    assert_eq!(first.roster().unwrap().renew(paused, Duration::from_secs(600)), Ok(false));
    let fresh = claim(&second, successor);
    first.give_up("s", stale.unwrap()).wait().unwrap();
    assert_eq!(may_write(&first, stale), [false; 3]);
    assert_eq!(may_write(&second, fresh), [true; 3]);
}

#[test]
#[ignore = "needs Postgres"]
fn processes_that_start_together_make_one_schema_and_refuse_a_newer_one() {
    let url = database();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| Store::connect_briefly(&url).unwrap());
        }
    });
    sql(&url, "INSERT INTO dsh_schema VALUES (99)");
    assert!(matches!(Store::connect(&url), Err(StoreError::NewerFormat(99))));
}

#[test]
#[ignore = "needs Postgres"]
fn writing_forking_deleting_and_compacting_in_three_processes_at_once_lose_nothing() {
    let url = database();
    let work = |process: u64| {
        let (scratch, mut kept) = (Scratch::at(Some(url.clone())), Vec::new());
        for round in 0..12 {
            let (id, fork) = (format!("{process}-{round}"), format!("{process}-{round}-fork"));
            scratch.write(&id, |journal| {
                image_turn(journal, "Shared.", noise(round % 2, 2000).as_bytes())
            });
            scratch.seal(&id).unwrap();
            scratch.fork(&id, None, &fork).unwrap();
            kept.push((scratch.export(&fork), fork));
            scratch.delete(&id).wait().unwrap();
            if round % 3 == process {
                scratch.compact(Effort::Quick).unwrap();
            }
        }
        kept
    };
    let kept = std::thread::scope(|scope| {
        [0, 1, 2].map(|process| scope.spawn(move || work(process))).map(|it| it.join().unwrap())
    });
    let scratch = Scratch::at(Some(url.clone()));
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
    for (log, id) in kept.concat() {
        assert_eq!(scratch.export(&id), log);
        scratch.delete(&id).wait().unwrap();
    }
    scratch.compact(Effort::Quick).unwrap();
    assert_eq!(scratch.rows_of_content().unwrap(), "0");
}

#[test]
#[ignore = "needs Postgres"]
fn the_planner_keeps_no_sample_of_anyones_text() {
    let url = database();
    let scratch = Scratch::at(Some(url.clone()));
    for id in ["one", "two"] {
        scratch.write(id, |journal| journal.title("Private", None));
    }
    sql(&url, "ANALYZE dsh_sessions, dsh_segments");
    let sampled = "SELECT attname FROM pg_stats WHERE schemaname = current_schema() AND tablename = 'dsh_sessions'";
    assert_eq!(sql(&url, sampled), "updated_at");
}
