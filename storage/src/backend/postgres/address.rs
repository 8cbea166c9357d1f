//! A database's URL, with `sslmode` and `sslrootcert` as libpq reads them. No error quotes the URL,
//! since it may hold a password.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::backend::{Result, StoreError};

fn invalid(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Invalid(format!("the database's URL {cause}"))
}

pub(super) fn parse(url: &str) -> Result<(Config, MakeRustlsConnect)> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut mode, mut roots, mut others) = ("prefer", None, Vec::new());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some(("sslmode", value)) => mode = value,
            Some(("sslrootcert", path)) => {
                roots = Some(percent_decode_str(path).decode_utf8_lossy())
            }
            _ => others.push(pair),
        }
    }
    let is_url = base.starts_with("postgres://") || base.starts_with("postgresql://");
    // A stray `@` would make the end of the password pass for a host, which errors may name.
    let config = format!("{base}?{}", others.join("&"))
        .parse::<Config>()
        .ok()
        .filter(|_| is_url && base.matches('@').count() < 2);
    let mut config = config.ok_or_else(|| {
        invalid("must be like postgres://user:password@host/name, with any of `@/?%` in the password percent-encoded, and with known parameters only")
    })?;
    config.ssl_mode(match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(invalid(
                "has an sslmode other than disable, prefer, require or verify-full",
            ));
        }
    });
    if config.get_application_name().is_none() {
        config.application_name("dsh");
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(5));
    }
    let tls = tls(mode.starts_with("verify"), roots.as_deref())?;
    Ok((config, MakeRustlsConnect::new(tls)))
}

fn tls(must_verify: bool, roots: Option<&str>) -> Result<ClientConfig> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions().map_err(invalid)?;
    let builder = match roots {
        Some(path) if path != "system" => {
            let mut roots = RootCertStore::empty();
            let unreadable =
                |error| invalid(format!("names an sslrootcert that cannot be read: {error}"));
            let found = CertificateDer::pem_file_iter(path).map_err(unreadable)?;
            roots.add_parsable_certificates(found.flatten());
            builder.with_root_certificates(roots)
        }
        None if !must_verify => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(provider)))
        }
        _ => builder.with_platform_verifier().map_err(invalid)?,
    };
    Ok(builder.with_no_client_auth())
}

/// `prefer` and `require` encrypt, and do not ask who the server is.
#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
