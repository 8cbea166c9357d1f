//! Providers behind TLS and HTTP/2, as every hosted one is.
// Other systems keep their own list of authorities, and ignore `SSL_CERT_FILE`.
#![cfg(target_os = "linux")]

use std::collections::HashSet;

use axum::http::Version;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;

use crate::support::*;

const VERSIONS: [Version; 2] = [Version::HTTP_2, Version::HTTP_11];
const HOST: &str = "127.0.0.1";

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A provider with a certificate for `host`, which offers HTTP versions up to `newest`.
    async fn provider(&self, host: &str, newest: Version) -> Mock {
        let (params, key) =
            (CertificateParams::new([host.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        let chain = vec![params.signed_by(&key, &self.0).unwrap().der().clone()];
        let key = key.serialize_der().try_into().unwrap();
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key).unwrap();
        if newest == Version::HTTP_2 {
            config.alpn_protocols.push(b"h2".into());
        }
        config.alpn_protocols.push(b"http/1.1".into());
        Mock::start_tls(config).await
    }
}

/// A server that calls `provider`, and trusts no authority but `trusted`.
async fn serve(
    protocol: Protocol,
    provider: Mock,
    trusted: &Authority,
    threads: usize,
    config: &str,
) -> Dsh {
    let mut dsh = Dsh::new(protocol, config).await;
    dsh.mock = provider;
    std::fs::write(dsh.path("ca.pem"), trusted.0.pem()).unwrap();
    let mut command = dsh.command(&[&["serve", "--port", "0"][..], &dsh.model_args()].concat());
    command.env("SSL_CERT_FILE", dsh.path("ca.pem")).env("DSH_THREADS", threads.to_string());
    dsh.serve_with(command).await;
    dsh
}

async fn start_trusting(protocol: Protocol, version: Version) -> Dsh {
    let authority = Authority::new("trusted");
    serve(protocol, authority.provider(HOST, version).await, &authority, token_threads(), "").await
}

/// Each token thread has connections of its own, so only with one are streams sure to share.
async fn start_on_one_thread(version: Version) -> Dsh {
    let authority = Authority::new("trusted");
    serve(Chat, authority.provider(HOST, version).await, &authority, 1, "").await
}

async fn new_session(dsh: &Dsh, id: &str) -> Viewer {
    dsh.ok("session.create", json!({"sessionId": id})).await;
    dsh.follow(id).await
}

/// A session whose turn has shown the first word of `reply`.
async fn begin(dsh: &Dsh, id: &str, reply: Reply) -> Viewer {
    let mut viewer = new_session(dsh, id).await;
    dsh.mock.script([reply]);
    dsh.prompt(id, "Go.").await;
    viewer.until_deltas(1).await;
    viewer
}

async fn assert_completes_with(viewer: &mut Viewer, text: &str) {
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    let messages = of_type(&viewer.events, "assistant/message");
    assert_eq!(messages.last().unwrap()["message"]["content"][0]["text"], text);
}

fn assert_requests(dsh: &Dsh, count: usize, version: Version) {
    let versions: Vec<_> = dsh.mock.received().iter().map(|request| request.version).collect();
    assert_eq!(versions, vec![version; count]);
}

/// How many connections the provider has had requests on.
fn connections(dsh: &Dsh) -> usize {
    dsh.mock.received().iter().map(|request| request.peer).collect::<HashSet<_>>().len()
}

#[tokio::test]
async fn a_turn_streams_in_each_protocol_over_the_newest_version_on_offer() {
    for version in VERSIONS {
        for (protocol, header, first_word_steps) in
            [(Chat, "authorization", 1), (Messages, "x-api-key", 3)]
        {
            let dsh = start_trusting(protocol, version).await;
            let (reply, gate) =
                Answer::saying(protocol, "One two three.").held_at(first_word_steps);
            let mut viewer = begin(&dsh, "s", reply).await;
            gate.notify_one();
            assert_completes_with(&mut viewer, "One two three.").await;
            assert_requests(&dsh, 1, version);
            assert!(dsh.mock.received()[0].headers[header].to_str().unwrap().ends_with(KEY));
        }
    }
}

#[tokio::test]
async fn sessions_that_stream_at_once_each_get_their_own_answer() {
    const SESSIONS: usize = 12;
    for version in VERSIONS {
        let dsh = start_trusting(Chat, version).await;
        let mut turns = Vec::new();
        for session in 0..SESSIONS {
            let answer = format!("{session} ").repeat(50);
            let (reply, gate) = Answer::saying(Chat, &answer).paced(1).held_at(1);
            turns.push((begin(&dsh, &format!("s{session}"), reply).await, gate, answer));
        }
        assert_eq!(dsh.mock.open_replies(), SESSIONS);
        turns.iter().for_each(|(_, gate, _)| gate.notify_one());
        for (viewer, _, answer) in &mut turns {
            assert_completes_with(viewer, answer).await;
        }
        assert_requests(&dsh, SESSIONS, version);
        if version == Version::HTTP_2 {
            assert!(connections(&dsh) <= token_threads());
        }
    }
}

#[tokio::test]
async fn an_image_larger_than_the_flow_control_window_arrives_whole() {
    let mut png = BASE64_STANDARD.decode(PIXEL).unwrap();
    let mut noise = fastrand::Rng::with_seed(1);
    png.resize_with(3 << 20, || noise.u8(..));
    let image =
        json!({"type": "image", "mediaType": "image/png", "data": BASE64_STANDARD.encode(png)});
    for version in VERSIONS {
        let dsh = start_trusting(Messages, version).await;
        let mut viewer = new_session(&dsh, "s").await;
        dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image]})).await;
        assert_completes_with(&mut viewer, "Fine.").await;
        assert_requests(&dsh, 1, version);
        assert!(
            dsh.mock.last_body()["messages"][0]["content"][0]["source"]["data"] == image["data"]
        );
    }
}

#[tokio::test]
async fn a_cancel_ends_its_own_stream_and_no_other() {
    for version in VERSIONS {
        let dsh = start_on_one_thread(version).await;
        let mut cancelled = begin(&dsh, "cancelled", Answer::stalling(Chat, "Hm")).await;
        let (reply, gate) = Answer::saying(Chat, "Still here.").held_at(1);
        let mut other = begin(&dsh, "other", reply).await;
        assert_eq!(connections(&dsh), if version == Version::HTTP_2 { 1 } else { 2 });

        dsh.ok("session.cancel", json!({"sessionId": "cancelled"})).await;
        assert_eq!(cancelled.turn_end().await["kind"], "aborted");
        eventually("the provider to hear of it", async || dsh.mock.open_replies() == 1).await;
        gate.notify_one();
        assert_completes_with(&mut other, "Still here.").await;
        assert_requests(&dsh, 2, version);
    }
}

#[tokio::test]
async fn a_reset_in_mid_answer_is_retried_and_spares_other_streams() {
    for version in VERSIONS {
        let dsh = start_on_one_thread(version).await;
        let (reply, gate) = Answer::saying(Chat, "Still here.").held_at(1);
        let mut other = begin(&dsh, "other", reply).await;
        let (reply, reset) =
            Answer::new(Chat).text(["Half"]).unfinished().then(Step::Reset).held_at(1);
        let mut viewer = begin(&dsh, "reset", reply).await;

        reset.notify_one();
        assert_eq!(viewer.event("llm/retry").await["failure"]["code"], "TRANSPORT");
        assert_completes_with(&mut viewer, "Fine.").await;
        gate.notify_one();
        assert_completes_with(&mut other, "Still here.").await;
        assert_requests(&dsh, 3, version);
        assert_eq!(connections(&dsh), if version == Version::HTTP_2 { 1 } else { 3 });
    }
}

#[tokio::test]
async fn every_answer_on_a_broken_connection_is_retried_on_a_new_one() {
    for version in VERSIONS {
        let dsh = start_on_one_thread(version).await;
        let first = begin(&dsh, "first", Answer::stalling(Chat, "Hm")).await;
        let second = begin(&dsh, "second", Answer::stalling(Chat, "Hm")).await;
        dsh.mock.break_tls_connections();
        for mut viewer in [first, second] {
            assert_eq!(viewer.event("llm/retry").await["failure"]["code"], "TRANSPORT");
            assert_completes_with(&mut viewer, "Fine.").await;
        }
        assert_requests(&dsh, 4, version);
    }
}

#[tokio::test]
async fn a_provider_with_an_untrusted_or_wrongly_named_certificate_is_sent_nothing() {
    let (trusted, unknown) = (Authority::new("trusted"), Authority::new("unknown"));
    for (issuer, host, cause) in
        [(&unknown, HOST, "UnknownIssuer"), (&trusted, "other.invalid", "not valid for name")]
    {
        let provider = issuer.provider(host, Version::HTTP_2).await;
        let dsh = serve(Chat, provider, &trusted, 1, "").await;
        let mut viewer = new_session(&dsh, "s").await;
        dsh.prompt("s", "Go.").await;
        let reason = viewer.turn_end().await;
        assert_eq!(reason["error"]["code"], "TRANSPORT", "{reason}");
        assert!(reason["error"]["message"].as_str().unwrap().contains(cause), "{reason}");
        assert_eq!((dsh.mock.received().len(), of_type(&viewer.events, "llm/retry").len()), (0, 0));
    }
}
