//! One unruly caller after another, beside a paced stream and a steady trickle of new turns, with
//! the server's memory capped. `docs/reliability.md` says what the figures mean.

mod loads;
#[path = "../shared/mod.rs"]
mod shared;
mod target;
mod witnesses;

use std::time::Duration;

use shared::mock::Mock;
use shared::rounded;
use target::Target;
use tokio::time::sleep;
use witnesses::Witnesses;

/// Long enough for idle threads to exit and for freed memory to go back to the system.
const SETTLE: Duration = Duration::from_secs(15);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    rlimit::increase_nofile_limit(1 << 16)?;
    if std::env::args().any(|argument| argument == "--mock") {
        return shared::mock::serve(None).await;
    }
    let mock = Mock::start(None).await?;
    let target = Target::start(&mock.url(), &loads::flooding_provider().await?).await?;
    let witnesses = Witnesses::start(&target.api).await?;

    println!("{:58}{:>14}{:>14}{:>10}", "", "stream, ms", "new turn, ms", "MiB");
    let phase = async |name: &str, load: &dyn Fn(&Target) -> loads::Load<'_>| {
        target.process.reset_peak()?;
        load(&target).await?;
        let (stream, turn) = witnesses.take_worst().await?;
        let peak = target.process.mebibytes("VmHWM")?;
        println!("{name:58}{:>14}{:>14}{:>10}", rounded(stream), rounded(turn), rounded(peak));
        anyhow::Ok(())
    };
    phase("an MCP server hangs at its first connection", &|_| loads::pause(6)).await?;
    phase("no load", &|_| loads::pause(3)).await?;
    let idle = target.process.mebibytes("VmRSS")?;
    for (name, load) in loads::ALL {
        phase(name, &load).await?;
    }
    sleep(SETTLE).await;
    let after = target.process.mebibytes("VmRSS")?;
    println!("\nmemory: {} MiB before, {} MiB after", rounded(idle), rounded(after));
    Ok(())
}
