//! `finetune`, `--lora` and `bench --train`.

use crate::fixture::{self, Weights};
use crate::{Sandbox, json};
use std::io::{self, BufRead, BufReader};
use std::process::Stdio;
use tensorite::{Array, gguf::Gguf, gguf::Metadata};

const TUNE: &str = "finetune chat.gguf -o a.gguf -t 1";
const TEXT: &str = "Rivers run to the sea.\nThe sea is never full.\n\nClouds bring it back again.\n";

fn chat(question: &str, reply: &str) -> String {
    format!(
        r#"{{"messages": [{{"role": "user", "content": "{question}"}}, {{"role": "assistant", "content": "{reply}"}}]}}"#
    )
}

fn sandbox() -> Sandbox {
    let (sandbox, mut metadata) = (Sandbox::new(), fixture::chat());
    let template = "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}\
                    {% if add_generation_prompt %}<|im_start|>a{% endif %}";
    metadata.insert("tokenizer.chat_template", template);
    fixture::write_gguf(&sandbox.path("chat.gguf"), &metadata, Weights::Random(1));
    sandbox.write("text.txt", TEXT);
    sandbox.write("chats.jsonl", format!("{}\n{}\n", chat("x", "yes"), chat("z", "no")));
    sandbox
}

#[test]
fn chats_are_learnt_and_run_with_the_adapter() {
    let sandbox = sandbox();
    let done = sandbox.succeeds(&format!("{TUNE} -f chats.jsonl --lr 0.01 --rank 8"));
    let last = done.stderr.lines().find(|line| line.starts_with("step 100/100  loss ")).expect(&done.stderr);
    assert!(last.ends_with("tokens/s  0:00:00 left") && done.stdout.is_empty(), "{last}");
    assert!(!sandbox.path("a.gguf.checkpoint").exists());
    for (question, reply) in [("x", "yes\n"), ("z", "no\n")] {
        let ask = format!("run chat.gguf -p {question} --temp 0 --top-k 1 -n 8");
        assert_eq!(sandbox.succeeds(&format!("{ask} --lora a.gguf")).stdout, reply);
        assert_ne!(sandbox.succeeds(&ask).stdout, reply);
    }
    let again = sandbox.succeeds("finetune chat.gguf -f chats.jsonl -o b.gguf --lora a.gguf --steps 1 --json");
    // From 6. The frozen output matrix is too small to make any token much likelier than this.
    assert!(json(&again.stdout)["loss"].as_f64().unwrap() < 2.0);

    fixture::write_two_layers(&sandbox.path("two.gguf"), Weights::Random(1));
    sandbox.succeeds("logits two.gguf --tokens 1,2 -o out.npy --lora a.gguf");
    sandbox.fails("run chat.gguf -p x --lora two.gguf", 1, "two.gguf: the file is no adapter");
    sandbox.fails("run a.gguf -p x", 1, "an adapter, not a model");
}

#[test]
fn only_replies_count() {
    let sandbox = sandbox();
    sandbox.write("one.jsonl", chat("x", "no"));
    let found = json(&sandbox.succeeds(&format!("{TUNE} -f one.jsonl --steps 1 --json")).stdout);
    let tokens = [256, 257, 117, 120, 258, 257, 97, 110, 111, 258];
    let logits = sandbox.logits(&format!("chat.gguf --tokens {}", tokens.map(|id| id.to_string()).join(",")));
    let rows = logits.chunks(fixture::VOCABULARY).zip(&tokens[1..]).skip(6);
    let expected = rows.map(|(row, &id)| row.iter().map(|it| it.exp()).sum::<f32>().ln() - row[id]).sum::<f32>() / 3.0;
    assert!(
        (found["loss"].as_f64().unwrap() as f32 - expected).abs() < 1e-3 && found["tokens"] == 9,
        "{found} {expected}"
    );
}

#[test]
fn what_the_template_prints_beside_the_content_is_learnt() {
    let (sandbox, mut metadata) = (sandbox(), fixture::chat());
    let template = "{{ documents[0].name if documents }}{{ mood }}{% for m in messages %}<|im_start|>\
                    {{ m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}";
    metadata.insert("tokenizer.chat_template", template);
    fixture::write_gguf(&sandbox.path("chat.gguf"), &metadata, Weights::Random(1));
    let step = |line: String| {
        sandbox.write("one.jsonl", line);
        let found = json(&sandbox.succeeds(&format!("{TUNE} -f one.jsonl --steps 1 --json")).stdout);
        (found["tokens"].as_u64().unwrap(), found["loss"].as_f64().unwrap())
    };
    let plain = chat("x", "no");
    assert_eq!(step(plain.replace(r#""no""#, r#""no", "reasoning_content": "why""#)), step(chat("x", "whyno")));
    let more = r#"], "documents": [{"name": "ab"}], "chat_template_kwargs": {"mood": "cde"}}"#;
    assert_eq!(step(plain.replace("]}", more)).0, step(plain).0 + 5);
}

#[test]
fn what_editors_do_to_a_file_changes_nothing() {
    let sandbox = sandbox();
    let adapter = |name: &str, contents: String| {
        sandbox.write(name, contents);
        sandbox.succeeds(&format!("{TUNE} -f {name} --steps 2"));
        sandbox.read("a.gguf")
    };
    let (a, b) = (chat("x", "yes"), r#"{"text": "no"}"#);
    let expected = adapter("plain.jsonl", format!("{a}\n{b}\n"));
    let parts = a.replace(r#""yes""#, r#"[{"type": "text", "text": "y"}, {"type": "text", "text": "es"}]"#);
    assert!(adapter("windows.JSONL", format!("\u{FEFF}\r\n{a}\r\n \r\n\u{FEFF}{b}")) == expected);
    assert!(adapter("unnamed", format!("{parts}\r{b}\r")) == expected);
    assert!(adapter("array", format!("[\n  {a},\n  {b}\n]\n")) == expected);
    let text = adapter("plain.txt", TEXT.into());
    assert!(adapter("windows.txt", format!("\u{FEFF}{}", TEXT.replace('\n', "\r\n"))) == text && text != expected);
}

#[test]
fn a_bad_line_is_reported_by_its_number() {
    let (sandbox, good) = (sandbox(), chat("x", "yes"));
    for (bad, cause) in [
        (good.replace("]}", "]"), "it is not JSON: EOF while parsing an object at column"),
        ("[1]".into(), "it should have \"messages\""),
        (good.replace("messages", "turns"), "it should have"),
        (good.replace("assistant", "user"), "no message has the role \"assistant\""),
        (good.replace("assistant", "asistant"), "message 2: its role is \"asistant\""),
        (good.replace("\"x\"", "7"), "message 1: its \"content\" is missing, or no string"),
        (good.replace("\"x\"", r#"[{"type": "image"}]"#), "message 1: a part of its \"content\" is not text"),
        (good.replace("\"yes\"", r#"null, "tool_calls": [{}]"#), "message 2: a call of a tool has no \"name\""),
        (
            good.replace("\"yes\"", r#""", "function_call": {"name": "f", "arguments": "{"}"#),
            "message 2: a call's arguments are not JSON",
        ),
        (good.replace("\"yes\"", r#""no", "weight": 0.5"#), "message 2: its \"weight\" is neither"),
        (good.replace("\"yes\"", r#""no", "weight": 0"#), "none of its replies counts"),
        (r#"{"text": ""}"#.into(), "the text is too short"),
        (chat("x", &"y".repeat(20)), "the chat has 27 tokens, and --ctx-size is 16"),
    ] {
        sandbox.write("bad.jsonl", format!("{good}\r\n\r\n{bad}\n{good}"));
        sandbox.fails(&format!("{TUNE} -f bad.jsonl -c 16"), 1, &format!("bad.jsonl: line 3: {cause}"));
    }
    for (bad, cause) in [
        (format!("{}\n{good}", good.replace("]}", "]")), "line 1: it is not JSON"),
        (format!("[{good}]\n{good}"), "line 1: it should have"),
        (format!("[{good},\n7]"), "entry 2: it should have"),
        (format!("[{good},\n]"), "it is not one JSON array: trailing comma at line 2"),
    ] {
        sandbox.write("unnamed", bad);
        sandbox.fails(&format!("{TUNE} -f unnamed"), 1, cause);
    }
    assert!(!sandbox.path("a.gguf").exists());
}

#[test]
fn wrong_usage_is_refused_before_any_training() {
    let sandbox = sandbox();
    fixture::write_gguf(&sandbox.path("base.gguf"), &fixture::base(), Weights::Random(1));
    let mut vast = fixture::base();
    vast.insert("llama.block_count", 4096);
    fixture::write_gguf(&sandbox.path("vast.gguf"), &vast, Weights::Random(1));
    sandbox.fails("bench vast.gguf --train", 1, "blk.1.attn_norm.weight is missing");
    sandbox.write("empty.txt", "\u{FEFF}\n");
    sandbox.write("one.jsonl", chat("x", "no"));
    for (line, code, cause) in [
        ("chat.gguf -f text.txt -o base.gguf", 2, "is a model"),
        ("chat.gguf -f text.txt -o chat.gguf", 1, "the model itself"),
        ("chat.gguf -f text.txt -o text.txt", 1, "the text itself"),
        ("chat.gguf -f text.txt -o a.gguf --profile ./a.gguf", 1, "the output itself"),
        ("chat.gguf -f text.txt -o no/a.gguf", 1, "cannot write"),
        ("chat.gguf -f empty.txt -o a.gguf", 1, "it is empty"),
        ("vast.gguf -f text.txt -o a.gguf", 1, "blk.1.attn_norm.weight is missing"),
        ("base.gguf -f chats.jsonl -o a.gguf", 1, "no chat template"),
        ("chat.gguf -f one.jsonl -o a.gguf --validation 0.5", 1, "too small to hold out"),
        ("chat.gguf -f text.txt -o a.gguf -c 8 -b 4", 2, "cannot hold"),
        ("chat.gguf -f text.txt -o a.gguf --rank 33", 1, "the rank is 33"),
        ("chat.gguf -f text.txt -o a.gguf --steps 0", 2, "--steps"),
        ("chat.gguf -f text.txt -o a.gguf --lr nan", 2, "--lr"),
        ("chat.gguf -f text.txt -o a.gguf --steps 5 --warmup 6", 2, "--warmup"),
        ("chat.gguf -f text.txt -o a.gguf --cache-type q8_0", 2, "no cache"),
    ] {
        sandbox.fails(&format!("finetune {line}"), code, cause);
    }
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_spares_the_old_adapter() {
    let sandbox = sandbox();
    sandbox.write("a.gguf", "old");
    sandbox.fails(&format!("{TUNE} -f text.txt --lr 1e30 --steps 10"), 1, "the loss is not finite at step 2");
    sandbox.fails(&format!("{TUNE} -f text.txt --lr 3e38 --steps 1 --validation 0.2"), 1, "try a lower --lr");
    assert_eq!(sandbox.read("a.gguf"), b"old");
}

#[test]
fn a_run_that_is_killed_resumes_to_the_same_bytes() {
    let sandbox = sandbox();
    // More lines than a pipe holds, so a run cannot end before it is killed.
    let line = format!("{TUNE} -f text.txt -c 16 --rank 2 --steps 400 --accumulate 2 --validation 0.2 --json");
    let whole = sandbox.succeeds(&line).stdout;
    let rows = Vec::from_iter(whole.lines().map(json));
    assert!(rows.len() == 400 && rows[48]["validation_loss"].is_null() && rows[49]["validation_loss"].is_f64());
    let expected = sandbox.read("a.gguf");
    sandbox.write("a.gguf", "old");

    // A step's line follows its checkpoint.
    let mut reached = 0;
    for _ in 0..2 {
        let mut command = sandbox.command(&format!("{line} --checkpoint-every 0"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut out = BufReader::with_capacity(1, child.stdout.take().unwrap()).lines();
        let first = json(&out.next().unwrap().unwrap());
        child.kill().and_then(|()| child.wait()).unwrap();
        let step = first["step"].as_u64().unwrap() as usize;
        assert!(step > reached && first["loss"] == rows[step - 1]["loss"], "{first}");
        reached = step;
    }
    assert_eq!(sandbox.read("a.gguf"), b"old");

    let saved = sandbox.read("a.gguf.checkpoint");
    sandbox.write("other.txt", TEXT.replace("Rivers", "Brooks"));
    fixture::write_gguf(&sandbox.path("other.gguf"), &fixture::chat(), Weights::Random(2));
    sandbox.fails(&line.replace("text.txt", "other.txt"), 1, "(--restart starts anew): it was made with other data");
    sandbox.fails(&line.replace("chat.gguf", "other.gguf"), 1, "other model weights");
    sandbox.fails(&line.replace("400", "401"), 1, "it was made with --steps 400, not 401");
    sandbox.fails(&format!("{line} --lr 0.1"), 1, "it was made with --lr");

    let mut damaged = saved.clone();
    damaged[saved.len() - 40] ^= 1;
    // The count follows its key and its type.
    let (mut miscounted, key) = (saved.clone(), b"checkpoint.steps");
    miscounted[saved.windows(key.len()).position(|own| own == key).unwrap() + key.len() + 4] ^= 64;
    for (bytes, cause) in
        [(&damaged[..], "it is damaged"), (&miscounted, "it is damaged"), (&saved[..saved.len() / 2], "cannot resume")]
    {
        sandbox.write("a.gguf.checkpoint", bytes);
        sandbox.fails(&line, 1, cause);
    }
    sandbox.write("a.gguf.checkpoint", &saved);
    let mut metadata = Gguf::open(sandbox.path("a.gguf.checkpoint")).unwrap().metadata().clone();
    // Other releases have other options. Those that nobody set do not matter.
    let rewrite = |metadata: &Metadata| {
        let file = Gguf::open(sandbox.path("a.gguf.checkpoint")).unwrap();
        let arrays = Vec::from_iter(
            file.tensors().map(|it| (it.name().to_owned(), Array::from_gguf(&file, it.name()).unwrap())),
        );
        drop(file);
        Array::save_gguf(sandbox.path("a.gguf.checkpoint"), metadata, arrays.iter().map(|(name, it)| (name, it)))
            .unwrap();
    };
    metadata.insert("tensorite.run.dropout", "0.1");
    rewrite(&metadata);
    sandbox.fails(&line, 1, "it needs \"tensorite.run.dropout\", which this release lacks");
    metadata.insert("tensorite.run.dropout", "unset");
    let mut fewer = Metadata::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != "tensorite.run.epochs") {
        fewer.insert(key, value.clone());
    }
    assert_eq!(fewer.iter().len() + 1, metadata.iter().len());
    rewrite(&fewer);
    metadata.insert("tensorite.checkpoint.version", 2u32);
    Array::save_gguf::<&str>(sandbox.path("b.gguf.checkpoint"), &metadata, []).unwrap();
    sandbox.fails("finetune chat.gguf -f text.txt -o b.gguf", 1, "its format is version 2");
    sandbox.succeeds("finetune chat.gguf -f text.txt -o b.gguf --steps 1 --restart");

    let done = sandbox.succeeds(&line.replace("-t 1", "-t 2"));
    assert!(done.stderr.contains("Resuming after step") && done.stdout.lines().count() <= 400 - reached);
    assert!(sandbox.read("a.gguf") == expected && !sandbox.path("a.gguf.checkpoint").exists());
}

#[test]
fn bench_gives_the_speed_and_the_memory_of_training() {
    let sandbox = sandbox();
    let rows = |flags: &str| {
        Vec::from_iter(
            sandbox.succeeds(&format!("bench chat.gguf --train -t 1 -r 2 --json {flags}")).stdout.lines().map(json),
        )
    };
    let (low, high) = (rows("-p 8,200 --rank 2"), rows("-p 8"));
    assert!(low[0]["test"] == "train8" && low[1]["test"] == "train200" && high[0]["rank"] == 16);
    assert!(low[0]["samples"].as_array().unwrap().len() == 2 && low[0]["tokens_per_second"].as_f64() > Some(0.0));
    let memory = |row: &serde_json::Value| row["memory"].as_u64().unwrap();
    // Each of 7 pairs has 64 values for each rank, and each value has a gradient and two moments.
    assert!(memory(&high[0]) >= memory(&low[0]) + 14 * 7 * 64 * 4 * 4 && memory(&low[1]) > memory(&low[0]));
    assert!(sandbox.succeeds("bench chat.gguf --train -r 1 --no-warmup").stdout.contains("train1024"));
    sandbox.fails("bench chat.gguf --rank 4", 2, "--train");
}

#[test]
fn training_goes_on_when_nobody_reads_its_lines() {
    let (sandbox, (_, closed)) = (sandbox(), io::pipe().unwrap());
    let done = sandbox.command(&format!("{TUNE} -f text.txt --steps 3 --json")).stdout(closed).output().unwrap();
    assert!(done.status.success() && sandbox.path("a.gguf").exists());
}
