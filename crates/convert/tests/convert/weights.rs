use crate::fixture::{Folder, assert_fails, values};
use serde_json::json;
use std::fs;
use tensorite_gguf::Gguf;

const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";

fn contents(gguf: &Gguf) -> Vec<(String, Vec<u8>)> {
    gguf.tensors().map(|tensor| (format!("{tensor:?}"), tensor.bytes().unwrap().to_vec())).collect()
}

#[test]
fn only_llama_interleaves_its_queries_and_keys() {
    for (family, order) in [("llama", [0, 4, 1, 5, 2, 6, 3, 7]), ("qwen2", [0, 1, 2, 3, 4, 5, 6, 7])] {
        // Wide enough that a piece of work ends inside a row.
        let mut folder = Folder::new(json!({"model_type": family, "hidden_size": 4100, "intermediate_size": 1}));
        folder.config["attention_bias"] = true.into();
        let bias = (vec![16], (0..16).map(|i| i as f32).collect());
        folder.tensors.insert("model.layers.0.self_attn.k_proj.bias".into(), bias);
        let gguf = folder.convert("f32").unwrap();
        let source = |row: usize| row / 8 * 8 + order[row % 8];
        let rows: Vec<_> = folder.tensors[QUERY].1.chunks(4100).collect();
        assert!(values(&gguf, "blk.0.attn_q.weight").chunks(4100).eq((0..32).map(|row| rows[source(row)])));
        assert!(values(&gguf, "blk.0.attn_k.bias").into_iter().eq((0..16).map(|row| source(row) as f32)));
        assert!(values(&gguf, "blk.0.attn_v.weight") == folder.tensors[&QUERY.replace("q_", "v_")].1);
    }
}

#[test]
fn experts_stack_in_numerical_order_whether_or_not_they_were_fused() {
    let mut folder = Folder::with_experts();
    let apart = folder.convert("f32").unwrap();
    let mut take = |parts: &[&str]| {
        let names = (0..11)
            .flat_map(|i| parts.iter().map(move |part| format!("model.layers.0.mlp.experts.{i}.{part}_proj.weight")));
        names.flat_map(|name| folder.tensors.remove(&name).unwrap().1).collect::<Vec<_>>()
    };
    let (gate_up, down) = (take(&["gate", "up"]), take(&["down"]));
    assert!(values(&apart, "blk.0.ffn_down_exps.weight") == down);
    assert_eq!(apart.tensor("blk.0.ffn_down_exps.weight").unwrap().shape(), [11, 32, 64]);

    folder.tensors.insert("model.layers.0.mlp.experts.gate_up_proj".into(), (vec![11, 128, 32], gate_up));
    folder.tensors.insert("model.layers.0.mlp.experts.down_proj".into(), (vec![11, 32, 64], down));
    assert!(contents(&apart) == contents(&folder.convert("f32").unwrap()));
    assert_eq!(folder.convert("q4_0").unwrap().tensor("blk.0.ffn_gate_inp.weight").unwrap().type_name(), "f32");
}

/// A checkpoint holds a digest of its model's tensors in this order.
#[test]
fn tensors_keep_the_order_that_checkpoints_know() {
    let names = |folder: Folder| {
        let gguf = folder.convert("f32").unwrap();
        let names = gguf.tensors().map(|tensor| tensor.name().replace("blk.0.", "").replace(".weight", ""));
        names.collect::<Vec<_>>().join(" ")
    };
    let mut dense = Folder::new(json!({"attention_bias": true}));
    dense.tensors.insert("model.layers.0.self_attn.k_proj.bias".into(), (vec![16], vec![1.0; 16]));
    assert_eq!(
        names(dense),
        "token_embd attn_norm ffn_norm attn_q attn_k attn_k.bias attn_v attn_output ffn_gate ffn_up ffn_down \
         output_norm output"
    );
    assert_eq!(
        names(Folder::with_experts()),
        "token_embd attn_norm ffn_norm attn_q_norm attn_k_norm attn_q attn_k attn_v attn_output ffn_gate_inp \
         ffn_gate_exps ffn_up_exps ffn_down_exps output_norm output"
    );
}

#[test]
fn shards_give_the_same_file() {
    let mut folder = Folder::new(json!({}));
    let whole = contents(&folder.convert("q8_0").unwrap());
    fs::rename(folder.path("model.safetensors"), folder.path("consolidated.safetensors")).unwrap();
    let second = folder.tensors.split_off(QUERY);
    folder.write_shard("1.safetensors", &folder.tensors);
    folder.write_shard("2.safetensors", &second);
    assert_fails(folder.convert_as_saved("q8_0"), "both ");

    let index = |second| json!({"weight_map": {"lm_head.weight": "1.safetensors", QUERY: second}});
    folder.write("model.safetensors.index.json", &index("2.safetensors"));
    assert!(contents(&folder.convert_as_saved("q8_0").unwrap()) == whole);
    for (name, words) in [("3.safetensors", "3.safetensors: "), ("../2.safetensors", "not a file in this folder")] {
        folder.write("model.safetensors.index.json", &index(name));
        assert_fails(folder.convert_as_saved("q8_0"), words);
    }
}

#[test]
fn a_tied_head_is_stored_only_if_it_differs() {
    let mut tied = Folder::new(json!({"tie_word_embeddings": true}));
    assert!(values(&tied.convert("f32").unwrap(), "output.weight") == tied.tensors["lm_head.weight"].1);
    tied.tensors.insert("lm_head.weight".into(), tied.tensors["model.embed_tokens.weight"].clone());
    assert!(tied.convert("f16").unwrap().tensor("output.weight").is_none());
    let mut untied = Folder::new(json!({"tie_word_embeddings": false}));
    untied.tensors.remove("lm_head.weight");
    assert_fails(untied.convert("f16"), "lm_head.weight is missing");
}

#[test]
fn damaged_weights_are_named_and_leave_no_file() {
    let mut folder = Folder::new(json!({}));
    for (value, mix, words) in [(f32::NAN, "q4_0", "attn_q.weight\" holds NaN"), (7e4, "f16", "use bf16")] {
        folder.tensors.get_mut(QUERY).unwrap().1[5] = value;
        assert_fails(folder.convert(mix), words);
    }
    folder.tensors.insert("model.extra.weight".into(), (vec![1], vec![0.0]));
    assert_fails(folder.convert("f32"), "\"extra.weight\" has no place");

    let whole = fs::read(folder.path("model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    for (bytes, words) in [
        (&whole[..whole.len() - 1], "cut short"),
        (&whole[..100], "cut short"),
        (&[], "cut short"),
        (&[0xFF; 64], "cut short"),
        (pointer, "model.safetensors: this is a Git LFS pointer"),
    ] {
        fs::write(folder.path("model.safetensors"), bytes).unwrap();
        assert_fails(folder.convert_as_saved("f32"), words);
    }
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 2);
}

#[test]
fn no_file_of_the_input_is_written_over() {
    let folder = Folder::new(json!({}));
    folder.convert("f32").unwrap();
    for name in ["model.safetensors", "config.json"] {
        let (path, options) = (folder.path(name), tensorite_convert::Options::default());
        let before = fs::read(&path).unwrap();
        assert_fails(tensorite_convert::convert(&folder.path(""), &path, &options, &|_, _| ()), "part of the model");
        assert!(fs::read(&path).unwrap() == before);
    }
}
