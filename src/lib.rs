//! A service that holds conversations with language models.
//!
//! A prompt goes from the [`api`] to the session's agent, which calls a [`provider`] through the
//! [`runtime`]'s middleware. The session's recorder shows each chunk to viewers, and settles the
//! answer in the store. `examples/middleware.rs` embeds the service; `docs/architecture.md` explains it.

// A module uses only those of earlier groups, which `tests/suite/layers.rs` checks.
pub mod limits;

mod burst;
mod dormant;
mod error;
#[doc(hidden)]
pub mod memory;
mod metrics;
mod outgoing;
mod redact;

mod files;
mod images;
mod lane;
mod recent;
mod threads;
mod web_files;

mod content;
mod passage;
mod shared_store;
mod wire;

pub mod config;
#[doc(hidden)]
pub mod exchange;

mod playback;

mod mcp;
mod node;
pub mod provider;
mod users;

mod session;

mod agent;

mod proxy;

mod ops;

mod cluster;

mod http;

mod app;

mod server;

pub mod client;

pub mod cli;

pub use agent::{ContextRule, Fallback, Overflow, Settings};
pub use app::Service;
pub use dsh_storage as storage;
pub use error::{ApiError, ErrorCode};
pub use server::{Address, Server};

/// The methods, and the envelope that carries them over HTTP.
pub mod api {
    pub use crate::http::{Envelope, Outcome};
    pub use crate::ops::Imported;

    /// Each method is a payload type, which [`Service::call`](crate::Service::call) runs.
    pub mod methods {
        pub use crate::ops::*;
    }
}

/// Middleware around every call to a provider.
pub mod runtime {
    pub use crate::provider::middleware::{Middleware, Next, failed};
    pub use crate::wire::ChunkStream;
}
