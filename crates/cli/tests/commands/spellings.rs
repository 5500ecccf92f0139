//! llama.cpp's spellings of our flags.

use crate::{
    fixture::{Weights, chat, write_gguf},
    *,
};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    write_gguf(&sandbox.path("chat"), &chat(), Weights::Random(1));
    sandbox
}

#[test]
fn they_do_what_ours_do() {
    let sandbox = sandbox();
    let reply = |options: &str| sandbox.succeeds(&format!("run {options} -p hi -n 24 --seed 1")).stdout;
    let ours = reply("chat --system -ts");
    assert_ne!(ours, reply("chat"));
    assert_eq!(ours, reply("-m chat -sys -ts -ngl 99 -ts 1 -dev cpu"));
    assert_eq!(ours, reply("--model=chat --system-prompt=-ts --n-gpu-layers all"));
    assert_eq!(reply("chat --raw"), reply("chat -no-cnv -ngl -1"));

    let quantized = sandbox.logits("chat --tokens 1,2,3 --cache-type q4_0");
    assert_ne!(quantized, sandbox.logits("chat --tokens 1,2,3"));
    assert_eq!(quantized, sandbox.logits("-m chat --tokens 1,2,3 -ctk q4_0 -ctv Q4_0"));
    assert!(sandbox.succeeds("graph -m chat -ctk q8_0").stderr.contains("keys and its values are q8_0"));
}

#[test]
fn a_value_is_never_taken_for_one() {
    let sandbox = sandbox();
    for flag in ["-p ", "-vp ", "--prompt ", "--prompt=", "-p"] {
        assert_eq!(sandbox.succeeds(&format!("tokenize -m chat {flag}-hf")).stdout, "[45,104,102]\n");
    }
    sandbox.fails("inspect -- -m", 1, "-m: ");
}

#[test]
fn what_cannot_work_gets_a_message_with_ours() {
    let sandbox = sandbox();
    for (line, code, cause) in [
        ("run -hf ../escape -p hi", 1, "hf:../escape"),
        ("run chat -ctk q8_0 -ctv q4_0", 2, "--cache-type"),
        ("run chat -ngl", 2, "-ngl needs a value"),
        ("run chat -fa on", 2, "always on"),
        ("serve chat -sys hi", 2, "our --system, which `serve` does not take"),
        ("-m chat", 2, "`tensorite run`"),
    ] {
        sandbox.fails(line, code, cause);
    }
}
