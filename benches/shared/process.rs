//! Child processes, and what they cost. The figures come from `/proc`, so from Linux alone.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

/// It sees no key and no config file of this machine.
pub fn dsh(data_dir: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dsh"));
    command.args(args).env_clear().env("DSH_DATA_DIR", data_dir).env("DSH_CONFIG", "/dev/null");
    command
}

const TICKS_PER_SECOND: f64 = 100.0;

/// Those after its name. The parent is at 1, its own times at 11 and 12, and its dead children's follow.
fn stat_fields(id: u32) -> anyhow::Result<Vec<f64>> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat"))?;
    let fields = stat.rsplit_once(") ").context("unreadable")?.1.split(' ');
    Ok(fields.map(|field| field.parse().unwrap_or(0.0)).collect())
}

/// User and system time of a process and its children, living or dead.
pub fn family_cpu_seconds(parent: u32) -> anyhow::Result<f64> {
    let ids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let family = ids.filter_map(|id| {
        stat_fields(id).ok().filter(|it| id == parent || it[1] == f64::from(parent))
    });
    Ok(family.map(|fields| fields[11..15].iter().sum::<f64>()).sum::<f64>() / TICKS_PER_SECOND)
}

/// A server, which is killed when this is dropped.
pub struct Running {
    child: Child,
    /// The URL that it printed.
    pub url: reqwest::Url,
}

impl Running {
    pub async fn start(command: Command) -> anyhow::Result<Self> {
        Self::start_with_errors(command, Stdio::null()).await
    }

    pub async fn start_with_errors(mut command: Command, stderr: Stdio) -> anyhow::Result<Self> {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(stderr)
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        loop {
            let line = lines.next_line().await?.context("the server exited before it was ready")?;
            if let Some(url) = line.split_whitespace().find(|word| word.starts_with("http://")) {
                let url = url.parse()?;
                tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
                return Ok(Self { child, url });
            }
        }
    }

    /// For a server that prints no URL.
    pub async fn listening_at(mut command: Command, url: reqwest::Url) -> anyhow::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child =
            command.kill_on_drop(true).spawn().with_context(|| format!("{command:?}"))?;
        while tokio::net::TcpStream::connect(url.authority()).await.is_err() {
            anyhow::ensure!(child.try_wait()?.is_none(), "{command:?} exited before it was ready");
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Ok(Self { child, url })
    }

    pub fn token(&self) -> anyhow::Result<String> {
        let token = self.url.query_pairs().find(|(name, _)| name == "token");
        Ok(token.context("no token")?.1.into_owned())
    }

    pub fn id(&self) -> anyhow::Result<u32> {
        self.child.id().context("it has exited")
    }

    /// Has `VmHWM` start again from the memory in use now.
    pub fn reset_peak(&self) -> anyhow::Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.id()?), "5")?)
    }

    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub async fn stop(mut self) -> anyhow::Result<()> {
        Command::new("sh").args(["-c", &format!("kill {}", self.id()?)]).status().await?;
        Ok(self.child.wait().await.map(drop)?)
    }

    pub async fn kill(mut self) -> anyhow::Result<()> {
        Ok(self.child.kill().await?)
    }

    fn read(&self, name: &str) -> anyhow::Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{name}", self.id()?))?)
    }

    /// User and system time of all its threads.
    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        Ok(stat_fields(self.id()?)?[11..13].iter().sum::<f64>() / TICKS_PER_SECOND)
    }

    /// `VmRSS` for now, or `VmHWM` for the peak.
    pub fn mebibytes(&self, field: &str) -> anyhow::Result<f64> {
        let status = self.read("status")?;
        let kibibytes = status.lines().find_map(|line| {
            line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok()
        });
        Ok(kibibytes.context("unreadable")? / 1024.0)
    }
}
