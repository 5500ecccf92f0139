use crate::{
    fixture::{START, VOCABULARY, Weights, bare, base, write_gguf, write_two_layers},
    *,
};

use serde_json::json;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    write_gguf(&sandbox.path("bare"), &bare(), Weights::Random(2));
    write_gguf(&sandbox.path("base"), &base(), Weights::Random(2));
    sandbox
}

#[test]
fn devices_are_listed() {
    let listing = json(&Sandbox::new().succeeds("devices --json").stdout);
    let cpu = listing["devices"].as_array().unwrap().iter().find(|device| device["name"] == "cpu").unwrap();
    assert!(cpu["origin"] == "built in" && cpu["default"] == true && cpu["guid"].as_str().unwrap().len() == 36);
    assert!(listing["skipped"].is_array());
    assert!(Sandbox::new().succeeds("devices").stdout.contains("cpu (default): "));
}

#[test]
fn bench_reports_every_test_at_every_depth() {
    let sandbox = sandbox();
    let done = sandbox.succeeds("bench bare -p 0,5 -n 2,3 -d 0,4 -r 3 -t 1 --json");
    let rows: Vec<_> = done.stdout.lines().map(json).collect();
    let names: Vec<_> = rows.iter().map(|row| format!("{}@{}", row["test"].as_str().unwrap(), row["depth"])).collect();
    assert_eq!(names, ["pp5@0", "tg2@0", "tg3@0", "pp5@4", "tg2@4", "tg3@4"]);
    for row in rows {
        let mut samples: Vec<_> = row["samples"].as_array().unwrap().iter().map(|x| x.as_f64().unwrap()).collect();
        samples.sort_by(f64::total_cmp);
        assert!(samples.len() == 3 && row["tokens_per_second"] == samples[1], "{row}");
        assert!(row["device"] == "cpu" && row["threads"] == 1, "{row}");
    }
    sandbox.fails("bench bare -p 0 -n 0", 2, "nothing to measure");
    sandbox.fails("bench bare -p 99999999999999 --json", 1, "99999999999999");
}

#[test]
fn bench_times_the_steps_of_many_sequences_and_not_their_prompts() {
    let sandbox = sandbox();
    let rows = Vec::from_iter(sandbox.succeeds("bench bare --sequences 1,3 -r 1 --json").stdout.lines().map(json));
    assert!(rows.iter().map(|row| row["test"].as_str().unwrap()).eq(["batch1", "batch3"]));
    assert!(rows.iter().all(|row| row["depth"] == 256 && row["tokens_per_second"].as_f64() > Some(0.0)));

    // More sequences than a batch has tokens, with prompts that take several steps.
    sandbox.succeeds("bench bare --sequences 19 -b 8 -d 5 -n 3 -r 2 --json --profile trace.json");
    let trace = json(&String::from_utf8(sandbox.read("trace.json")).unwrap());
    let steps = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let mut runs = Vec::from_iter(steps.map(|step| step["args"]["run"].as_u64()));
    runs.dedup();
    // A step is a run of the model, and one of sampling.
    assert_eq!(runs.len(), 2 * 3 * 2);
    sandbox.fails("bench bare --sequences 0", 2, "--sequences");
    sandbox.fails("bench bare --sequences 2 -n 1,2", 2, "one number of steps");
    sandbox.fails("bench bare --sequences 99999999999999 --json", 1, "a context holds from 1 to");
}

#[test]
fn a_profile_holds_the_timed_runs_and_no_others() {
    let sandbox = sandbox();
    let done = sandbox.succeeds("bench bare -p 5 -n 3 -d 2 -r 2 --profile trace.json");
    assert!(done.stdout.lines().any(|line| line.starts_with("tg3") && line.ends_with('%')), "{}", done.stdout);
    assert!(done.stderr.contains("Profile of pp5 at depth 2") && done.stderr.contains("Limits: "), "{}", done.stderr);
    let trace = json(&String::from_utf8(sandbox.read("trace.json")).unwrap());
    let steps = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let mut runs: Vec<_> = steps.map(|step| (step["tid"].as_u64().unwrap(), step["args"]["run"].as_u64())).collect();
    runs.dedup();
    assert_eq!(Vec::from_iter(runs.iter().map(|run| run.0)), [1, 1, 2, 2, 2, 2, 2, 2]);
}

#[test]
fn logits_agree_across_batches_and_devices() {
    let sandbox = sandbox();
    let oracle = sandbox.logits("bare --tokens 1,2,3,4,5 --device reference");
    let header = b"\x93NUMPY\x01\x00\x76\x00{'descr': '<f4', 'fortran_order': False, 'shape': (5, 259), } ";
    assert!(sandbox.read("out.npy").starts_with(header) && oracle.len() == 5 * VOCABULARY);
    for batch in ["", " --batch 1", " --batch 2"] {
        let logits = sandbox.logits(&format!("bare --tokens 1,2,3,4,5{batch}"));
        // The logits are about 1, and attention rounds to f16's three digits.
        assert!(logits.len() == oracle.len() && logits.iter().zip(&oracle).all(|(a, b)| (a - b).abs() < 1e-2));
    }
}

#[test]
fn a_model_is_split_over_the_devices_that_are_named() {
    let sandbox = Sandbox::new();
    write_two_layers(&sandbox.path("bare"), Weights::Random(2));
    let oracle = sandbox.logits("bare --tokens 1,2,3 --device reference");
    let split = sandbox.logits("bare --tokens 1,2,3 --device cpu,reference");
    assert!(split.len() == oracle.len() && split.iter().zip(&oracle).all(|(a, b)| (a - b).abs() < 1e-2));
    assert_eq!(sandbox.logits("bare --tokens 1,2,3 --device cpu,reference --tensor-split 0,1"), oracle);

    let bench = |flags: &str| sandbox.succeeds(&format!("bench bare -p 0 -n 2 -r 1 --json {flags}"));
    let done = bench("--device cpu,reference --profile trace.json");
    assert_eq!(json(&done.stdout)["device"], "cpu,reference");
    for said in ["cpu: layer 0, ", "reference: layer 1, ", " bytes from cpu", "GOP/s on cpu"] {
        assert!(done.stderr.contains(said), "{}", done.stderr);
    }
    assert!(String::from_utf8(sandbox.read("trace.json")).unwrap().contains(r#""device":"reference""#));
    assert_eq!(json(&bench("--device reference --gpu-layers 1").stdout)["device"], "cpu,reference");
    assert!(!bench("-t 1").stderr.contains("weights") && bench("-v").stderr.contains("cpu: layers 0 to 1, "));

    sandbox.fails("bench bare --device cpu,cpu", 2, "names cpu twice");
    sandbox.fails("bench bare --tensor-split 1,1", 2, "a share for each device: 1, not 2");
    sandbox.fails("bench bare --tensor-split 0", 2, "a share above 0");
    sandbox.fails("bench bare --tensor-split nan", 2, "a share is a number");
}

#[test]
fn a_failure_leaves_the_output_as_it_was() {
    let sandbox = sandbox();
    sandbox.write("out.npy", "old");
    sandbox.fails("logits bare --tokens 1,259 -o out.npy", 1, "259");
    sandbox.fails("logits bare --tokens 1,x -o out.npy", 2, "--tokens");
    sandbox.fails("logits bare --tokens 1 -o .", 1, "folder");
    assert_eq!(sandbox.read("out.npy"), b"old");
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 3);
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let (sandbox, text) = (sandbox(), "abcdefghijklmnopqrs");
    sandbox.write("text", text);
    let mut loss = 0.0;
    for chunk in [&text[..7], &text[8..15]] {
        let ids: Vec<_> = [START].into_iter().chain(chunk.bytes().map(usize::from)).collect();
        let logits = sandbox.logits(&format!("base --tokens {}", json!(ids).to_string().trim_matches(['[', ']'])));
        for (row, &next) in logits.chunks(VOCABULARY).zip(&ids[1..]).skip(4) {
            loss += row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[next];
        }
    }
    let result = json(&sandbox.succeeds("perplexity base -f text -c 8 --json").stdout);
    assert!(result["chunks"] == 2 && result["tokens"] == 6, "{result}");
    assert!((result["perplexity"].as_f64().unwrap().ln() - f64::from(loss) / 6.0).abs() < 1e-3, "{result}");
    sandbox.fails("perplexity base -f text", 1, "has 20 tokens, but one chunk needs 512");
}

#[test]
#[cfg(unix)]
fn a_note_names_the_ops_that_fall_back() {
    let (sandbox, mut cc) = (sandbox(), Command::new("cc"));
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    cc.args(["-shared", "-fPIC", "-Iinclude", "examples/c-backend/backend.c", "-lm", "-o"]);
    assert!(cc.arg(sandbox.path("example")).status().unwrap().success());
    let notes = |flags: &str| {
        let mut command = sandbox.command(&format!("logits bare --tokens 1,2,3 -o out.npy {flags}"));
        let done = Done::from(command.env("TENSORITE_BACKEND_PATH", sandbox.path("example")).output().unwrap());
        assert_eq!(done.code, 0, "{}", done.stderr);
        done.stderr
    };
    let note = "Some ops run on cpu, because example lacks them: attention, get_rows, rms_norm, rope, set_rows, silu \
                (-v says why).";
    for flags in ["--device example", "--device example,reference --tensor-split 1,0"] {
        let said = notes(flags);
        assert!(said.lines().any(|line| line == note), "{said}");
    }
    let said = notes("--device example -v");
    assert!(said.contains("runs on cpu, not on example: the example has no kernel") && !said.contains(note), "{said}");
    // The example does not say which instructions its steps stand for.
    assert!(notes("--device example --verify").contains("No step differs"));
    assert!(!notes("--device cpu").contains("Some ops"));
}

#[test]
fn logits_takes_what_tokenize_prints() {
    let sandbox = sandbox();
    let (expected, printed) = (sandbox.logits("bare --tokens 104,105"), sandbox.succeeds("tokenize base -p hi").stdout);
    sandbox.write("ids", format!("\u{FEFF}{}", printed.replace(',', ", ").replace('\n', "\r\n")));
    assert_eq!(sandbox.logits(&format!("bare --tokens {printed}")), expected);
    assert_eq!(sandbox.logits("bare -f ids"), expected);
    let piped =
        sandbox.command("logits bare -o piped.npy").stdin(fs::File::open(sandbox.path("ids")).unwrap()).status();
    assert!(piped.unwrap().success() && sandbox.read("piped.npy") == sandbox.read("out.npy"));
    sandbox.fails("logits bare -o out.npy", 1, "standard input: there are no token ids");
}

#[test]
fn perplexity_against_another_model_gives_the_divergence_from_that() {
    let (sandbox, mut metadata) = (sandbox(), base());
    write_gguf(&sandbox.path("other"), &metadata, Weights::Random(3));
    sandbox.write("text", "Rivers run");
    let [own, other] = ["base", "other"].map(|model| {
        let logits = sandbox.logits(&format!("{model} --tokens {START},82,105,118,101,114,115"));
        let softmax =
            |row: &[f32]| Vec::from_iter(row.iter().map(|x| x.exp() / row.iter().map(|x| x.exp()).sum::<f32>()));
        Vec::from_iter(logits.chunks(VOCABULARY).skip(4).flat_map(softmax))
    });
    let expected = other.iter().zip(&own).map(|(p, q)| f64::from(p * (p / q).ln())).sum::<f64>() / 3.0;
    let figures = |models: &str| json(&sandbox.succeeds(&format!("perplexity {models} -f text -c 8 --json")).stdout);
    let (found, same) = (figures("base --against other"), figures("base --against base"));
    assert!((found["kl_divergence"].as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{found} {expected}");
    assert!(found["against_perplexity"] == figures("other")["perplexity"] && found["same_top"].as_f64() < Some(1.0));
    assert!(same["kl_divergence"] == 0.0 && same["same_top"] == 1.0, "{same}");
    assert!(figures("base --against base --cache-type q4_0")["kl_divergence"].as_f64() > Some(0.0));

    let tokens = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["<s>", "<a>", "<b>"].map(String::from));
    metadata.insert("tokenizer.ggml.tokens", Vec::from_iter(tokens));
    metadata.insert("tokenizer.ggml.token_type", [&[6i32; 256][..], &[3, 1, 1]].concat());
    write_gguf(&sandbox.path("other"), &metadata, Weights::Random(3));
    sandbox.fails("perplexity base --against other -f text -c 8", 1, "--against: 2 of its tokens");
}

#[test]
fn an_importance_matrix_is_made_from_a_text_or_from_chats() {
    let sandbox = sandbox();
    write_gguf(&sandbox.path("chat"), &crate::fixture::chat(), Weights::Random(2));
    sandbox.write("text", "Rivers run to the sea.");
    sandbox
        .write("chats", r#"{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}"#);
    let chunks = |flags: &str| {
        sandbox.succeeds(&format!("imatrix chat -o matrix -c 8 {flags}"));
        json(&sandbox.succeeds("inspect matrix --json").stdout)["metadata"]["imatrix.chunk_count"].take()
    };
    assert_eq!(["-f chats", "-f chats --format text", "-f text --chunks 1 --verify"].map(chunks), [2, 13, 1]);
    sandbox.succeeds("convert chat plain --type q4_0");
    sandbox.succeeds("convert chat weighted --type q4_0 --imatrix matrix");
    assert_ne!(sandbox.logits("plain --tokens 1,2"), sandbox.logits("weighted --tokens 1,2"));
    sandbox.fails("imatrix chat -f text -c 8 -o base", 2, "is a model");
    sandbox.fails("imatrix chat -f text -c 8 -o matrix --cache-type q8_0", 2, "no cache");
    sandbox.fails("imatrix base -f chats -c 8 -o matrix", 1, "--format text");
}
