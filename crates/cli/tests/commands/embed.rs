//! `embed` and `rerank`, on a folder as Sentence Transformers saves it.

use crate::{Sandbox, fixture::safetensors_file};
use serde_json::{Value, json};
use std::fs;

const WIDTH: usize = 32;
const PIECES: [&str; 9] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "##s", "."];

fn config() -> Value {
    json!({
        "model_type": "bert", "vocab_size": PIECES.len(), "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16,
    })
}

/// The folder `bert`, which cuts lines to 6 tokens. Its tensors have the names of the first checkpoints.
pub(crate) fn sandbox() -> Sandbox {
    with_head(&[])
}

fn reranker() -> Sandbox {
    let head: [(_, &[_]); 3] =
        [("pooler.dense.weight", &[WIDTH, WIDTH]), ("classifier.weight", &[1, WIDTH]), ("classifier.bias", &[1])];
    let (sandbox, mut config) = (with_head(&head), config());
    (config["architectures"], config["num_labels"]) = (json!(["BertForSequenceClassification"]), 1.into());
    sandbox.write("bert/config.json", config.to_string());
    sandbox
}

fn with_head(head: &[(&str, &[usize])]) -> Sandbox {
    let mut shapes = vec![("pooler.dense.bias".to_owned(), vec![WIDTH])];
    shapes.extend(head.iter().map(|&(name, shape)| (name.into(), shape.into())));
    for (name, rows) in [("word", PIECES.len()), ("position", 16), ("token_type", 2)] {
        shapes.push((format!("embeddings.{name}_embeddings.weight"), vec![rows, WIDTH]));
    }
    for norm in ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"] {
        shapes.extend(["gamma", "beta"].map(|part| (format!("{norm}.LayerNorm.{part}"), vec![WIDTH])));
    }
    let attention = ["self.query", "self.key", "self.value", "output.dense"].map(|part| format!("attention.{part}"));
    for linear in attention.iter().map(String::as_str).chain(["intermediate.dense", "output.dense"]) {
        shapes.push((format!("encoder.layer.0.{linear}.weight"), vec![WIDTH, WIDTH]));
        shapes.push((format!("encoder.layer.0.{linear}.bias"), vec![WIDTH]));
    }
    let mut random = fastrand::Rng::with_seed(1);
    let tensors = shapes.into_iter().map(|(name, shape)| {
        let values = (0..shape.iter().product()).map(|_: usize| random.f32() - 0.5).collect();
        (format!("bert.{name}"), shape, values)
    });

    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("bert/1_Pooling")).unwrap();
    sandbox.write("bert/model.safetensors", safetensors_file(tensors));
    sandbox.write("bert/config.json", config().to_string());
    sandbox.write("bert/vocab.txt", PIECES.join("\r\n") + "\r\n\r\n");
    sandbox.write("bert/tokenizer_config.json", r#"{"truncation_side": "right"}"#);
    sandbox.write(
        "bert/config_sentence_transformers.json",
        r#"{"default_prompt_name": "d", "prompts": {"d": "", "q": "q: "}}"#,
    );
    sandbox.write("bert/modules.json", r#"[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]"#);
    sandbox.write("bert/1_Pooling/config.json", r#"{"pooling_mode_mean_tokens": true}"#);
    sandbox.write("bert/sentence_bert_config.json", r#"{"max_seq_length": 6}"#);
    sandbox
}

/// Each line's vector, and standard error.
#[track_caller]
fn embed(sandbox: &Sandbox, text: &str, flags: &str) -> (Vec<Vec<f32>>, String) {
    sandbox.write("lines", text);
    let done = sandbox.succeeds(&format!("embed bert -f lines -o out.npy{flags}"));
    let rows = Vec::from_iter(sandbox.values().chunks(WIDTH).map(<[f32]>::to_vec));
    let header = String::from_utf8_lossy(&sandbox.read("out.npy")[..128]).into_owned();
    assert!(done.stdout.is_empty() && header.contains(&format!("({}, {WIDTH})", rows.len())), "{header}");
    (rows, done.stderr)
}

/// Only equal unit vectors have a product of 1.
fn same(a: &[f32], b: &[f32]) -> bool {
    (a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>() - 1.0).abs() < 1e-5
}

#[test]
fn each_line_has_its_row() {
    let sandbox = sandbox();
    assert_eq!(sandbox.succeeds("tokenize bert -p Às.x").stdout.replace(' ', "").trim(), "[4,7,8,1]");
    let (rows, _) = embed(&sandbox, "\u{FEFF}a b\r\n\r\ncs.\nb a\nA  B", "");
    assert!(rows.len() == 5 && same(&rows[0], &rows[4]) && !same(&rows[0], &rows[3]));
    assert!(same(&rows[1], &embed(&sandbox, "\n", "").0[0]));
    assert!(same(&rows[2], &embed(&sandbox, "cs.\n", " -b 1").0[0]));
    assert!(embed(&sandbox, "a b\ncs.\n", " --verify").1.contains("No step differs"));
    assert!(embed(&sandbox, "", "").0.is_empty());
}

#[test]
fn every_kind_of_line_end_gives_the_same_rows() {
    let sandbox = sandbox();
    let (rows, _) = embed(&sandbox, "a\n\nb c\n\n", "");
    assert_eq!(rows.len(), 4);
    for text in ["a\r\rb c\r\r", "a\r\r\nb c\n\r", "a\r\n\r\nb c\r\r\n"] {
        assert_eq!(embed(&sandbox, text, "").0, rows, "{text:?}");
    }
}

#[test]
fn graph_shows_the_batch_that_embed_runs() {
    let sandbox = sandbox();
    let table = sandbox.succeeds("graph bert -b 20").stdout;
    assert!(["f32 [18, 32]", "\"blk.0.ffn_up.weight\"", "\"vectors\""].iter().all(|it| table.contains(it)), "{table}");
    embed(&sandbox, &"a b c a b\n".repeat(3), " -b 20 --profile trace.json");
    let trace: Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
    let ran = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").count();
    assert!(table.contains(&format!("Steps: {ran},")), "{ran}: {table}");

    let dot = sandbox.succeeds("graph bert -c 16 -b 1 --dot").stdout;
    assert!(dot.contains(r#"label="tokens\ni32 [16]""#), "{dot}");
    sandbox.fails("graph bert -c 17", 2, "at most 16 tokens");
    sandbox.fails("graph bert --gpu-layers 1", 2, "takes no --gpu-layers");
}

#[test]
fn long_lines_are_cut_where_the_model_says() {
    let (sandbox, text) = (sandbox(), "a b c a\na b c a b b\n");
    let (rows, said) = embed(&sandbox, text, "");
    assert!(same(&rows[0], &rows[1]) && said.contains("Line 2 was cut to 6 tokens (-c allows up to 16)"), "{said}");
    let (rows, said) = embed(&sandbox, text, " -c 16");
    assert!(!same(&rows[0], &rows[1]) && !said.contains("cut"), "{said}");
}

#[test]
fn the_folder_names_the_pooling() {
    let sandbox = sandbox();
    let (mean, cls) = (embed(&sandbox, "a b", "").0, embed(&sandbox, "a b", " --pooling cls").0);
    sandbox.write("bert/1_Pooling/config.json", r#"{"pooling_mode_cls_token": true}"#);
    assert!(embed(&sandbox, "a b", "").0 == cls && !same(&mean[0], &cls[0]));
}

#[test]
fn rerank_gives_each_line_its_score_and_says_what_was_cut() {
    let sandbox = reranker();
    let rerank = |text: &str, flags: &str| {
        sandbox.write("lines", text);
        let done = sandbox.succeeds(&format!("rerank bert -f lines {flags}"));
        (serde_json::from_str::<Vec<f32>>(&done.stdout).unwrap(), done.stderr)
    };
    let (scores, said) = rerank("\u{FEFF}b c\r\n\r\nc b\nb c a", "-p a");
    assert!(scores.len() == 4 && scores[0] == scores[3] && scores[0] != scores[2], "{scores:?}");
    assert!(said.contains("Line 4 was cut to 6 tokens with the query (-c allows up to 16)"), "{said}");
    assert!((rerank("c b\n", "-p a").0[0] - scores[2]).abs() < 1e-5 && rerank("c b\n", "-p b").0[0] != scores[2]);
    assert!(rerank("c\n", "-p a.b.c").1.contains("The query lost up to 3 of its last tokens"));
    assert!(rerank("", "-p a").0.is_empty());
    assert!(sandbox.succeeds("graph bert").stdout.contains("\"cls.output.weight\""));

    sandbox.write("lines", "a\n");
    sandbox.fails("rerank bert -f lines -p a -c 4", 1, "no room for two texts");
    sandbox.fails("embed bert -f lines -o out.npy", 1, "use `tensorite rerank`");
    let other = self::sandbox();
    other.write("lines", "a\n");
    other.fails("rerank bert -f lines -p a", 1, "use `tensorite embed`");
}

#[test]
fn failures_name_their_cause_and_leave_no_file() {
    let (sandbox, line) = (sandbox(), "embed bert -f lines -o out.npy");
    sandbox.write("lines", b"a\nb\xFF\n");
    sandbox.fails(line, 1, "line 2 is not valid UTF-8");
    sandbox.write("lines", "a\n");
    sandbox.fails("embed bert -f lines -o lines", 1, "the text itself");
    sandbox.fails("embed bert -f lines -o out.npy --profile ./lines", 1, "the text itself");
    sandbox.fails("logits lines --tokens 1 -o lines", 1, "the model itself");
    sandbox.fails(&format!("{line} -c 17"), 2, "at most 16 tokens");
    sandbox.fails("run bert -p a", 1, "`tensorite embed`");

    let with = |key: &str, value: Value| {
        let mut config = config();
        config[key] = value;
        config.to_string()
    };
    let prompted = r#"{"default_prompt_name": "q", "prompts": {"q": "query: "}}"#;
    for (name, contents, cause) in [
        ("config.json", with("hidden_act", "relu".into()), "hidden_act"),
        ("config.json", with("num_hidden_layers", 2.into()), "is missing"),
        ("vocab.txt", "a\nb\n".into(), "lacks its cls_token"),
        ("1_Pooling/config.json", r#"{"pooling_mode": "max"}"#.into(), "pools by [\"max\"]"),
        ("tokenizer_config.json", r#"{"truncation_side": "left"}"#.into(), "truncation_side is \"left\""),
        ("config_sentence_transformers.json", prompted.into(), "start each text with \"query: \""),
        ("modules.json", r#"[{"type": "models.Dense", "path": "2_Dense"}]"#.into(), "models.Dense"),
    ] {
        let name = format!("bert/{name}");
        let original = sandbox.read(&name);
        sandbox.write(&name, contents);
        sandbox.fails(line, 1, cause);
        sandbox.write(&name, original);
    }
    assert!(!sandbox.path("out.npy").exists());
}
