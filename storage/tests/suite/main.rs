#![allow(clippy::unwrap_used)]

mod assembly;
mod beside_the_log;
mod bounds;
mod claims;
mod corpus;
mod damage;
mod database;
mod events;
mod export;
mod fixture;
mod generate;
mod import;
mod migration;
mod packs;
mod reading;
mod rescue;
mod salvage;
mod settings;
mod sharing;
mod store_model;
mod support;
mod waking;
