//! Which of a repository's files a request needs, judged by their names.

use crate::disk::is_inside;
use std::path::Path;
use tensorite_base::{Error, Result, ensure};
use tensorite_convert::{SIDE_FILES, named_files, named_weights};

/// The type of weights that have not been converted.
pub(crate) const SAFETENSORS: &str = "safetensors";

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// How the files of heads that draft tokens begin, by llama.cpp's convention. Unsloth also has a folder for them.
const DRAFTS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// The type that most people run.
    Usual,
    /// The best source for a conversion.
    MostPrecise,
    /// A type such as `q4_0`, in either case.
    Type(&'a str),
}

pub(crate) struct Choice {
    pub(crate) is_gguf: bool,
    /// What conversion reads beside the weights.
    pub(crate) side_files: Vec<String>,
    /// The parts of one model, in order. Once the choice is [complete](Self::complete), there is at least one.
    pub(crate) weights: Vec<String>,
}

impl Choice {
    fn new(is_gguf: bool, side_files: Vec<&str>, mut weights: Vec<&str>) -> Result<Self> {
        weights.sort_unstable();
        let (first, extension) =
            (weights.first().copied().unwrap_or_default(), if is_gguf { ".gguf" } else { ".safetensors" });
        let count = first.strip_suffix(extension).and_then(numbered).map_or(0, |(_, count)| count);
        // An index overrules the names: MiniMax-M2.7 has 125 shards "of 130".
        let is_whole = weights.len() >= count || side_files.contains(&WEIGHTS_INDEX);
        ensure!(is_whole, "{first} is one of {count} parts, and there are only {}", weights.len());
        if let Some(name) = side_files.iter().chain(&weights).find(|name| !is_inside(name)) {
            return Err(Error::malformed(format!("the hub lists a file outside the repository: {name:?}")));
        }
        let owned = |names: Vec<&str>| names.into_iter().map(String::from).collect();
        Ok(Self { is_gguf, side_files: owned(side_files), weights: owned(weights) })
    }

    /// Has `get` put each small file into the folder. Those name more files, and overrule the guess at the weights.
    pub(crate) fn complete(&mut self, folder: &Path, mut get: impl FnMut(&str) -> Result<()>) -> Result<()> {
        if self.is_gguf {
            return Ok(());
        }
        self.side_files.iter().try_for_each(|name| get(name))?;
        for name in named_files(folder) {
            get(&name)?;
            self.side_files.push(name);
        }
        if let Some(named) = named_weights(folder, self.weights == [WEIGHTS])? {
            self.weights = Vec::from_iter(named);
        }
        if self.weights.is_empty() { Err(no_weights()) } else { Ok(()) }
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &String> {
        self.side_files.iter().chain(&self.weights)
    }
}

fn no_weights() -> Error {
    Error::unsupported(format!("the repository has neither GGUF files nor {WEIGHTS}"))
}

fn is_side_file(name: &str) -> bool {
    SIDE_FILES.iter().any(|side| name == *side || side.ends_with('/') && name.starts_with(side))
}

/// What a file of weights holds: `safetensors`, a GGUF type in lower case, or its name if that tells no type.
pub(crate) fn weights_type(name: &str) -> Option<String> {
    let gguf = model_name(name, ".gguf").filter(is_model).map(|model| plain(type_of(model).unwrap_or(model)));
    gguf.or_else(|| name.ends_with(".safetensors").then(|| SAFETENSORS.into()))
}

/// Whether a file holds weights of the type that a user named.
pub(crate) fn is_of_type(name: &str, ty: &str) -> bool {
    weights_type(name) == Some(plain(ty))
}

/// One spelling of a type. Qwen's repositories write `fp16`.
fn plain(ty: &str) -> String {
    let ty = ty.to_ascii_lowercase();
    ty.strip_prefix("fp").map_or_else(|| ty.clone(), |bits| format!("f{bits}"))
}

/// Image projectors, importance matrices and heads that draft tokens are GGUF files too, but not models.
fn is_model(name: &&str) -> bool {
    let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
    let is_draft = folder == "MTP" || DRAFTS.iter().any(|start| file.starts_with(start));
    !is_draft && !name.contains("mmproj") && (type_of(name).is_some() || !name.contains("imatrix"))
}

pub(crate) fn choose<'a>(listing: impl Iterator<Item = &'a String> + Clone, wanted: Wanted) -> Result<Choice> {
    let names = || listing.clone().map(String::as_str);
    // As in Transformers, a single file goes before shards. Mistral's `consolidated` files are a second copy.
    let has_index = names().any(|name| name == WEIGHTS_INDEX);
    let is_shard = |name: &str| {
        let Some(stem) = name.strip_suffix(".safetensors") else { return false };
        (has_index || numbered(stem).is_some()) && !name.contains('/') && !name.starts_with("consolidated")
    };
    let is_single = names().any(|name| name == WEIGHTS);
    let is_weights = |name: &str| if is_single { name == WEIGHTS } else { is_shard(name) };
    let has_safetensors = names().any(is_weights);
    let safetensors = || {
        let side_files = names().filter(|name| is_side_file(name)).collect();
        Choice::new(false, side_files, names().filter(|name| is_weights(name)).collect())
    };

    let mut models: Vec<_> = names().filter_map(|name| model_name(name, ".gguf")).filter(is_model).collect();
    models.sort_by_key(|name| (name.len(), *name));
    models.dedup();

    let types: &[&str] = match &wanted {
        Wanted::MostPrecise if has_safetensors => return safetensors(),
        Wanted::MostPrecise => &["f32", "bf16", "f16", "q8_0"],
        Wanted::Usual => &["q4_k_m", "q8_0", "q4_0", "f16", "bf16"],
        Wanted::Type(ty) => std::slice::from_ref(ty),
    };
    let of_type = |ty: &&str| models.iter().find(|name| plain(type_of(name).unwrap_or(name)) == plain(ty));
    let model = match (types.iter().find_map(of_type), &models[..], wanted) {
        (Some(model), ..) => model,
        _ if has_safetensors => return safetensors(),
        (_, [only], Wanted::Usual | Wanted::MostPrecise) => only,
        // It may name them.
        (_, [], _) if names().any(|name| name == CONFIG) => return safetensors(),
        (_, [], _) => return Err(no_weights()),
        _ => {
            let mut found: Vec<_> = models.iter().map(|name| type_of(name).unwrap_or(name)).collect();
            found.sort_by_key(|ty| ty.to_lowercase());
            let (types, found) = (types.join(" or "), found.join(", "));
            return Err(Error::invalid(format!("no file is of type {types}; after a colon, name one of: {found}")));
        }
    };

    let mut parts: Vec<_> = names().filter(|name| model_name(name, ".gguf") == Some(model)).collect();
    // Some repositories hold a model both whole and split.
    if let Some(whole) = parts.iter().find(|name| name.strip_suffix(".gguf") == Some(model)) {
        parts = vec![whole];
    }
    Choice::new(true, Vec::new(), parts)
}

/// A file's name without its extension and without a part number such as `-00001-of-00003`.
fn model_name<'a>(file: &'a str, extension: &str) -> Option<&'a str> {
    let stem = file.strip_suffix(extension)?;
    Some(numbered(stem).map_or(stem, |(model, _)| model))
}

/// A part's model, and how many parts that has.
fn numbered(stem: &str) -> Option<(&str, usize)> {
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", part, model] if part.parse::<usize>().is_ok() => Some((model, count.parse().ok()?)),
        _ => None,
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
        let files = |choice: Choice| [choice.side_files, choice.weights].concat().join(" ");
        choose(listing.iter(), wanted).map_or_else(|error| error.to_string(), files)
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
    fn a_head_that_drafts_is_not_taken_for_the_model() {
        let listing = "eagle3-gpt-oss-120b-BF16.gguf eagle3-gpt-oss-120b-Q8_0.gguf gpt-oss-120b-MXFP4.gguf";
        assert_eq!(chosen(listing, Wanted::Usual), "gpt-oss-120b-MXFP4.gguf");
        let listing = "mtp-m-Q8_0.gguf MTP/m-Q8_0.gguf dflash-m-Q8_0.gguf dspark-m-Q8_0.gguf Q8_0/m-MTP-Q8_0.gguf";
        assert_eq!(chosen(listing, Wanted::Type("q8_0")), "Q8_0/m-MTP-Q8_0.gguf");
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
        assert!(chosen("README.md pytorch_model.bin", Wanted::Usual).contains("neither"));
        assert!(chosen("config.json model-00002-of-00002.safetensors", Wanted::Usual).contains("only 1"));
        let indexed = format!("{WEIGHTS_INDEX} model-00000-of-00130.safetensors");
        assert_eq!(chosen(&indexed, Wanted::Usual), indexed);
        let templates = "additional_chat_templates/tool_use.jinja model.safetensors";
        assert_eq!(chosen(templates, Wanted::Usual), templates);
    }
}
