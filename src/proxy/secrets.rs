//! Takes a request's keys, and the service's own, out of what is stored.

use std::sync::Arc;

use axum::http;
use dsh_storage::json;
use dsh_storage::model::{Accumulator, Chunk, Delta, Record};
use futures_util::{StreamExt, stream};
use reqwest::Response;
use reqwest::header::CONTENT_LENGTH;

use crate::redact::{MASK, Redactor};
use crate::wire::failure;

pub(super) struct Secrets {
    own: Vec<String>,
    configured: Arc<Redactor>,
}

/// Local servers are given words such as `anything`, and masking those would garble the text.
fn is_placeholder(key: &str) -> bool {
    key.len() < if key.contains(|c: char| c.is_ascii_digit()) { 8 } else { 16 }
}

impl Secrets {
    pub fn new(mut own: Vec<String>, configured: Arc<Redactor>) -> Self {
        own.retain(|key| !is_placeholder(key));
        Self { own, configured }
    }

    pub fn mask(&self, text: &str) -> String {
        self.own.iter().fold(self.configured.output_sparing(text, is_placeholder), |text, key| {
            text.replace(key, MASK)
        })
    }

    pub fn mask_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        // Many times as fast as cutting it into chunks.
        if let Ok(text) = str::from_utf8(bytes) {
            return self.mask(text).into_bytes();
        }
        let mut masked = Vec::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            masked.extend_from_slice(self.mask(chunk.valid()).as_bytes());
            masked.extend_from_slice(chunk.invalid());
        }
        masked
    }

    /// A provider repeats a key that it refuses, and the client was never to know ours.
    pub async fn mask_refusal(&self, mut response: Response) -> Response {
        let (status, mut headers) = (response.status(), response.headers().clone());
        for value in headers.values_mut() {
            *value = self.mask_bytes(value.as_bytes()).try_into().unwrap_or_else(|_| value.clone());
        }
        let (mut body, mut cut) = (Vec::new(), None);
        while body.len() < failure::BODY_BYTES && cut.is_none() {
            match response.chunk().await {
                Ok(Some(piece)) => body.extend_from_slice(&piece),
                Ok(None) => break,
                Err(error) => cut = Some(Err(error)),
            }
        }
        let masked = self.mask_bytes(&body);
        if masked != body {
            headers.remove(CONTENT_LENGTH);
        }
        let pieces =
            stream::iter([Ok(masked.into())].into_iter().chain(cut)).chain(response.bytes_stream());
        let mut masked = http::Response::new(reqwest::Body::wrap_stream(pieces));
        (*masked.status_mut(), *masked.headers_mut()) = (status, headers);
        masked.into()
    }

    /// `None` if the answer has no secret. A secret spans deltas, so their run becomes one delta.
    pub fn mask_answer(&self, stream: &[Record]) -> Option<Vec<Record>> {
        let mask = |record: &Record| match record {
            Record::Run(run) => {
                let text =
                    Some(self.mask(run.joined().text)).filter(|it| it != run.joined().text)?;
                Some((*run.times().last()?, Chunk::from(Delta { text: &text, ..run.joined() })))
            }
            Record::Chunk(timed) => {
                let plain = json::to_string(&timed.chunk);
                let masked = Some(self.mask(&plain)).filter(|it| *it != plain)?;
                Some((timed.time, json::parse(&masked).ok()?))
            }
        };
        let changes: Vec<_> = stream.iter().map(mask).collect();
        changes.iter().flatten().next()?;
        let mut masked = Accumulator::default();
        for (record, change) in stream.iter().zip(changes) {
            match change {
                Some((time, chunk)) => masked.push(time, &chunk),
                None => masked.push_record(record),
            }
        }
        Some(masked.into_records())
    }
}
