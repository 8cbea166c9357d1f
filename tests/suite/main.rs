//! End-to-end tests: the real binary and the real store, on loopback sockets, against a mock model.
#![allow(clippy::unwrap_used)]

mod access;
mod adapters;
mod asks;
mod backups;
mod browser;
mod clients;
mod close_codes;
mod commands;
mod connections;
mod conversation;
mod crashes;
mod disk;
mod errors;
mod faults;
mod fork_figures;
#[path = "../../storage/tests/suite/generate.rs"]
mod generate;
mod generated;
mod history;
mod images;
mod intent;
mod layers;
mod limits;
mod mcp;
mod mcp_http;
mod mcp_results;
mod middleware;
mod old_files;
mod overload;
mod presets;
mod providers;
mod proxies;
mod recorded;
mod secrets;
mod soak;
mod strict;
mod support;
mod tls;
mod tools;
mod upstream;
mod viewers;
