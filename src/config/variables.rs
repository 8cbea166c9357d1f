//! Secrets stay out of the config file, which names the variables that hold them.

use std::collections::BTreeMap;

use anyhow::Context;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

/// Looks a variable up: in our environment, or in that of the command that lent us a provider.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A variable of this process. One that is blank counts as not set.
pub fn from_environment(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The headers of a `headers_env` table, without those whose variable is not set.
pub fn headers(
    headers_env: &BTreeMap<String, String>,
    variables: Variables<'_>,
) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, variable) in headers_env {
        let name = HeaderName::try_from(name)
            .with_context(|| format!("{name:?} in headers_env is not the name of a header"))?;
        if let Some(value) = variables(variable) {
            let mut value = HeaderValue::try_from(value)
                .with_context(|| format!("{variable} holds characters that no header has"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
    }
    Ok(headers)
}
