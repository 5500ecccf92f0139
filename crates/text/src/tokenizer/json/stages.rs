//! The stages around the model in a `tokenizer.json`, each turned into our own few kinds of step.

use super::oniguruma;
use crate::tokenizer::{
    charsmap::Charsmap,
    decoder::Decoding,
    letters::Spelling,
    pair::{PairFrame, Slot as PairSlot},
    pattern::Pattern,
    pipeline::Frame,
    pre_tokenizers::{DIGIT, GPT2, leaves_no_gaps},
    step::{Matches, Step, When},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};
use tensorite_base::{Error, Result};

/// The most steps of one stage. Real ones have under ten.
const MOST_STEPS: usize = 64;

/// How many times as long a decoder's replacements may make a token.
const DECODING_GROWTH: usize = 64;

/// The steps of a stage, with sequences flattened, each made into any number of ours.
fn stage<T: DeserializeOwned, S>(name: &str, stage: &Value, build: impl Fn(T) -> Result<Vec<S>>) -> Result<Vec<S>> {
    fn flat(stage: &Value) -> Vec<&Value> {
        match ["normalizers", "pretokenizers", "processors", "decoders"].iter().find_map(|key| stage[key].as_array()) {
            Some(sequence) => sequence.iter().flat_map(flat).collect(),
            None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
        }
    }
    let (steps, mut built) = (flat(stage), Vec::new());
    if steps.len() > MOST_STEPS {
        return Err(Error::unsupported(format!("the {name} has {} steps; the limit is {MOST_STEPS}", steps.len())));
    }
    for step in steps {
        let parsed = T::deserialize(step).map_err(|error| Error::unsupported(format!("{:.400}", error.to_string())));
        let place = |error: Error| error.context(format_args!("the {name} {:.80}", step["type"].to_string()));
        built.extend(parsed.and_then(&build).map_err(place)?);
    }
    Ok(built)
}

fn yes() -> bool {
    true
}

#[derive(Deserialize)]
enum Sought {
    String(String),
    Regex(String),
}

impl Sought {
    fn compile(self) -> Result<Pattern> {
        match self {
            Self::String(text) => Ok(Pattern::literal(text)),
            Self::Regex(source) => oniguruma::compile(&source),
        }
    }
}

#[derive(Deserialize)]
struct Metaspace {
    replacement: char,
    prepend_scheme: Option<PrependScheme>,
    /// What older files have in place of the scheme.
    add_prefix_space: Option<bool>,
    split: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PrependScheme {
    Always,
    First,
    Never,
}

impl Metaspace {
    fn prefix(&self) -> Option<When> {
        match (self.add_prefix_space, self.prepend_scheme) {
            (Some(false), _) | (_, Some(PrependScheme::Never)) => None,
            (_, Some(PrependScheme::First)) => Some(When::First),
            _ => Some(When::Missing),
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Normalizer {
    #[serde(rename = "BertNormalizer")]
    Bert {
        clean_text: bool,
        handle_chinese_chars: bool,
        strip_accents: Option<bool>,
        lowercase: bool,
    },
    Strip {
        strip_left: bool,
        strip_right: bool,
    },
    StripAccents,
    #[serde(rename = "NFC")]
    Nfc,
    #[serde(rename = "NFD")]
    Nfd,
    #[serde(rename = "NFKC")]
    Nfkc,
    #[serde(rename = "NFKD")]
    Nfkd,
    Lowercase,
    Nmt,
    Precompiled {
        precompiled_charsmap: String,
        /// Our addition, which the library ignores: the table is a `tokenizer.model`'s, which has these symbols.
        symbols: Option<BTreeSet<String>>,
    },
    Replace {
        pattern: Sought,
        content: String,
    },
    Prepend {
        prepend: String,
    },
    ByteLevel,
}

pub(super) fn normalizers(description: &Value) -> Result<Vec<Step>> {
    stage("normalizer", description, |step| {
        Ok(vec![match step {
            Normalizer::Bert { clean_text, handle_chinese_chars, strip_accents, lowercase } => {
                return Ok(Step::bert(clean_text, handle_chinese_chars, strip_accents.unwrap_or(lowercase), lowercase));
            }
            Normalizer::Strip { strip_left, strip_right } => Step::Strip { left: strip_left, right: strip_right },
            Normalizer::StripAccents => Step::Respell(Spelling::NoMarks),
            Normalizer::Nfc => Step::Respell(Spelling::Nfc),
            Normalizer::Nfd => Step::Respell(Spelling::Nfd),
            Normalizer::Nfkc => Step::Respell(Spelling::Nfkc),
            Normalizer::Nfkd => Step::Respell(Spelling::Nfkd),
            Normalizer::Lowercase => Step::Respell(Spelling::Lowercase),
            Normalizer::Nmt => Step::Respell(Spelling::Nmt),
            Normalizer::Precompiled { precompiled_charsmap, symbols } => {
                Step::Respell(Spelling::Table(Charsmap::from_base64(&precompiled_charsmap, symbols)?.into()))
            }
            Normalizer::Replace { pattern, content } => Step::Replace(pattern.compile()?, content),
            Normalizer::Prepend { prepend } => Step::Prepend(prepend, When::Always),
            Normalizer::ByteLevel => Step::Respell(Spelling::Bytes),
        }])
    })
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Split {
    #[serde(rename = "BertPreTokenizer")]
    Bert,
    ByteLevel {
        add_prefix_space: bool,
        #[serde(default = "yes")]
        use_regex: bool,
    },
    #[serde(rename = "CharDelimiterSplit")]
    Delimiter {
        delimiter: char,
    },
    Digits {
        individual_digits: bool,
    },
    FixedLength {
        length: Option<usize>,
    },
    Metaspace(Metaspace),
    Punctuation {
        #[serde(default)]
        behavior: Matches,
    },
    #[serde(rename = "Split")]
    Pattern {
        pattern: Sought,
        behavior: Matches,
        invert: bool,
    },
    Whitespace,
    #[serde(rename = "WhitespaceSplit")]
    Spaces,
}

pub(super) fn splits(description: &Value) -> Result<Vec<Step>> {
    let isolate = |source: &str| Pattern::regex(source).map(|pattern| Step::split(pattern, Matches::Isolated));
    stage("pre_tokenizer", description, |step| {
        Ok(match step {
            Split::Bert => vec![Step::at_spaces(), Step::at_punctuation(Matches::Isolated)],
            Split::ByteLevel { add_prefix_space, use_regex } => {
                let prefix = add_prefix_space.then(|| Step::Prepend(" ".into(), When::Missing));
                let words = use_regex.then(|| isolate(GPT2)).transpose()?;
                prefix.into_iter().chain(words).chain([Step::Respell(Spelling::Bytes)]).collect()
            }
            Split::Delimiter { delimiter } => vec![Step::split(Pattern::literal(delimiter), Matches::Removed)],
            Split::Digits { individual_digits: true } => vec![isolate(DIGIT)?],
            Split::Digits { individual_digits: false } => {
                vec![Step::split(Pattern::regex(DIGIT)?, Matches::Contiguous)]
            }
            Split::FixedLength { length } => vec![isolate(&format!("(?s:.{{1,{}}})", length.unwrap_or(5)))?],
            Split::Metaspace(metaspace) => {
                let letter = metaspace.replacement;
                let prefix = metaspace.prefix().map(|when| Step::Prepend(letter.into(), when));
                let words = Step::split(Pattern::literal(letter), Matches::MergedWithNext);
                let spaces = Step::Replace(Pattern::literal(" "), letter.into());
                [Some(spaces), prefix, Some(words).filter(|_| metaspace.split != Some(false))]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            Split::Punctuation { behavior } => vec![Step::at_punctuation(behavior)],
            Split::Pattern { pattern, behavior, invert } => {
                let pattern = pattern.compile()?;
                // One form for steps that do the same, so that GGUF's name for them is found.
                let keeps_all = behavior == Matches::Removed && invert && leaves_no_gaps(&pattern);
                vec![match keeps_all || behavior == Matches::Isolated {
                    true => Step::split(pattern, Matches::Isolated),
                    false => Step::Split { pattern, matches: behavior, invert },
                }]
            }
            Split::Whitespace => {
                vec![Step::Split { pattern: Pattern::regex(r"\w+|[^\w\s]+")?, matches: Matches::Removed, invert: true }]
            }
            Split::Spaces => vec![Step::at_spaces()],
        })
    })
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum PostProcessor {
    #[serde(rename = "BertProcessing")]
    Bert { cls: (String, u32), sep: (String, u32) },
    #[serde(rename = "RobertaProcessing")]
    Roberta { cls: (String, u32), sep: (String, u32) },
    /// It changes only offsets.
    ByteLevel {},
    #[serde(rename = "TemplateProcessing")]
    Template {
        single: Vec<Slot>,
        #[serde(default)]
        pair: Vec<Slot>,
        special_tokens: HashMap<String, Marks>,
    },
}

#[derive(Deserialize)]
enum Slot {
    Sequence {
        id: String,
        #[serde(default)]
        type_id: u32,
    },
    SpecialToken {
        id: String,
        #[serde(default)]
        type_id: u32,
    },
}

#[derive(Deserialize)]
struct Marks {
    ids: Vec<u32>,
}

/// What goes around one text, and around two. A fault in the second spoils only pairs.
pub(super) fn frames(description: &Value) -> Result<(Frame, Result<PairFrame>)> {
    let around = |start, end| Frame { before: vec![start], after: vec![end] };
    let mut frames = stage("post_processor", description, |step| {
        Ok(vec![match step {
            PostProcessor::Bert { cls, sep } => (around(cls.1, sep.1), Ok(PairFrame::bert(cls.1, sep.1))),
            PostProcessor::Roberta { cls, sep } => {
                let frame = around(cls.1, sep.1);
                let pair = PairFrame::untyped(&frame, Some(sep.1));
                (frame, Ok(pair))
            }
            PostProcessor::ByteLevel {} => return Ok(Vec::new()),
            PostProcessor::Template { single, pair, special_tokens } => {
                (single_frame(&slots(single, &special_tokens)?)?, slots(pair, &special_tokens).and_then(PairFrame::new))
            }
        }])
    })?;
    if frames.len() > 1 {
        return Err(Error::unsupported("the post_processor has more than one step that adds tokens"));
    }
    let bare = || (Frame::default(), PairFrame::new(vec![(PairSlot::First, 0), (PairSlot::Second, 1)]));
    Ok(frames.pop().unwrap_or_else(bare))
}

/// A template's tokens and texts, each with its type.
fn slots(template: Vec<Slot>, tokens: &HashMap<String, Marks>) -> Result<Vec<(PairSlot, u32)>> {
    let mut slots = Vec::new();
    for slot in template {
        match slot {
            Slot::Sequence { id, type_id } => {
                slots.push((if id == "A" { PairSlot::First } else { PairSlot::Second }, type_id));
            }
            Slot::SpecialToken { id, type_id } => {
                let marks = tokens.get(&id).filter(|marks| marks.ids.len() <= MOST_STEPS);
                let marks = marks.ok_or_else(|| Error::malformed(format!("{id:.80?} has no ids, or too many")))?;
                slots.extend(marks.ids.iter().map(|&id| (PairSlot::Mark(id), type_id)));
            }
        }
    }
    Ok(slots)
}

fn single_frame(slots: &[(PairSlot, u32)]) -> Result<Frame> {
    let marks = |slots: &[(PairSlot, u32)]| slots.iter().map(|slot| slot.0.mark()).collect::<Option<_>>();
    let text = slots.iter().position(|slot| slot.0 == PairSlot::First);
    let frame = text.and_then(|at| Some(Frame { before: marks(&slots[..at])?, after: marks(&slots[at + 1..])? }));
    frame.ok_or_else(|| Error::unsupported("its template must have $A once"))
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Decoder {
    #[serde(rename = "BPEDecoder")]
    Bpe {
        suffix: String,
    },
    ByteFallback {},
    ByteLevel {},
    Fuse {},
    Metaspace(Metaspace),
    Replace {
        pattern: Sought,
        content: String,
    },
    Strip {
        content: char,
        start: usize,
        stop: usize,
    },
    WordPiece {
        prefix: String,
        cleanup: bool,
    },
}

pub(super) fn decodings(description: &Value) -> Result<Vec<Decoding>> {
    if description.is_null() {
        return Ok(vec![Decoding::Spaced]);
    }
    let steps = stage("decoder", description, |step| {
        Ok(vec![match step {
            Decoder::Bpe { suffix } => Decoding::Suffix(suffix),
            Decoder::ByteFallback {} => Decoding::ByteFallback,
            Decoder::ByteLevel {} => Decoding::ByteLevel,
            Decoder::Fuse {} => Decoding::Fuse,
            Decoder::Metaspace(it) => Decoding::Metaspace { letter: it.replacement, prefixed: it.prefix().is_some() },
            Decoder::Replace { pattern, content } => match pattern.compile()? {
                pattern if pattern.backtracks() => return Err(Error::unsupported("its pattern needs backtracking")),
                pattern => Decoding::Replace(pattern, content),
            },
            Decoder::Strip { content, start, stop: 0 } => Decoding::Strip { letter: content, count: start },
            Decoder::Strip { .. } => return Err(Error::unsupported("a stop above 0 is not supported")),
            Decoder::WordPiece { prefix, cleanup } => Decoding::WordPiece { prefix, tidies: cleanup },
        }])
    })?;
    if !steps.iter().skip_while(|step| !step.joins()).skip(1).all(Decoding::takes_parts) {
        return Err(Error::unsupported("the decoder joins tokens and then needs all of the text, so it cannot stream"));
    }
    if steps.iter().map(Decoding::growth).fold(1, usize::saturating_mul) > DECODING_GROWTH {
        return Err(Error::unsupported(format!("the decoder could make a token over {DECODING_GROWTH} times as long")));
    }
    Ok(steps)
}
