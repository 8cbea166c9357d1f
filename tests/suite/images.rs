//! Images on their way from the store to a provider.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

/// A PNG of one pixel, followed by noise that does not compress.
fn noisy_png(seed: u64, len: usize) -> Vec<u8> {
    let mut noise = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    [BASE64_STANDARD.decode(PIXEL).unwrap(), noise].concat()
}

fn image(bytes: &[u8]) -> Value {
    json!({"type": "image", "mediaType": "image/png", "data": BASE64_STANDARD.encode(bytes)})
}

#[tokio::test]
async fn images_of_any_length_arrive_whole_in_a_request_of_stated_length() {
    let (dsh, mut viewer) = start(Messages, "").await;
    let images = [200_000, 200_001, 200_002, 200_000].map(|len| image(&noisy_png(1, len)));
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": images})).await;
    viewer.turn_end().await;
    let request = dsh.mock.received().remove(0);
    assert_eq!(request.headers["content-length"], request.body.to_string().len().to_string());
    for (position, image) in images.iter().enumerate() {
        assert!(
            request.body["messages"][0]["content"][position]["source"]["data"] == image["data"]
        );
    }
}

#[tokio::test]
async fn an_image_that_cannot_be_read_fails_the_turn_and_no_model_is_called() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let png = noisy_png(2, 50_000);
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image(&png)]})).await;
    viewer.turn_end().await;
    dsh.stop("TERM").await;
    let path = dsh.path("data/sessions.v2.redb");
    let mut file = std::fs::read(&path).unwrap();
    let copies: Vec<_> = memchr::memmem::find_iter(&file, &png[1000..1032]).collect();
    assert!(!copies.is_empty());
    copies.into_iter().for_each(|at| file[at] ^= 1);
    std::fs::write(path, file).unwrap();

    dsh.serve().await;
    let mut viewer = dsh.follow("s").await;
    dsh.prompt("s", "What was in it?").await;
    assert_eq!(viewer.turn_end().await["error"]["code"], "STORAGE");
    assert_eq!(dsh.mock.received().len(), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn turns_do_not_hold_all_the_images_of_their_sessions() {
    let (mut dsh, mut viewer) = start(Messages, "").await;
    dsh.mock.improvise(|protocol, _| Answer::saying(protocol, "Nice."));
    let images: Vec<_> = (0..15).map(|seed| image(&noisy_png(seed, 2 << 20))).collect();
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": images})).await;
    viewer.turn_end().await;
    dsh.stop("TERM").await;
    dsh.serve().await;

    let idle = dsh.memory("VmHWM");
    let turn_in_a_fork = async |_| {
        let fork = dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"].take();
        let mut viewer = dsh.follow(fork.as_str().unwrap()).await;
        dsh.prompt(fork.as_str().unwrap(), "And now?").await;
        viewer.turn_end().await["kind"].take()
    };
    assert_eq!(join_all((0..6).map(turn_in_a_fork)).await, ["completed"; 6]);
    let grown = dsh.memory("VmHWM") - idle;
    assert!(grown < 120 << 10, "{grown} KiB for 180 MiB of images");
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn many_downloads_of_a_large_image_at_once_take_turns() {
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let png = noisy_png(3, 12 << 20);
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image(&png)]})).await;
    viewer.turn_end().await;
    dsh.stop("TERM").await;
    dsh.serve().await;
    let attachment = format!("/api/attachment?id={}", dsh::storage::ContentId::of(&png));
    for (path, callers) in [(&attachment[..], 40), ("/api/session.export?sessionId=s", 16)] {
        let downloads = join_all((0..callers).map(|_| dsh.get(path).send())).await;
        let served =
            downloads.into_iter().map(Result::unwrap).filter(|reply| reply.status() == 200);
        // One that has long lain unread is cut, to make room for those that wait.
        let bodies = join_all(served.map(reqwest::Response::bytes)).await;
        let whole = Vec::from_iter(bodies.into_iter().flatten());
        assert!(!whole.is_empty() && whole.iter().all(|body| body.len() >= png.len()));
    }
    assert!(dsh.memory("VmHWM") < 550 << 10, "{} KiB", dsh.memory("VmHWM"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provider_that_does_not_read_its_images_holds_up_no_other() {
    let deaf = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = format!(
        "providers.deaf = {{ base_url = 'http://{}', models = ['m'] }}",
        deaf.local_addr().unwrap()
    );
    let (dsh, mut viewer) = start(Chat, &config).await;
    dsh.mock.improvise(|protocol, _| Answer::saying(protocol, "Nice."));
    let png = noisy_png(4, 16 << 20);
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image(&png)]})).await;
    viewer.turn_end().await;
    let mut unread = Vec::new();
    for _ in 0..=dsh::limits::IMAGES_IN_FLIGHT_BYTES / png.len() {
        let fork = dsh.ok("session.fork", json!({"sessionId": "s"})).await["sessionId"].take();
        dsh.ok("session.configure", json!({"sessionId": fork, "provider": "deaf"})).await;
        dsh.prompt(fork.as_str().unwrap(), "Look again.").await;
        unread.push(deaf.accept().await.unwrap());
    }
    dsh.prompt("s", "Look again.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
}
