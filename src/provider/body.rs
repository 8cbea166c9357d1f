//! The bytes of a request. A history may hold hundreds of megabytes of images, so its JSON is made
//! with a marker for each, and each image is read from the store only as its turn to be sent comes.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use dsh_storage::model::{Block, Failure};
use dsh_storage::{ContentId, Store};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::{Dialect, Image, Protocol, Request, encode, failure};
use crate::lane::Lane;
use crate::{images, limits};

/// A multiple of three, so that the base64 of the pieces adds up to that of the whole.
const PIECE_BYTES: usize = 48 << 10;
/// An image this small is no more than its connection's buffers.
const UNCOUNTED_BYTES: usize = 256 << 10;
const READS_AT_ONCE: usize = 2;

/// The store's images.
pub(crate) struct ImageSource {
    store: Arc<Store>,
    reads: Lane,
}

#[derive(Clone, Copy)]
struct StoredImage {
    id: ContentId,
    media_type: &'static str,
    len: usize,
}

enum Section {
    Json(Bytes),
    Image(StoredImage),
}

pub(super) struct Body {
    sections: Vec<Section>,
    source: Arc<ImageSource>,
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
        format!("image {id} cannot be read, so the model was not called: {cause}"),
    )
}

impl ImageSource {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, reads: Lane::new(READS_AT_ONCE) }
    }

    /// Gives `look` the image's bytes, or `None` if the store never had them.
    async fn read<T: Send + 'static>(
        &self,
        id: ContentId,
        look: impl FnOnce(Option<Vec<u8>>) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let store = self.store.clone();
        let read = self.reads.run(move || store.attachment(id).map(look)).await;
        read.map_err(|error| unreadable(id, error))?.map_err(|error| unreadable(id, error))
    }

    /// Every image of the request that can be sent. Each is read once here, so that one that is
    /// damaged stops the request before any of it has left.
    async fn survey(&self, request: &Request) -> Result<HashMap<ContentId, StoredImage>, Failure> {
        let mut found = HashMap::new();
        for block in request.messages.iter().flat_map(|message| &message.content) {
            if let Block::Image { attachment, offloaded: false } = block
                && let Some(id) = ContentId::parse(&attachment.attachment_id)
                && !found.contains_key(&id)
            {
                let describe = move |bytes: Option<Vec<u8>>| {
                    let bytes = bytes?;
                    Some(StoredImage {
                        id,
                        media_type: images::media_type(&bytes)?,
                        len: bytes.len(),
                    })
                };
                found.extend(self.read(id, describe).await?.map(|image| (id, image)));
            }
        }
        Ok(found)
    }

    async fn base64(
        self: Arc<Self>,
        StoredImage { id, len, .. }: StoredImage,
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
        source: Arc<ImageSource>,
    ) -> Result<Self, Failure> {
        let images = source.survey(&request).await?;
        // A long history takes milliseconds to encode, which other streams must not wait for.
        let encoding = tokio::task::spawn_blocking(move || {
            // It is random, so no text of the history can hold it.
            let marker = uuid::Uuid::new_v4().to_string();
            let placeholder = |id| {
                let media_type = images.get(&id)?.media_type;
                Some(Image { media_type, base64: format!("{marker}{id}{marker}") })
            };
            let json = encode(protocol, dialect, &request, &placeholder).to_string();
            if images.is_empty() {
                return vec![Section::Json(json.into())];
            }
            let section = |(position, text): (usize, &str)| match ContentId::parse(text) {
                Some(id) if position % 2 == 1 => Section::Image(images[&id]),
                _ => Section::Json(Bytes::copy_from_slice(text.as_bytes())),
            };
            json.split(&marker).enumerate().map(section).collect()
        });
        let sections =
            encoding.await.map_err(|error| Failure::new(failure::UNKNOWN, error.to_string()))?;
        Ok(Self { sections, source })
    }

    /// Some providers refuse a request that does not state this.
    pub fn len(&self) -> usize {
        let len = |section: &Section| match section {
            Section::Json(json) => json.len(),
            Section::Image(image) => image.len.div_ceil(3) * 4,
        };
        self.sections.iter().map(len).sum()
    }

    pub fn into_http(self, memory: ImageMemory) -> reqwest::Body {
        let Self { sections, source } = self;
        // Unlike a stream, plain bytes can be sent again if a pooled connection proves closed.
        if let [Section::Json(json)] = &sections[..] {
            return json.clone().into();
        }
        let pieces = move |section| match section {
            Section::Json(json) => stream::iter([Ok(json)]).boxed(),
            Section::Image(image) => {
                stream::once(source.clone().base64(image, memory.clone())).try_flatten().boxed()
            }
        };
        reqwest::Body::wrap_stream(
            stream::iter(sections).flat_map(pieces).map_err(|failure| failure.message),
        )
    }
}
