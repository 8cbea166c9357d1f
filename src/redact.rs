//! Takes the service's secrets out of text that providers and MCP servers send back. They echo what
//! they refuse, and that text goes on to the log, to viewers and to a model.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::RwLock;
use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};
use reqwest::Url;

const MASK: &str = "[key]";
/// Shorter values are placeholders such as `x` or `ollama`, and masking them would garble the text.
const SHORTEST_IN_ERRORS: usize = 4;
const SHORTEST_IN_OUTPUT: usize = 8;
/// A part of a URL's path this long may be a key, as some hosted MCP servers have it.
const SHORTEST_IN_PATH: usize = 20;
const SECRET_NAMES: [&str; 7] = ["key", "token", "secret", "pass", "auth", "credential", "sig"];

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
        self.add_secret(value.split_once(' ').map_or(value, |(_scheme, secret)| secret));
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

    /// A variable or an option. It is a secret if its name says so, and may be a URL that holds one.
    pub fn add_setting(&self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        if SECRET_NAMES.iter().any(|word| name.contains(word)) && !value.starts_with('/') {
            self.add_header(value);
        }
        if let Ok(url) = Url::parse(value) {
            self.add_url(&url);
        }
    }

    pub fn error(&self, text: &str) -> String {
        self.suspected.read().mask(text)
    }

    pub fn output(&self, text: &str) -> String {
        self.certain.read().mask(text)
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

    fn mask(&self, text: &str) -> String {
        if self.texts.is_empty() {
            return text.to_owned();
        }
        let pattern = self.pattern.get_or_init(|| {
            // In reverse order, a secret is tried before a shorter one that it starts with.
            let each = self.texts.iter().rev().map(|text| text.chars().map(any_spelling).collect());
            let pattern = each.collect::<Vec<String>>().join("|");
            RegexBuilder::new(&pattern).size_limit(usize::MAX).build().expect("it is all escaped")
        });
        pattern.replace_all(text, MASK).into_owned()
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
