use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use dsh_storage::interchange::{Draft, ExportError, Exporter, Home, Item, Reason, Selection};
use tokio::task::block_in_place;

use super::args::{Export, Global, Output};
use super::backend::{Access, Backend};
use super::terminal::{note, printable};
use crate::ops::{ExportFormat, Layout};

/// Extensions that promise something that no export is. Any name not listed is left to the user:
/// backups are called `monday`, `dsh.2027-01-01` and `all.jsonl.bak`.
const OTHER_FORMATS: &[&str] = &[
    "7z", "arrow", "avro", "br", "bz2", "csv", "db", "doc", "docx", "gz", "json", "lz4", "htm",
    "html", "markdown", "md", "ods", "odt", "parquet", "pdf", "rar", "redb", "rtf", "sql",
    "sqlite", "sqlite3", "tar", "tgz", "toml", "tsv", "xls", "xlsx", "xml", "xz", "yaml", "yml",
];

enum Destination {
    Stdout(ExportFormat),
    File(PathBuf, ExportFormat),
    Home(PathBuf),
}

/// Each session in turn, from the store or from a server.
type Items<'a> = &'a mut dyn Iterator<Item = Result<Item, ExportError>>;

pub async fn run(global: &Global, args: Export) -> anyhow::Result<()> {
    let output = args.output.filter(|path| path != Path::new("-"));
    let format = match (args.format, &output) {
        (Some(format), _) => format,
        (None, Some(path)) => infer_format(path)?,
        (None, None) => Output::Jsonl,
    };
    let destination = Destination::new(output, format)?;
    let backend = Backend::open(global, Access::Read).await?;
    let descendants = args.subagents.unwrap_or(format == Output::Zip);
    let mut selection = Selection { ids: Vec::new(), all: args.all, descendants };
    for id in &args.ids {
        selection.ids.push(backend.find(id).await?.session_id);
    }
    // A server does not write where its clients say, so every format is made here.
    block_in_place(|| destination.save(&backend, &selection))
}

/// For a command that exports when it has done, and must know beforehand that the name will do.
pub fn saver(
    path: PathBuf,
) -> anyhow::Result<impl FnOnce(&Backend, Vec<String>) -> anyhow::Result<()>> {
    let format = infer_format(&path)?;
    ensure!(
        !matches!(format, Output::Md | Output::Html),
        "a recording is a log; end its name in .jsonl"
    );
    let folder = std::path::absolute(&path)?.parent().map(Path::to_owned).unwrap_or_default();
    ensure!(folder.is_dir(), "cannot write {}: its folder does not exist", path.display());
    let destination = Destination::new(Some(path), format)?;
    Ok(move |backend: &Backend, ids| {
        let selection = Selection { ids, all: false, descendants: false };
        block_in_place(|| destination.save(backend, &selection))
    })
}

fn extension_of(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn infer_format(path: &Path) -> anyhow::Result<Output> {
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Ok(Output::Dir);
    }
    let (format, content) = match extension_of(path).as_str() {
        "zip" => return Ok(Output::Zip),
        "md" | "markdown" => return Ok(Output::Md),
        "html" | "htm" => return Ok(Output::Html),
        "zstd" | "zst" => (Output::Zstd, extension_of(&path.with_extension(""))),
        other => (Output::Jsonl, other.to_owned()),
    };
    ensure!(
        !OTHER_FORMATS.contains(&content.as_str()),
        "an export is not a .{content} file; end the name in .jsonl, .jsonl.zstd, .zip, .md or .html, \
         or give --format to keep the name {}",
        path.display()
    );
    Ok(format)
}

impl Destination {
    fn new(output: Option<PathBuf>, format: Output) -> anyhow::Result<Self> {
        let format = match format {
            Output::Dir => {
                return output.map(Self::Home).context("--format dir needs -o with a directory");
            }
            Output::Jsonl => ExportFormat::Jsonl,
            Output::Zstd => ExportFormat::Zstd,
            Output::Zip => ExportFormat::Zip,
            Output::Md => ExportFormat::Md,
            Output::Html => ExportFormat::Html,
        };
        Ok(match output {
            Some(path) => Self::File(path, format),
            None => Self::Stdout(format),
        })
    }

    fn save(self, backend: &Backend, selection: &Selection) -> anyhow::Result<()> {
        let damaged = match self {
            Self::Home(path) => {
                return write_home(&mut backend.read_sessions(selection)?, selection, &path);
            }
            // A device or a pipe must be written to, not replaced.
            Self::File(path, format) if path.metadata().is_ok_and(|found| !found.is_file()) => {
                write(backend, selection, format, File::create(path)?)?
            }
            Self::File(path, format) => {
                let cannot_write = || format!("cannot write {}", path.display());
                let target = path.canonicalize().or_else(|_| std::path::absolute(&path))?;
                let mut file =
                    Draft::new_in(target.parent().unwrap_or(&target)).with_context(cannot_write)?;
                let damaged = write(backend, selection, format, &mut file)?;
                file.replace(&target).with_context(cannot_write)?;
                damaged
            }
            Self::Stdout(format) if io::stdout().is_terminal() => {
                ensure!(
                    !matches!(format, ExportFormat::Zstd | ExportFormat::Zip),
                    "this format is binary; give -o PATH, or redirect the output"
                );
                write(backend, selection, format, Escaping(Vec::new()))?
            }
            Self::Stdout(format) => write(backend, selection, format, io::stdout())?,
        };
        ensure!(
            damaged == 0,
            "{damaged} damaged sessions were left out; all the others were saved"
        );
        Ok(())
    }
}

/// Returns how many sessions were left out as damaged. One that was asked for by id cannot be.
fn write(
    backend: &Backend,
    selection: &Selection,
    format: ExportFormat,
    mut out: impl Write,
) -> anyhow::Result<usize> {
    let format = match format.layout() {
        Layout::Logs(format) => format,
        Layout::Readable(format) => return backend.share(selection, format, &mut out).map(|()| 0),
    };
    let items = backend.read_sessions(selection)?;
    let (mut exporter, mut damaged) = (Exporter::new(format, out)?, 0);
    for item in items {
        let item = item?;
        if let Item::LeftOut(left_out) = &item {
            if selection.ids.contains(&left_out.session_id) {
                bail!("{left_out}");
            }
            note(format_args!("left out: {left_out}"));
            damaged += usize::from(left_out.reason == Reason::Damaged);
        }
        exporter.add(item)?;
    }
    exporter.finish()?;
    Ok(damaged)
}

fn write_home(items: Items<'_>, selection: &Selection, path: &Path) -> anyhow::Result<()> {
    let (home, mut written, mut failures) = (Home::new(path), 0, 0);
    for item in items {
        match item? {
            Item::Whole(parcel) => {
                let id = parcel.id().to_owned();
                match home.write(*parcel) {
                    Ok(_) => written += 1,
                    Err(error) => {
                        note(format_args!("{id}: {error}"));
                        failures += 1;
                    }
                }
            }
            Item::Ledger(lines) => home.write_ledger(&lines)?,
            Item::LeftOut(left_out) => {
                note(format_args!("left out: {left_out}"));
                if left_out.reason == Reason::Damaged
                    || selection.ids.contains(&left_out.session_id)
                {
                    failures += 1;
                }
            }
        }
    }
    note(format_args!("wrote {written} sessions into {}", path.display()));
    ensure!(failures == 0, "{failures} sessions were not written");
    Ok(())
}

/// Standard output when it is a terminal. JSON may hold C1 controls unescaped.
struct Escaping(Vec<u8>);

impl Write for Escaping {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(bytes);
        let whole_lines = memchr::memrchr(b'\n', &self.0).map_or(0, |end| end + 1);
        io::stdout().write_all(
            printable(&String::from_utf8_lossy(self.0.drain(..whole_lines).as_slice())).as_bytes(),
        )?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
