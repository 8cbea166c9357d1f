//! The bytes of a request. A history may hold hundreds of megabytes of images and PDFs, so its JSON
//! is made with a mark for each, and each is read from the store only as its turn to be sent comes.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use dsh_storage::model::{Attachment, Block, Failure};
use dsh_storage::{ContentId, Store};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::{Attached, Dialect, Encoded, Protocol, Request, encode, failure};
use crate::lane::Lane;
use crate::lane::apart;
use crate::{files, images, limits};

/// A multiple of three, so that the base64 of the pieces adds up to that of the whole.
const PIECE_BYTES: usize = 48 << 10;
/// An image this small is no more than its connection's buffers.
const UNCOUNTED_BYTES: usize = 256 << 10;
const READS_AT_ONCE: usize = 2;

/// It is random and is shown to no one, so no text of a history can hold it.
pub static ATTACHMENT_MARK: LazyLock<String> = LazyLock::new(|| uuid::Uuid::new_v4().to_string());

/// The store's images and files.
pub(crate) struct AttachmentSource {
    store: Arc<Store>,
    reads: Lane,
}

#[derive(Clone, Copy)]
struct StoredBinary {
    id: ContentId,
    media_type: &'static str,
    len: usize,
}

enum Found {
    Text(String),
    Binary(StoredBinary),
}

impl Found {
    fn of(id: ContentId, bytes: &[u8], is_file: bool) -> Option<Self> {
        let media_type = match is_file {
            false => images::media_type(bytes)?,
            true if files::is_pdf(bytes) => Attachment::PDF,
            true => return files::text(bytes).map(Self::Text),
        };
        Some(Self::Binary(StoredBinary { id, media_type, len: bytes.len() }))
    }
}

enum Section {
    Json(Bytes),
    Binary(StoredBinary),
}

pub(super) struct Body {
    /// With each attachment as its id between two marks.
    pub json: Bytes,
    sections: Vec<Section>,
    source: Arc<AttachmentSource>,
}

/// The memory for images on their way to one provider. Each has its own, since a provider that reads
/// slowly keeps its share for as long as it likes.
#[derive(Clone, Debug)]
pub(super) struct ImageMemory(Arc<Semaphore>);

impl Default for ImageMemory {
    fn default() -> Self {
        Self(Semaphore::new(limits::IMAGES_IN_FLIGHT_BYTES).into())
    }
}

fn unreadable(id: ContentId, cause: impl std::fmt::Display) -> Failure {
    Failure::new(
        failure::STORAGE,
        format!("attachment {id} cannot be read, so the model was not called: {cause}"),
    )
}

impl AttachmentSource {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, reads: Lane::new(READS_AT_ONCE) }
    }

    /// Gives `look` the attachment's bytes, or `None` if the store never had them.
    async fn read<T: Send + 'static>(
        &self,
        id: ContentId,
        look: impl FnOnce(Option<Vec<u8>>) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let store = self.store.clone();
        let read = self.reads.run(move || store.attachment(id).map(look)).await;
        read.map_err(|error| unreadable(id, error))?.map_err(|error| unreadable(id, error))
    }

    /// Every attachment of the request that can be sent. Each is read once here, so that one that is
    /// damaged stops the request before any of it has left.
    async fn survey(&self, request: &Request) -> Result<HashMap<ContentId, Found>, Failure> {
        let mut found = HashMap::new();
        for block in request.messages.iter().flat_map(|message| &message.content) {
            let (attachment, is_file) = match block {
                Block::Image { attachment, offloaded: false } => (attachment, false),
                Block::File { attachment } if attachment.media_type.is_some() => (attachment, true),
                _ => continue,
            };
            if let Some(id) = ContentId::parse(&attachment.attachment_id)
                && !found.contains_key(&id)
            {
                let describe = move |bytes: Option<Vec<u8>>| Found::of(id, &bytes?, is_file);
                found.extend(self.read(id, describe).await?.map(|it| (id, it)));
            }
        }
        Ok(found)
    }

    async fn base64(
        self: Arc<Self>,
        StoredBinary { id, len, .. }: StoredBinary,
        ImageMemory(memory): ImageMemory,
    ) -> Result<BoxStream<'static, Result<Bytes, Failure>>, Failure> {
        let memory = if len > UNCOUNTED_BYTES {
            memory.acquire_many_owned(len as u32).await.ok()
        } else {
            None
        };
        let bytes =
            self.read(id, |bytes| bytes).await?.ok_or_else(|| unreadable(id, "it was deleted"))?;
        let pieces = stream::iter((0..len).step_by(PIECE_BYTES)).then(async |start| {
            // This runs on the thread that stamps tokens.
            tokio::task::yield_now().await;
            start
        });
        let encode = move |start: usize| {
            let _held_until_sent = &memory;
            Ok(BASE64_STANDARD.encode(&bytes[start..len.min(start + PIECE_BYTES)]).into())
        };
        Ok(pieces.map(encode).boxed())
    }
}

impl Body {
    pub async fn new(
        protocol: Protocol,
        dialect: Dialect,
        request: Request,
        source: Arc<AttachmentSource>,
    ) -> Result<Self, Failure> {
        let found = source.survey(&request).await?;
        // A long history takes milliseconds to encode, which other streams must not wait for.
        let encoding = apart(move || {
            let marker = &*ATTACHMENT_MARK;
            let attached = |id| {
                Some(match found.get(&id)? {
                    Found::Text(text) => Attached::Text(text.clone()),
                    Found::Binary(StoredBinary { media_type, .. }) => Attached::Binary(Encoded {
                        media_type,
                        base64: format!("{marker}{id}{marker}"),
                    }),
                })
            };
            let json =
                dsh_storage::json::to_string(&encode(protocol, dialect, &request, &attached));
            if found.is_empty() {
                let json = Bytes::from(json);
                return (vec![Section::Json(json.clone())], json);
            }
            let section = |(position, text): (usize, &str)| match ContentId::parse(text)
                .and_then(|id| found.get(&id))
            {
                Some(Found::Binary(stored)) if position % 2 == 1 => Section::Binary(*stored),
                _ => Section::Json(Bytes::copy_from_slice(text.as_bytes())),
            };
            (json.split(marker).enumerate().map(section).collect(), json.into())
        });
        let (sections, json) =
            encoding.await.map_err(|error| Failure::new(failure::UNKNOWN, error.to_string()))?;
        Ok(Self { json, sections, source })
    }

    /// Some providers refuse a request that does not state this.
    pub fn len(&self) -> usize {
        let len = |section: &Section| match section {
            Section::Json(json) => json.len(),
            Section::Binary(stored) => stored.len.div_ceil(3) * 4,
        };
        self.sections.iter().map(len).sum()
    }

    pub fn into_http(self, memory: ImageMemory) -> reqwest::Body {
        let Self { sections, source, .. } = self;
        // Unlike a stream, plain bytes can be sent again if a pooled connection proves closed.
        if let [Section::Json(json)] = &sections[..] {
            return json.clone().into();
        }
        let pieces = move |section| match section {
            Section::Json(json) => stream::iter([Ok(json)]).boxed(),
            Section::Binary(stored) => {
                stream::once(source.clone().base64(stored, memory.clone())).try_flatten().boxed()
            }
        };
        reqwest::Body::wrap_stream(
            stream::iter(sections).flat_map(pieces).map_err(|failure| failure.message),
        )
    }
}
