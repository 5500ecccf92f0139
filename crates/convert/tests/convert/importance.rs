use crate::fixture::{Folder, assert_fails, assert_keys, values};
use serde_json::json;
use std::{fs, path::PathBuf};
use tensorite_base::{DType, Result, TensorType};
use tensorite_convert::{Options, convert};
use tensorite_gguf::{Gguf, Metadata, Writer};

const UP: &str = "blk.0.ffn_up_exps.weight";

fn bytes(sums: &[f32]) -> Vec<u8> {
    sums.iter().flat_map(|sum| sum.to_le_bytes()).collect()
}

fn as_dat(name: &str, sums: &[f32]) -> Vec<u8> {
    let number = |number: usize| (number as u32).to_le_bytes();
    let entry = [&number(name.len()), name.as_bytes(), &number(3), &number(sums.len()), &bytes(sums)].concat();
    [&number(1), &entry[..], &number(3), &number(10), b"texts/a.md"].concat()
}

fn saved(folder: &Folder, contents: &[u8]) -> PathBuf {
    fs::write(folder.path("imatrix"), contents).unwrap();
    folder.path("imatrix")
}

/// Quantizes the `out.gguf` of an earlier conversion.
fn with(folder: &Folder, imatrix: PathBuf) -> Result<Gguf> {
    let mut options = Options::default();
    (options.mix, options.imatrix) = ("q4_0".parse()?, Some(imatrix));
    convert(&folder.path("out.gguf"), &folder.path("weighted.gguf"), &options, &|_, _| ())?;
    Gguf::open(folder.path("weighted.gguf"))
}

#[test]
fn each_expert_gets_its_own_importance_from_either_kind_of_file() {
    // A piece ends inside a row of the third expert.
    let (experts, rows, columns) = (3usize, 480usize, 96usize);
    let mut folder = Folder::new(json!({
        "model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": 2, "hidden_size": columns,
        "intermediate_size": rows, "moe_intermediate_size": rows,
    }));
    folder.tensors.values_mut().flat_map(|tensor| &mut tensor.1).for_each(|value| *value = value.sin());
    let original = values(&folder.convert("f32").unwrap(), UP);
    // The first expert was never used.
    let sums: Vec<_> = (0..experts * columns).map(|at| (at / columns * (at % 7).pow(3)) as f32).collect();
    let mut expected = vec![0; DType::Q4_0.row_bytes(original.len()).unwrap()];
    let parts = original.chunks(rows * columns).zip(expected.chunks_mut(rows * columns / 32 * 18));
    for ((values, bytes), sums) in parts.zip(sums.chunks(columns)) {
        tensorite_quant::quantize_with_importance(DType::Q4_0, values, sums, bytes).unwrap();
    }

    let table = [(format!("{UP}.in_sum2"), TensorType::new(DType::F32, &[experts, columns]).unwrap())];
    let mut writer = Writer::create(folder.path("sums.gguf"), &Metadata::new(), table).unwrap();
    writer.write(&bytes(&sums)).unwrap();
    writer.finish().unwrap();
    assert!(with(&folder, folder.path("sums.gguf")).unwrap().tensor(UP).unwrap().bytes().unwrap() == expected);

    let gguf = with(&folder, saved(&folder, &as_dat(UP, &sums))).unwrap();
    assert!(gguf.tensor(UP).unwrap().bytes().unwrap() == expected);
    let keys = [("file", "\"imatrix\""), ("dataset", "\"a.md\""), ("entries_count", "1"), ("chunks_count", "3")];
    assert_keys(&gguf, "quantize.imatrix", &keys);
}

#[test]
fn a_wrong_or_damaged_file_is_refused_and_nothing_is_written() {
    let folder = Folder::with_experts();
    folder.convert("f32").unwrap();
    let good = as_dat(UP, &[1.0; 11 * 32]);
    for (contents, words) in [
        (&as_dat("blk.9.other.weight", &[1.0; 32])[..], "names none of the model's tensors"),
        (&as_dat(UP, &[1.0; 32]), "has 32 values for \"blk.0.ffn_up_exps.weight\", not 352"),
        (&as_dat(UP, &[f32::NAN; 11 * 32]), "holds NaN"),
        (&as_dat(UP, &[-1.0; 11 * 32]), "holds -1"),
        (&good[..good.len() / 2], "cut short"),
        (b"", "not an importance matrix"),
        (b"Some text to calibrate with.", "not an importance matrix"),
    ] {
        assert_fails(with(&folder, saved(&folder, contents)), words);
    }
    assert_fails(with(&folder, folder.path("out.gguf")), "not an importance matrix");
    assert_fails(with(&folder, folder.path("absent")), "absent");
    assert_fails(with(&folder, folder.path("")), "plain file");
    assert!(!folder.path("weighted.gguf").exists());
}
