//! The server-sent events of an MCP server, each with its message mended. The usual parser would end
//! the stream at one byte that is not UTF-8.

use std::io;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sse_stream::{Error, Sse};
use tokio::io::AsyncBufRead;

use super::messages::{MESSAGE_BYTES, Mender, read_line, too_large};

pub(super) type Events = BoxStream<'static, Result<Sse, Error>>;

pub(super) fn events(body: impl AsyncBufRead + Send + Unpin + 'static, mender: Mender) -> Events {
    let events = stream::try_unfold(body, async |mut body| {
        io::Result::Ok(next_event(&mut body).await?.map(|event| (event, body)))
    });
    let events = events.map_ok(move |mut event| {
        event.data = event.data.map(|data| mender.mend(data.as_bytes()));
        event
    });
    events.map_err(|error| Error::Body(error.into())).boxed()
}

async fn next_event(body: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Sse>> {
    let mut event = Sse::default();
    loop {
        let line = read_line(body).await?;
        if line.len() + event.data.as_ref().map_or(0, String::len) >= MESSAGE_BYTES {
            return Err(too_large());
        }
        let text = String::from_utf8_lossy(&line);
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if !line.ends_with(b"\n") {
            return Ok(None);
        }
        if text.is_empty() && event != Sse::default() {
            return Ok(Some(event));
        }
        let (field, value) = text.split_once(':').unwrap_or((text, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            "data" => event.data.get_or_insert_default().extend([value, "\n"]),
            "event" => event.event = Some(value.to_owned()),
            "id" => event.id = Some(value.to_owned()),
            "retry" => event.retry = value.parse().ok(),
            _ => {}
        }
    }
}
