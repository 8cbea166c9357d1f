//! The web page, embedded in the binary. Its files hold no secret, and so need no token.

use axum::Router;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use rust_embed::{Embed, EmbeddedFile};

#[derive(Embed)]
#[folder = "src/web"]
#[include = "*.{html,css,js,svg}"]
struct Files;

const INDEX: &str = "index.html";

fn file_at(path: &str) -> Option<EmbeddedFile> {
    match path.strip_prefix('/')? {
        "" => Files::get(INDEX),
        INDEX => None,
        name => Files::get(name),
    }
}

pub(super) fn has_file_at(path: &str) -> bool {
    file_at(path).is_some()
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new().route("/", get(serve));
    for name in Files::iter().filter(|name| name != INDEX) {
        router = router.route(&format!("/{name}"), get(serve));
    }
    router
}

async fn serve(uri: Uri) -> Response {
    let Some(file) = file_at(uri.path()) else { return StatusCode::NOT_FOUND.into_response() };
    let media_type = format!("{}; charset=utf-8", file.metadata.mimetype());
    ([(header::CONTENT_TYPE, media_type)], file.data).into_response()
}
