//! The service on a socket, and how other `dsh` commands find it.

mod connections;
mod strangers;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::net::TcpSocket;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connections::Connections;
use crate::Service;
use crate::api::{self, Gate};

const TOKEN_FILE: &str = "token";
const ADDRESS_FILE: &str = "server.json";
/// Enough for a thousand viewers to reconnect at once.
const BACKLOG: u32 = 4096;
/// How long clients get to take their last frames and responses.
const FAREWELL: Duration = Duration::from_secs(2);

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

pub struct Server {
    service: Arc<Service>,
    address: Address,
    data_dir: PathBuf,
    closing: CancellationToken,
    sockets: TaskTracker,
    accepting: JoinHandle<()>,
}

impl Server {
    /// Listens on `bind`. Without a `token`, the data directory's own is used, or made.
    pub async fn start(
        service: Arc<Service>,
        data_dir: &Path,
        bind: SocketAddr,
        token: Option<String>,
    ) -> anyhow::Result<Self> {
        let token = token
            .map_or_else(|| stored_token(data_dir), Ok)
            .context("cannot keep a token in the data directory")?;
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token must be printable ASCII with no spaces"
        );
        let listen = || {
            let socket = if bind.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(bind)?;
            socket.listen(BACKLOG)
        };
        let listener =
            listen().with_context(|| format!("cannot listen on {bind}; choose another --port"))?;
        let bound = listener.local_addr()?;
        let reachable = match bound.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let url = format!("http://{}", SocketAddr::new(reachable, bound.port()));
        let address = Address { url, token, owner_key: service.owner_key.clone() };
        // On a full disk the service still starts, so that sessions can be read and deleted.
        if let Err(error) =
            write_private(data_dir, ADDRESS_FILE, &dsh_storage::json::to_string(&address))
        {
            tracing::warn!(%error, "other dsh commands will not find this server");
        }

        let (closing, sockets) = (CancellationToken::new(), TaskTracker::new());
        let gate = Gate::new(&address.token, bound, service.config.access.clone());
        let router = api::router(service.clone(), gate.clone(), closing.clone(), sockets.clone());
        let connections = Connections { router, gate, closing: closing.clone() };
        let accepting = tokio::spawn(connections.accept(listener));
        Ok(Self { service, address, data_dir: data_dir.to_owned(), closing, sockets, accepting })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Stops the service first, so that viewers see each turn end before their socket closes.
    pub async fn stop(mut self) {
        Address::forget(&self.data_dir);
        self.service.stop().await;
        self.closing.cancel();
        self.sockets.close();
        let farewell = futures_util::future::join(&mut self.accepting, self.sockets.wait());
        tokio::time::timeout(FAREWELL, farewell).await.ok();
        self.accepting.abort();
    }
}

fn stored_token(data_dir: &Path) -> io::Result<String> {
    match std::fs::read_to_string(data_dir.join(TOKEN_FILE)) {
        Ok(token) if !token.trim().is_empty() => Ok(token.trim().to_owned()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => {
            let token = uuid::Uuid::new_v4().simple().to_string();
            write_private(data_dir, TOKEN_FILE, &token).map(|()| token)
        }
    }
}

/// Temporary files are readable by their owner alone, and the rename keeps them so.
fn write_private(dir: &Path, name: &str, text: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.persist(dir.join(name)).map(drop).map_err(|error| error.error)
}
