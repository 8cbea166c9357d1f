use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use dsh_storage::Store;
use dsh_storage::interchange::{
    self, ExportError, Format, Home, ImportOptions, Importer, Selection,
};
use tempfile::NamedTempFile;

use super::args::{Export, ExportFormat, Global};
use super::backend::{Access, Backend};
use super::terminal::{note, printable};

pub async fn run(global: &Global, args: Export) -> anyhow::Result<()> {
    let output = args.output.as_deref().filter(|path| *path != Path::new("-"));
    let format = args.format.unwrap_or_else(|| output.map_or(ExportFormat::Jsonl, infer_format));
    let backend = Backend::open(global, Access::Read).await?;
    let descendants = args.subagents.unwrap_or(format == ExportFormat::Zip);
    let mut selection = Selection { ids: Vec::new(), all: args.all, descendants };
    for id in &args.ids {
        selection.ids.push(backend.find(id).await?.session_id);
    }
    let format = match format {
        ExportFormat::Dir => {
            return into_home(
                &backend,
                &selection,
                output.context("--format dir needs -o with a directory")?,
            )
            .await;
        }
        ExportFormat::Jsonl => Format::Jsonl,
        ExportFormat::Zstd => Format::Zstd,
        ExportFormat::Zip => Format::Zip,
    };
    match output {
        // A device or a pipe must be written to, not replaced.
        Some(path) if path.metadata().is_ok_and(|found| !found.is_file()) => {
            write(&backend, &selection, format, std::fs::File::create(path)?).await
        }
        Some(path) => {
            let cannot_write = || format!("cannot write {}", path.display());
            let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let mut file = NamedTempFile::new_in(target.parent().unwrap_or(&target))
                .with_context(cannot_write)?;
            write(&backend, &selection, format, &mut file).await?;
            file.as_file().sync_all().with_context(cannot_write)?;
            file.persist(&target).map(drop).with_context(cannot_write)
        }
        None if io::stdout().is_terminal() => {
            ensure!(
                format == Format::Jsonl,
                "this format is binary; give -o PATH, or redirect the output"
            );
            write(&backend, &selection, format, Escaping(Vec::new())).await
        }
        None => write(&backend, &selection, format, io::stdout()).await,
    }
}

fn infer_format(path: &Path) -> ExportFormat {
    match path
        .extension()
        .map(|extension| extension.to_ascii_lowercase())
        .as_ref()
        .and_then(|extension| extension.to_str())
    {
        _ if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            ExportFormat::Dir
        }
        Some("zstd" | "zst") => ExportFormat::Zstd,
        Some("zip") => ExportFormat::Zip,
        _ => ExportFormat::Jsonl,
    }
}

async fn write(
    backend: &Backend,
    selection: &Selection,
    format: Format,
    mut out: impl Write,
) -> anyhow::Result<()> {
    match backend {
        Backend::Local(service) => match interchange::export(
            service.store(),
            &selection.resolve(service.store())?,
            format,
            out,
        ) {
            Err(ExportError::Output(error)) => Err(error.into()),
            outcome => Ok(outcome?),
        },
        Backend::Remote(client) => {
            let mut response = client.export(selection, format).await?;
            while let Some(bytes) = response
                .chunk()
                .await
                .context("the export broke off; `dsh verify` finds damaged sessions")?
            {
                out.write_all(&bytes)?;
            }
            Ok(out.flush()?)
        }
    }
}

async fn into_home(backend: &Backend, selection: &Selection, path: &Path) -> anyhow::Result<()> {
    if let Backend::Local(service) = backend {
        return add_to_home(service.store(), &selection.resolve(service.store())?, path);
    }
    // The server does not write where clients say, so the sessions come here first.
    let (mut bundle, dir) = (NamedTempFile::new()?, tempfile::tempdir()?);
    write(backend, selection, Format::Zstd, &mut bundle).await?;
    let (copy, mut outcomes) = (Store::open(dir.path())?, Vec::new());
    if bundle.as_file().metadata()?.len() > 0 {
        let mut importer =
            Importer::new(&copy, ImportOptions::default(), |outcome| outcomes.push(outcome));
        importer.import("the export", bundle.reopen()?, None);
        importer.finish();
    }
    if let Some(error) = outcomes.iter().find_map(|outcome| outcome.error.as_ref()) {
        bail!("{error}");
    }
    add_to_home(
        &copy,
        &outcomes.into_iter().filter_map(|outcome| outcome.session_id).collect::<Vec<_>>(),
        path,
    )
}

fn add_to_home(store: &Store, ids: &[String], path: &Path) -> anyhow::Result<()> {
    let home = Home::new(path);
    let failures = ids
        .iter()
        .filter_map(|id| home.add(store, id).err().map(|error| note(format_args!("{id}: {error}"))))
        .count();
    note(format_args!("wrote {} sessions into {}", ids.len() - failures, path.display()));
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
