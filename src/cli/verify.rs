//! `dsh verify`: what is wrong with the store, and the remedy for that kind of fault.

use anyhow::bail;
use dsh_storage::store::Verification;

use super::Global;
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note};
use crate::ops::{Verified, Verify};

pub async fn run(global: &Global, out: &mut Terminal) -> anyhow::Result<()> {
    let Verified(report) = Backend::open(global, Access::Read).await?.call(Verify {}).await?;
    out.result(
        &report,
        format_args!("checked {} sessions and {} events", report.sessions, report.events),
    )?;
    out.flush()?;
    report.faults.iter().for_each(note);
    match report.faults.len() {
        0 => Ok(()),
        1 => bail!("found 1 fault; {}", remedy(&report)),
        count => bail!("found {count} faults; {}", remedy(&report)),
    }
}

fn remedy(report: &Verification) -> String {
    if report.file_damaged {
        "run `dsh compact`, and then `dsh verify` again to see if any session was hurt".to_owned()
    } else if report.damaged_sessions.is_empty() {
        "no session is known to be damaged, so deal with the cause above and verify again"
            .to_owned()
    } else {
        let ids: Vec<_> = report.damaged_sessions.iter().map(|id| format!("{id:?}")).collect();
        format!("delete each damaged session ({}), and import it from a backup", ids.join(", "))
    }
}
