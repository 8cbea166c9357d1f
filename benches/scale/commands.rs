//! Commands, each with the start of its process.

use std::path::Path;

use tokio::process::Command;

use crate::place::{COMMON_AND_ABSENT, Figures, Place, RUNS, time_of};
use crate::shared::median_of;
use crate::shared::workload::Workload;

/// It needs `rg` and `zstd`.
pub async fn beside_upstreams_files(
    place: &Place,
    home: &Path,
    figures: &mut Figures,
) -> anyhow::Result<()> {
    if place.postgres.is_none() {
        let mut ripgrep = Command::new("rg");
        ripgrep.args(["-z", "-i", "-F", "--no-ignore", COMMON_AND_ABSENT[1]]).arg(home);
        let name = "`rg -z` over upstream's files, no match";
        figures.push((name.to_owned(), time_of(ripgrep, 1).await?));
    }
    let project = home.join("sessions/--0--").display().to_string();
    let sync = async || time_of(place.dsh(&["sync", &project]), 0).await;
    figures.push(("`dsh sync` of up to 2,000 logs that were imported".to_owned(), sync().await?));
    figures.push(("the same again".to_owned(), median_of(RUNS, sync).await?));
    Ok(())
}

pub async fn commands(
    place: &Place,
    workload: &mut Workload,
    figures: &mut Figures,
) -> anyhow::Result<()> {
    let log = place.dir.with_extension("jsonl");
    std::fs::write(&log, workload.log("imported", 60, 900))?;
    let import = format!("import {}", log.display());
    let [common, absent] = COMMON_AND_ABSENT;
    let searches = [format!("search {common} -n 50"), format!("search {absent}")];
    let repeatable = [
        &searches[0],
        &searches[1],
        "list --user user-7 --tree",
        "delete --user user-7 --dry-run",
        "request long",
        "export long --format md",
        "export long --format html",
        "stats",
        "stats --by model,day",
        "list -n 20",
        "show short-7",
        "show long",
        "stats short-7",
        "stats long",
        "replay short-7 --speed 0",
        "replay long --speed 0",
        "export short-7",
        "export long",
        "rename short-7 Renamed",
        "fork short-7",
        "fork long",
    ];
    let once = [&import, "delete --yes imported", "list", "export --all", "attempts", "verify"];
    for (command, runs) in repeatable
        .map(|command| (command, RUNS))
        .into_iter()
        .chain(once.map(|command| (command, 1)))
    {
        let run = async || time_of(place.dsh(&Vec::from_iter(command.split(' '))), 0).await;
        let name = if command == import { "import FILE" } else { command };
        figures.push((format!("`dsh {name}`"), median_of(runs, run).await?));
    }
    Ok(())
}
