//! Which of a repository's files a request needs, judged by their names.

use anyhow::{Result, bail};

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// What conversion reads beside the weights. Only the first must exist.
pub(crate) const SIDE_FILES: [&str; 14] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    WEIGHTS_INDEX,
];

#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// The type that most people run.
    Usual,
    /// The best source for a conversion.
    MostPrecise,
    /// A type such as `q4_0`, in either case.
    Type(&'a str),
}

#[derive(Debug, PartialEq)]
pub(super) enum Choice<'a> {
    /// The parts of one model, in order; at least one.
    Gguf(Vec<&'a str>),
    Safetensors(Vec<&'a str>),
}

impl<'a> Choice<'a> {
    pub(super) fn files(&self) -> &[&'a str] {
        let (Self::Gguf(files) | Self::Safetensors(files)) = self;
        files
    }
}

pub(super) fn choose<'a>(listing: &'a [String], wanted: Wanted) -> Result<Choice<'a>> {
    let names = || listing.iter().map(String::as_str);
    // As in Transformers, a single file goes before shards. Mistral's `consolidated` files are a second copy.
    let is_shard = |name: &str| {
        let is_numbered = model_name(name, ".safetensors") != name.strip_suffix(".safetensors");
        is_numbered && !name.contains('/') && !name.starts_with("consolidated")
    };
    let is_single = names().any(|name| name == WEIGHTS);
    let is_weights = |name: &str| if is_single { name == WEIGHTS } else { is_shard(name) };
    let has_safetensors = names().any(is_weights);
    let safetensors = Choice::Safetensors(
        names().filter(|name| SIDE_FILES.contains(name)).chain(names().filter(|name| is_weights(name))).collect(),
    );

    // Image projectors and importance matrices are GGUF files too, but not models.
    let is_model = |name: &&str| !name.contains("mmproj") && (type_of(name).is_some() || !name.contains("imatrix"));
    let mut models: Vec<_> = names().filter_map(|name| model_name(name, ".gguf")).filter(is_model).collect();
    models.sort_by_key(|name| (name.len(), *name));
    models.dedup();

    let types: &[&str] = match &wanted {
        Wanted::MostPrecise if has_safetensors => return Ok(safetensors),
        Wanted::MostPrecise => &["f32", "bf16", "f16", "q8_0"],
        Wanted::Usual => &["q4_k_m", "q8_0", "q4_0", "f16", "bf16"],
        Wanted::Type(ty) => std::slice::from_ref(ty),
    };
    // Qwen's repositories write `fp16`.
    let plain = |ty: &str| ty.to_ascii_lowercase().replace("fp", "f");
    let of_type = |ty: &&str| models.iter().find(|name| type_of(name).is_some_and(|found| plain(found) == plain(ty)));
    let model = match (types.iter().find_map(of_type), &models[..], wanted) {
        (Some(model), ..) => model,
        _ if has_safetensors => return Ok(safetensors),
        (_, [only], Wanted::Usual | Wanted::MostPrecise) => only,
        (_, [], _) => bail!("the repository has neither GGUF files nor {WEIGHTS}"),
        _ => {
            let mut found: Vec<_> = models.iter().map(|name| type_of(name).unwrap_or(name)).collect();
            found.sort_by_key(|ty| ty.to_lowercase());
            bail!("no file is of type {}; after a colon, name one of: {}", types.join(" or "), found.join(", "))
        }
    };

    let mut parts: Vec<_> = names().filter(|name| model_name(name, ".gguf") == Some(model)).collect();
    parts.sort();
    // Some repositories hold a model both whole and split.
    if let Some(whole) = parts.iter().find(|name| name.strip_suffix(".gguf") == Some(model)) {
        parts = vec![whole];
    }
    Ok(Choice::Gguf(parts))
}

/// A file's name without its extension and without a part number such as `-00001-of-00003`.
fn model_name<'a>(file: &'a str, extension: &str) -> Option<&'a str> {
    let stem = file.strip_suffix(extension)?;
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", part, model] if is_number(count) && is_number(part) => Some(model),
        _ => Some(stem),
    }
}

/// The last word of a model's name that looks like a type: `Q4_K_M` in `Qwen3-8B-Q4_K_M-imat`.
fn type_of(model: &str) -> Option<&str> {
    let starts_type = |text: &str| {
        let (letters, _) = text.split_once(|c: char| c.is_ascii_digit()).unwrap_or_default();
        ["q", "iq", "tq", "f", "bf", "fp", "mxfp"].iter().any(|start| letters.eq_ignore_ascii_case(start))
    };
    model.rsplit(['-', '.', '/']).find_map(|word| {
        let mut starts = [0].into_iter().chain(word.match_indices('_').map(|(at, _)| at + 1));
        starts.find_map(|at| Some(&word[at..]).filter(|rest| starts_type(rest)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(listing: &str, wanted: Wanted) -> String {
        let listing: Vec<_> = listing.split_whitespace().map(String::from).collect();
        choose(&listing, wanted).map_or_else(|error| error.to_string(), |choice| choice.files().join(" "))
    }

    #[test]
    fn gguf_files_are_chosen_by_type() {
        let listing = "config.json mmproj-F16.gguf imatrix.gguf m-BF16.gguf Qwen3-Q4_K_M.gguf m.Q4_K.gguf m_q4_0.gguf \
                       Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf \
                       m-q6_k.gguf m-q6_k-00001-of-00002.gguf m-q6_k-00002-of-00002.gguf";
        for (wanted, files) in [
            (Wanted::Usual, "Qwen3-Q4_K_M.gguf"),
            (Wanted::MostPrecise, "m-BF16.gguf"),
            (Wanted::Type("q4_k"), "m.Q4_K.gguf"),
            (Wanted::Type("Q4_0"), "m_q4_0.gguf"),
            (Wanted::Type("q6_k"), "m-q6_k.gguf"),
            (Wanted::Type("q8_0"), "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf"),
        ] {
            assert_eq!(chosen(listing, wanted), files);
        }
        assert!(chosen(listing, Wanted::Type("f16")).ends_with("one of: BF16, q4_0, Q4_K, Q4_K_M, q6_k, Q8_0"));
        assert_eq!(chosen("README.md model.gguf", Wanted::Usual), "model.gguf");
        assert_eq!(chosen("qwen2.5-fp16.gguf qwen2.5-q8_0.gguf", Wanted::Type("F16")), "qwen2.5-fp16.gguf");
    }

    #[test]
    fn safetensors_serve_when_no_gguf_file_does() {
        let listing = "model-00001-of-00001.safetensors consolidated.safetensors config.json x/config.json m-q8_0.gguf";
        assert_eq!(chosen(listing, Wanted::Usual), "m-q8_0.gguf");
        for wanted in [Wanted::MostPrecise, Wanted::Type("q4_0")] {
            assert_eq!(chosen(listing, wanted), "config.json model-00001-of-00001.safetensors");
        }
        let shard = "pytorch_model-00001-of-00001.safetensors";
        let copies = "consolidated-00001-of-00001.safetensors original/model-00001-of-00001.safetensors";
        assert_eq!(chosen(&format!("{shard} {copies}"), Wanted::Usual), shard);
        assert_eq!(chosen(&format!("{shard} {WEIGHTS}"), Wanted::Usual), WEIGHTS);
        assert!(chosen("config.json pytorch_model.bin", Wanted::Usual).contains("neither"));
    }
}
