//! The web page, embedded in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../web/", $name)))),*] };
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let files = files! {
        "index.html" "style.css" "icon.svg" "app.js" "blocks.js" "chart.js" "chat.js" "composer.js"
        "dom.js" "events.js" "figures.js" "fold.js" "header.js" "imports.js" "inspector.js" "live.js"
        "markdown.js" "rpc.js" "session.js" "settings.js" "sidebar.js" "socket.js" "timeline.js"
        "trajectory.js" "waiting.js"
    };
    files.into_iter().fold(Router::new(), |router, (name, content)| {
        let (path, media_type) = match name.rsplit_once('.') {
            Some((_, "html")) => (String::new(), "text/html; charset=utf-8"),
            Some((_, "css")) => (name.to_owned(), "text/css; charset=utf-8"),
            Some((_, "svg")) => (name.to_owned(), "image/svg+xml"),
            _ => (name.to_owned(), "text/javascript; charset=utf-8"),
        };
        router.route(
            &format!("/{path}"),
            get(async move || ([(header::CONTENT_TYPE, media_type)], content)),
        )
    })
}
