//! Takes the service's secrets out of text that providers and MCP servers send back. They echo what
//! they refuse, and that text goes on to the log, to viewers and to a model.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::RwLock;
use percent_encoding::percent_decode_str;
use regex::{Captures, Regex, RegexBuilder};
use reqwest::Url;
use serde_json::Value;

pub const MASK: &str = "[key]";
/// Shorter values are placeholders such as `x` or `ollama`, and masking them would garble the text.
const SHORTEST_IN_ERRORS: usize = 4;
const SHORTEST_IN_OUTPUT: usize = 8;
/// A part of a URL's path this long may be a key, as some hosted MCP servers have it.
const SHORTEST_IN_PATH: usize = 20;
/// A word of a name that ends in one of these, as in `apiKey` and `PGPASSWORD`, speaks of a secret.
const SECRET_WORDS: [&str; 11] = [
    "key",
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "auth",
    "authorization",
    "credentials",
    "sig",
    "signature",
];
const SCHEMES: [&str; 3] = ["bearer", "basic", "token"];

/// Knows every secret that is configured.
#[derive(Default)]
pub struct Redactor {
    /// Whatever may be a secret. An error loses little by a mask too many.
    suspected: RwLock<Needles>,
    /// What surely is one. A tool's output is data, and must otherwise stay as it is.
    certain: RwLock<Needles>,
}

impl Redactor {
    pub fn add_secret(&self, secret: &str) {
        self.suspect(secret);
        if secret.len() >= SHORTEST_IN_OUTPUT {
            self.certain.write().add(secret);
        }
    }

    fn suspect(&self, text: &str) {
        if text.len() >= SHORTEST_IN_ERRORS {
            self.suspected.write().add(text);
        }
    }

    /// A header such as `Bearer abc` may be echoed without its scheme.
    pub fn add_header(&self, value: &str) {
        match value.split_once(' ') {
            Some((scheme, secret)) if SCHEMES.contains(&&*scheme.to_ascii_lowercase()) => {
                self.add_secret(secret)
            }
            _ => self.add_secret(value),
        }
    }

    pub fn add_url(&self, url: &Url) {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        let (user, password) =
            (decoded(url.username()), decoded(url.password().unwrap_or_default()));
        if password.is_empty() {
            self.add_secret(&user);
        } else {
            self.suspect(&user);
            self.add_secret(&password);
        }
        if !user.is_empty() || !password.is_empty() {
            self.add_secret(&BASE64_STANDARD.encode(format!("{user}:{password}")));
        }
        for pair in url.query().unwrap_or_default().split('&') {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            self.suspect(&decoded(value));
            self.add_setting(name, &decoded(value));
        }
        let segments = url.path_segments().into_iter().flatten();
        segments
            .filter(|segment| segment.len() >= SHORTEST_IN_PATH)
            .for_each(|key| self.suspect(&decoded(key)));
    }

    /// A variable or an option. It is a secret if the last word of its name says so, as in `API_KEY`,
    /// and may be one if another does, as in `AUTH_MODE`. Its value may hold a URL or another setting.
    pub fn add_setting(&self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        let mut words = name.rsplit(['_', '-', '.']);
        let is_secret = |word: &str| SECRET_WORDS.iter().any(|ending| word.ends_with(ending));
        if words.next().is_some_and(is_secret) && !Path::new(value).exists() {
            self.add_header(value);
        } else if words.any(is_secret) {
            self.suspect(value);
        }
        match (Url::parse(value), value.split_once([':', '='])) {
            (Ok(url), _) if url.has_host() => self.add_url(&url),
            (_, Some((name, value))) => self.add_setting(name, value.trim()),
            (_, None) => {}
        }
    }

    /// Masks each string within a value.
    pub fn output_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.output(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.output_json(item)),
            Value::Object(members) => {
                members.values_mut().for_each(|member| self.output_json(member))
            }
            _ => {}
        }
    }

    pub fn error(&self, text: &str) -> String {
        self.suspected.read().mask(text, |_| false)
    }

    /// Without its query and its credentials.
    pub fn url(&self, mut url: Url) -> String {
        url.set_query(None);
        url.set_username("").and(url.set_password(None)).ok();
        self.error(url.as_str())
    }

    pub fn output(&self, text: &str) -> String {
        self.output_sparing(text, |_| false)
    }

    pub fn output_sparing(&self, text: &str, is_spared: impl Fn(&str) -> bool) -> String {
        self.certain.read().mask(text, is_spared)
    }
}

impl std::fmt::Debug for Redactor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Redactor").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Needles {
    texts: BTreeSet<String>,
    /// Built on first use, since most runs never meet an error.
    pattern: OnceLock<Regex>,
}

impl Needles {
    fn add(&mut self, text: &str) {
        if self.texts.insert(text.to_owned()) {
            self.pattern.take();
        }
    }

    fn mask(&self, text: &str, is_spared: impl Fn(&str) -> bool) -> String {
        if self.texts.is_empty() {
            return text.to_owned();
        }
        let pattern = self.pattern.get_or_init(|| {
            // In reverse order, a secret is tried before a shorter one that it starts with.
            let each = self.texts.iter().rev().map(|text| text.chars().map(any_spelling).collect());
            let pattern = each.collect::<Vec<String>>().join("|");
            RegexBuilder::new(&pattern).size_limit(usize::MAX).build().expect("it is all escaped")
        });
        let mask =
            |found: &Captures<'_>| if is_spared(&found[0]) { &found[0] } else { MASK }.to_owned();
        pattern.replace_all(text, mask).into_owned()
    }
}

/// A pattern for the character as it is, percent-encoded, or JSON-escaped any number of times.
fn any_spelling(character: char) -> String {
    let plain = character.to_string();
    let percent: String = plain.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let json: String = plain.encode_utf16().map(|unit| format!(r"\\+u{unit:04x}")).collect();
    let backslashes = if matches!(character, '/' | '"' | '\\') { r"\\*" } else { "" };
    // A query is decoded as a form by some servers, which makes a space of each plus.
    let literal =
        if matches!(character, '+' | ' ') { "[+ ]".to_owned() } else { regex::escape(&plain) };
    format!("(?:(?i-u:{percent}|{json})|{backslashes}{literal})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_it_is_escaped() {
        let redactor = Redactor::default();
        redactor.add_secret("sk-a/b+c");
        redactor.add_secret("sk-a/b+cé");
        for echo in ["sk-a/b+c", r"sk-a\/b\u002Bc", r"sk\\u002da\\\/b+c", "sk-a%2Fb%2bc%C3%A9"] {
            assert_eq!(redactor.output(&format!("<{echo}>")), "<[key]>");
        }
    }

    #[test]
    fn a_setting_is_a_secret_by_the_last_word_of_its_name() {
        for (name, value, masked) in [
            ("PGPASSWORD", "two long words", "[key]"),
            ("AWS_SECRET_ACCESS_KEY", "/starts+like/a/path", "[key]"),
            ("--header", "Authorization: Bearer 12345678", "Authorization: Bearer [key]"),
            ("-e", "API_KEY=12345678", "API_KEY=[key]"),
            ("GIT_AUTHOR_NAME", "Some Longname", "Some Longname"),
            ("KEYSPACE", "production", "production"),
            ("AUTH_MODE", "production", "production"),
        ] {
            let redactor = Redactor::default();
            redactor.add_setting(name, value);
            assert_eq!(redactor.output(value), masked);
        }
    }

    #[test]
    fn output_keeps_the_parts_of_a_url_that_only_may_be_secret() {
        let redactor = Redactor::default();
        redactor.add_url(
            &"http://reader:p%40ssword1@h/?team=engineering&apiKey=12345678".parse().unwrap(),
        );
        let text = "reader p@ssword1 cmVhZGVyOnBAc3N3b3JkMQ== engineering 12345678";
        assert_eq!(redactor.output(text), "reader [key] [key] engineering [key]");
        assert_eq!(redactor.error(text), "[key] [key] [key] [key] [key]");
    }
}
