//! Providers that are reached through a SOCKS proxy.

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Joins one client to `provider` whatever it asks for, and gives the address that it asked for, in
/// the form of RFC 1928.
async fn relay(listener: TcpListener, provider: String) -> Vec<u8> {
    let (mut client, _) = listener.accept().await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), 5);
    let mut methods = vec![0; client.read_u8().await.unwrap().into()];
    client.read_exact(&mut methods).await.unwrap();
    client.write_all(&[5, 0]).await.unwrap();
    let [.., kind] = client.read_u32().await.unwrap().to_be_bytes();
    let mut address = vec![0; if kind == 1 { 4 } else { client.read_u8().await.unwrap().into() }];
    client.read_exact(&mut address).await.unwrap();
    client.read_u16().await.unwrap();
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
    let mut provider = TcpStream::connect(provider).await.unwrap();
    tokio::spawn(async move { copy_bidirectional(&mut client, &mut provider).await });
    address
}

#[tokio::test]
async fn a_provider_is_reached_through_a_socks_proxy() {
    // Both hosts mean this machine, yet neither is spelt as those that skip the proxy are.
    for (variable, scheme, host, asked_for) in [
        ("ALL_PROXY", "socks5h", "model.localhost", &b"model.localhost"[..]),
        ("HTTP_PROXY", "socks5", "0.0.0.0", &[0; 4]),
    ] {
        let dsh = Dsh::new(Chat, "limits.retries = 0").await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("{scheme}://{}", listener.local_addr().unwrap());
        let relayed = tokio::spawn(relay(listener, dsh.mock.url.replace("http://", "")));
        let url = dsh.mock.url.replace("127.0.0.1", host);
        let mut chat =
            dsh.command(&["chat", "--base-url", &url, "--model", "m", "--protocol", "chat", "Hi."]);
        let output = Output::of(chat.env(variable, proxy).spawn().unwrap()).await;
        assert_eq!(output.stdout, "Fine.\n", "{}", output.stderr);
        assert_eq!(tokio::time::timeout(PATIENCE, relayed).await.unwrap().unwrap(), asked_for);
    }
}

#[tokio::test]
async fn https_goes_through_a_socks_proxy_too() {
    let dsh = Dsh::new(Chat, "limits.retries = 0").await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("socks5h://{}", listener.local_addr().unwrap());
    let relayed = tokio::spawn(relay(listener, dsh.mock.url.replace("http://", "")));
    let url = dsh.mock.url.replace("http://127.0.0.1", "https://model.localhost");
    let mut chat = dsh.command(&["chat", "--base-url", &url, "--model", "m", "Hi."]);
    let _running = chat.env("HTTPS_PROXY", proxy).spawn().unwrap();
    assert_eq!(tokio::time::timeout(PATIENCE, relayed).await.unwrap().unwrap(), b"model.localhost");
}
