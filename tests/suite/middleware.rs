//! The service as a library, with middleware of the host's own.

use dsh::Service;
use dsh::api::methods::{ContentPart, Create, Prompt, Replay, SessionStats};
use dsh::config::Config;
use dsh::provider::Request;
use dsh::runtime::{ChunkStream, Middleware, Next};
use dsh::storage::Store;
use dsh::storage::model::{Block, Chunk, Failure, assemble};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};

use crate::support::eventually;

/// Does what the prompt tells it to.
struct Obedient;

impl Middleware for Obedient {
    fn call<'a>(
        &'a self,
        request: Request,
        next: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>> {
        Box::pin(async move {
            match &request.messages.last().unwrap().text()[..] {
                "refuse" => Err(Failure::new("POLICY", "not allowed")),
                "panic" => Ok(stream::repeat_with(|| panic!("on purpose")).boxed()),
                "truncate" => Ok(next.run(request).await?.take(2).boxed()),
                _ => Ok(stream::iter([
                    Chunk::text(0, "canned"),
                    Chunk::Finish { reason: Default::default(), replay_state: None },
                    Chunk::text(0, "late"),
                ])
                .boxed()),
            }
        })
    }
}

#[tokio::test]
async fn middleware_can_refuse_wrap_or_replace_and_every_attempt_still_ends_in_one_finish() {
    let dir = tempfile::tempdir().unwrap();
    let config = Config::parse("provider = 'demo'\nlimits.retries = 0").unwrap();
    let service =
        Service::new(Store::open(dir.path()).unwrap(), config, vec![Box::new(Obedient)]).unwrap();
    let session_id = service.call(Create::default()).await.unwrap().session_id;
    for text in ["refuse", "panic", "truncate", "replace"] {
        let content = vec![ContentPart::Text { text: text.to_owned() }];
        service
            .call(Prompt { session_id: session_id.clone(), content, ..Prompt::default() })
            .await
            .unwrap();
    }
    let attempts = async || {
        service
            .call(SessionStats { session_id: session_id.clone(), from_seq: None, before_seq: None })
            .await
            .unwrap()
            .stats
            .attempts
    };
    eventually("four attempts", async || attempts().await.len() == 4).await;
    let attempts = attempts().await;
    let codes: Vec<_> = attempts
        .iter()
        .map(|attempt| attempt.failure.as_ref().map(|failure| &failure.code[..]))
        .collect();
    assert_eq!(codes, [Some("POLICY"), Some("UNKNOWN"), Some("STREAM_CLOSED"), None]);
    let replaced = service
        .call(Replay { session_id: session_id.clone(), seq: attempts[3].seq })
        .await
        .unwrap();
    assert_eq!(assemble(&replaced.stream).blocks(), [Block::text("canned")]);
}
