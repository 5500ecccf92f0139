//! `tokenizer_config.json` and the older files beside it, and what they change in a `tokenizer.json`.
//!
//! Transformers reads most settings only for some `tokenizer_class`. Those classes also put their own steps in place of
//! the file's. We keep the file's, which the model was trained with, and change only what a setting speaks of.

use super::{JSON, framing, sentencepiece, sequence, steps, word_piece};
use crate::json::{self, Object};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};
use tensorite_base::{Error, Result};
use tensorite_text::describe::Added;

/// The special tokens that every tokenizer may have, in the order in which Transformers numbers new ones.
const ROLES: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Llama,
    /// GPT-2's, RoBERTa's and Qwen's.
    ByteLevel,
    Bert,
    XlmRoberta,
    /// Takes `tokenizer.json` as it is.
    Plain,
}

pub(super) struct Settings {
    pub(super) file: Object,
    /// `special_tokens_map.json`.
    names: Object,
    pub(super) class: Class,
    is_mistral: bool,
    /// From `added_tokens_decoder`, or else from `added_tokens.json`.
    pub(super) added: Vec<Added>,
    /// Whether there is an `added_tokens_decoder`, which makes the older files needless and overrules `tokenizer.json`.
    pub(super) is_complete: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token should be a string, or an object with a content")]
enum Special {
    Plain(String),
    Described(Added),
}

impl From<Special> for Added {
    fn from(token: Special) -> Self {
        match token {
            Special::Plain(content) => Self { content, special: true, ..Self::default() },
            Special::Described(token) => Self { special: true, ..token },
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "this should be a list of tokens, or an object of them")]
enum Extras {
    Listed(Vec<Special>),
    Named(BTreeMap<String, Special>),
}

impl Settings {
    pub(super) fn read(folder: &Path, config: &Object) -> Result<Self> {
        let file = Object::read(folder, "tokenizer_config.json")?;
        if file.is_on("split_special_tokens") {
            return Err(file.unsupported("split_special_tokens", "its chat template could not mark turns"));
        }
        if file.is_on("fast_tokenizer_files") {
            return Err(
                file.unsupported("fast_tokenizer_files", "rename the right one to tokenizer.json, and remove the key")
            );
        }
        let named = file.optional::<&str>("tokenizer_class")?.or(config.optional("tokenizer_class")?);
        let family = config.require("model_type")?;
        let is_mistral = matches!(family, "mistral" | "ministral");
        let class = match (named.map(|name| name.trim_end_matches("Fast")), family) {
            (Some("BertJapaneseTokenizer"), _) => {
                return Err(
                    file.unsupported("tokenizer_class", "it finds words with a dictionary that GGUF cannot hold")
                );
            }
            _ if is_mistral => Class::Plain,
            (None, _) if file.keys().next().is_none() && folder.join(JSON).exists() => Class::Plain,
            (_, "qwen2") | (Some("Qwen2Tokenizer" | "GPT2Tokenizer"), _) | (None, "qwen3" | "qwen3_moe") => {
                Class::ByteLevel
            }
            (Some("RobertaTokenizer"), _) | (None, "roberta") => Class::ByteLevel,
            (Some("XLMRobertaTokenizer"), _) | (None, "xlm-roberta") => Class::XlmRoberta,
            (Some("LlamaTokenizer"), _) => Class::Llama,
            (Some("BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer"), _) | (None, "bert" | "nomic_bert") => {
                Class::Bert
            }
            _ => Class::Plain,
        };
        let described = file.optional::<BTreeMap<u32, Added>>("added_tokens_decoder")?;
        let names = Object::read(folder, "special_tokens_map.json")?;
        let mut settings = Self { file, names, class, is_mistral, added: Vec::new(), is_complete: described.is_some() };
        let added = described.map_or_else(|| settings.older_added(folder), Ok)?;
        settings.added = added.into_iter().map(|(id, token)| Added { id, ..token }).collect();
        Ok(settings)
    }

    fn older_added(&self, folder: &Path) -> Result<BTreeMap<u32, Added>> {
        const NAME: &str = "added_tokens.json";
        let Some(bytes) = json::read_bytes(folder, NAME)? else { return Ok(BTreeMap::new()) };
        let specials: HashSet<_> = self.special_tokens()?.into_iter().map(|it| it.content).collect();
        let describe = |(content, id)| {
            let special = specials.contains(&content);
            (id, Added { content, special, normalized: !special, ..Added::default() })
        };
        Ok(json::parse::<BTreeMap<String, u32>>(NAME, &bytes)?.into_iter().map(describe).collect())
    }

    /// The value from the file that has the last word, of the two that name special tokens.
    fn named<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let older = if self.is_complete { None } else { self.names.optional(key)? };
        Ok(older.or(self.file.optional(key)?))
    }

    fn token(&self, role: &str) -> Result<Option<Added>> {
        let is_berts = self.class == Class::Bert && !matches!(role, "bos" | "eos");
        let usual = || is_berts.then(|| Special::Plain(format!("[{}]", role.to_uppercase())));
        Ok(self.named(&format!("{role}_token"))?.or_else(usual).map(Added::from))
    }

    /// How the token of a role such as `bos` is spelt.
    pub(super) fn spelling(&self, role: &str) -> Result<Option<String>> {
        Ok(self.token(role)?.map(|token| token.content))
    }

    /// Those with a role, a model's own such as `image_token`, and the rest.
    pub(super) fn special_tokens(&self) -> Result<Vec<Added>> {
        let mut tokens = Vec::new();
        for role in ROLES {
            tokens.extend(self.token(role)?);
        }
        tokens.extend(self.extra_tokens()?.into_iter().map(|(_, token)| token));
        Ok(tokens)
    }

    /// Those with no usual role, and their names if they have any.
    fn extra_tokens(&self) -> Result<Vec<(Option<String>, Added)>> {
        let is_own = |key: &&str| key.strip_suffix("_token").is_some_and(|role| !ROLES.contains(&role));
        // Keys such as `add_bos_token` hold no token.
        let own = |key: &str| Some((Some(key.to_owned()), self.file.optional::<Special>(key).ok()??.into()));
        let mut tokens = Vec::from_iter(self.file.keys().filter(is_own).filter_map(own));
        for key in ["extra_special_tokens", "additional_special_tokens"] {
            match self.named(key)? {
                Some(Extras::Listed(extras)) => tokens.extend(extras.into_iter().map(|token| (None, token.into()))),
                Some(Extras::Named(extras)) => {
                    tokens.extend(extras.into_iter().map(|(name, token)| (Some(name), token.into())))
                }
                None => {}
            }
        }
        Ok(tokens)
    }

    /// The names that a template gets beside the usual ones, and with no spelling, the usual ones that it does not get.
    /// GGUF's keys may give those an id all the same, from `config.json`.
    pub(super) fn template_tokens(&self) -> Result<BTreeMap<String, Option<String>>> {
        let class = self.file.optional("tokenizer_class")?;
        let has_defaults =
            !matches!(class, Some("PreTrainedTokenizerFast" | "PreTrainedTokenizer" | "TokenizersBackend"));
        let extras = self.extra_tokens()?.into_iter().filter_map(|(name, token)| Some((name?, Some(token.content))));
        let mut names = BTreeMap::from_iter(extras);
        for role in ROLES {
            let name = format!("{role}_token");
            if self.token(role)?.is_none() && (self.file.has(&name) || !has_defaults) {
                names.entry(name).or_default();
            }
        }
        Ok(names)
    }

    /// Whether SentencePiece's space comes after every added token too, and not only before the text.
    pub(super) fn is_legacy(&self) -> Result<bool> {
        Ok(self.file.optional("legacy")?.unwrap_or(self.class != Class::Llama))
    }

    /// Applies the settings to the stages around a model. Without `is_own`, we made those stages from another file.
    pub(super) fn overrule(&self, file: &mut Value, is_own: bool, id_of: &dyn Fn(&str) -> Option<u32>) -> Result<()> {
        let [bos, eos, cls, sep] = ["bos", "eos", "cls", "sep"].map(|role| self.spelling(role));
        let prefix = self.file.optional::<bool>("add_prefix_space")?;
        // Mistral's own pattern tells upper case from lower; the one that some of its files have does not.
        if self.is_mistral && self.file.is_on("fix_mistral_regex") {
            let splits = file["pre_tokenizer"].to_string();
            if splits.contains("ByteLevel") && !splits.contains("p{Lu}") {
                return Err(self
                    .file
                    .unsupported("fix_mistral_regex", "load and save the tokenizer with Transformers"));
            }
        }
        match self.class {
            Class::Bert => {
                word_piece::overrule(&mut file["normalizer"], &self.file)?;
                let marks = [("cls", cls?), ("sep", sep?)];
                let [cls, sep] = marks.each_ref().map(|(role, token)| {
                    let token = token.as_deref().unwrap_or_default();
                    let missing = || Error::malformed(format!("the vocabulary lacks its {role}_token {token:.80?}"));
                    id_of(token).map(|id| (token, id)).ok_or_else(missing)
                });
                file["post_processor"] = json!({"type": "BertProcessing", "cls": cls?, "sep": sep?});
            }
            Class::ByteLevel => {
                for step in steps(&mut file["pre_tokenizer"]).into_iter().filter(|step| step["type"] == "ByteLevel") {
                    prefix.into_iter().for_each(|prefix| step["add_prefix_space"] = prefix.into());
                }
            }
            Class::XlmRoberta => sentencepiece::space_words(file, prefix != Some(false)),
            Class::Llama if is_own => {
                self.respace(file, prefix != Some(false))?;
                // Files from before Transformers 5 may have only these flags to say so.
                let flags = ["add_bos_token", "add_eos_token"].map(|key| self.file.is_on(key));
                if flags.contains(&true)
                    && steps(&mut file["post_processor"]).iter().all(|it| it["type"] == "ByteLevel")
                {
                    let marks = [bos?.filter(|_| flags[0]), eos?.filter(|_| flags[1])];
                    let marks = marks.each_ref().map(|mark| mark.as_deref().and_then(|it| Some((it, id_of(it)?))));
                    file["post_processor"] = framing(marks);
                }
            }
            Class::Llama | Class::Plain => {}
        }
        Ok(())
    }

    /// Llama's class decides by itself where SentencePiece's space goes, whichever of two ways the file says it in.
    fn respace(&self, file: &mut Value, has_prefix: bool) -> Result<()> {
        let is_spacing = |step: &Value| {
            step["prepend"] == "▁" || step["content"] == "▁" && step["pattern"] == json!({"String": " "})
        };
        let normalizers = steps(&mut file["normalizer"]).into_iter().map(|step| step.clone());
        let (spacing, others): (Vec<_>, Vec<_>) = normalizers.partition(is_spacing);
        let splits = steps(&mut file["pre_tokenizer"]);
        if splits.iter().all(|step| step["type"] == "Metaspace") && splits.len() + spacing.len() > 0 {
            let scheme = if self.is_legacy()? { "always" } else { "first" };
            file["normalizer"] = sequence("normalizers", others);
            file["pre_tokenizer"] = sentencepiece::metaspace(if has_prefix { scheme } else { "never" });
            file["decoder"] = sentencepiece::decoder(has_prefix);
        }
        Ok(())
    }
}
