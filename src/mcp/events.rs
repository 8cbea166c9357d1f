//! The server-sent events of an MCP server, each with its message mended. The usual parser would end
//! the stream at one byte that is not UTF-8.

use std::io;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sse_stream::{Error, Sse};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

use super::messages::{MESSAGE_BYTES, Members, Mender, too_large};

pub(super) type Events = BoxStream<'static, Result<Sse, Error>>;

pub(super) fn events(body: impl AsyncBufRead + Send + Unpin + 'static, mender: Mender) -> Events {
    let events = stream::try_unfold(Lines { body, is_after_cr: false }, async |mut lines| {
        io::Result::Ok(next_event(&mut lines).await?.map(|event| (event, lines)))
    });
    let events = events.map_ok(move |mut event| {
        event.data = event.data.map(|data| mender.mend(data.as_bytes()));
        event
    });
    events.map_err(|error| Error::Body(error.into())).boxed()
}

/// Lines that end in CR, LF or both.
struct Lines<R> {
    body: R,
    is_after_cr: bool,
}

impl<R: AsyncBufRead + Unpin> Lines<R> {
    /// The next line without its end, or `None` at the end of the body.
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        // A flood of short lines must let the thread's other tasks run.
        tokio::task::coop::consume_budget().await;
        let mut line = Vec::new();
        while line.len() < MESSAGE_BYTES {
            let bytes = self.body.fill_buf().await?;
            if bytes.is_empty() {
                return Ok((!line.is_empty()).then_some(line));
            }
            if std::mem::take(&mut self.is_after_cr) && bytes.starts_with(b"\n") {
                self.body.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
            let length = end.unwrap_or(bytes.len());
            line.extend_from_slice(&bytes[..length]);
            self.is_after_cr = bytes.get(length) == Some(&b'\r');
            self.body.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(Some(line));
            }
        }
        Err(too_large())
    }
}

async fn next_event(lines: &mut Lines<impl AsyncBufRead + Unpin>) -> io::Result<Option<Sse>> {
    let mut event = Sse::default();
    loop {
        let Some(line) = lines.next().await? else {
            // Some servers leave out the last blank line. An event that was cut short is dropped,
            // so that its id does not count as received.
            let is_whole = event.data.as_deref().and_then(Members::of).is_some();
            return Ok(is_whole.then_some(event));
        };
        if line.len() + event.data.as_ref().map_or(0, String::len) >= MESSAGE_BYTES {
            return Err(too_large());
        }
        let text = String::from_utf8_lossy(&line);
        let text = text.trim_start_matches('\u{feff}');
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
