//! Says how a request differs from the recording that is nearest to it.

use std::cmp::Reverse;

use super::{Recording, Recordings};

const SHOWN_BEFORE: usize = 40;
const SHOWN: usize = 160;

/// How many lines two requests share from their start, how many characters of the next, and those lines.
fn first_difference<'a>(
    asked: &[&'a str],
    recorded: &[&'a str],
) -> Option<(usize, usize, [&'a str; 2])> {
    let (line, (left, right)) =
        asked.iter().zip(recorded).enumerate().find(|(_, (a, b))| a != b)?;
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

pub(super) fn explain(asked: &[&str], recordings: &Recordings) -> String {
    let differences = recordings.by_gist.values().flatten().filter_map(|recording| {
        let recorded = recording.question.spelled(&recordings.lines);
        let (line, character, both) = first_difference(asked, &recorded)?;
        // Counting every equal line of the gist finds the right one even if only the model differs.
        let gists = asked.iter().zip(&recorded).take_while(|(a, b)| !a.is_empty() && !b.is_empty());
        let shared = gists.filter(|(a, b)| a == b).count();
        Some(((shared, line, character, Reverse(recording.asked_at)), both, &**recording))
    });
    let Some(((_, _, character, _), [here, there], Recording { session_id, seq, .. })) =
        differences.max_by_key(|(nearness, ..)| *nearness)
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
