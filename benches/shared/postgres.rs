//! A Postgres server of a benchmark's own, with default settings and TLS.

use std::path::Path;
use std::process::Command;

use anyhow::ensure;
use tempfile::TempDir;

pub struct Postgres {
    pub url: String,
    pub dir: TempDir,
}

fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn manage(verb: &str, dir: &Path) -> anyhow::Result<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/postgres.sh");
    output(Command::new(script).arg(verb).arg(dir))
}

impl Postgres {
    pub fn start() -> anyhow::Result<Self> {
        let dir = TempDir::new()?;
        Ok(Self { url: manage("make", dir.path())?, dir })
    }

    pub fn number(&self, sql: &str) -> anyhow::Result<f64> {
        Ok(output(Command::new("psql").args(["-XAt", "-d", &self.url, "-c", sql]))?.parse()?)
    }

    pub fn table_bytes(&self) -> anyhow::Result<f64> {
        self.number("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        manage("stop", self.dir.path()).ok();
    }
}
