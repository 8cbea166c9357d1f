//! Tells from the text columns alone which segments cannot hold a text, so that a search need not
//! put their rows together.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::column::to_bytes;
use super::pack::Lane;
use super::{MARKER, Marker, Pack, Segment, Undecodable, entries, text};

/// Is given text that is still JSON-escaped: one string, or several with control bytes between them.
pub type TextTest<'a> = &'a (dyn Fn(&[u8]) -> bool + Sync);

fn encoded(marker: Marker) -> Vec<u8> {
    [vec![MARKER], to_bytes(&marker)].concat()
}

static TEXT_KEYS: LazyLock<[Finder<'_>; 2]> =
    LazyLock::new(|| [r#""text""#, r#""arguments""#].map(Finder::new));
static MINIFIED: LazyLock<Vec<u8>> = LazyLock::new(|| encoded(Marker::Minified(0))[..2].to_vec());

/// Short texts stay in the skeleton, among keys that must not count as text.
fn skeleton_passes(skeleton: &[u8], test: TextTest<'_>) -> bool {
    let mut texts = Vec::new();
    let ends =
        TEXT_KEYS.iter().flat_map(|key| key.find_iter(skeleton).map(|at| at + key.needle().len()));
    for end in ends {
        let value = skeleton[end..].trim_ascii_start().strip_prefix(b":");
        match value.and_then(|value| value.trim_ascii_start().strip_prefix(b"\"")) {
            // A text that is just a UUID is in the column of ids.
            Some([MARKER, marker @ ..]) => {
                if let Ok((Marker::Id | Marker::IdAgain(_), _)) = postcard::take_from_bytes(marker)
                {
                    return true;
                }
            }
            Some(text) => {
                let mut is_escaped = false;
                texts.extend(text.iter().take_while(|&&byte| {
                    let goes_on = is_escaped || byte != b'"';
                    is_escaped = !is_escaped && byte == b'\\';
                    goes_on
                }));
                texts.push(0);
            }
            None => {}
        }
    }
    test(&texts)
}

fn tokens_pass(tokens: &[u8], skeleton: &[u8], test: TextTest<'_>) -> bool {
    let mut joined = Vec::new();
    text::join(tokens, &mut joined);
    let passes_minified = |entry| {
        let mut minified = Vec::new();
        text::minify(&joined[entry], &mut minified);
        test(&minified)
    };
    test(&joined)
        || (memchr::memmem::find(skeleton, &MINIFIED).is_some()
            && entries(&joined).into_iter().any(passes_minified))
}

impl Segment {
    /// The segment as a plain one, unless none of its texts can pass `test`.
    pub fn sifted(self, test: TextTest<'_>) -> Result<Option<Self>, Undecodable> {
        let (seqs, columns) = (self.seqs.clone(), self.into_columns()?);
        let passes = tokens_pass(&columns.tokens, &columns.skeleton, test)
            || test(&columns.strings)
            || skeleton_passes(&columns.skeleton, test);
        Ok(passes.then(|| Self::plain(seqs, columns)))
    }
}

/// Does the same for the members of a pack, and tests each string that they share once.
pub struct Sieve<'a> {
    pack: Pack,
    test: TextTest<'a>,
    verdicts: Vec<Option<bool>>,
}

impl<'a> Sieve<'a> {
    pub fn new(pack: Pack, test: TextTest<'a>) -> Self {
        Self { verdicts: vec![None; pack.string_count()], pack, test }
    }

    pub fn sifted(&mut self, strand: u64, first_seq: u64) -> Result<Option<Segment>, Undecodable> {
        let (member, test) = (self.pack.member(strand, first_seq)?, self.test);
        let skeleton = member.lane(Lane::Skeleton);
        let mut string_passes = |(position, string): (usize, &[u8])| {
            *self.verdicts[position].get_or_insert_with(|| test(string))
        };
        let passes = tokens_pass(member.lane(Lane::Tokens), skeleton, test)
            || member.strings()?.into_iter().any(&mut string_passes)
            || skeleton_passes(skeleton, test);
        passes.then(|| self.pack.segment(strand, first_seq)).transpose()
    }
}
