//! How other `dsh` commands find a running server.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::private_files::PrivateFile;

const ADDRESS_FILE: &str = "server.json";
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Where a running server is, and what opens it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Address {
    /// Such as `http://127.0.0.1:3090`.
    pub url: String,
    pub token: String,
    pub owner_key: String,
}

impl Address {
    /// Meaningful only while something holds the directory's lock.
    pub(crate) fn read(data_dir: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(data_dir.join(ADDRESS_FILE)).ok()?).ok()
    }

    pub(super) fn file(&self) -> PrivateFile {
        PrivateFile { name: ADDRESS_FILE, text: dsh_storage::json::to_string(self) }
    }

    /// Whoever gets the lock calls this, as a killed server leaves its address behind.
    pub(crate) fn forget(data_dir: &Path) {
        std::fs::remove_file(data_dir.join(ADDRESS_FILE)).ok();
    }

    /// Whether a server is running there. A connection alone proves nothing: the system goes on
    /// accepting them for a killed process until it has finished clearing that process away.
    pub(crate) async fn answers(&self) -> bool {
        let ask = async {
            let mut stream = TcpStream::connect(self.url.trim_start_matches("http://")).await?;
            stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
            stream.read_u8().await
        };
        matches!(timeout(ANSWER_WITHIN, ask).await, Ok(Ok(_)))
    }

    /// The URL that logs a browser in.
    pub fn page_url(&self) -> String {
        let url = reqwest::Url::parse_with_params(&self.url, [("token", &self.token)]);
        url.map_or_else(|_| self.url.clone(), String::from)
    }
}
