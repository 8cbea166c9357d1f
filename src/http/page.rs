//! The web page, embedded in the binary. Its files hold no secret, and so need no token.

use axum::Router;
use axum::http::header;
use axum::routing::{get, post};

use super::access::tickets;

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../web/", $name)))),*] };
}

/// Each file's name and content.
static FILES: &[(&str, &str)] = files! {
    "index.html" "style.css" "icon.svg" "app.js" "blocks.js" "chart.js" "chat.js" "composer.js"
    "dom.js" "events.js" "figures.js" "files.js" "fold.js" "header.js" "imports.js" "inspector.js"
    "live.js" "markdown.js" "rpc.js" "session.js" "settings.js" "sidebar.js" "socket.js"
    "timeline.js" "token.js" "trajectory.js" "waiting.js"
};

/// Where a file is served, without the leading slash.
fn served_as(name: &str) -> &str {
    if name == "index.html" { "" } else { name }
}

fn media_type(name: &str) -> &'static str {
    match name.rsplit_once('.') {
        Some((_, "html")) => "text/html; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

pub(super) fn has_file_at(path: &str) -> bool {
    FILES.iter().any(|(name, _)| path.strip_prefix('/') == Some(served_as(name)))
}

/// The page's files, and the one route that only browsers need.
pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new().route("/api/ticket", post(tickets::issue));
    for &(name, content) in FILES {
        let file = async move || ([(header::CONTENT_TYPE, media_type(name))], content);
        router = router.route(&format!("/{}", served_as(name)), get(file));
    }
    router
}
