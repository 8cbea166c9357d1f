//! Random operations, against a model that is only a map from id to lines.

use std::collections::BTreeMap;

use dsh_storage::codec::{Effort, Streams};
use dsh_storage::model::{TimedChunk, assemble, pack};
use dsh_storage::view::{Append, Labels, TurnEnd};
use dsh_storage::{ContentId, StoreError};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::generate::{seeded, timed_chunks};
use crate::support::{Scratch, answer, begin_turn, image_turn, lines_of, noise};

#[derive(Clone, Debug)]
enum Operation {
    Answer(Vec<TimedChunk>),
    /// One of a few system prompts and images, which sessions come to share.
    Attach(u64),
    Seal,
    Fork(Index, String),
    /// Deletes the session, then imports a part of it and the whole.
    Reimport(Index),
    Delete,
    /// Packs what is worth it, and leaves dead members where they are.
    Reclaim,
    Compact(Effort),
    Reopen,
}

fn operation() -> impl Strategy<Value = (String, Operation)> {
    let operation = prop_oneof![
        6 => timed_chunks().prop_map(Operation::Answer),
        2 => (0..3u64).prop_map(Operation::Attach),
        3 => Just(Operation::Seal),
        4 => (any::<Index>(), "[a-d]").prop_map(|(at, id)| Operation::Fork(at, id)),
        1 => any::<Index>().prop_map(Operation::Reimport),
        2 => Just(Operation::Delete),
        2 => prop_oneof![Just(Effort::Quick), Just(Effort::Strong), Just(Effort::Archive)].prop_map(Operation::Compact),
        1 => Just(Operation::Reclaim),
        1 => Just(Operation::Reopen),
    ];
    ("[a-d]", operation)
}

type Model = BTreeMap<String, Vec<String>>;

fn events(scratch: &Scratch, id: &str) -> Vec<String> {
    scratch
        .session(id)
        .unwrap()
        .page_from(0..u64::MAX, Streams::Include, usize::MAX)
        .unwrap()
        .events
}

fn apply(scratch: Scratch, model: &mut Model, id: &str, operation: Operation) -> Scratch {
    match (operation, model.get(id).cloned()) {
        (operation @ (Operation::Answer(_) | Operation::Attach(_)), _) => {
            let lines = scratch.write(id, |journal| {
                match &operation {
                    Operation::Attach(seed) => {
                        image_turn(journal, &noise(*seed, 20_000), &[*seed as u8])
                    }
                    Operation::Answer(chunks) => {
                        begin_turn(journal, "", Vec::new());
                        answer(journal, &pack(chunks));
                        journal.end_turn(&TurnEnd::Completed);
                    }
                    _ => unreachable!(),
                }
                let Append { first_seq, fingerprints, labels, .. } = journal.unsaved();
                fingerprints.push((1, *first_seq));
                *labels = Some(Labels { user: Some(first_seq.to_string()), ..Labels::default() });
                journal.unsaved().lines.clone()
            });
            model.entry(id.to_owned()).or_default().extend(lines);
        }
        (Operation::Compact(effort), _) => drop(scratch.compact(effort).unwrap()),
        (Operation::Reclaim, _) => scratch.reclaim().unwrap(),
        (Operation::Reopen, _) => return scratch.reopened_after(drop),
        (_, None) => {
            assert_eq!(scratch.delete(id).wait(), Err(StoreError::NotFound(id.to_owned())))
        }
        (Operation::Seal, _) => scratch.seal(id).unwrap(),
        (Operation::Fork(_, fork), _) if model.contains_key(&fork) => {
            assert_eq!(scratch.fork(id, None, &fork), Err(StoreError::Exists(fork)));
        }
        (Operation::Fork(at, fork), Some(parent)) => {
            let at = at.index(parent.len());
            scratch.fork(id, Some(at as u64), &fork).unwrap();
            let closers = events(&scratch, &fork).split_off(at + 1);
            model.insert(fork, [&parent[..=at], &closers].concat());
        }
        (Operation::Reimport(cut), Some(lines)) => {
            let bundle = scratch.export(id);
            scratch.delete(id).wait().unwrap();
            scratch.import(lines_of(
                &bundle.lines().take(1 + cut.index(lines.len())).collect::<Vec<_>>(),
            ));
            scratch.import(bundle);
        }
        (Operation::Delete, _) => {
            scratch.delete(id).wait().unwrap();
            model.remove(id);
        }
    }
    scratch
}

fn assert_agrees(scratch: &Scratch, model: &Model) {
    assert!(scratch.ids_starting_with("", 9).unwrap().iter().eq(model.keys()));
    assert_eq!(scratch.list(None, 9).unwrap().sessions.len(), model.len());
    for (id, lines) in model {
        assert_eq!(&events(scratch, id), lines);
        assert!(scratch.export(id).lines().skip(1).take(lines.len()).eq(lines));
        let check = |entry: dsh_storage::view::Entry| {
            if let Some(attempt) = entry.event.into_attempt() {
                assert_eq!(assemble(&attempt.stream).blocks(), attempt.message.unwrap().content);
            }
        };
        scratch.session(id).unwrap().entries(0..u64::MAX, Streams::Include, check).unwrap();
    }
    for image in (0..3).map(|seed| ContentId::of(&[seed])) {
        let is_named = model.values().flatten().any(|line| line.contains(&image.to_string()));
        assert_eq!(scratch.has_attachment(image).unwrap(), is_named);
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn the_store_agrees_with_a_map_and_deleting_everything_leaves_nothing(operations in proptest::collection::vec(operation(), 40)) {
        let (mut scratch, mut model) = (Scratch::new(), Model::new());
        for (id, operation) in operations {
            scratch = apply(scratch, &mut model, &id, operation);
            assert_agrees(&scratch, &model);
        }
        prop_assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
        model.keys().for_each(|id| scratch.delete(id).wait().unwrap());
        scratch.compact(Effort::Quick).unwrap();
        if let Some(rows) = scratch.rows_of_content() {
            prop_assert_eq!(rows, "0");
            return Ok(());
        }
        scratch.reopened_after(|file| {
            use redb::{ReadableDatabase, ReadableTable, ReadableTableMetadata};
            let database = redb::Database::open(file).unwrap();
            let txn = database.begin_read().unwrap();
            let rows = txn.list_tables().unwrap().map(|table| txn.open_untyped_table(table).unwrap().len().unwrap());
            let data = txn.open_table(redb::TableDefinition::<&[u8], &[u8]>::new("data")).unwrap();
            let tombstones = data.range(&[0x18][..]..&[0x19][..]).unwrap().count() as u64;
            assert_eq!(rows.sum::<u64>() - tombstones, 1, "only the count of strands stays");
        });
    }
}
