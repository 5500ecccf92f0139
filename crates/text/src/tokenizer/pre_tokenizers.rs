//! The pre-tokenizers that GGUF files name: patterns that cut text into words, which BPE merges never cross.
//!
//! The patterns are spelt as in each model's `tokenizer.json`, under the names that llama.cpp gives them.

use super::{
    letters::Spelling,
    pattern::Pattern,
    step::{Matches, Step},
};
use tensorite_base::{Error, Result};

pub(super) const DIGIT: &str = r"\p{N}";
pub(super) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What a model does to text before merging.
pub(super) struct PreTokenizer {
    /// Conversion writes the first.
    names: &'static [&'static str],
    /// Each cuts the words of the one before into its matches and the gaps between them.
    patterns: &'static [&'static str],
    /// Whether text is brought to Unicode's composed form (NFC) first.
    pub(super) composes: bool,
    /// Whether a word that is a token is taken as it is, whatever the merges would make of it.
    pub(super) whole_words: bool,
    /// Whether prompts begin with the start token, where the file does not say.
    pub(super) adds_start: bool,
}

const fn row(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, composes: false, whole_words: false, adds_start: false }
}

const TABLE: &[PreTokenizer] = &[
    row(&["gpt-2", "phi-2", "mpt", "olmo", "gigachat", "mellum", "exaone4", "trillion"], &[GPT2]),
    row(&["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"], &[DIGIT, GPT2]),
    PreTokenizer {
        whole_words: true,
        adds_start: true,
        ..row(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"], &[LLAMA3])
    },
    row(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    PreTokenizer { composes: true, ..row(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    PreTokenizer { composes: true, ..row(&["qwen35"], &[QWEN35]) },
    row(&["megrez", "stablelm2", "hunyuan"], &[QWEN2]),
    PreTokenizer { whole_words: true, adds_start: true, ..row(&["tekken", "pixtral"], &[TEKKEN]) },
    row(&["gpt-4o", "llama4"], &[GPT4O]),
    row(&["deepseek-v3"], &[r"\p{N}{1,3}", r"[\u4E00-\u9FA5\u3040-\u30FF]+", DEEPSEEK3]),
    row(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9FA5\uAC00-\uD7FF]+", r"\p{N}"]),
    row(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", r"[0-9]{3}"]),
];

impl PreTokenizer {
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        TABLE.iter().find(|row| row.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = TABLE.iter().flat_map(|row| row.names).copied().collect();
            Error::unsupported(format!("the pre-tokenizer {name:?} is not supported; these are: {}", known.join(", ")))
        })
    }

    /// The name of the row that cuts as these steps do, and is most like them otherwise.
    pub(super) fn nearest(steps: &[Step], composes: bool, whole_words: bool) -> &'static str {
        let sources = steps.iter().filter_map(|step| match step {
            Step::Split { pattern, .. } => Some(pattern.source()),
            _ => None,
        });
        let alike = TABLE.iter().filter(|row| sources.clone().eq(row.patterns.iter().copied()));
        let nearest = alike.min_by_key(|row| (row.whole_words != whole_words, row.composes != composes));
        nearest.map_or("default", |row| row.names[0])
    }

    pub(super) fn steps(&self) -> Result<Vec<Step>> {
        let splits = self.patterns.iter().map(|source| Ok(Step::split(Pattern::regex(source)?, Matches::Isolated)));
        splits.chain([Ok(Step::Respell(Spelling::Bytes))]).collect()
    }
}

/// Whether every character is known to be in some match.
pub(super) fn leaves_no_gaps(pattern: &Pattern) -> bool {
    [GPT2, LLAMA3, QWEN2, QWEN35, TEKKEN, GPT4O].contains(&pattern.source())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::step::{Budget, Piece, run};

    fn words(steps: &[Step], text: &str) -> Vec<String> {
        let mut words = Vec::new();
        let mut keep = |word: Piece| {
            words.push(word.text.to_owned());
            Ok(())
        };
        run(steps, Piece::whole(text), &Budget::new(text.len()), &mut keep).unwrap();
        words
    }

    /// The oracle runs the patterns as they are written, look-ahead and all.
    #[test]
    fn every_row_cuts_as_a_backtracking_engine_does() {
        let parts =
            [" ", "  ", "\n", "\r\n", "\t", "\u{3000}", "a", "Bc", "é", "\u{301}", "字", "7", "12", "'S", "'t", "!/"];
        let mut random = fastrand::Rng::with_seed(1);
        for row in TABLE {
            let ours = &row.steps().unwrap()[..row.patterns.len()];
            assert!(ours.iter().all(|step| matches!(step, Step::Split { pattern, .. } if !pattern.backtracks())));
            let theirs: Vec<_> = row.patterns.iter().map(|pattern| fancy_regex::Regex::new(pattern).unwrap()).collect();
            for _ in 0..100 {
                let text: String = (0..random.usize(..16)).map(|_| random.choice(parts).unwrap()).collect();
                let mut cuts = vec![0, text.len()];
                for regex in &theirs {
                    for word in cuts.clone().windows(2) {
                        let matches = regex.find_iter(&text[word[0]..word[1]]).map(Result::unwrap);
                        cuts.extend(matches.flat_map(|found| [word[0] + found.start(), word[0] + found.end()]));
                    }
                    cuts.sort();
                    cuts.dedup();
                }
                let expected: Vec<_> = cuts.windows(2).map(|word| &text[word[0]..word[1]]).collect();
                assert_eq!(words(ours, &text), expected, "{}", row.names[0]);
            }
        }
    }
}
