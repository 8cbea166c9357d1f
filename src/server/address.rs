//! How other `dsh` commands find a running server, and how it knows that they are using it: each
//! holds a shared lock on the address file, which the system gives up even if the command is killed.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dsh_storage::store::Member;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::private_files::PrivateFile;

const ADDRESS_FILE: &str = "server.json";
const LOCK_RETRY: Duration = Duration::from_millis(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Where a running server is, and what opens it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Address {
    /// Such as `http://127.0.0.1:3090`.
    pub url: String,
    pub token: String,
    pub owner_key: String,
    /// The server is inside a `dsh chat`, whose choice of model is no default for anyone else.
    #[serde(default)]
    pub(crate) is_temporary: bool,
    #[serde(skip)]
    pub(super) _visit: Option<Arc<File>>,
}

impl Address {
    /// Meaningful only while something holds the directory's lock. A temporary server stays for as
    /// long as the result, or a clone of it, is kept.
    pub(crate) fn visit(data_dir: &Path) -> Option<Self> {
        let file = File::open(data_dir.join(ADDRESS_FILE)).ok()?;
        file.try_lock_shared().ok()?;
        let address = serde_json::from_reader(std::io::BufReader::new(&file)).ok()?;
        Some(Self { _visit: Some(file.into()), ..address })
    }

    /// For a node that was found in the database.
    pub(crate) fn of_node(Member { url, secret, .. }: Member) -> Self {
        Self { url, token: secret, owner_key: String::new(), is_temporary: false, _visit: None }
    }

    /// Waits until no command is visiting. None can start to for as long as the result is kept.
    pub(crate) async fn keep_visitors_out(data_dir: &Path) -> Option<File> {
        let file = File::open(data_dir.join(ADDRESS_FILE)).ok()?;
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            tokio::time::sleep(LOCK_RETRY).await;
        }
        Some(file)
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
