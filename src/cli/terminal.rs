//! All that the command line prints. Text from models and logs passes through here, where its
//! control characters are made visible so that it cannot drive the terminal.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use dsh_storage::model::{Chunk, DeltaKind};
use serde::Serialize;

/// Also the marks that reorder text, with which a tool call could be made to read as another.
fn is_unsafe(c: char) -> bool {
    (c.is_control() && !matches!(c, '\n' | '\t'))
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with each unsafe character as a `\u` escape, which in JSON means the same.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let shown =
        |c: char| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    text.replace("\r\n", "\n").chars().map(shown).collect::<String>().into()
}

/// `text` on one line of at most `chars` characters.
pub fn excerpt(text: &str, chars: usize) -> String {
    let mut spaced =
        text.split_whitespace().flat_map(|word| std::iter::once(' ').chain(word.chars())).skip(1);
    spaced.by_ref().take(chars).collect::<String>()
        + if spaced.next().is_some() { "…" } else { "" }
}

/// Writes a line of progress or an error to standard error.
pub fn note(message: impl Display) {
    writeln!(io::stderr(), "{}", printable(&message.to_string())).ok();
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// To the minute, in this machine's zone.
pub fn local_time(unix_ms: i64) -> impl Display {
    let time = jiff::Timestamp::from_millisecond(unix_ms).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

/// Whether a question would be both seen and answered by a person.
pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks a yes-or-no question on the terminal. Anything but yes is no.
pub async fn confirm(question: String) -> anyhow::Result<bool> {
    let ask = move || {
        write!(io::stderr(), "{} [y/N] ", printable(&question))?;
        let mut answer = String::new();
        io::stdin()
            .read_line(&mut answer)
            .map(|_| matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    };
    Ok(crate::lane::apart(ask).await??)
}

#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Dim = 2,
}

/// Standard output.
pub struct Terminal {
    out: BufWriter<Stdout>,
    pub json: bool,
    is_interactive: bool,
    mid_line: bool,
    /// The block that the last delta belonged to.
    block: Option<u64>,
}

impl Terminal {
    pub fn new(json: bool) -> Self {
        Self {
            out: BufWriter::new(io::stdout()),
            json,
            is_interactive: io::stdout().is_terminal(),
            mid_line: false,
            block: None,
        }
    }

    pub fn text(&mut self, text: &str) -> io::Result<()> {
        self.mid_line = text.chars().next_back().map_or(self.mid_line, |last| last != '\n');
        self.out.write_all(printable(text).as_bytes())
    }

    pub fn styled(&mut self, style: Style, text: &str) -> io::Result<()> {
        if !self.is_interactive
            || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        {
            return self.text(text);
        }
        write!(self.out, "\x1b[{}m", style as u8)?;
        self.text(text)?;
        self.out.write_all(b"\x1b[0m")
    }

    pub fn line(&mut self, text: impl Display) -> io::Result<()> {
        self.text(&format!("{text}\n"))
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        self.block = None;
        if self.mid_line { self.text("\n") } else { Ok(()) }
    }

    pub fn json_line(&mut self, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
        self.line(dsh_storage::json::to_string(value).replace(['\r', '\n'], " "))
    }

    /// Prints `value` with `--json`, and otherwise `text`.
    pub fn result(&mut self, value: &impl Serialize, text: impl Display) -> io::Result<()> {
        if self.json { self.json_line(value) } else { self.line(text) }
    }

    /// Prints a chunk's text as part of an answer. In a pipe, only the answer itself is a result,
    /// unless `everything` is asked for.
    pub fn chunk(&mut self, chunk: &Chunk, everything: bool) -> io::Result<()> {
        let is_wanted = |kind: &DeltaKind<&str>| {
            *kind == DeltaKind::Text
                || everything
                || (self.is_interactive && *kind == DeltaKind::Reasoning)
        };
        let Some(delta) = chunk.delta().filter(|delta| is_wanted(&delta.kind)) else {
            return Ok(());
        };
        if self.block != Some(delta.index) {
            let follows_another = self.block.is_some();
            self.end_line()?;
            self.text(if follows_another { "\n" } else { "" })?;
            self.block = Some(delta.index);
            if let DeltaKind::ToolCall { name: Some(name), .. } = delta.kind {
                self.styled(Style::Bold, &format!("{name} "))?;
            }
        }
        match delta.kind {
            DeltaKind::Reasoning => self.styled(Style::Dim, delta.text),
            _ => self.text(delta.text),
        }
    }

    /// Whether a person is watching, who can be told to disregard what was shown.
    pub fn is_interactive(&self) -> bool {
        self.is_interactive
    }

    /// Whether `chunk` has printed anything since the last `end_line`.
    pub fn is_mid_answer(&self) -> bool {
        self.block.is_some()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_visible() {
        assert_eq!(
            printable("a\x1b[2J\u{9b}\r\x07\u{202e}\tb\r\n世"),
            "a\\u001b[2J\\u009b\\u000d\\u0007\\u202e\tb\n世"
        );
    }
}
