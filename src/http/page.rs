//! The web page. Its files hold no secret, and so need no token.

use axum::Router;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use rust_embed::EmbeddedFile;

use crate::web_files::{INDEX, WebFiles};

fn file_at(path: &str) -> Option<EmbeddedFile> {
    match path.strip_prefix('/')? {
        "" => WebFiles::get(INDEX),
        INDEX => None,
        name => WebFiles::get(name),
    }
}

pub(super) fn has_file_at(path: &str) -> bool {
    file_at(path).is_some()
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new().route("/", get(serve));
    for name in WebFiles::iter().filter(|name| name != INDEX) {
        router = router.route(&format!("/{name}"), get(serve));
    }
    router
}

async fn serve(uri: Uri) -> Response {
    let Some(file) = file_at(uri.path()) else { return StatusCode::NOT_FOUND.into_response() };
    let media_type = format!("{}; charset=utf-8", file.metadata.mimetype());
    ([(header::CONTENT_TYPE, media_type)], file.data).into_response()
}
