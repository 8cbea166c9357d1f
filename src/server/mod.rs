//! The service on a socket: starting it, and stopping it in order.

mod address;
mod connections;
mod private_files;
mod strangers;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use reqwest::Url;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub use self::address::Address;
use self::connections::Connections;
use self::private_files::PrivateFile;
use crate::app::Service;
use crate::cluster::Membership;
use crate::http::{self, Gate};

const TOKEN_FILE: &str = "token";
/// Enough for a thousand viewers to reconnect at once.
const BACKLOG: u32 = 4096;
const PORT_PATIENCE: Duration = Duration::from_secs(1);
const PORT_RETRY: Duration = Duration::from_millis(20);
/// How long clients get to take their last frames and responses.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Server {
    service: Arc<Service>,
    address: Address,
    data_dir: PathBuf,
    closing: CancellationToken,
    sockets: TaskTracker,
    accepting: JoinHandle<()>,
    /// Writes the files that the disk had no room for at the start.
    writing: JoinHandle<()>,
    _retention: Option<AbortOnDropHandle<()>>,
    membership: Option<Membership>,
}

impl Server {
    /// Listens on `bind`. Without a `token`, the data directory's own is used, or made.
    pub async fn start(
        service: Arc<Service>,
        data_dir: &Path,
        bind: SocketAddr,
        token: Option<String>,
    ) -> anyhow::Result<Self> {
        Self::start_advertising(service, data_dir, bind, token, None).await
    }

    /// The same. If the store is a database, the other nodes reach this one at `advertised`, or else at `bind`.
    pub async fn start_advertising(
        service: Arc<Service>,
        data_dir: &Path,
        bind: SocketAddr,
        token: Option<String>,
        advertised: Option<Url>,
    ) -> anyhow::Result<Self> {
        if service.store().roster().is_some() {
            ensure!(
                advertised.is_some() || !bind.ip().is_unspecified(),
                "give --advertise with a URL at which the other nodes reach this one"
            );
            ensure!(
                token.is_some() || bind.ip().is_loopback(),
                "set DSH_TOKEN, to the same value on every node"
            );
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(data_dir).ok();
        }
        Self::listen(service, data_dir, bind, token, advertised, false).await
    }

    /// A server for the length of one command, on a free loopback port.
    pub(crate) async fn start_temporary(
        service: Arc<Service>,
        data_dir: &Path,
    ) -> anyhow::Result<Self> {
        let token = service.store().roster().map(|_| uuid::Uuid::new_v4().simple().to_string());
        Self::listen(service, data_dir, (Ipv4Addr::LOCALHOST, 0).into(), token, None, true).await
    }

    async fn listen(
        service: Arc<Service>,
        data_dir: &Path,
        bind: SocketAddr,
        token: Option<String>,
        advertised: Option<Url>,
        is_temporary: bool,
    ) -> anyhow::Result<Self> {
        let mut files = Vec::new();
        let token = match token {
            Some(token) => token,
            None => match stored_token(data_dir)? {
                Some(token) => token,
                None => {
                    let token = uuid::Uuid::new_v4().simple().to_string();
                    files.push(PrivateFile { name: TOKEN_FILE, text: token.clone() });
                    token
                }
            },
        };
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token must be printable ASCII with no spaces"
        );
        service.redactor.add_secret(&token);
        let listener = listen_when_free(bind)
            .await
            .with_context(|| format!("cannot listen on {bind}; choose another --port"))?;
        let bound = listener.local_addr()?;
        let reachable = match bound.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let url = format!("http://{}", SocketAddr::new(reachable, bound.port()));
        let address = Address {
            url,
            token,
            owner_key: service.ops.owner_key.clone(),
            is_temporary,
            _visit: None,
        };
        let (mut access, mut membership) = (service.config.access.clone(), None);
        if service.store().roster().is_some() {
            access.hosts.extend(advertised.as_ref().and_then(Url::host_str).map(str::to_owned));
            let url = advertised.map_or_else(
                || address.url.clone(),
                |url| url.as_str().trim_end_matches('/').to_owned(),
            );
            let joined = Membership::join(
                service.ops.clone(),
                url,
                service.config.cluster.lease,
                is_temporary,
            )
            .await?;
            service.redactor.add_secret(&membership.insert(joined).node.secret);
        } else {
            files.push(address.file());
        }
        let writing = private_files::write_when_possible(data_dir, files);

        let (closing, sockets) = (CancellationToken::new(), TaskTracker::new());
        let gate = Gate::new(&address.token, &service.ops, bound, access);
        let router = http::router(
            service.ops.clone(),
            &service.config,
            gate.clone(),
            closing.clone(),
            sockets.clone(),
        );
        let connections = Connections { router, gate, closing: closing.clone() };
        let accepting = tokio::spawn(connections.accept(listener));
        if let Some(membership) = &membership {
            membership.linked().await;
        }
        let days = service.config.retention.days.filter(|_| !is_temporary);
        let _retention = days.map(|days| {
            AbortOnDropHandle::new(tokio::spawn(service.ops.clone().enforce_retention(days)))
        });
        let data_dir = data_dir.to_owned();
        Ok(Self {
            service,
            address,
            data_dir,
            closing,
            sockets,
            accepting,
            writing,
            _retention,
            membership,
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Stops the service first, so that viewers see each turn end before their socket closes.
    pub async fn stop(mut self) {
        // A late write must not put the address back.
        self.writing.abort();
        self.writing.await.ok();
        if self.membership.is_none() {
            Address::forget(&self.data_dir);
        }
        self.service.stop().await;
        if let Some(membership) = self.membership.take() {
            membership.leave().await;
        }
        self.closing.cancel();
        self.sockets.close();
        let farewell = futures_util::future::join(&mut self.accepting, self.sockets.wait());
        tokio::time::timeout(FAREWELL, farewell).await.ok();
        self.accepting.abort();
    }
}

/// A killed server may give up its port a moment after its lock on the data directory.
async fn listen_when_free(bind: SocketAddr) -> io::Result<TcpListener> {
    let started = Instant::now();
    loop {
        match listen(bind) {
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse
                    && started.elapsed() < PORT_PATIENCE =>
            {
                tokio::time::sleep(PORT_RETRY).await;
            }
            outcome => return outcome,
        }
    }
}

fn listen(bind: SocketAddr) -> io::Result<TcpListener> {
    let socket = if bind.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(bind)?;
    socket.listen(BACKLOG)
}

fn stored_token(data_dir: &Path) -> anyhow::Result<Option<String>> {
    let path = data_dir.join(TOKEN_FILE);
    match std::fs::read_to_string(&path) {
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => Ok(Some(text.trim().to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}
