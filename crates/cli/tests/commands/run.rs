use crate::{
    fixture::{REPLY, Weights, bare, base, chat, write_damaged, write_gguf},
    *,
};
use std::{
    io::{BufRead, BufReader, Read, Write},
    process::Stdio,
};

fn sandbox(weights: Weights) -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, metadata) in [("chat", chat()), ("base", base()), ("bare", bare())] {
        write_gguf(&sandbox.path(name), &metadata, weights);
    }
    sandbox
}

fn converse(sandbox: &Sandbox, line: &str, input: impl AsRef<[u8]>) -> Done {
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
fn tokenize_decodes_and_takes_a_tokenizer_json() {
    let sandbox = Sandbox::new();
    let added = r#""added_tokens": [{"content": "<s>", "special": true}], "decoder": {"type": "Fuse"}"#;
    sandbox.write("t.json", format!(r#"{{{added}, "model": {{"vocab": {{"a": 0, "aa": 1}}, "merges": ["a a"]}}}}"#));
    assert_eq!(sandbox.succeeds("tokenize t.json -p <s>aaa --special").stdout, "[2,1,0]\n");
    assert_eq!(sandbox.succeeds("tokenize t.json -p [2,1,0] --decode").stdout, "\"aaa\"\n");
    sandbox.fails("tokenize t.json -p [3] --decode", 1, "there is no token 3");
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
    sandbox.write("prompt", "\u{FEFF}\r\n");
    sandbox.fails("run chat -f prompt", 1, "is empty");
}

#[test]
fn piped_input_follows_the_prompt() {
    let sandbox = sandbox(Weights::Scripted);
    sandbox.write("prompt", "Sum up\n");
    // The log has the prompt's tokens.
    let tokens = |done: Done| done.stderr.split("the prompt is ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let alone = |options: &str, text: &str| {
        sandbox.write("whole", text);
        tokens(sandbox.succeeds(&format!("run {options} -f whole -n 0 -v")))
    };
    for (line, same_as, text) in [
        ("chat -p Sum", "chat", "Sum\n\na\nb"),
        ("chat -f prompt", "chat", "Sum up\n\na\nb"),
        ("chat -f -", "chat", "a\nb"),
        ("chat -f input", "chat", "a\nb"),
        ("chat --raw", "chat --raw", "a\nb"),
        ("base", "base", "a\nb"),
    ] {
        for input in [&b"a\nb\n"[..], b"\xFF\xFEa\0\r\0\n\0b\0"] {
            let piped = tokens(converse(&sandbox, &format!("run {line} -n 0 -v"), input));
            assert!(piped == alone(same_as, text) || line.ends_with("input") && !cfg!(unix), "{line}: {piped}");
        }
    }
    let done = converse(&sandbox, "run chat -p hi", b"caf\xE9");
    assert!(done.code == 1 && done.stderr.contains("standard input: line 1 is not valid UTF-8"), "{}", done.stderr);
}

#[test]
fn a_slow_writer_is_waited_for() {
    let sandbox = sandbox(Weights::Scripted);
    let mut command = sandbox.command("run chat -p hi -n 0");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Waiting for standard input")));
    child.stdin.take().unwrap().write_all(b"late").unwrap();
    assert!(lines.any(|line| line.contains("prompt: 16 tokens")) && child.wait().unwrap().success());
}

#[test]
fn a_model_s_sampling_defaults_hold_unless_a_flag_is_given() {
    let (sandbox, mut metadata) = (sandbox(Weights::Random(1)), chat());
    metadata.insert("general.sampling.top_k", 3i32);
    metadata.insert("general.sampling.temp", 1.5f32);
    write_gguf(&sandbox.path("own"), &metadata, Weights::Random(1));
    let reply = |options: &str| sandbox.succeeds(&format!("run {options} -p hi -n 24 --seed 1")).stdout;
    assert_ne!(reply("own"), reply("chat"));
    assert_eq!(reply("own"), reply("chat --top-k 3 --temp 1.5"));
    assert_eq!(reply("own --top-k 40"), reply("chat --temp 1.5"));

    metadata.insert("general.sampling.mirostat", 2i32);
    write_gguf(&sandbox.path("own"), &metadata, Weights::Random(1));
    sandbox.fails("run own -p hi", 1, "general.sampling.mirostat");
    assert_eq!(reply("own --no-model-sampling"), reply("chat"));
}

#[test]
fn a_reply_ends_at_each_of_the_model_s_end_tokens() {
    let sandbox = Sandbox::new();
    for key in ["eos", "eot", "eom"] {
        let mut metadata = chat();
        metadata.insert(format!("tokenizer.ggml.{key}_token_id"), u32::from(b'!'));
        write_gguf(&sandbox.path("model"), &metadata, Weights::Scripted);
        assert_eq!(sandbox.succeeds("run model -p hi").stdout, "Hé€\n", "{key}");
    }
}

#[test]
fn a_reply_grows_to_the_trained_length_and_reads_nothing_twice() {
    let (sandbox, mut metadata) = (Sandbox::new(), chat());
    metadata.insert("llama.context_length", 4200u32);
    write_gguf(&sandbox.path("model"), &metadata, Weights::Scripted);
    sandbox.write("long", "x".repeat(3000));
    let done = sandbox.succeeds("run model --raw -f long --speculate off --profile trace");
    assert!(done.stdout.len() == 1201 && done.stderr.contains("context of 4200 tokens is full"), "{}", done.stderr);
    // Six batches for the prompt, of which the last also looks up its last row, and then one run for each token.
    let trace = String::from_utf8(sandbox.read("trace")).unwrap();
    assert_eq!(trace.matches("\"get_rows").count(), 6 + 2 + 1199);
    let guessed = sandbox.succeeds("run model --raw -f long");
    assert!(guessed.stdout == done.stdout && guessed.stderr.contains(" guesses right]"), "{}", guessed.stderr);
}

#[test]
fn a_template_can_be_given_and_told_whether_to_think() {
    let sandbox = sandbox(Weights::Scripted);
    sandbox.write("template", "{{ messages[0].content }}{{ 'x' if enable_thinking else 'é' }}");
    let reply =
        |think: &str| sandbox.succeeds(&format!("run base -p hi -n 4 --chat-template template --think {think}")).stdout;
    assert_eq!([reply("on"), reply("off")], ["xxxx\n", "€!\n"]);
    sandbox.fails("run base -p hi --think on", 1, "no chat template");
    sandbox.fails("run chat -p hi --chat-template missing", 1, "--chat-template");
}

#[test]
fn a_reply_ends_before_a_stop_string() {
    let sandbox = sandbox(Weights::Scripted);
    assert_eq!(sandbox.succeeds("run chat -p hi --stop ? --stop €!").stdout, "Hé\n");
    sandbox.fails("run chat -p hi --stop=", 2, "a stop string is empty");
}

#[test]
fn a_reply_is_held_to_a_schema_an_expression_or_a_grammar() {
    let (sandbox, schema) = (sandbox(Weights::Random(1)), r#"{"enum":["yes","no"]}"#);
    sandbox.write("schema", schema);
    sandbox.write("grammar", r#"start: "\"" ("yes" | "no") "\"""#);
    for form in
        [&format!("--json-schema {schema}"), "--json-schema schema", "--grammar grammar", "--regex \"(yes|no)\""]
    {
        let reply = sandbox.succeeds(&format!("run chat -p hi {form}")).stdout;
        assert!(["\"yes\"", "\"no\""].contains(&reply.trim()), "{form}: {reply}");
    }
    sandbox.fails(r#"run chat -p hi --json-schema {"type":"string","pattern":"("}"#, 1, "pattern");
    sandbox.fails("run chat -p hi --regex a --grammar grammar", 2, "cannot be used with");
}

#[test]
fn a_bias_and_the_penalties_change_the_choice() {
    let sandbox = sandbox(Weights::Scripted);
    let reply = |options: &str| sandbox.succeeds(&format!("run chat --raw -p x -n 3 --temp 0 {options}")).stdout;
    assert_eq!(reply("--logit-bias 121+1"), "xxx\n");
    assert_eq!(reply("--logit-bias 121+1 --logit-bias 120-inf"), "yyy\n");
    // The script gives its token a logit of about 57.
    assert_eq!(reply("--logit-bias 121+1 --frequency-penalty 40"), "xxy\n");
    assert!(reply("--logit-bias 121+1 --presence-penalty 60").starts_with("xy"));
    sandbox.fails("run chat -p hi --logit-bias 259+1", 2, "names token 259, and the model has 259");
    sandbox.fails("run chat -p hi --logit-bias 7", 2, "a sign and a number");
}

#[test]
fn a_draft_model_changes_no_reply_and_must_have_the_same_tokens() {
    let (sandbox, mut metadata) = (sandbox(Weights::Random(1)), base());
    let reply = |options: &str| sandbox.succeeds(&format!("run chat -p hi -n 40 --seed 1 {options}")).stdout;
    assert_eq!(reply("--draft base"), reply("--speculate off"));
    let tokens = (0..256).rev().map(|byte| format!("<0x{byte:02X}>")).chain(["<s>", "<a>", "<b>"].map(String::from));
    metadata.insert("tokenizer.ggml.tokens", Vec::from_iter(tokens));
    write_gguf(&sandbox.path("other"), &metadata, Weights::Random(1));
    sandbox.fails("run chat -p hi --draft other", 1, "of its tokens are not the model's");
    sandbox.fails("run chat -p hi --draft base --speculate off", 2, "of no use");
}

#[test]
fn logits_that_are_not_numbers_fail_every_command() {
    let sandbox = Sandbox::new();
    write_damaged(&sandbox.path("model"));
    sandbox.write("text", "some words ".repeat(20));
    for line in ["run model -p hi", "logits model --tokens 1,2 -o out", "perplexity model -f text -c 32"] {
        sandbox.fails(line, 1, "the logits are not finite");
    }
    assert!(!sandbox.path("out").exists());
}

#[test]
fn one_line_says_why_a_gpu_that_was_asked_for_is_not_used() {
    let sandbox = sandbox(Weights::Scripted);
    let told = |options: &str, plugin: &str| {
        let mut command = sandbox.command(&format!("run chat -p hi{options}"));
        let done = Done::from(command.env("TENSORITE_BACKEND_PATH", sandbox.path(plugin)).output().unwrap());
        assert_eq!(done.stdout, format!("{REPLY}\n"));
        Vec::from_iter(done.stderr.lines().filter(|line| line.starts_with("No GPU is used: ")).map(String::from))
    };
    fs::create_dir(sandbox.path("none")).unwrap();
    sandbox.write("cuda.so", "damaged");
    assert!(matches!(&told(" --gpu-layers 99 --device cpu", "none")[..], [line] if line.contains("--device")));
    assert!(told(" --device cpu", "cuda.so").is_empty() && told(" --gpu-layers 0", "cuda.so").is_empty());
    // With other features, a real GPU may be found.
    if !cfg!(any(feature = "cuda", feature = "vulkan")) {
        assert_eq!(told(" --gpu-layers 99", "none").len(), 1);
        assert!(matches!(&told("", "cuda.so")[..], [line] if line.contains("cuda.so")));
    }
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
    let done = converse(&sandbox(Weights::Scripted), "run chat -c 64 --system rule", "hi\n".repeat(9));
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
