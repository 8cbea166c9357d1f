//! A service that holds conversations with language models.
//!
//! A prompt goes from the [`api`] to the session's agent, which calls a [`provider`] through the
//! [`runtime`]'s middleware, shows each chunk to live viewers, and settles the answer in the store.
//! `examples/middleware.rs` embeds the service; `docs/architecture.md` explains it.

mod agent;
pub mod api;
pub mod cli;
pub mod client;
pub mod config;
mod error;
mod images;
mod lane;
pub mod limits;
mod live;
mod mcp;
#[doc(hidden)]
pub mod memory;
mod metrics;
pub mod provider;
mod redact;
pub mod runtime;
mod server;
mod service;
mod token_thread;

pub use agent::Settings;
pub use dsh_storage as storage;
pub use error::{ApiError, ErrorCode};
pub use server::{Address, Server};
pub use service::Service;
