//! How the server starts, and how it treats connections.

mod crowds;
mod logging;
mod starting;
