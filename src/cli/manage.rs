//! The commands that are one method each.

use super::Global;
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note, size};
use crate::ops::{Compact, Compacted, Fork, Rename};

pub async fn fork(
    global: &Global,
    id: &str,
    at_seq: Option<u64>,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Write).await?;
    let fork =
        backend.call(Fork { session_id: backend.find(id).await?.session_id, at_seq }).await?;
    Ok(out.result(&fork, &fork.session_id)?)
}

pub async fn rename(global: &Global, id: &str, title: String) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Write).await?;
    let session_id = backend.find_to_change(id, "Rename").await?.session_id;
    backend.call(Rename { session_id, title }).await.map(drop)
}

pub async fn compact(global: &Global, archive: bool, out: &mut Terminal) -> anyhow::Result<()> {
    let Compacted(report) =
        Backend::open(global, Access::Write).await?.call(Compact { archive }).await?;
    if let Some(path) = &report.damaged_file {
        note(format_args!(
            "Damaged pages were left out, and the old file is kept as {}. `dsh verify` names any \
             session that was hurt.",
            path.display()
        ));
    }
    Ok(out.result(
        &report,
        format_args!(
            "compacted from {} to {}",
            size(report.bytes_before),
            size(report.bytes_after)
        ),
    )?)
}
