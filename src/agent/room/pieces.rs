//! Messages as plain text, cut into pieces that each fit one request.

use std::collections::VecDeque;
use std::fmt::Write;

use dsh_storage::model::{Block, Message, Role};
use dsh_storage::{ContentId, Store};

use crate::files;

/// A message that is shortened keeps at least this much.
const LEAST_BYTES: usize = 200;

/// The text that has yet to be summarised, a paragraph for each message.
pub struct Unread(VecDeque<String>);

/// The start and the end of `text`, which tell more than its middle.
pub fn shortened(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.to_owned();
    }
    let (start, end) = (
        text.floor_char_boundary(most_bytes / 2),
        text.ceil_char_boundary(text.len() - most_bytes / 2),
    );
    format!("{}\n[…]\n{}", &text[..start], &text[end..])
}

fn paragraph(message: &Message, store: &Store) -> String {
    let mut text = match message.role {
        _ if message.is_summary() => "Earlier summary:",
        Role::User if message.is_prompt() => "User:",
        Role::Assistant => "Assistant:",
        Role::Tool => "Tool result:",
        _ => "Context:",
    }
    .to_owned();
    for block in &message.content {
        match block {
            Block::Text { text: said } => write!(text, " {said}"),
            Block::ToolCall(call) => write!(text, " (calls {} with {})", call.name, call.arguments),
            Block::Image { .. } => write!(text, " (an image)"),
            Block::File { attachment } => {
                let id = ContentId::parse(&attachment.attachment_id)
                    .filter(|_| attachment.media_type.is_some());
                let bytes =
                    id.and_then(|id| store.attachment(id).ok()?).filter(|it| !files::is_pdf(it));
                let content = bytes.and_then(|bytes| files::text(&bytes)).unwrap_or_default();
                write!(
                    text,
                    " (the file {:?}) {content}",
                    attachment.name.as_deref().unwrap_or_default()
                )
            }
            _ => Ok(()),
        }
        .expect("a string takes any text");
    }
    text + "\n\n"
}

impl Unread {
    /// It blocks, as it reads files from the store.
    pub fn of<'a>(messages: impl Iterator<Item = &'a Message>, store: &Store) -> Self {
        Self(messages.map(|message| paragraph(message, store)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next piece, which stays unread until [`Self::advance`]. If the text would take more than
    /// `pieces` pieces, it is first thinned to about that many.
    pub fn next_piece(&mut self, piece_bytes: usize, pieces: usize) -> String {
        self.thin_to(piece_bytes.saturating_mul(pieces));
        let mut piece = String::new();
        for paragraph in &self.0 {
            // The last piece takes what thinning has left over.
            let room = if pieces == 1 { usize::MAX } else { piece_bytes - piece.len() };
            piece += &paragraph[..paragraph.floor_char_boundary(room)];
            if paragraph.len() >= room {
                break;
            }
        }
        piece
    }

    pub fn advance(&mut self, mut bytes: usize) {
        while let Some(read) = self.0.pop_front_if(|paragraph| paragraph.len() <= bytes) {
            bytes -= read.len();
        }
        if let Some(begun) = self.0.front_mut() {
            begun.drain(..bytes);
        }
    }

    /// The longest messages lose their middles first. If that is not enough, the history loses its own.
    fn thin_to(&mut self, room: usize) {
        let size_with = |paragraphs: &VecDeque<String>, most: usize| -> usize {
            paragraphs.iter().map(|paragraph| paragraph.len().min(most)).sum()
        };
        if size_with(&self.0, usize::MAX) <= room {
            return;
        }
        let mut most = room;
        while most > LEAST_BYTES && size_with(&self.0, most) > room {
            most = most / 8 * 7;
        }
        for long in self.0.iter_mut().filter(|paragraph| paragraph.len() > most) {
            *long = shortened(long, most.saturating_sub(16));
        }
        if size_with(&self.0, usize::MAX) > room {
            self.0 =
                [shortened(&self.0.make_contiguous().concat(), room.saturating_sub(16))].into();
        }
    }
}
