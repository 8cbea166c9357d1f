//! A store under test, and the ways to reach it.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::ensure;
use bytes::Bytes;
use dsh::storage::Store;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::shared::postgres::Postgres;
use crate::shared::process::{self, Running};
use crate::shared::{self, milliseconds};

/// The second is in no text, though its letters are.
pub const COMMON_AND_ABSENT: [&str; 2] = ["ne", "tonalised"];
pub const RUNS: usize = 5;

pub type Figures = Vec<(String, f64)>;

/// Where a store is.
pub struct Place {
    pub dir: PathBuf,
    pub postgres: Option<Postgres>,
}

impl Place {
    pub fn open(&self) -> anyhow::Result<Store> {
        Ok(match &self.postgres {
            Some(postgres) => Store::connect(&postgres.url)?,
            None => Store::open(&self.dir)?,
        })
    }

    pub fn dsh(&self, args: &[&str]) -> Command {
        let mut command = process::dsh(&self.dir, args);
        command.envs(self.postgres.iter().map(|postgres| ("DSH_DATABASE_URL", &postgres.url)));
        command
    }

    pub fn megabytes(&self) -> anyhow::Result<f64> {
        Ok(match &self.postgres {
            Some(postgres) => postgres.table_bytes()?,
            None => shared::disk_bytes(&self.dir)? as f64,
        } / 1e6)
    }
}

pub async fn time_of(mut command: Command, expected_code: i32) -> anyhow::Result<f64> {
    let run = async {
        let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status().await?;
        ensure!(status.code() == Some(expected_code), "{command:?} failed");
        Ok(())
    };
    milliseconds(run).await
}

pub async fn serve(place: &Place) -> anyhow::Result<Running> {
    // Nothing listens there, so a turn gets as far as its request and no further.
    let args = ["serve", "--port", "0", "--base-url", "http://127.0.0.1:1"];
    Running::start(place.dsh(&args)).await
}

pub fn caller(
    server: &Running,
) -> anyhow::Result<impl AsyncFn(&str, &Value) -> anyhow::Result<Bytes>> {
    let http = shared::http_client()?;
    let token = server.token()?;
    Ok(async move |method: &str, payload: &Value| {
        let request = http
            .post(format!("{}/api/{method}", server.origin()))
            .bearer_auth(&token)
            .json(&json!({"payload": payload}));
        Ok(request.send().await?.error_for_status()?.bytes().await?)
    })
}

pub fn of(id: &str, mut payload: Value) -> Value {
    payload["sessionId"] = id.into();
    payload
}
