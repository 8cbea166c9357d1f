//! Reading data that another program wrote. A member that is missing or odd must not cost us the
//! whole event: a turn has ended even if we cannot tell why.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::json;

/// Reads `data`, with the default in place of each member that does not fit.
pub(crate) fn parse<T: Default + Serialize + DeserializeOwned>(data: &str) -> T {
    json::parse(data).unwrap_or_else(|_| member_by_member(data))
}

/// Like [`parse`], for an event that means nothing without the string at `key`.
pub(crate) fn parse_with<T: Default + Serialize + DeserializeOwned>(
    key: &str,
    data: &str,
) -> Option<T> {
    if let Ok(whole) = json::parse(data) {
        return Some(whole);
    }
    let has_key = json::parse::<Value>(data).is_ok_and(|members| members[key].is_string());
    has_key.then(|| member_by_member(data))
}

fn member_by_member<T: Default + Serialize + DeserializeOwned>(data: &str) -> T {
    let defaults = json!(T::default());
    let mut fitting = defaults.clone();
    for (key, value) in json::parse::<Map<String, Value>>(data).unwrap_or_default() {
        let mut trial = defaults.clone();
        trial[&key] = value;
        if from_value::<T>(&trial).is_some() {
            fitting[&key] = trial[&key].take();
        }
    }
    from_value(&fitting).unwrap_or_default()
}

/// For `deserialize_with`: the default in place of a member that does not fit.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Default + DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(from_value(&Value::deserialize(deserializer)?).unwrap_or_default())
}

/// The second try goes through text, where `2.0` counts as an integer.
fn from_value<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).or_else(|_| json::parse(&value.to_string())).ok()
}
