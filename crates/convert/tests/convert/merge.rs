//! `crates/models/tests/adapters.rs` holds merged models of every family to what their adapters do.

use crate::fixture::{Folder, assert_fails, values};
use serde_json::json;
use tensorite_base::{DType, Result, TensorType};
use tensorite_convert::{Options, convert};
use tensorite_gguf::{Gguf, Writer};

const UP: &str = "blk.0.ffn_up_exps.weight";

#[test]
fn a_change_reaches_each_row_of_each_expert_from_a_folder_or_a_quantized_file() {
    // A piece ends inside a row of the third expert.
    let (experts, rows, columns) = (3usize, 480usize, 96usize);
    let mut folder = Folder::new(json!({
        "model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": 2, "hidden_size": columns,
        "intermediate_size": rows, "moe_intermediate_size": rows,
    }));
    folder.tensors.values_mut().flat_map(|tensor| &mut tensor.1).for_each(|value| *value = value.sin());
    let [exact, rounded] = ["f32", "q8_0"].map(|mix| values(&folder.convert(mix).unwrap(), UP));
    let ramp = |len: usize| Vec::from_iter((0..len).map(|at| at as f32));
    let (mut down, up) = (ramp(experts * columns), ramp(experts * rows));
    let merged = |input: &str, down: &[f32]| -> Result<Vec<f32>> {
        let halves = [("a", [experts, 1, columns]), ("b", [experts, rows, 1])];
        let table =
            halves.map(|(half, shape)| (format!("{UP}.lora_{half}"), TensorType::new(DType::F32, &shape).unwrap()));
        let mut writer =
            Writer::create(folder.path("lora"), &tensorite_families::lora::metadata("qwen3moe", 0.5), table)?;
        writer.write(&Vec::from_iter(down.iter().flat_map(|value| value.to_le_bytes())))?;
        writer.write(&Vec::from_iter(up.iter().flat_map(|value| value.to_le_bytes())))?;
        writer.finish()?;
        let mut options = Options::default();
        (options.mix, options.lora) = ("f32".parse()?, Some(folder.path("lora")));
        assert_fails(convert(&folder.path(input), &folder.path("lora"), &options, &|_, _| ()), "the adapter itself");
        convert(&folder.path(input), &folder.path("merged"), &options, &|_, _| ())?;
        Ok(values(&Gguf::open(folder.path("merged"))?, UP))
    };
    for (input, base) in [("", exact), ("out.gguf", rounded)] {
        let change = |at: usize| 0.5 * up[at / columns] * down[at / (rows * columns) * columns + at % columns];
        let expected = Vec::from_iter(base.iter().enumerate().map(|(at, value)| value + change(at)));
        assert!(merged(input, &down).unwrap() == expected, "{input}");
    }
    down[7] = f32::NAN;
    assert_fails(merged("", &down), "is not finite");
}
