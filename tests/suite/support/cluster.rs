//! A Postgres server of a test's own, and nodes that reach it and each other through links that can be cut.

use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Chat, Dsh, Mock, in_repository};

pub struct Postgres {
    pub url: String,
    pub dir: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let mut server = Self { url: String::new(), dir: TempDir::new().unwrap() };
        let output = server.command("make").arg("fsync = off").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        server.url = String::from_utf8(output.stdout).unwrap().trim().to_owned();
        server
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(in_repository("tests/tools/postgres.sh"));
        command.arg(name).arg(self.dir.path());
        command
    }

    pub async fn run(&self, name: &str) {
        assert!(
            tokio::process::Command::from(self.command(name)).status().await.unwrap().success()
        );
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.command("stop").output().ok();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Passage {
    Open,
    /// Nothing passes, and nobody is told.
    Silent,
    /// The same, from the middle of the next statement that has these bytes.
    SilentAt(&'static str),
    /// The next commit that follows these bytes breaks its connection, after or before it is passed on.
    BreaksAtCommit {
        after: &'static str,
        is_delivered: bool,
    },
}

pub struct Relay {
    pub address: String,
    pub target: Arc<Mutex<String>>,
    pub passage: watch::Sender<Passage>,
}

impl Relay {
    pub async fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, target) =
            (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::new(target.to_owned())));
        let relay =
            Self { address, target: target.clone(), passage: watch::Sender::new(Passage::Open) };
        let passage = relay.passage.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, target.lock().clone(), passage.clone()));
            }
        });
        relay
    }
}

async fn pass(
    mut client: TcpStream,
    target: String,
    passage: watch::Sender<Passage>,
) -> Option<()> {
    let mut server = TcpStream::connect(target).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let (mut up, mut down, mut is_marked) = (vec![0; 64 << 10], vec![0; 64 << 10], false);
    loop {
        let (is_up, count) = tokio::select! {
            count = client.read(&mut up) => (true, count),
            count = server.read(&mut down) => (false, count),
        };
        let now = *passage.subscribe().wait_for(|it| *it != Passage::Silent).await.ok()?;
        let bytes = &(if is_up { &up } else { &down })[..count.ok().filter(|count| *count > 0)?];
        if let Passage::SilentAt(text) = now
            && let Some(at) = memchr::memmem::find(bytes, text.as_bytes())
        {
            passage.send_replace(Passage::Silent);
            server.write_all(&bytes[..at]).await.ok()?;
            return std::future::pending().await;
        }
        if let Passage::BreaksAtCommit { after, is_delivered } = now {
            let has = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
            is_marked |= has(after);
            if is_up && is_marked && has("COMMIT\0") {
                passage.send_replace(Passage::Open);
                if is_delivered {
                    server.write_all(bytes).await.ok()?;
                    server.read_u8().await.ok()?;
                }
                return None;
            }
        }
        (if is_up { &mut server } else { &mut client }).write_all(bytes).await.ok()?;
    }
}

pub struct Node {
    pub dsh: Dsh,
    pub to_database: Relay,
    pub from_peers: Relay,
}

impl std::ops::Deref for Node {
    type Target = Dsh;

    fn deref(&self) -> &Dsh {
        &self.dsh
    }
}

impl Node {
    pub async fn start(database: &str, mock: &Mock, config: &str) -> Self {
        let server = database.split(['@', '/']).nth(3).unwrap();
        let (to_database, from_peers) = (Relay::to(server).await, Relay::to("").await);
        let mut dsh = Dsh::new(Chat, config).await;
        dsh.mock = mock.clone();
        dsh.database = Some(format!(
            "{}?sslmode=disable&application_name={}",
            database.replace(server, &to_database.address),
            from_peers.address
        ));
        let mut node = Self { dsh, to_database, from_peers };
        node.serve().await;
        node
    }

    pub async fn serve(&mut self) {
        // The relay must know the port before the node is ready, since the others link to it first.
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        *self.from_peers.target.lock() = address.to_string();
        let (port, advertised) =
            (address.port().to_string(), format!("http://{}", self.from_peers.address));
        let args =
            [&["serve", "--port", &port, "--advertise", &advertised][..], &self.model_args()]
                .concat();
        let command = self.command(&args);
        self.dsh.serve_with(command).await;
    }
}

/// Three nodes, which call one mock.
pub async fn cluster(config: &str) -> (Postgres, [Node; 3]) {
    let (postgres, mock) = (Postgres::start(), Mock::start().await);
    let start = || Node::start(&postgres.url, &mock, config);
    let nodes = tokio::join!(start(), start(), start()).into();
    (postgres, nodes)
}
