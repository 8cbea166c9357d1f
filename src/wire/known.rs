//! Reads `known.toml`, the one place for what differs between providers and between models.

use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::facts::Facts;
use super::{Dialect, Protocol};

static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    toml::from_str(include_str!("known.toml")).expect("a test reads the same file")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    preset: BTreeMap<String, Preset>,
    rule: Vec<Rule>,
    remedy: Vec<Remedy>,
    finish: FinishWords,
    wording: Wording,
}

/// A provider that needs no config.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Preset {
    /// A `*` stands for the customer's part of the host.
    pub base_url: String,
    /// The variable that holds the customer's scheme and host.
    pub origin: Option<String>,
    /// No other kind of server uses its port, so that tells its dialect on any host.
    #[serde(default)]
    pub port_tells: bool,
    #[serde(default)]
    pub protocol: Protocol,
    /// For a config that gives it another URL, where its own protocol may not be spoken.
    pub protocol_elsewhere: Option<Protocol>,
    pub dialect: Dialect,
    /// The variable that holds the key.
    pub key: Option<String>,
    #[serde(default)]
    pub models: Vec<String>,
}

/// Facts that hold for the requests that meet all of its conditions.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    dialects: Option<Vec<Dialect>>,
    #[serde(default)]
    except: Vec<Dialect>,
    protocol: Option<Protocol>,
    model: Option<Pattern>,
    facts: Map<String, Value>,
}

/// Facts that are learnt from a provider's refusal.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Remedy {
    /// Logs keep it, so it never changes.
    pub name: String,
    pub says: Pattern,
    /// What the user is told.
    pub told: String,
    facts: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FinishWords {
    pub whole: Vec<String>,
    pub cut_off: Vec<String>,
    pub refused: Vec<String>,
    pub failed: Vec<String>,
}

/// How errors are worded.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wording {
    pub bad_key: Pattern,
    pub quota: Pattern,
    pub rate_limit: Pattern,
    pub throttled: Pattern,
    pub passing_limit: Pattern,
    pub filter: Pattern,
    pub context: Pattern,
    pub invalid: Pattern,
    pub image: Pattern,
    pub file: Pattern,
    pub too_many_images: Pattern,
    pub signature: Pattern,
    pub too_many_tools: Pattern,
    pub schema: Pattern,
    pub no_tools: Pattern,
}

/// One regular expression, or a list of which any may match. Most are never needed, so each is
/// compiled on its first use.
#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Pattern {
    source: Alternatives,
    #[serde(skip)]
    compiled: OnceLock<Regex>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Alternatives {
    One(String),
    Any(Vec<String>),
}

impl Pattern {
    pub fn is_in(&self, text: &str) -> bool {
        let compile = || {
            let source = match &self.source {
                Alternatives::One(source) => source.clone(),
                Alternatives::Any(sources) => sources.join("|"),
            };
            RegexBuilder::new(&source).unicode(false).build().expect("a test compiles each")
        };
        self.compiled.get_or_init(compile).is_match(text.to_lowercase().as_bytes())
    }
}

impl Preset {
    /// The one that a log's provider stands for, with its name. Upstream has `deepseek-official`.
    pub fn named_in_log(provider: &str) -> Option<(&'static str, &'static Self)> {
        let name = provider.strip_suffix("-official").unwrap_or(provider);
        Self::all().get_key_value(name).map(|(name, preset)| (&name[..], preset))
    }

    pub fn all() -> &'static BTreeMap<String, Self> {
        &KNOWN.preset
    }

    /// Whether a URL with this host and port is at this provider.
    pub fn serves(&self, host: &str, port: Option<u16>) -> bool {
        let authority = self.base_url.split('/').nth(2).unwrap_or_default();
        match (authority.split_once(':'), authority.strip_prefix('*')) {
            (Some((_, own_port)), _) => self.port_tells && own_port.parse().ok() == port,
            (None, Some(suffix)) => host.ends_with(suffix),
            (None, None) => host == authority,
        }
    }
}

impl Remedy {
    pub fn all() -> &'static [Self] {
        &KNOWN.remedy
    }
}

impl FinishWords {
    pub fn get() -> &'static Self {
        &KNOWN.finish
    }
}

impl Wording {
    pub fn get() -> &'static Self {
        &KNOWN.wording
    }
}

impl Facts {
    /// `remedies` holds the names of those that this session has needed. With an empty `model`, these
    /// are the facts of the provider alone.
    pub fn of(protocol: Protocol, dialect: Dialect, model: &str, remedies: &[String]) -> Self {
        let model = model.replace('.', "-");
        let applies = |rule: &&Rule| {
            rule.dialects.as_ref().is_none_or(|dialects| dialects.contains(&dialect))
                && !rule.except.contains(&dialect)
                && rule.protocol.is_none_or(|only| only == protocol)
                && rule.model.as_ref().is_none_or(|it| !model.is_empty() && it.is_in(&model))
        };
        let learnt =
            remedies.iter().flat_map(|name| KNOWN.remedy.iter().find(|it| it.name == *name));
        let layers = KNOWN.rule.iter().filter(applies).map(|rule| &rule.facts);
        let facts: Value = layers.chain(learnt.map(|it| &it.facts)).flat_map(Map::clone).collect();
        serde_json::from_value(facts).expect("a test reads each layer")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layer_holds_facts_and_every_pattern_compiles() {
        let rules = KNOWN.rule.iter().map(|rule| (&rule.facts, rule.model.as_ref()));
        for (facts, pattern) in
            rules.chain(KNOWN.remedy.iter().map(|it| (&it.facts, Some(&it.says))))
        {
            serde_json::from_value::<Facts>(facts.clone().into()).unwrap();
            assert!(pattern.is_none_or(|pattern| !pattern.is_in("")));
        }
        let file: toml::Table = include_str!("known.toml").parse().unwrap();
        let wordings: BTreeMap<String, Pattern> = file["wording"].clone().try_into().unwrap();
        assert!(wordings.values().all(|pattern| !pattern.is_in("")));
    }
}
