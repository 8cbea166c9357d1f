//! How the server starts and treats connections, and how commands behave as its clients.

mod chat;
mod crowds;
mod ids;
mod logging;
mod starting;
mod terminal;
