use crate::fixture::{Folder, assert_fails, assert_keys};
use serde_json::json;
use std::{cell::RefCell, fs, num::NonZeroUsize};
use tensorite_convert::{Mix, Options, convert};
use tensorite_gguf::Gguf;

fn type_of(gguf: &Gguf, name: &str) -> String {
    gguf.tensor(&format!("{name}.weight")).unwrap().type_name().into()
}

#[test]
fn names_parse() {
    Mix::ALL.iter().for_each(|&mix| assert_eq!(mix.to_string().to_uppercase().parse(), Ok(mix)));
    assert_eq!("q4_k".parse::<Mix>().unwrap().name(), "q4_k_m");
    assert_fails("q4".parse::<Mix>(), "the types are f32, f16");
}

#[test]
fn q4_k_m_widens_some_layers_and_the_head() {
    let sizes = json!({"num_hidden_layers": 10, "hidden_size": 256, "intermediate_size": 32, "head_dim": 2});
    let gguf = Folder::new(sizes).convert("q4_k_m").unwrap();
    let layers =
        |part| (0..10).map(|layer| type_of(&gguf, &format!("blk.{layer}.{part}"))).collect::<Vec<_>>().join(" ");
    assert_eq!(layers("attn_v"), "q6_k q4_k q4_k q6_k q4_k q4_k q6_k q4_k q6_k q6_k");
    // Rows of 32 take the short blocks, and rows of 8 none at all.
    assert_eq!(layers("ffn_down"), "q8_0 q5_0 q5_0 q8_0 q5_0 q5_0 q8_0 q5_0 q8_0 q8_0");
    let others = ["blk.0.attn_output", "blk.0.attn_norm", "token_embd", "output"].map(|name| type_of(&gguf, name));
    assert_eq!(others, ["f16", "f32", "q4_k", "q6_k"]);
    assert_keys(&gguf, "general", &[("file_type", "15"), ("quantization_version", "2")]);

    let mut tied = Folder::new(json!({"hidden_size": 256, "tie_word_embeddings": true}));
    tied.tensors.remove("lm_head.weight");
    assert_eq!(type_of(&tied.convert("q4_0").unwrap(), "token_embd"), "q6_k");
}

#[test]
fn every_mix_writes_what_its_type_s_quantizer_gives() {
    let mut folder = Folder::new(json!({"hidden_size": 256, "intermediate_size": 8, "head_dim": 2}));
    assert_fails(folder.convert("f8_e4m3"), "which f8_e4m3 cannot store: use q8_0");
    folder.tensors.values_mut().flat_map(|tensor| &mut tensor.1).for_each(|value| *value = value.sin());
    let original = &folder.tensors["model.layers.0.mlp.up_proj.weight"].1;
    for mix in Mix::ALL {
        let gguf = folder.convert(mix.name()).unwrap();
        let tensor = gguf.tensor("blk.0.ffn_up.weight").unwrap();
        let mut expected = vec![0; tensor.size().unwrap()];
        tensorite_quant::quantize(tensor.ty().unwrap().dtype, original, &mut expected).unwrap();
        assert!(tensor.bytes().unwrap() == expected, "{mix}");
    }
}

#[test]
fn a_pure_mix_gives_every_matrix_the_named_type_or_its_fallback() {
    let folder = Folder::new(json!({"hidden_size": 256, "intermediate_size": 32, "head_dim": 2}));
    folder.convert("f32").unwrap();
    for (mix, named, short) in [("iq2_s", "iq2_s", "iq4_nl"), ("q4_k_m", "q4_k", "q5_0"), ("q1_0", "q1_0", "q4_0")] {
        let mut options = Options::default();
        options.mix = mix.parse::<Mix>().unwrap().pure();
        convert(&folder.path("out.gguf"), &folder.path("pure.gguf"), &options, &|_, _| ()).unwrap();
        let gguf = Gguf::open(folder.path("pure.gguf")).unwrap();
        let found = ["output", "token_embd", "blk.0.attn_v", "blk.0.ffn_down"].map(|name| type_of(&gguf, name));
        assert_eq!(found, [named, named, named, short]);
    }
}

#[test]
fn a_gguf_file_converts_as_its_folder_does_with_any_number_of_threads() {
    let folder = Folder::new(json!({"vocab_size": 13_000, "tie_word_embeddings": true}));
    folder.convert("q5_0").unwrap();
    let direct = fs::read(folder.path("out.gguf")).unwrap();
    folder.convert("f32").unwrap();
    for threads in [1, 3, usize::MAX] {
        let mut options = Options::default();
        (options.mix, options.threads) = ("q5_0".parse().unwrap(), NonZeroUsize::new(threads));
        let (output, calls) = (folder.path("again.gguf"), RefCell::new(Vec::new()));
        convert(&folder.path("out.gguf"), &output, &options, &|done, total| calls.borrow_mut().push((done, total)))
            .unwrap();
        assert!(fs::read(&output).unwrap() == direct);

        let total = Gguf::open(&output).unwrap().tensors().map(|tensor| tensor.size().unwrap() as u64).sum();
        let calls = calls.into_inner();
        assert!(calls.is_sorted() && calls[0] == (0, total) && calls.ends_with(&[(total, total)]));
    }
}
