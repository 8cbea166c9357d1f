//! The settings of every HTTP request that we make.

use reqwest::Url;

/// An HTTP client for `url` that follows no redirect, since one could carry a key to another host.
pub(crate) fn http_client(url: &Url) -> reqwest::Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("dsh/", env!("CARGO_PKG_VERSION")));
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // Saves loading the system's certificates, which a machine need not even have.
        builder = builder.tls_certs_only([]);
    }
    builder.build()
}
