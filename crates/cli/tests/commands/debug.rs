//! `graph` and `--verify`.

use crate::{
    fixture::{Weights, base, write_gguf, write_two_layers},
    *,
};

#[test]
fn graph_shows_fused_steps_and_copies() {
    let sandbox = Sandbox::new();
    write_two_layers(&sandbox.path("bare"), Weights::Random(2));
    let table = sandbox.succeeds("graph bare --device cpu,reference -b 3").stdout;
    let row = |part: &str| table.lines().find(|line| line.contains(part)).unwrap_or_else(|| panic!("{table}"));
    assert!(
        ["cpu", "rms_norm", "matmul", "silu"].iter().all(|part| row("blk.0.ffn_up.weight").contains(part)),
        "{table}"
    );
    assert!(row("blk.1.ffn_up.weight").contains("reference") && table.contains("f32 [3, 32]"), "{table}");
    assert!(row("384 bytes from cpu").contains("cpu > reference"), "{table}");

    let dot = sandbox.succeeds("graph bare --dot").stdout;
    assert!(dot.starts_with("digraph {") && dot.contains(r#"label="blk.1.ffn_up.weight\nf32 [32, 32]""#), "{dot}");
    sandbox.fails("graph bare -b 9 -c 8", 2, "does not fit a context of 8");
    sandbox.fails("graph bare --verify", 2, "no --verify");
}

#[test]
fn verify_accepts_quantized_rounding_and_changes_no_result() {
    let sandbox = Sandbox::new();
    write_two_layers(&sandbox.path("f32"), Weights::Random(2));
    sandbox.succeeds("convert f32 q4 --type q4_0");
    for flags in ["f32", "q4 -b 1", "q4 --cache-type q4_0", "q4 --cache-type q8_0 --device cpu,reference"] {
        let line = format!("{flags} --tokens 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17");
        assert_eq!(sandbox.logits(&format!("{line} --verify")), sandbox.logits(&line), "{flags}");
    }
    sandbox.fails("bench q4 --verify", 2, "give it to logits or run");
    sandbox.fails("logits q4 --tokens 1 -o out.npy --verify --profile trace.json", 2, "cannot be used with");
}

#[test]
fn verify_names_a_damaged_weight() {
    let sandbox = Sandbox::new();
    write_gguf(&sandbox.path("model"), &base(), Weights::Random(2));
    assert!(sandbox.succeeds("run model -p hi -n 2 --verify").stderr.contains("No step differs"));

    // The file ends with the last layer's last matrix.
    let mut bytes = sandbox.read("model");
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    sandbox.write("model", bytes);
    sandbox.fails("logits model --tokens 1,2 -o out.npy --verify", 1, "\"blk.0.ffn_down.weight\" already holds NaN");
    assert!(!sandbox.path("out.npy").exists());
}
