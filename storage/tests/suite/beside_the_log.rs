//! What the store keeps of a session that is not in its log.

use dsh_storage::StoreError;
use dsh_storage::codec::Effort;
use dsh_storage::interchange::{Exporter, Format, ImportOptions, Selection};
use dsh_storage::store::Filter;
use dsh_storage::store::GrantKey;
use dsh_storage::view::{Append, Charge, Journal, Label, Labels, Used};

use crate::support::{Scratch, lines_of, sample_log, turn};

fn labels(user: &str, plan: &str) -> Option<Labels> {
    Some(Labels { user: Some(user.into()), metadata: [("plan".into(), plan.into())].into() })
}

#[test]
fn labels_are_indexed_inherited_replaced_and_removed() {
    let scratch = Scratch::new();
    for (id, user) in [("a", "u1"), ("b", "u12")] {
        scratch.write(id, |journal| {
            turn(journal, "Go.", "Gone.");
            journal.unsaved().labels = labels(user, "free");
        });
    }
    scratch.fork("a", None, "fork").unwrap();
    scratch.write("a", |journal| journal.unsaved().labels = labels("u1", "paid"));
    let scratch = scratch.reopened_after(drop);
    let on_plan = |value| scratch.labelled(Label::Metadata { name: "plan", value }).unwrap();
    assert_eq!(scratch.labelled(Label::User("u1")).unwrap(), ["a", "fork"]);
    assert_eq!(
        (on_plan("free"), on_plan("paid")),
        (vec!["b".into(), "fork".into()], vec!["a".into()])
    );

    scratch.delete("a").wait().unwrap();
    assert_eq!(scratch.labelled(Label::User("u1")).unwrap(), ["fork"]);
    assert_eq!(on_plan("paid"), [""; 0]);
}

#[test]
fn an_import_arrives_now_and_a_longer_log_keeps_the_sessions_labels() {
    let (log, before) = (sample_log(), dsh_storage::now_ms());
    let scratch = Scratch::holding(&lines_of(&log.lines().take(4).collect::<Vec<_>>()));
    scratch.write("s", |journal| journal.unsaved().labels = labels("u", "free"));
    scratch.import(&log);
    let session = scratch.session("s").unwrap();
    assert!(session.info().created_at == 1 && session.info().arrived_at >= before);
    assert_eq!(Some(session.info().labels.clone()), labels("u", "free"));
}

#[test]
fn a_holder_can_write_nothing_once_the_next_has_written_or_the_session_has_been_made_again() {
    let scratch = Scratch::new();
    scratch.write("s", |_| {});
    // These appends add no event, so their seqs cannot be what stops them.
    let write = |scratch: &Scratch, journal: &mut Journal| scratch.append(journal.take()).wait();
    let mut first = scratch.take_lease("s").unwrap().journal;
    let mut second = scratch.take_lease("s").unwrap().journal;
    write(&scratch, &mut second).unwrap();
    assert!(matches!(write(&scratch, &mut first), Err(StoreError::Conflict(_))));
    write(&scratch, &mut second).unwrap();

    scratch.delete("s").wait().unwrap();
    let scratch = scratch.reopened_after(drop);
    scratch.write("s", |_| {});
    assert!(matches!(write(&scratch, &mut second), Err(StoreError::Conflict(_))));
}

fn charge(day: u64, attempts: u64) -> Charge {
    let used = Used { attempts, output_tokens: 7 * attempts, ..Used::default() };
    Charge { day, provider: "p".into(), model: "m".into(), used }
}

fn spend(scratch: &Scratch, day: u64) {
    scratch.write("s", |journal| journal.unsaved().labels = labels("u", "free"));
    scratch.write("s", |journal| journal.unsaved().charges.push(charge(day, 1)));
}

#[test]
fn charges_add_up_are_refused_with_their_append_and_outlive_their_session() {
    let scratch = Scratch::new();
    [5, 5, 6, 300].into_iter().for_each(|day| spend(&scratch, day));
    let too_late = Append { charges: vec![charge(5, 1)], ..Append::new("s", 9) };
    assert!(scratch.append(too_late).wait().is_err());
    scratch.delete("s").wait().unwrap();
    scratch.compact(Effort::Quick).unwrap();
    let rows = scratch.ledger(Some("u"), 5..=6).unwrap();
    assert!(rows.into_iter().map(|row| row.charge).eq([charge(5, 2), charge(6, 1)]));
}

#[test]
fn the_ledger_counts_once_through_any_order_of_backups_restores_and_erasure() {
    let backup = |scratch: &Scratch, format| {
        let (mut bytes, all) = (Vec::new(), Selection { all: true, ..Selection::default() });
        let mut exporter = Exporter::new(format, &mut bytes).unwrap();
        all.read(scratch).unwrap().for_each(|item| exporter.add(item.unwrap()).unwrap());
        exporter.finish().unwrap();
        bytes
    };
    let attempts = |scratch: &Scratch, user| -> u64 {
        scratch.ledger(user, 0..=9).unwrap().iter().map(|row| row.charge.used.attempts).sum()
    };
    for (format, salvage) in [(Format::Jsonl, false), (Format::Zstd, true), (Format::Zip, false)] {
        let (first, second) = (Scratch::new(), Scratch::new());
        let restore = |scratch: &Scratch, bytes: &[u8]| {
            let outcomes =
                scratch.import_with(ImportOptions { salvage, ..Default::default() }, bytes);
            assert!(outcomes.iter().all(|outcome| outcome.error.is_none()), "{outcomes:?}");
        };
        spend(&first, 5);
        let early = backup(&first, format);
        restore(&second, &early);
        [&first, &second].into_iter().for_each(|scratch| spend(scratch, 5));
        [&backup(&first, format), &early].into_iter().for_each(|bytes| restore(&second, bytes));
        assert_eq!(attempts(&second, Some("u")), 3);

        second.delete("s").wait().unwrap();
        second.anonymise_usage("u").wait().unwrap();
        restore(&first, &backup(&second, format));
        restore(&second, &early);
        for scratch in [&first, &second] {
            assert_eq!((attempts(scratch, None), attempts(scratch, Some("u"))), (3, 0));
        }
    }
}

#[test]
fn a_fingerprint_finds_its_sessions_until_they_are_deleted() {
    let scratch = Scratch::new();
    for (id, seq) in [("a", 2), ("b", 5)] {
        scratch.write(id, |journal| {
            turn(journal, "Go.", "Gone.");
            journal.unsaved().fingerprints = vec![(u128::MAX, seq), (seq.into(), seq)];
        });
    }
    assert_eq!(scratch.fingerprinted(u128::MAX).unwrap(), [("a".into(), 2), ("b".into(), 5)]);
    scratch.delete("a").wait().unwrap();
    assert_eq!(scratch.fingerprinted(u128::MAX).unwrap(), [("b".into(), 5)]);
    assert_eq!(scratch.fingerprinted(2).unwrap(), []);
}

#[test]
fn a_listing_by_labels_is_the_whole_listing_filtered_however_common_they_are() {
    let scratch = Scratch::new();
    for n in 0..40 {
        let (user, plan) =
            (if n % 8 == 0 { "rare" } else { "common" }, ["free", "paid"][n % 3 % 2]);
        scratch.write(&format!("s{n}"), |journal| journal.unsaved().labels = labels(user, plan));
    }
    for wanted in [labels("rare", "free"), labels("common", "free"), labels("rare", "none")] {
        let (wanted, mut found, mut cursor) = (wanted.unwrap(), Vec::new(), None);
        loop {
            let Labels { user, metadata } = wanted.clone();
            let filter = Filter { user, metadata: Some(metadata), ..Filter::default() };
            let page = scratch.list_wanted(&filter.into(), cursor.as_deref(), 2, |_| true).unwrap();
            found.extend(page.sessions);
            let Some(next) = page.next_cursor else { break };
            cursor = Some(next);
        }
        assert_eq!(found, scratch.list_where(None, 99, |it| it.labels == wanted).unwrap().sessions);
    }
}

#[test]
fn labels_follow_the_log_in_an_export_and_are_given_to_a_session_that_has_none() {
    let log = sample_log();
    let scratch = Scratch::holding(&log);
    scratch.write("s", |journal| journal.unsaved().labels = labels("u", "free"));
    let export = scratch.export("s");
    let line = r#"{"type":"labels","user":"u","metadata":{"plan":"free"}}"#;
    assert_eq!(export, format!("{log}{line}\n"));
    for restored in [Scratch::new(), Scratch::holding(&log)] {
        restored.import(&export);
        assert_eq!(restored.labelled(Label::User("u")).unwrap(), ["s"]);
    }
}

#[test]
fn a_grant_goes_with_its_user_or_its_time() {
    let (scratch, now) = (Scratch::new(), dsh_storage::now_ms());
    let keys =
        [("a", now + 60_000), ("ab", now + 60_000), ("ab", now)].map(|(user, expires_at)| {
            GrantKey { user: user.into(), expires_at, digest: dsh_storage::ContentId::of(b"token") }
        });
    keys.iter().for_each(|key| scratch.add_grant(key.clone(), "grant".into()).wait().unwrap());
    scratch.remove_grants("a").wait().unwrap();
    scratch.remove_expired_grants().wait().unwrap();
    assert_eq!(keys.map(|key| scratch.grant(&key).unwrap()), [None, Some("grant".into()), None]);
}
