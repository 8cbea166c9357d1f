//! The files of the web page, embedded in the binary.

use rust_embed::Embed;

#[derive(Embed)]
#[folder = "src/web"]
#[include = "*.{html,css,js,svg}"]
pub struct WebFiles;

pub const INDEX: &str = "index.html";
