//! `dsh request`.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::args::{Global, Request};
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note};
use crate::ops::{GetRequest, SentRequest};
use crate::wire::Protocol;

pub async fn run(global: &Global, args: Request, out: &mut Terminal) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Read).await?;
    let (session_id, seq) = backend.find_attempt(&args.id, args.seq).await?;
    let request = backend.call(GetRequest { session_id, seq }).await?;
    if request.rebuilt {
        note(
            "This request was not kept, so it is rebuilt from the log, and may differ from the one that was sent.",
        );
    }
    if args.curl {
        return Ok(out.line(curl(&request))?);
    }
    if out.json {
        return Ok(out.json_line(&request)?);
    }
    if out.is_interactive() {
        return Ok(out.line(request.body.get())?);
    }
    let exact = request.base64.map(|base64| BASE64_STANDARD.decode(base64)).transpose()?;
    Ok(io::stdout().write_all(exact.as_deref().unwrap_or(request.body.get().as_bytes()))?)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The body is piped in, since it may be too long for an argument.
fn curl(request: &SentRequest) -> String {
    let body = match &request.base64 {
        Some(base64) => format!("printf %s {} | base64 -d", quoted(base64)),
        None => format!("printf %s {}", quoted(request.body.get())),
    };
    let key = if request.protocol == Protocol::Messages.name() {
        r#"-H "x-api-key: $API_KEY" -H 'anthropic-version: 2023-06-01'"#
    } else {
        r#"-H "authorization: Bearer $API_KEY""#
    };
    let url = if request.url.is_empty() { r#""$URL""#.to_owned() } else { quoted(&request.url) };
    format!(
        "{body} |\n  curl -sSN -H 'content-type: application/json' {key} --data-binary @- --url {url}"
    )
}
