//! Sessions as one file that needs no server: the web page's own code, with the answers that the
//! service would have given it. `src/web/service/offline.js` reads those.

use std::collections::BTreeMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::codec::Streams;
use dsh_storage::model::{Block, Message, Record, Role, assemble};
use dsh_storage::view::Event;
use dsh_storage::{ContentId, Session, Store, StoreError, json};
use serde::Serialize;
use serde_json::json;

use super::ShareError;
use crate::ops::markdown::with_html;
use crate::ops::{Brief, BriefPage, HistoryItem, SessionFigures};
use crate::web_files::{INDEX, WebFiles};

const POLICY: &str = "default-src 'none'; img-src data: blob:; style-src data:; \
    style-src-attr 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// The modules whose work `offline.js` does in the file.
const ONLINE: [&str; 3] = ["service/rpc.js", "service/socket.js", "service/token.js"];

#[derive(Default, Serialize)]
struct Saved {
    title: Option<String>,
    briefs: Vec<Brief>,
    events: Vec<HistoryItem>,
    figures: Option<SessionFigures>,
    /// By the seq of their attempts.
    streams: BTreeMap<u64, Vec<Record>>,
    /// Each text of an answer, and its HTML.
    markdown: Vec<(String, String)>,
    /// In base64, by id.
    attachments: BTreeMap<String, String>,
}

impl Saved {
    fn of(store: &Store, session: &Session<'_>) -> Result<Self, StoreError> {
        let (info, mut messages) = (session.info(), Vec::new());
        let mut saved = Self { title: info.title.clone(), ..Self::default() };
        session.entries(0..u64::MAX, Streams::Include, |entry| {
            messages.extend(entry.event.message().cloned());
            if let Event::AssistantAttempt(failed) = &entry.event {
                messages.push(
                    Message::assistant(assemble(&failed.stream).blocks(), "", "", None).into(),
                );
            }
            saved
                .streams
                .extend(entry.event.into_attempt().map(|attempt| (entry.seq, attempt.stream)));
        })?;
        saved.figures = Some(SessionFigures::new(session, session.stats_of(0..u64::MAX)?, None));
        saved.briefs = BriefPage::read(session, 0, usize::MAX)?.briefs;
        let events = session.page_from(0..u64::MAX, Streams::Omit, usize::MAX)?.events;
        saved.events = events
            .iter()
            .map(|event| HistoryItem::new(session, event))
            .collect::<Result<_, _>>()?;
        let mut answers = Vec::new();
        for (role, block) in
            messages.iter().flat_map(|it| it.content.iter().map(|block| (it.role, block)))
        {
            match block {
                Block::Text { text } if role == Role::Assistant => answers.push(text.clone()),
                Block::Image { attachment, .. } | Block::File { attachment } => {
                    let id = &attachment.attachment_id;
                    let bytes =
                        ContentId::parse(id).map(|id| store.public_attachment(id)).transpose()?;
                    saved.attachments.extend(
                        bytes.flatten().map(|bytes| (id.clone(), BASE64_STANDARD.encode(bytes))),
                    );
                }
                _ => {}
            }
        }
        saved.markdown = with_html(answers);
        Ok(saved)
    }
}

fn text_of(name: &str) -> String {
    WebFiles::get(name)
        .map(|file| String::from_utf8_lossy(&file.data).into_owned())
        .unwrap_or_default()
}

fn data_url(media_type: &str, text: &str) -> String {
    format!("data:{media_type};charset=utf-8;base64,{}", BASE64_STANDARD.encode(text))
}

/// A module at a `data:` URL cannot import by a relative one, so each gets a name.
fn import_map() -> String {
    let module = |name: &str| {
        if ONLINE.contains(&name) {
            return data_url("text/javascript", r#"export * from "dsh/service/offline.js";"#);
        }
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        let source = text_of(name).replace(r#"from "./"#, &format!(r#"from "dsh/{folder}"#));
        data_url("text/javascript", &source.replace(r#"from "../"#, r#"from "dsh/"#))
    };
    let names = WebFiles::iter().filter(|name| name.ends_with(".js"));
    let imports = names.map(|name| (format!("dsh/{name}"), module(&name)));
    json!({"imports": BTreeMap::from_iter(imports)}).to_string()
}

/// The page, with all that it would fetch inside it.
fn shell() -> String {
    let imports = import_map();
    let digest = BASE64_STANDARD.encode(ContentId::of(imports.as_bytes()).as_bytes());
    let entry = data_url("text/javascript", r#"import "dsh/shared.js";"#);
    let policy = format!(
        r#"<meta http-equiv="Content-Security-Policy" content="{POLICY}; script-src data: 'sha256-{digest}'" />"#
    );
    let styles = WebFiles::iter().filter(|name| name.ends_with(".css"));
    styles
        .fold(text_of(INDEX), |page, name| {
            page.replacen(&name[..], &data_url("text/css", &text_of(&name)), 1)
        })
        .replacen("<title>", &format!("{policy}<title>"), 1)
        .replacen("icon.svg", &data_url("image/svg+xml", &text_of("icon.svg")), 1)
        .replacen(
            r#"<script type="module" src="app.js">"#,
            &format!(
                r#"<script type="importmap">{imports}</script><script type="module" src="{entry}">"#
            ),
            1,
        )
        .replacen("<body>", r#"<body class="shared">"#, 1)
}

pub(super) fn write<'s>(
    store: &Store,
    sessions: impl Iterator<Item = Result<Session<'s>, StoreError>>,
    out: &mut dyn Write,
) -> Result<(), ShareError> {
    let shell = shell();
    let (start, end) = shell.split_at(shell.rfind("</body>").unwrap_or(shell.len()));
    out.write_all(start.as_bytes())?;
    for session in sessions {
        // With no `<`, no text can end the element.
        let saved = json::to_string(&Saved::of(store, &session?)?).replace('<', r"\u003c");
        writeln!(out, r#"<script type="application/json">{saved}</script>"#)?;
    }
    Ok(out.write_all(end.as_bytes())?)
}
