//! The patterns that models cut text into words with. Each means what it does in the model's own tokenizer.

/// Joins alternatives, and adds those for white space that nearly all patterns end with.
macro_rules! or_spaces {
    ($($alternative:expr),+ $(,)?) => {
        concat!($($alternative, "|",)+ r"\s+(?!\S)|\s+")
    };
}

/// English endings, in either case.
macro_rules! endings {
    () => {
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    };
}

/// Words that also end where lower case turns to upper. `$only` narrows the letters, and `$ending` follows them.
macro_rules! cased_words {
    ($only:expr, $($ending:expr),+) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $only, r"]*[\p{Ll}\p{Lm}\p{Lo}\p{M}", $only, "]+",
            $($ending,)+
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $only, r"]+[\p{Ll}\p{Lm}\p{Lo}\p{M}", $only, "]*",
            $($ending,)+
        )
    };
}

/// Llama 3's, with other letters and digits.
macro_rules! like_llama3 {
    ($letters:expr, $digits:expr) => {
        or_spaces!(
            endings!(),
            concat!(r"[^\r\n\p{L}\p{N}]?", $letters),
            $digits,
            r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
        )
    };
}

/// Mistral's, with other endings and digits.
macro_rules! like_tekken {
    ($digits:expr, $($ending:expr),+) => {
        or_spaces!(cased_words!("", $($ending),+), $digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+")
    };
}

pub(in crate::tokenizer) const DIGIT: &str = r"\p{N}";
pub(super) const NUMBER: &str = r"\p{N}+";
/// Digits in threes, from the left and from the right.
pub(super) const THREES: &str = r"\p{N}{1,3}";
pub(super) const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))";
pub(super) const CHINESE_AND_JAPANESE: &str = r"[\u4E00-\u9FA5\u3040-\u30FF]+";
/// From Samaritan to Chinese, and Korean.
pub(super) const EASTERN: &str = r"[\u0800-\u9FA5\uAC00-\uD7FF]+";

pub(in crate::tokenizer) const GPT2: &str = or_spaces!(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
pub(super) const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";

pub(super) const LLAMA3: &str = like_llama3!(r"\p{L}+", r"\p{N}{1,3}");
pub(super) const QWEN2: &str = like_llama3!(r"\p{L}+", r"\p{N}");
pub(super) const MINICPM5: &str = like_llama3!(r"\p{L}+", r"\p{N}+");
pub(super) const K2_HORIZON: &str = like_llama3!(r"[\p{L}\p{M}\u200C\u200D]+", r"\p{N}{1,3}");
pub(super) const QWEN35: &str =
    or_spaces!(endings!(), r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",);
pub(super) const SEED: &str =
    or_spaces!(endings!(), r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+");
pub(super) const TURKISH: &str = or_spaces!(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
/// Words with single spaces between them stay together.
pub(super) const EXAONE_MOE: &str = or_spaces!(
    endings!(),
    r"[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]",
);
/// White space goes in powers of two.
pub(super) const JAIS2: &str = concat!(
    endings!(),
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)",
    r"|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}",
);

pub(super) const TEKKEN: &str = like_tekken!(r"\p{N}", "");
pub(super) const TEKKEN_THOUSANDS: &str = like_tekken!(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}", "");
pub(super) const GPT4O: &str = like_tekken!(r"\p{N}{1,3}", endings!(), "?");
pub(super) const YOUTU: [&str; 2] = [
    concat!(
        r"[\uAC00-\uD7A3\u3131-\u318E]+|[！…“”‘’—：；，\u3001-\u303F\uFE30-\uFE4F]+|[\u3105-\u312F]+",
        r"|[\u4E00-\u9FA5\u3040-\u30FF]+",
    ),
    like_tekken!(r"\p{N}", endings!(), "?"),
];
pub(super) const FLINT: &str = or_spaces!(cased_words!("", endings!(), "?"), r" ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+");
pub(super) const KIMI: &str = or_spaces!(
    r"\p{Han}+",
    cased_words!(r"&&\P{Han}", endings!(), "?"),
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
);

pub(super) const DEEPSEEK3: &str =
    or_spaces!(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+");
pub(super) const SPARK: &str =
    or_spaces!(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]");
pub(super) const DEEPSEEK_LLM: [&str; 6] = [
    r"[\r\n]",
    // The model lists its letters: those that have a case, but for a few blocks.
    concat!(
        r"\s?[\p{Lu}\p{Ll}\p{Lt}\u0295--[\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C8F\u2D00-\u2D2F\uA790-\uA7FF",
        r"\uAB30-\uAB6F\u{10570}-\u{105BF}\u{10D40}-\u{10D8F}\u{16E40}-\u{1DFFF}]]+",
    ),
    r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+",
    r"\s+$",
    EASTERN,
    NUMBER,
];
/// The scripts of East and Southeast Asia, as Arcee's models list them.
pub(super) const ASIAN: &str = concat!(
    r"[\u4E00-\u9FFF\u3400-\u4DBF\uF900-\uFAFF\u3040-\u30FF\uFF65-\uFF9F\u2F00-\u2FDF\u0E40-\u0EFF\u1780-\u17FF",
    r"\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF\uAC00-\uD7AF\u1100-\u11FF]+",
);
pub(super) const CHAMELEON: [&str; 6] =
    [r"<sentinel:[0-9]+>", r"IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", DIGIT, r"[\p{P}[:punct:]]", GPT2];
