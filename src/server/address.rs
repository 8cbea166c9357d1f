//! How other `dsh` commands find a running server.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::private_files::PrivateFile;

const ADDRESS_FILE: &str = "server.json";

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

    pub(crate) async fn is_listening(&self) -> bool {
        tokio::net::TcpStream::connect(self.url.trim_start_matches("http://")).await.is_ok()
    }

    /// The URL that logs a browser in.
    pub fn page_url(&self) -> String {
        let url = reqwest::Url::parse_with_params(&self.url, [("token", &self.token)]);
        url.map_or_else(|_| self.url.clone(), String::from)
    }
}
