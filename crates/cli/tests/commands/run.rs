use crate::{
    fixture::{REPLY, Weights, bare, base, chat, write_gguf},
    *,
};
use std::{io::Read, process::Stdio};

fn sandbox(weights: Weights) -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, metadata) in [("chat", chat()), ("base", base()), ("bare", bare())] {
        write_gguf(&sandbox.path(name), &metadata, weights);
    }
    sandbox
}

fn converse(sandbox: &Sandbox, line: &str, input: &str) -> Done {
    sandbox.write("input", input);
    sandbox.command(line).stdin(fs::File::open(sandbox.path("input")).unwrap()).output().unwrap().into()
}

#[test]
fn a_reply_is_streamed_in_whole_characters_until_the_turn_ends() {
    let sandbox = sandbox(Weights::Scripted);
    let done = sandbox.succeeds("run chat -p hi");
    assert_eq!(done.stdout, format!("{REPLY}\n"));
    assert!(done.stderr.starts_with("[prompt: 10 tokens, ") && done.stderr.contains("| reply: 7 tokens, "));
    assert_eq!(sandbox.succeeds("run chat -p hi -n 3").stdout, "Hé\n");
    assert_eq!(sandbox.succeeds("run chat -p hi -n 0").stdout, "\n");
    assert_eq!(sandbox.succeeds("run chat -p Hé --raw").stdout, "€!\n");
    assert!(sandbox.succeeds("run base -p Hé").stderr.contains("no chat template"));
}

#[test]
fn control_tokens_are_read_only_in_raw_prompts() {
    let sandbox = sandbox(Weights::Scripted);
    assert!(sandbox.succeeds("run chat -p <|im_end|> -n 0").stderr.contains("prompt: 18 tokens"));
    assert!(sandbox.succeeds("run chat -p <s><|im_end|> -n 0 --raw").stderr.contains("prompt: 2 tokens"));
    sandbox.write("text", "<s>\r\n");
    assert_eq!(sandbox.succeeds("tokenize chat -f text").stdout, "[60,115,62,13,10]\n");
}

#[test]
fn a_prompt_file_loses_what_editors_add() {
    let sandbox = sandbox(Weights::Scripted);
    for text in ["hi", "hi\n", "\u{FEFF}hi\r\n"] {
        sandbox.write("prompt", text);
        assert!(sandbox.succeeds("run chat -f prompt -n 0").stderr.contains("prompt: 10 tokens"), "{text:?}");
    }
    sandbox.write("prompt", b"\xFF\xFEh\0i\0\r\0\n\0");
    assert!(sandbox.succeeds("run chat -f prompt -n 0").stderr.contains("prompt: 10 tokens"));
    sandbox.write("prompt", "a\r\nb\rc");
    assert!(sandbox.succeeds("run chat -f prompt -n 0").stderr.contains("prompt: 13 tokens"));
    sandbox.write("prompt", b"caf\xE9");
    sandbox.fails("run chat -f prompt", 1, "UTF-8");
}

#[test]
fn a_seed_repeats_a_reply_and_threads_do_not_change_it() {
    let sandbox = sandbox(Weights::Random(1));
    let reply = |options: &str| sandbox.succeeds(&format!("run chat -p hi -n 24 {options}")).stdout;
    assert_eq!(reply("--seed 1 -t 1"), reply("--seed 1 -t 2"));
    assert_ne!(reply("--seed 1"), reply("--seed 2"));
    assert_eq!(reply("--temp 0"), reply("--top-k 1"));
}

#[test]
fn a_chat_reads_only_what_is_new() {
    let done = converse(&sandbox(Weights::Scripted), "run chat", "hi\n\nso\\\non\r\n");
    assert_eq!(done.stdout, format!("{REPLY}\n{REPLY}\n"));
    assert!(done.stderr.contains("prompt: 13 tokens after 17 cached"), "{}", done.stderr);
}

#[test]
fn a_full_chat_forgets_its_oldest_turns() {
    let done = converse(&sandbox(Weights::Scripted), "run chat -c 64 --system rule", &"hi\n".repeat(9));
    assert_eq!(done.stdout, format!("{REPLY}\n").repeat(9));
    assert!(done.stderr.contains("forgetting the 2 oldest messages"), "{}", done.stderr);
}

#[test]
fn the_context_grows_fills_or_refuses() {
    let sandbox = sandbox(Weights::Scripted);
    let done = sandbox.succeeds("run chat --raw -p x -c 8");
    assert!(done.stdout == "xxxxxxx\n" && done.stderr.contains("context of 8 tokens is full"), "{}", done.stderr);
    sandbox.write("long", "x".repeat(4200));
    assert_eq!(sandbox.succeeds("run chat --raw -f long -n 2").stdout, "xx\n");
    sandbox.fails("run chat --raw -f long -c 4096", 1, "has 4201 tokens, but the context holds 4096");
    sandbox.write("long", "x".repeat(9000));
    sandbox.fails("run chat --raw -f long", 1, "has 9001 tokens, but the context holds 8192");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let sandbox = sandbox(Weights::Scripted);
    let mut command = sandbox.command("run chat --raw -p x -c 0");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let done = Done::from(child.wait_with_output().unwrap());
    assert_eq!((done.code, done.stderr.as_str()), (0, ""));
}

#[test]
fn failures_name_their_cause() {
    let sandbox = sandbox(Weights::Scripted);
    for (line, code, cause) in [
        ("run missing.gguf -p hi", 1, "missing.gguf"),
        ("run chat -f missing.txt", 1, "missing.txt"),
        ("run . -p hi", 1, "no config.json"),
        ("run bare -p hi", 1, "no vocabulary"),
        ("run base", 1, "no chat template"),
        ("run chat -p hi --device abacus", 1, "abacus"),
        ("run chat -p hi --device cpu,abacus", 1, "abacus"),
        ("run chat -p hi --profile no/such/trace.json", 1, "no/such/trace.json"),
        ("run hf:../escape -p hi", 1, "hf:OWNER/REPO"),
        ("run chat -p hi -f file", 2, "cannot be used with"),
        ("run chat -p hi --top-p 2", 2, "top-p"),
        ("run chat -p hi -t 0", 2, "--threads"),
        ("run chat --raw", 2, "--prompt"),
    ] {
        sandbox.fails(line, code, cause);
    }
}

#[test]
fn a_failure_cannot_drive_the_terminal() {
    let (sandbox, mut metadata) = (Sandbox::new(), base());
    metadata.insert("tokenizer.chat_template", "{{ raise_exception('\x1b[2J\r') }}");
    write_gguf(&sandbox.path("model"), &metadata, Weights::Scripted);
    sandbox.fails("run model -p hi", 1, r"\u{1b}[2J");
}
