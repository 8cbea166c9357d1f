//! Embeds the service as a library, and wraps every answer's stream in a middleware.
//!
//! `cargo run --example middleware` asks the demo provider one question, and prints it shouted.

use dsh::api::methods::{ContentPart, Create, Prompt};
use dsh::client::{Client, Frame, StreamFrame};
use dsh::config::{Config, DEMO};
use dsh::provider::Request;
use dsh::runtime::{ChunkStream, Middleware, Next};
use dsh::storage::Store;
use dsh::storage::model::{Block, Chunk, Failure, expand};
use dsh::{Server, Service};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;

struct Shout;

impl Middleware for Shout {
    fn call<'a>(
        &'a self,
        request: Request,
        next: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>> {
        Box::pin(async move { Ok(next.run(request).await?.map(shout).boxed()) })
    }
}

/// Viewers show deltas, but a block's end is what the message keeps, so both change.
fn shout(mut chunk: Chunk) -> Chunk {
    match &mut chunk {
        Chunk::TextDelta { text, .. } => *text = text.to_uppercase(),
        Chunk::BlockEnd { block, .. } => {
            if let Block::Text { text } = &mut **block {
                *text = text.to_uppercase();
            }
        }
        _ => {}
    }
    chunk
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let config = Config { provider: Some(DEMO.to_owned()), ..Config::default() };
    let service = Service::new(Store::open(dir.path())?, config, vec![Box::new(Shout)])?;
    let server = Server::start(service.clone(), dir.path(), "127.0.0.1:0".parse()?, None).await?;

    let session_id = service.call(Create::default()).await?.session_id;
    let mut socket = Client::new(server.address().clone())?.follow(&session_id).await?;
    socket.next().await?;
    let content = vec![ContentPart::Text { text: "Can you hear me?".to_owned() }];
    service.call(Prompt { session_id, content, ..Prompt::default() }).await?;
    loop {
        match socket.next().await? {
            Frame::Stream { frame: StreamFrame::Chunks { stream, .. } } => {
                for timed in expand(&stream) {
                    if let Chunk::TextDelta { text, .. } = timed.chunk {
                        print!("{text}");
                    }
                }
            }
            Frame::Event { event } if event["type"] == "turn/end" => break,
            _ => {}
        }
    }
    server.stop().await;
    Ok(())
}
