//! The pre-tokenizers that GGUF files name: patterns that cut text into words, which BPE merges never cross.
//!
//! The names, and what each stands for, are llama.cpp's.

mod patterns;

pub(super) use patterns::{DIGIT, GPT2};

use super::{
    letters::Spelling,
    pattern::Pattern,
    step::{Matches, Step},
};
use patterns::*;
use tensorite_base::{Error, Result};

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

/// Where rows cut alike, conversion prefers the earlier.
const TABLE: &[PreTokenizer] = &[
    row(&["gpt-2", "phi-2", "mpt", "olmo", "gigachat", "mellum", "exaone4", "trillion", "jais", "a.x-4.0"], &[GPT2]),
    row(&["roberta-bpe", "modern-bert", "granite-docling"], &[GPT2]),
    row(&["jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"], &[GPT2]),
    row(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[DIGIT, GPT2],
    ),
    row(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, r"[0-9]{3}"]),
    row(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, r"[0-9]{3}"]),
    row(&["chameleon"], &CHAMELEON).started(),
    row(&["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"], &[LLAMA3])
        .whole()
        .started(),
    row(&["glm4", "glm5"], &[LLAMA3]).whole(),
    row(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    row(&["minicpm5"], &[THREES, MINICPM5]).whole(),
    row(&["k2-horizon"], &[K2_HORIZON]),
    row(&["jais-2"], &[JAIS2]),
    row(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]).composed(),
    row(&["qwen35"], &[QWEN35]).composed(),
    row(&["megrez", "stablelm2", "hunyuan", "kormo", "f2llmv2", "domyn-edge", "solar-open", "grok-2"], &[QWEN2]),
    row(&["bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    row(&["laguna"], &[r"[^\n]+|\n+", QWEN2]),
    row(&["seed-coder"], &[SEED]),
    row(&["ufakzeka"], &[TURKISH]),
    row(&["exaone-moe"], &[EXAONE_MOE]),
    row(&["tekken", "pixtral"], &[TEKKEN]).whole().started(),
    row(&["tekken-num3"], &[TEKKEN_THOUSANDS]).whole().started(),
    row(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
    row(&["inkling2", "granite-embed-multi-97m"], &[GPT4O]).whole(),
    row(&["tiny_aya", "cohere2moe"], &[r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O]),
    row(&["youtu"], &YOUTU).whole(),
    row(&["kimi-k2"], &[KIMI]),
    row(&["flint"], &[THREES, CHINESE_AND_JAPANESE, FLINT]),
    row(&["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"], &[THREES, CHINESE_AND_JAPANESE, DEEPSEEK3]),
    row(&["spark2_5"], &[THREES, CHINESE_AND_JAPANESE, SPARK, DIGIT]),
    row(&["afmoe"], &[THOUSANDS, ASIAN, DEEPSEEK3]),
    row(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", EASTERN, DIGIT]),
    row(&["deepseek-llm"], &DEEPSEEK_LLM),
    row(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    row(&["viking"], &[BLOOM, DIGIT]),
    row(&["superbpe"], &[NUMBER, r"(?=(\d{3})+(?!\d))"]),
    row(&["zonos3"], &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
];

impl PreTokenizer {
    const fn composed(self) -> Self {
        Self { composes: true, ..self }
    }

    const fn whole(self) -> Self {
        Self { whole_words: true, ..self }
    }

    const fn started(self) -> Self {
        Self { adds_start: true, ..self }
    }

    pub(super) fn named(name: &str) -> Result<&'static Self> {
        TABLE.iter().find(|row| row.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = TABLE.iter().flat_map(|row| row.names).copied().collect();
            Error::unsupported(format!("the pre-tokenizer {name:?} is not supported; these are: {}", known.join(", ")))
        })
    }

    /// The name of the row that cuts as these steps do, and is most like them otherwise.
    pub(super) fn nearest(steps: &[Step], composes: bool, whole_words: bool) -> &'static str {
        let own = steps.iter().filter_map(|step| match step {
            Step::Split { pattern, .. } => Some(pattern),
            _ => None,
        });
        let is_alike = |row: &&Self| {
            own.clone().count() == row.patterns.len() && own.clone().zip(row.patterns).all(|(own, its)| own.means(its))
        };
        let alike = TABLE.iter().filter(is_alike);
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

    #[test]
    fn a_row_is_found_however_its_patterns_are_spelt() {
        let words = concat!(
            r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
            "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        );
        let nearest = |sources: &[&str]| {
            let steps = sources.iter().map(|source| Step::split(Pattern::regex(source).unwrap(), Matches::Isolated));
            PreTokenizer::nearest(&Vec::from_iter(steps), false, false)
        };
        assert_eq!(nearest(&[r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", words]), "deepseek-v3");
        assert_eq!(nearest(&[r"\p{N}{1,2}", "[一-龥぀-ゟ゠-ヿ]+", words]), "default");
    }

    /// The oracle runs the patterns as they are written, look-ahead and all.
    #[test]
    fn every_row_cuts_as_a_backtracking_engine_does() {
        let parts =
            [" ", "  ", "\n", "\r\n", "\t", "\u{3000}", "a", "Bc", "é", "\u{301}", "字", "7", "12", "'S", "'t", "!/"];
        let mut random = fastrand::Rng::with_seed(1);
        let looks_ahead = ["jais-2", "tekken-num3", "tiny_aya", "afmoe", "superbpe", "zonos3"];
        for row in TABLE.chunk_by(|a, b| a.patterns == b.patterns).map(|alike| &alike[0]) {
            let ours = &row.steps().unwrap()[..row.patterns.len()];
            let backtracks =
                ours.iter().any(|step| matches!(step, Step::Split { pattern, .. } if pattern.backtracks()));
            assert_eq!(backtracks, looks_ahead.contains(&row.names[0]), "{}", row.names[0]);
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
