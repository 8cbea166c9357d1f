//! A command's way to a store in Postgres.

use std::time::Duration;

use anyhow::Context;
use dsh_storage::Store;

use super::{Access, Found};
use crate::Address;
use crate::client::Client;
use crate::lane::apart;
use crate::ops::ListProviders;

const ANSWER_WITHIN: Duration = Duration::from_secs(2);

pub(super) async fn find(url: &str, access: Access) -> anyhow::Result<Found> {
    let url = url.to_owned();
    let connect = move || match access {
        Access::Read => Store::connect_briefly(&url),
        Access::Write | Access::Serve => Store::connect(&url),
    };
    let store = apart(connect).await?.context("cannot open the database")?;
    // A change goes through a node if one can be reached, so that it finds the session's holder and viewers.
    if let (Access::Write, Some(roster)) = (access, store.roster()) {
        for node in roster.members()?.into_iter().filter(|node| !node.is_temporary) {
            let address = Address::of_node(node);
            let client = Client::new(address.clone())?;
            if let Ok(Ok(_)) =
                tokio::time::timeout(ANSWER_WITHIN, client.call(ListProviders {})).await
            {
                return Ok(Found::Server(address));
            }
        }
    }
    Ok(Found::Store(store))
}
