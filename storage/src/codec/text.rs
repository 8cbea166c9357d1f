//! Ways to present a block's tokens. Both directions of the codec use them, so they must agree.

use super::TOKEN_END;

/// Appends the tokens with nothing between them.
pub fn join(tokens: &[u8], out: &mut Vec<u8>) {
    // Tokens average four bytes, so a loop without branches beats a search for each boundary.
    let mut end = out.len();
    out.resize(end + tokens.len(), 0);
    for &byte in tokens {
        out[end] = byte;
        end += usize::from(byte != TOKEN_END);
    }
    out.truncate(end);
}

/// Appends the tokens as the inside of a JSON list of strings, less the outermost quotes.
pub fn list(tokens: &[u8], out: &mut Vec<u8>) {
    let inner = tokens.strip_suffix(&[TOKEN_END]).unwrap_or(tokens);
    let mut end = out.len();
    let boundaries = memchr::memchr_iter(TOKEN_END, inner).count();
    out.resize(end + inner.len() + 2 * boundaries + 2, 0);
    for &byte in inner {
        let boundary = byte == TOKEN_END;
        out[end..end + 3].copy_from_slice(&[if boundary { b'"' } else { byte }, b',', b'"']);
        end += if boundary { 3 } else { 1 };
    }
    out.truncate(end);
}

/// Appends escaped JSON text without the spaces between its values. Some adapters log a tool
/// call's final arguments that way, which would otherwise cost a second copy.
pub fn minify(escaped: &[u8], out: &mut Vec<u8>) {
    let (mut in_string, mut after_backslash) = (false, false);
    let mut rest = escaped;
    while let [first, ..] = rest {
        let (character, tail) = rest.split_at(if *first == b'\\' { rest.len().min(2) } else { 1 });
        rest = tail;
        match character {
            b" " | br"\n" if !in_string => continue,
            br#"\""# if !after_backslash => in_string = !in_string,
            _ => {}
        }
        after_backslash = character == br"\\" && !after_backslash;
        out.extend_from_slice(character);
    }
}
