//! What the Sentence Transformers library does around a model. A folder without its files gets its defaults.

use crate::json::{self, Object};
use crate::vocabulary::Embedder;
use serde::{Deserialize, de::IgnoredAny};
use std::collections::BTreeMap;
use std::path::{Component, Path};
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;

pub(super) const MODULES: &str = "modules.json";

/// The numbers of GGUF's `pooling_type`.
const MEAN: u32 = 1;
const CLS: u32 = 2;
const LAST: u32 = 3;
const RANK: u32 = 4;

/// Each way to pool: its name, its flag in older files, and its number if it can be converted.
const MODES: [(&str, &str, Option<u32>); 6] = [
    ("mean", "mean_tokens", Some(MEAN)),
    // It differs from the mean only in the vector's length.
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", Some(MEAN)),
    ("cls", "cls_token", Some(CLS)),
    ("max", "max_tokens", None),
    ("weightedmean", "weightedmean_tokens", None),
    ("lasttoken", "lasttoken", Some(LAST)),
];

pub(super) struct Pipeline {
    pooling: u32,
    /// The tokens that a text is cut to, if the library's own settings say, and otherwise.
    pub(super) length: Option<u32>,
    tokenizer_length: u32,
    /// The values that a vector is cut to.
    width: Option<u32>,
    pub(super) embedder: Embedder,
    /// Whether the model is told which of a pair's texts each token belongs to.
    pub(super) gives_types: bool,
    /// Whether a reranker's score goes through a sigmoid.
    has_sigmoid: bool,
}

#[derive(Deserialize)]
struct Module {
    r#type: String,
    path: String,
}

impl Module {
    fn all(folder: &Path) -> Result<Vec<Self>> {
        json::read_bytes(folder, MODULES)?.map_or(Ok(Vec::new()), |bytes| json::parse(MODULES, &bytes))
    }

    fn class(&self) -> &str {
        self.r#type.rsplit('.').next().unwrap_or_default()
    }

    fn settings(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Where the modules that pool keep their settings.
pub(super) fn pooling_files(folder: &Path) -> Vec<String> {
    let modules = Module::all(folder).unwrap_or_default();
    modules.iter().filter(|it| it.class() == "Pooling").map(Module::settings).filter(|name| is_inside(name)).collect()
}

impl Pipeline {
    /// A decoder has one only if it was saved to give vectors.
    pub(super) fn of_decoder(folder: &Path, config: &Object) -> Result<Option<Self>> {
        let pools = Module::all(folder)?.iter().any(|module| module.class() == "Pooling");
        pools.then(|| Self::read(folder, config, false)).transpose()
    }

    pub(super) fn read(folder: &Path, config: &Object, is_reranker: bool) -> Result<Self> {
        let mut pooling = None;
        for module @ Module { r#type, path } in &Module::all(folder)? {
            match module.class() {
                "Transformer" if !["", "."].contains(&path.as_str()) => {
                    return Err(Error::unsupported(format!("{MODULES}: the model lies in {path:.80?}, and not here")));
                }
                "Transformer" | "Normalize" => {}
                "Pooling" => pooling = Some(read_pooling(folder, &module.settings())?),
                _ => {
                    let problem = format!("{MODULES}: GGUF has no place for a module of the type {type:.80?}");
                    return Err(Error::unsupported(problem));
                }
            }
        }
        if pooling.is_none() {
            // llama.cpp looks here next.
            Object::read(folder, "embedding_config.json")?
                .refuse(&[("pooling", "name mean or cls in modules.json")])?;
        }
        let library = Object::read(folder, "config_sentence_transformers.json")?;
        refuse_default_prompt(&library)?;
        let (settings, tokenizer) =
            (Object::read(folder, "sentence_bert_config.json")?, Object::read(folder, "tokenizer_config.json")?);
        refuse_overrides(&settings, if is_reranker { "sequence-classification" } else { "feature-extraction" })?;
        if tokenizer.optional("truncation_side")?.is_some_and(|side: &str| side != "right") {
            return Err(tokenizer.unsupported("truncation_side", "remove the key to have long texts lose their ends"));
        }
        // A tokenizer with no limit says 1e30, which saturates.
        let longest = tokenizer.positive("model_max_length")?;
        Ok(Self {
            pooling: if is_reranker { RANK } else { pooling.unwrap_or(MEAN) },
            width: library.count("truncate_dim")?.filter(|&width| width > 0),
            length: settings.count("max_seq_length")?.map(|_| settings.size("max_seq_length", None)).transpose()?,
            tokenizer_length: longest.map_or(u32::MAX, |most| most.ceil() as u32),
            gives_types: gives_types(&tokenizer, config)?,
            has_sigmoid: is_reranker && has_sigmoid(&library, config)?,
            embedder: Embedder { lowercases: settings.optional("do_lower_case")?.unwrap_or(false) },
        })
    }

    /// Adds its keys to those of a model of this many positions and this width. Only the first is GGUF's.
    pub(super) fn describe(&self, positions: u32, width: u32, keys: &mut Metadata) {
        keys.insert("pooling_type", self.pooling);
        // `context_length` cannot serve, since it is also the number of positions in a table.
        keys.insert("truncation_length", self.length.unwrap_or(self.tokenizer_length).min(positions));
        if let Some(cut) = self.width.filter(|&cut| cut < width) {
            keys.insert("truncation_width", cut);
        }
        if self.has_sigmoid {
            keys.insert("classifier.sigmoid", true);
        }
    }
}

/// Of the tokenizers of these families, only BERT's does by default.
fn gives_types(tokenizer: &Object, config: &Object) -> Result<bool> {
    if let Some(inputs) = tokenizer.optional::<Vec<&str>>("model_input_names")? {
        return Ok(inputs.contains(&"token_type_ids"));
    }
    Ok(match tokenizer.optional::<&str>("tokenizer_class")?.or(config.optional("tokenizer_class")?) {
        Some(class) => matches!(class.trim_end_matches("Fast"), "BertTokenizer" | "ElectraTokenizer"),
        None => !config.require::<&str>("model_type")?.ends_with("roberta"),
    })
}

/// The library has kept a cross-encoder's activation in these places, the latest first.
fn has_sigmoid(library: &Object, config: &Object) -> Result<bool> {
    let nested = config.object("sentence_transformers")?;
    let places = [library].into_iter().chain(&nested).map(|place| (place, "activation_fn"));
    for (place, key) in places.chain([(config, "sbert_ce_default_activation_function")]) {
        match place.optional::<&str>(key)?.and_then(|name| name.rsplit('.').next()) {
            None => {}
            Some(name @ ("Identity" | "Sigmoid")) => return Ok(name == "Sigmoid"),
            Some(_) => return Err(place.unsupported(key, "the activations are Identity and Sigmoid")),
        }
    }
    Ok(false)
}

/// The library passes these to Transformers, where they overrule the other files.
fn refuse_overrides(settings: &Object, usual_task: &str) -> Result<()> {
    if settings.optional("transformer_task")?.is_some_and(|task: &str| task != usual_task) {
        return Err(settings.unsupported("transformer_task", &format!("that of this kind of model is {usual_task}")));
    }
    let harmless = ["trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"];
    for key in ["model_args", "config_args", "tokenizer_args", "model_kwargs", "config_kwargs", "processor_kwargs"] {
        let arguments = settings.optional::<BTreeMap<&str, IgnoredAny>>(key)?.unwrap_or_default();
        if arguments.keys().any(|name| !harmless.contains(name)) {
            return Err(settings.unsupported(key, "move them to config.json or tokenizer_config.json"));
        }
    }
    Ok(())
}

/// The library puts it before every text. GGUF has no key for it, and without it every vector would be another.
fn refuse_default_prompt(settings: &Object) -> Result<()> {
    let (Some(name), Some(prompts)) = (settings.optional("default_prompt_name")?, settings.object("prompts")?) else {
        return Ok(());
    };
    prompts.optional::<&str>(name)?.filter(|prompt| !prompt.is_empty()).map_or(Ok(()), |prompt| {
        Err(settings
            .unsupported("default_prompt_name", &format!("remove the key, and start each text with {prompt:?}")))
    })
}

fn read_pooling(folder: &Path, name: &str) -> Result<u32> {
    if !is_inside(name) || !folder.join(name).exists() {
        return Err(Error::malformed(format!("{MODULES} names {name:.80?}, which is not a file in this folder")));
    }
    let (settings, mut modes) = (Object::read(folder, name)?, Vec::new());
    let named = match settings.optional::<[&str; 1]>("pooling_mode") {
        Ok(list) => list.map(|[mode]| mode),
        Err(_) => settings.optional("pooling_mode")?,
    };
    for (mode, flag, number) in MODES {
        let flagged = settings.optional(&format!("pooling_mode_{flag}"))? == Some(true);
        if named.map_or(flagged, |named| named == mode) {
            modes.push((mode, number));
        }
    }
    if let [(_, Some(number))] = modes[..] {
        return Ok(number);
    }
    let found = named.map_or_else(|| modes.iter().map(|mode| mode.0).collect(), |named| vec![named]);
    Err(Error::unsupported(format!("{name}: it pools by {found:.80?}; it must be one of mean, cls and lasttoken")))
}
