use std::path::PathBuf;

use dsh_storage::Store;
use dsh_storage::interchange::{self, Format, ImportOptions, Importer, Outcome, Status};
use dsh_storage::log::Header;
use dsh_storage::model::{Block, Chunk, Message, Record, TimedChunk, ToolCall, assemble, pack};
use dsh_storage::view::{Inbox, Journal, Settled, TurnEnd};
use tempfile::TempDir;

pub struct Scratch {
    pub store: Store,
    pub dir: TempDir,
    pub database: Option<String>,
}

impl std::ops::Deref for Scratch {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Scratch {
    pub fn new() -> Self {
        Self::at(crate::database::new_schema())
    }

    pub fn at(database: Option<String>) -> Self {
        Self::open(TempDir::new().unwrap(), database)
    }

    pub fn open(dir: TempDir, database: Option<String>) -> Self {
        let store = database.as_deref().map_or_else(|| Store::open(dir.path()), Store::connect);
        Self { store: store.unwrap(), dir, database }
    }

    pub fn holding(log: &str) -> Self {
        let scratch = Self::new();
        let outcomes = scratch.import(log);
        assert!(outcomes.iter().all(|outcome| outcome.status == Status::Imported), "{outcomes:?}");
        scratch
    }

    /// Closes the store, lets `meddle` at its file, and opens it again.
    pub fn reopened_after(self, meddle: impl FnOnce(PathBuf)) -> Self {
        let (file, Self { store, dir, database }) = (self.file(), self);
        drop(store);
        meddle(file);
        Self::open(dir, database)
    }

    /// How many rows of a database hold anything of a session's.
    pub fn rows_of_content(&self) -> Option<String> {
        let tables = ["segments", "packs", "blobs", "uses", "strands", "tallies"];
        let rows = tables.map(|table| format!("(SELECT count(*) FROM dsh_{table})")).join(" + ");
        Some(crate::database::sql(self.database.as_ref()?, &format!("SELECT {rows}")))
    }

    pub fn file_bytes(&self) -> Vec<u8> {
        self.database
            .as_deref()
            .map_or_else(|| std::fs::read(self.file()).unwrap(), crate::database::file_bytes)
    }

    pub fn file(&self) -> PathBuf {
        self.dir.path().join("sessions.v2.redb")
    }

    pub fn import(&self, input: impl AsRef<[u8]>) -> Vec<Outcome> {
        self.import_with(ImportOptions::default(), input)
    }

    pub fn import_with(&self, options: ImportOptions, input: impl AsRef<[u8]>) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut importer = Importer::new(self, options, |outcome| outcomes.push(outcome));
        importer.import("input", input.as_ref(), None);
        importer.finish();
        outcomes
    }

    pub fn export_as(&self, ids: &[&str], format: Format) -> Vec<u8> {
        let (ids, mut out): (Vec<_>, _) =
            (ids.iter().map(|id| id.to_string()).collect(), Vec::new());
        interchange::export(self, &ids, format, &mut out).unwrap();
        out
    }

    pub fn export(&self, id: &str) -> String {
        String::from_utf8(self.export_as(&[id], Format::Jsonl)).unwrap()
    }

    /// Each session's export, by id.
    pub fn logs(&self) -> std::collections::BTreeMap<String, String> {
        let ids = self.ids_starting_with("", usize::MAX).unwrap();
        ids.into_iter().map(|id| (id.clone(), self.export(&id))).collect()
    }

    /// Appends whatever `write` adds, creating the session if need be.
    pub fn write<T>(&self, id: &str, write: impl FnOnce(&mut Journal) -> T) -> T {
        if self.session(id).is_err() {
            self.create(Header::new(id, 1), None).wait().unwrap();
        }
        let mut journal = self.session(id).unwrap().journal().unwrap();
        let value = write(&mut journal);
        self.append(journal.take()).wait().unwrap();
        value
    }
}

/// `text` streamed a word at a time.
pub fn words(text: &str) -> Vec<Record> {
    let timed = |(at, word): (i64, &str)| TimedChunk {
        time: 1_800_000_000_000 + at * 7,
        chunk: Chunk::text(0, word),
    };
    pack(&(0..).zip(text.split_inclusive(' ')).map(timed).collect::<Vec<_>>())
}

pub fn answer(journal: &mut Journal, stream: &[Record]) -> u64 {
    let message = Message::assistant(assemble(stream).blocks(), "p", "m", None);
    journal.settle(&Settled { message: Some(&message), ..Settled::failed(stream) })
}

pub fn begin_turn(journal: &mut Journal, system: &str, prompt: Vec<Block>) {
    journal.enqueue(Inbox::NextTurn, Message::user(prompt));
    journal.start_turn();
    let prompts = journal.dequeue(Inbox::NextTurn, 1);
    journal.start_step();
    journal.set_system_prompt(system);
    journal.user_message(&prompts[0]);
}

pub fn turn(journal: &mut Journal, prompt: &str, reply: &str) {
    begin_turn(journal, "Be brief.", vec![Block::text(prompt)]);
    answer(journal, &words(reply));
    journal.end_turn(&TurnEnd::Completed);
}

pub fn tool_turn(journal: &mut Journal) {
    begin_turn(journal, "Be brief.", vec![Block::text("List the files.")]);
    let call = ToolCall {
        id: format!("c{}", journal.state().next_seq),
        name: "ls".into(),
        arguments: "{}".into(),
    };
    let message = Message::assistant(vec![Block::ToolCall(call.clone())], "p", "m", None);
    journal.settle(&Settled { message: Some(&message), ..Settled::failed(&[]) });
    journal.tool_result(&Message::tool_result(&call.id, vec![Block::text("a.txt")], false), None);
    journal.end_step();
    journal.start_step();
    answer(journal, &words("There is one file."));
    journal.end_turn(&TurnEnd::Completed);
}

/// A turn whose prompt is an image with these bytes.
pub fn image_turn(journal: &mut Journal, system: &str, image: &[u8]) {
    let id = dsh_storage::ContentId::of(image).to_string();
    let block = serde_json::json!({"type": "image", "attachment": {"attachmentId": id, "mediaType": "image/png", "bytes": image.len()}});
    begin_turn(journal, system, vec![serde_json::from_value(block).unwrap()]);
    journal.unsaved().attachments.push(image.to_vec());
    journal.end_turn(&TurnEnd::Completed);
}

/// A v4 log of session `s`: a plain turn, one with a tool, and another plain one.
pub fn sample_log() -> String {
    let scratch = Scratch::new();
    scratch.write("s", |journal| {
        turn(journal, "Hello?", "Hello, 世界, and good morning.");
        tool_turn(journal);
        turn(journal, "Thanks.", "You are welcome.");
    });
    scratch.export("s")
}

/// Letters that do not compress.
pub fn noise(seed: u64, len: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|at| if at % 6 == 5 { ' ' } else { rng.alphanumeric() }).collect()
}

pub fn lines_of(lines: &[&str]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}
