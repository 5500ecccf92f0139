//! Pre-tokenizers: the patterns that cut text into words, which BPE merges never cross.
//!
//! The patterns are those of each model's `tokenizer.json`, under the names that llama.cpp gives them in GGUF files.

use regex_automata::meta::Regex;
use tensorite_base::{Error, Result};
use tensorite_gguf::patterns::{GPT2, GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN};

/// How most patterns end: white space, less its last character if a word follows. Look-ahead needs a backtracking
/// engine, which gives up on long runs, so [`Pattern`] cuts this off and does it by hand in linear time.
const SPACES: &str = r"|\s+(?!\S)|\s+";

const DEEPSEEK3: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What a model does to text before merging.
pub(super) struct PreTokenizer {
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
    row(&["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"], &[r"\p{N}", GPT2]),
    PreTokenizer {
        whole_words: true,
        adds_start: true,
        ..row(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"], &[LLAMA3])
    },
    row(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer { composes: true, ..row(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    PreTokenizer { composes: true, ..row(&["qwen35"], &[QWEN35]) },
    row(&["stablelm2", "megrez", "hunyuan"], &[QWEN2]),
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

    pub(super) fn compile(&self) -> Vec<Pattern> {
        let compile = |pattern: &&str| match pattern.strip_suffix(SPACES) {
            Some(words) => Regex::new_many(&[words, r"\s+"]).ok(),
            None => Regex::new(pattern).ok(),
        };
        self.patterns.iter().map(|pattern| Pattern(compile(pattern).expect("a test compiles every row"))).collect()
    }
}

/// One pattern of the table. A second alternative, if there is one, stands for [`SPACES`].
pub(super) struct Pattern(Regex);

impl Pattern {
    /// The next word of a text that is not empty.
    fn first_word<'t>(&self, text: &'t str) -> &'t str {
        let Some(found) = self.0.find(text) else { return text };
        if found.start() > 0 {
            return &text[..found.start()];
        }
        let word = &text[..found.end()];
        let last = word.floor_char_boundary(word.len() - 1);
        let leaves_last = found.pattern().as_usize() == 1 && word.len() < text.len() && last > 0;
        if leaves_last { &word[..last] } else { word }
    }
}

/// Hands over the words of a text, in order. Together they are the text.
pub(super) fn split(patterns: &[Pattern], mut text: &str, each: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
    let Some((pattern, later)) = patterns.split_first() else { return each(text) };
    while !text.is_empty() {
        let word = pattern.first_word(text);
        split(later, word, each)?;
        text = &text[word.len()..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(patterns: &[Pattern], text: &str) -> Vec<String> {
        let mut words = Vec::new();
        let mut keep = |word: &str| {
            words.push(word.to_owned());
            Ok(())
        };
        split(patterns, text, &mut keep).unwrap();
        words
    }

    /// The oracle runs the patterns as they are written, look-ahead and all.
    #[test]
    fn every_row_cuts_as_a_backtracking_engine_does() {
        let parts =
            [" ", "  ", "\n", "\r\n", "\t", "\u{3000}", "a", "Bc", "é", "\u{301}", "字", "7", "12", "'S", "'t", "!/"];
        let mut random = fastrand::Rng::with_seed(1);
        for row in TABLE {
            let ours = row.compile();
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
                assert_eq!(words(&ours, &text), expected, "{}", row.names[0]);
            }
        }
    }
}
