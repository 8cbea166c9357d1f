//! A provider of Chat Completions and Messages, in a process of its own. Each event is its own HTTP
//! chunk or HTTP/2 frame, as real providers send them.

use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use axum::body::Body;
use dsh::provider::Protocol;
use futures_util::{StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;

use super::process::Running;
use super::script::{Pace, Script, TOKENS, delta_envelope, stamp};

const WRITE_BYTES: usize = 64 << 10;

pub struct Mock {
    process: Running,
    /// The certificate to trust, if it speaks TLS.
    pub authority: Option<PathBuf>,
}

impl Mock {
    pub async fn start(authority: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.arg("--mock").args(authority.iter().flat_map(|it| [Path::new("--authority"), it]));
        Ok(Self { process: Running::start(command).await?, authority })
    }

    pub fn url(&self) -> String {
        let scheme = if self.authority.is_some() { "https" } else { "http" };
        self.process.origin().replace("http", scheme)
    }
}

/// Writes the certificate of a new authority to `path`.
fn tls(path: &Path) -> anyhow::Result<TlsAcceptor> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "a benchmark");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) =
        (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
    std::fs::write(path, authority.pem())?;
    let own = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
    let key = key.serialize_der().try_into().map_err(anyhow::Error::msg)?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![own.der().clone()], key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub async fn serve(authority: Option<&Path>) -> anyhow::Result<()> {
    let (socket, tls) = (TcpSocket::new_v4()?, authority.map(tls).transpose()?);
    socket.bind("127.0.0.1:0".parse()?)?;
    let listener = socket.listen(4096)?;
    LazyLock::force(&TOKENS);
    println!("http://{}", listener.local_addr()?);
    loop {
        let ((connection, _), tls) = (listener.accept().await?, tls.clone());
        connection.set_nodelay(true)?;
        tokio::spawn(async move {
            let Some(tls) = tls else { return speak_http1(connection).await };
            let connection = tls.accept(connection).await?;
            match connection.get_ref().1.alpn_protocol() {
                Some(b"h2") => speak_http2(connection).await,
                _ => speak_http1(connection).await,
            }
        });
    }
}

fn protocol_at(path: &str) -> Protocol {
    if path.contains("/chat/completions") { Protocol::Chat } else { Protocol::Messages }
}

async fn speak_http2(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> anyhow::Result<()> {
    let answer = async |request: hyper::Request<hyper::body::Incoming>| {
        let protocol = protocol_at(request.uri().path());
        let body = axum::body::to_bytes(Body::new(request.into_body()), usize::MAX).await?;
        let (script, mut due) = (Script::of_request(str::from_utf8(&body)?), Instant::now());
        let (before, after) = delta_envelope(protocol);
        let deltas = stream::iter(script.deltas()).then(move |(gap, token)| {
            due += gap;
            let (event, due) = (format!("{before}{token}{after}"), due);
            async move {
                if !gap.is_zero() {
                    sleep_until(due).await;
                }
                event
            }
        });
        let [opening, closing] =
            [script.opening(protocol), script.closing(protocol)].map(stream::iter);
        let body = Body::from_stream(opening.chain(deltas).chain(closing).map(Ok::<_, Infallible>));
        anyhow::Ok(
            hyper::Response::builder().header("content-type", "text/event-stream").body(body)?,
        )
    };
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    Ok(server
        .serve_connection(TokioIo::new(connection), hyper::service::service_fn(answer))
        .await?)
}

/// By hand, since hyper writes at most a few chunks at a time, which would slow a flood down.
async fn speak_http1(connection: impl AsyncRead + AsyncWrite + Unpin) -> anyhow::Result<()> {
    let mut connection = BufReader::new(connection);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            anyhow::ensure!(connection.read_line(&mut head).await? > 0, "closed");
        }
        let length = head.lines().find_map(|line| {
            line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok()
        });
        let mut body = vec![0; length.context("no length")?];
        connection.read_exact(&mut body).await?;
        let script = Script::of_request(str::from_utf8(&body)?);
        answer(connection.get_mut(), protocol_at(&head), script).await?;
    }
}

fn add_chunk(out: &mut Vec<u8>, parts: &[&str]) {
    write!(out, "{:x}\r\n", parts.iter().map(|part| part.len()).sum::<usize>()).ok();
    parts.iter().chain(&["\r\n"]).for_each(|part| out.extend(part.as_bytes()));
}

async fn answer(
    connection: &mut (impl AsyncWrite + Unpin),
    protocol: Protocol,
    script: Script,
) -> std::io::Result<()> {
    let mut out = Vec::from(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
    );
    script.opening(protocol).iter().for_each(|event| add_chunk(&mut out, &[event]));
    let (mut due, (before, after)) = (Instant::now(), delta_envelope(protocol));
    for (gap, token) in script.deltas() {
        if !gap.is_zero() || out.len() >= WRITE_BYTES {
            connection.write_all(&out).await?;
            out.clear();
        }
        if !gap.is_zero() {
            due += gap;
            sleep_until(due).await;
        }
        let text = if script.pace == Pace::Stamped { &format!("\"{}\"", stamp()) } else { token };
        add_chunk(&mut out, &[&before, text, &after]);
    }
    script.closing(protocol).iter().for_each(|event| add_chunk(&mut out, &[event]));
    add_chunk(&mut out, &[]);
    connection.write_all(&out).await?;
    connection.flush().await
}
