//! Says how a request differs from the recording that is nearest to it.

use std::sync::Arc;

use super::{Question, Recording};

const SHOWN_BEFORE: usize = 40;
const SHOWN: usize = 160;

fn lines(question: &Question) -> impl Iterator<Item = &str> {
    question
        .gist
        .iter()
        .map(|line| &line[..])
        .chain([""])
        .chain(question.details.iter().map(|line| &line[..]))
        .chain([""])
}

/// How many lines two requests share from their start, how many characters of the next, and those lines.
fn first_difference<'a>(
    asked: &'a Question,
    recorded: &'a Question,
) -> Option<(usize, usize, [&'a str; 2])> {
    let (line, (left, right)) =
        lines(asked).zip(lines(recorded)).enumerate().find(|(_, (a, b))| a != b)?;
    Some((line, left.chars().zip(right.chars()).take_while(|(a, b)| a == b).count(), [left, right]))
}

fn excerpt(line: &str, differs_at: usize) -> String {
    let start = differs_at.saturating_sub(SHOWN_BEFORE);
    let shown: String = line.chars().skip(start).take(SHOWN).collect();
    match line.split_once(':') {
        _ if line.is_empty() => "nothing more".to_owned(),
        Some((label, _)) if start > 0 => format!("{label}: …{shown:?}"),
        _ => format!("{shown:?}"),
    }
}

pub(super) fn explain<'a>(
    asked: &'a Question,
    all: impl Iterator<Item = &'a Arc<Recording>>,
) -> String {
    let differences = all.filter_map(|it| Some((first_difference(asked, &it.question)?, it)));
    // Counting every equal line finds the right one even if only the model differs.
    let shared =
        |it: &Recording| asked.gist.iter().zip(&it.question.gist).filter(|(a, b)| a == b).count();
    let nearest = differences.max_by_key(|((line, character, _), it)| {
        (shared(it), *line, *character, std::cmp::Reverse(it.asked_at))
    });
    let Some(((_, character, [here, there]), Recording { session_id, seq, .. })) =
        nearest.map(|(found, it)| (found, &**it))
    else {
        return "no recording answers this request".to_owned();
    };
    format!(
        "no recording matches this request. The nearest is seq {seq} of session {session_id:?}, and the first difference is:\n  \
         asked:    {}\n  recorded: {}",
        excerpt(here, character),
        excerpt(there, character)
    )
}
