#![allow(clippy::unwrap_used)]

mod assembly;
mod corpus;
mod damage;
mod fixture;
mod generate;
mod import;
mod reading;
mod salvage;
mod sharing;
mod store_model;
mod support;
