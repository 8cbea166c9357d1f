//! Puts this command's choice of model into effect in a server that may have been started with another.

use std::sync::Arc;

use serde_json::json;

use crate::agent::SettingsChange;
use crate::client::Client;
use crate::config::{Config, DEMO, ModelChoice};
use crate::ops::{Borrower, Get, LendProvider, ListProviders};
use crate::provider::Providers;

/// The settings that the command line asks for.
pub async fn settings(
    client: &Client,
    config: &Config,
    choice: &ModelChoice,
) -> anyhow::Result<SettingsChange> {
    let mut change = SettingsChange::new();
    if choice.provider.is_some() || choice.base_url.is_some() {
        let provider = provider_name(client, config, choice).await?;
        let model = provider.as_ref().and(config.model.as_ref());
        change
            .extend([("model".to_owned(), json!(model)), ("provider".to_owned(), json!(provider))]);
    } else if let Some(model) = &choice.model {
        change.insert("model".to_owned(), json!(model));
    }
    Ok(change)
}

/// The provider and the model that the command line names, for a call that cannot be lent a default.
pub async fn lasting_choice(
    client: &Client,
    config: &Config,
    choice: &ModelChoice,
    is_own_server: bool,
) -> anyhow::Result<(Option<String>, Option<String>)> {
    if choice.provider.is_none() && choice.base_url.is_none() {
        return Ok((None, choice.model.clone()));
    }
    let name = config.default_provider();
    let served = if is_own_server {
        Some(name.to_owned())
    } else {
        provider_name(client, config, choice).await?
    };
    let provider = match served {
        Some(provider) => provider,
        None => lend(client, config, name, None).await?,
    };
    Ok((Some(provider), config.model.clone()))
}

/// What the server calls the chosen provider, having been lent it if need be.
async fn provider_name(
    client: &Client,
    config: &Config,
    choice: &ModelChoice,
) -> anyhow::Result<Option<String>> {
    let (name, is_temporary) = (config.default_provider(), client.address().is_temporary);
    let is_served = match choice.base_url {
        // It is lent as the session's default, since a URL's name means nothing to later servers.
        Some(_) if is_temporary => return Ok(None),
        Some(_) => false,
        None => {
            let listed = client.call(ListProviders {}).await?.providers;
            listed.iter().any(|provider| provider.name == name && (provider.ready || is_temporary))
        }
    };
    if is_served || !config.provider_configs().contains_key(name) {
        return Ok(Some(name.to_owned()));
    }
    lend(client, config, name, None).await.map(Some)
}

/// A server inside a `dsh chat` has that command's options, config and keys. This makes the
/// prompt go where it would if we were alone.
pub async fn lend_if_temporary(
    client: &Client,
    config: &Config,
    session_id: &str,
    rpc_id: &str,
) -> anyhow::Result<()> {
    if !client.address().is_temporary {
        return Ok(());
    }
    // Fails as starting a server of our own would have.
    Providers::new(config, Arc::default())?;
    let chosen = client.call(Get { session_id: session_id.to_owned() }).await?.settings.provider;
    let name = chosen.as_deref().unwrap_or(config.default_provider());
    if name == DEMO || config.provider_configs().contains_key(name) {
        let borrower = Borrower { rpc_id: rpc_id.to_owned(), name: name.to_owned() };
        lend(client, config, name, Some(borrower)).await?;
    }
    Ok(())
}

async fn lend(
    client: &Client,
    config: &Config,
    name: &str,
    to: Option<Borrower>,
) -> anyhow::Result<String> {
    let config = config.provider_configs().remove(name);
    let variables =
        config.as_ref().map(|config| config.values_in_environment()).unwrap_or_default();
    let owner_key = client.address().owner_key.clone();
    Ok(client.call(LendProvider { owner_key, config, variables, to }).await?.provider)
}
