//! The layer for multi-token prediction, from a folder to its logits, against Transformers' in `draft_cases.jsonl`.

mod common;

use common::{File, error};
use serde_json::{Map, Value, from_value, json};
use std::{fs, ops::Range, path::Path};
use tensorite::{Registry, Result, gguf::Gguf};
use tensorite_models::{Adapter, ContextOptions, Model, PagedRunner, Placement, PlacementOptions, Segment, Variant};

/// As in `tests/transformers`. Nearly all of it is the rounding of an `f16` cache.
const BOUND: f32 = 2e-3;

/// Writes the folder that `draft_cases.py` describes, and converts it.
fn load(case: &Value, folder: &Path) -> Result<Model> {
    let (mut header, mut bytes) = (Map::new(), Vec::new());
    let tensors: Vec<(String, Vec<u32>, f32)> = from_value(case["tensors"].clone()).unwrap();
    for ((name, shape, mean), place) in tensors.into_iter().zip(0u32..) {
        let start = bytes.len();
        for index in 0..shape.iter().product() {
            let bits = (index + (place << 20)).wrapping_mul(2_654_435_761);
            let bits = (bits ^ bits >> 15).wrapping_mul(2_246_822_519);
            bytes.extend((mean + 0.3 * (bits as f32 / 2f32.powi(32) - 0.5)).to_le_bytes());
        }
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, bytes.len()]}));
    }
    let header = Value::from(header).to_string().into_bytes();
    fs::write(folder.join("model.safetensors"), [&(header.len() as u64).to_le_bytes()[..], &header, &bytes].concat())?;
    fs::write(folder.join("config.json"), case["config"].to_string())?;
    let (mut options, path) = (tensorite_convert::Options::default(), folder.join("model.gguf"));
    options.mix = "f32".parse()?;
    tensorite_convert::convert(folder, &path, &options, &|_, _| {})?;
    Model::load(&Gguf::open(&path)?, &Registry::built_in().device("cpu")?)
}

/// In pages that are out of order. The draft layer's tokens are `ahead` by one.
fn segment(tokens: &[u32], positions: Range<usize>, ahead: usize, rows: usize) -> Segment<'_> {
    let (past, states) = (&tokens[..positions.start], [(positions.start > 0).then_some(0), Some(0)]);
    let tokens = &tokens[ahead..][positions];
    Segment { past, tokens, rows, pages: &[2, 0], window_pages: &[], skipped: 0, states }
}

#[test]
fn two_guesses_have_transformers_logits_even_after_steps_that_the_layer_skipped() -> Result<()> {
    for line in include_str!("draft_cases.jsonl").lines() {
        let (case, folder): (Value, _) = (serde_json::from_str(line).unwrap(), tempfile::tempdir()?);
        let (model, plain) = (load(&case, folder.path())?, Variant::default());
        let mut runner = PagedRunner::new(&model, &ContextOptions::default(), 256, &[], true)?;
        let (tokens, starts, all): (Vec<u32>, Vec<usize>, Vec<Vec<f32>>) =
            from_value(json!([case["tokens"], case["starts"], case["logits"]])).unwrap();
        for (start, expected) in starts.into_iter().zip(all) {
            let mut found = Vec::<f32>::new();
            for piece in [0..20, 20..41, 41..69, 69..70] {
                let is_followed = piece.start >= start || piece.start == 0;
                runner.start(plain, &[segment(&tokens, piece.clone(), 0, 1)], is_followed)?;
                if is_followed {
                    let (hidden, rows) = (runner.hidden()?, usize::from(piece.end == 70));
                    if let Some(logits) = runner.start_draft(plain, &[segment(&tokens, piece, 1, rows)], hidden)? {
                        found = runner.session().read(&logits)?;
                    }
                }
            }
            let hidden = runner.hidden()?;
            let logits = runner.start_draft(plain, &[segment(&tokens, 70..71, 1, 1)], hidden)?.unwrap();
            found.extend(runner.session().read::<f32>(&logits)?);
            let error = error(&found, &expected);
            println!("{} from {start}: {error:.1e}", case["config"]["model_type"]);
            assert!(error < BOUND, "{} from {start}: {error}", case["config"]["model_type"]);
        }
    }
    Ok(())
}

#[test]
fn the_layer_is_loaded_only_if_it_is_whole_and_wanted_and_is_never_adapted() -> Result<()> {
    let (plain, mut file) = (File::tiny("qwen3_5_text").load("cpu")?, File::tiny("qwen3_5_text"));
    file.add_draft_layer();
    let (model, mut options) = (file.load("cpu")?, PlacementOptions::default());
    assert!(model.bytes_per_guess().is_some() && plain.bytes_per_guess().is_none());
    assert_eq!(model.bytes_per_token(&model.devices()[0]), plain.bytes_per_token(&plain.devices()[0]));
    assert!(Adapter::untrained(model.config(), 2, 4.0, 0)? == Adapter::untrained(plain.config(), 2, 4.0, 0)?);

    options.draft_layer = false;
    let placed = file.open(|gguf| Placement::new(gguf, &Registry::built_in(), &options)?.load())?;
    assert_eq!(placed.bytes_per_guess(), None);
    for (name, is_needed) in [("nextn.shared_head_norm", false), ("attn_k", true), ("nextn.eh_proj", true)] {
        file.tensors.remove(&format!("blk.2.{name}.weight")).unwrap();
        assert_eq!(file.load("cpu")?.bytes_per_guess().is_none(), is_needed, "{name}");
    }
    Ok(())
}
