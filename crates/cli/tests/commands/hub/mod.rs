//! `hf:` models against a mock hub: which files are fetched, from which commit, and with which login.

mod cache;
mod faults;
mod mock;

use crate::{
    fixture::{Weights, bare, base, safetensors, sharded_safetensors, write_gguf, write_split_gguf},
    *,
};
use mock::{Fault, Files, Mock, TOKEN};
use serde_json::json;
use tensorite::gguf::Metadata;

const LOGITS: &str = "logits hf:o/r --tokens 1,2 -o out.npy";
const ALWAYS: usize = usize::MAX;

impl Sandbox {
    fn logits_of(&self, model: &str) -> Vec<f32> {
        self.logits(&format!("{model} --tokens 1,2"))
    }

    /// Writes files, and the folders that they need.
    fn write_all(&self, folder: &str, files: &[(String, Vec<u8>)]) {
        for (name, bytes) in files {
            let path = self.path(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    /// Makes every request fail at once.
    fn disconnect(&mut self) {
        self.set("HF_ENDPOINT", "offline:");
    }
}

fn gguf(name: &str, metadata: &Metadata, seed: u64) -> (String, Vec<u8>) {
    let sandbox = Sandbox::new();
    write_gguf(&sandbox.path("m"), metadata, Weights::Random(seed));
    (name.into(), sandbox.read("m"))
}

/// The logits of a repository's files, with no hub: those of its first file if that is a GGUF file.
fn expected(files: &[(String, Vec<u8>)]) -> Vec<f32> {
    let sandbox = Sandbox::new();
    sandbox.write_all("m", files);
    sandbox.logits_of(&if files[0].0.ends_with(".gguf") { format!("m/{}", files[0].0) } else { "m".into() })
}

fn serve(files: Files) -> (Sandbox, Mock) {
    let mut sandbox = Sandbox::new();
    let mock = Mock::new(&mut sandbox, files);
    (sandbox, mock)
}

#[test]
fn gguf_files_are_fetched_by_type_and_then_need_no_network() {
    let (local, parts) = (Sandbox::new(), ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]);
    write_split_gguf([&local.path(parts[0]), &local.path(parts[1])], &bare(), Weights::Random(2));
    let mut files = vec![gguf("my m-Q4_K_M.gguf", &bare(), 1), ("../m-F16.gguf".into(), Vec::new())];
    files.extend(parts.map(|part| (format!("big/{part}"), local.read(part))));
    let right = [expected(&[gguf("m.gguf", &bare(), 1)]), local.logits_of(parts[0])];
    let (mut sandbox, mock) = serve(files);

    sandbox.fails("pull hf:o/r:q2_k", 1, "one of: F16, Q4_K_M, Q8_0");
    sandbox.fails("pull hf:o/r:f16", 1, "outside the repository");
    sandbox.fails("pull hf:o/other", 1, "hf:o/other: the hub answered 404");
    assert_eq!(["hf:o/r", "hf:o/r:q8_0"].map(|name| sandbox.logits_of(name)), right);
    assert_eq!(mock.sent().len(), 3);

    let requests = mock.state().requests;
    assert_eq!(["hf:o/r:Q4_K_M", "hf:o/r:q8_0"].map(|name| sandbox.logits_of(name)), right);
    assert_eq!(mock.state().requests, requests);
    sandbox.disconnect();
    sandbox.fails("pull hf:o/other", 1, "cannot reach");
}

#[test]
fn safetensors_need_no_listing_and_convert_starts_from_them() {
    for (hides_listing, files) in [(false, safetensors as fn(_) -> _), (true, safetensors), (true, sharded_safetensors)]
    {
        let (mut sandbox, mock) = serve(files(Weights::Random(3)));
        mock.state().hides_listing = hides_listing;
        assert!(sandbox.succeeds(LOGITS).stderr.contains("Converting r to q8_0"));
        sandbox.disconnect();
        assert_eq!(sandbox.succeeds(LOGITS).stderr, "");
        sandbox.succeeds("convert hf:o/r exact.gguf --type f32");
        assert!(sandbox.succeeds("inspect exact.gguf --json").stdout.contains(r#""general.name":"r""#));
        let exact = sandbox.logits_of("exact.gguf");
        assert_eq!(exact, sandbox.logits_of("hf:o/r:f32"));
        assert_ne!(exact, sandbox.logits_of("hf:o/r"));
        sandbox.fails("inspect hf:o/r:q9", 1, "q9");
    }
}

/// A `config.json` with one more key.
fn configured(key: &str, value: serde_json::Value) -> (String, Vec<u8>) {
    let (name, config) = safetensors(Weights::Scripted).swap_remove(0);
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config[key] = value;
    (name, config.to_string().into())
}

#[test]
fn the_configuration_may_name_other_weights() {
    let (single, shards) = (safetensors(Weights::Random(1)), sharded_safetensors(Weights::Random(1)));
    let (right, decoy) = (expected(&single), safetensors(Weights::Random(2)).split_off(1));
    for (name, mut files) in [("own.safetensors", single), ("own.safetensors.index.json", shards)] {
        files[0] = configured("transformers_weights", json!(name));
        files.last_mut().unwrap().0 = name.into();
        for (hides_listing, others) in [(false, &decoy[..]), (false, &[]), (true, &decoy)] {
            let (mut sandbox, mock) = serve([&files, others].concat());
            mock.state().hides_listing = hides_listing;
            assert_eq!(sandbox.logits_of("hf:o/r"), right);
            assert_eq!(mock.sent().len(), files.len());
            sandbox.disconnect();
            assert_eq!(sandbox.succeeds(LOGITS).stderr, "");
        }
    }
    let (sandbox, mock) = serve(vec![configured("transformers_weights", json!("w.bin")), ("w.bin".into(), vec![0])]);
    sandbox.fails(LOGITS, 1, "transformers_weights");
    assert_eq!(mock.sent(), ["config.json"]);
}

#[test]
fn an_encoder_brings_the_files_that_its_modules_name_and_only_embed_takes_it() {
    let local = embed::sandbox();
    let names = ["config.json", "vocab.txt", "model.safetensors"];
    let mut files = Vec::from(names.map(|name| (name.to_owned(), local.read(&format!("bert/{name}")))));
    files.push(("modules.json".into(), json!([{"type": "Pooling", "path": "pool"}]).to_string().into()));
    files.push(("pool/config.json".into(), json!({"pooling_mode": "cls"}).to_string().into()));
    let (sandbox, mock) = serve(files);
    sandbox.fails("run hf:o/r -p hi", 1, "is an encoder");
    assert!(!mock.sent().contains(&names[2].into()));
    assert!(sandbox.succeeds("inspect hf:o/r --json").stdout.contains(r#""bert.pooling_type":2"#));

    let (sandbox, mock) = serve(safetensors(Weights::Random(1)));
    sandbox.write("lines", "a");
    sandbox.fails("rerank hf:o/r -f lines -p a", 1, "is a decoder");
    sandbox.fails("tokenize hf:o/r -p a", 1, "no vocabulary");
    assert_eq!(mock.sent(), ["config.json"]);
}

#[test]
fn a_revision_is_a_branch_or_a_commit_and_only_pull_updates_it() {
    let [old, new, other] = [1, 2, 3].map(|seed| vec![gguf("m-Q8_0.gguf", &base(), seed)]);
    let (sandbox, mock) = serve(Vec::new());
    let first = mock.publish("main", old.clone());
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&old));
    mock.publish("main", new.clone());
    mock.publish("refs/pr/1", other.clone());
    assert_eq!(sandbox.logits_of("hf:o/r@refs/pr/1:q8_0"), expected(&other));
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&old));

    assert!(sandbox.read(sandbox.succeeds("pull hf:o/r").stdout.trim_end()) == new[0].1);
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&new));
    assert_eq!(sandbox.logits_of(&format!("hf:o/r@{first}")), expected(&old));
    sandbox.succeeds("pull hf:o/r");
    assert_eq!(mock.sent().len(), 3);
    sandbox.fails("pull hf:o/r@nowhere", 1, "hf:o/r@nowhere: the hub answered 404");
}

#[test]
fn the_login_goes_to_the_hub_and_no_further() {
    let (mut sandbox, mock) = serve(vec![gguf("m.gguf", &bare(), 1)]);
    sandbox.set("HF_TOKEN", "");
    sandbox.fails(LOGITS, 1, "hf auth login");
    sandbox.write_all("huggingface", &[("token".into(), format!("{TOKEN}\r\n").into())]);
    sandbox.set("HF_TOKEN", "wrong");
    sandbox.fails(LOGITS, 1, "401");
    sandbox.set("HF_TOKEN", "");
    sandbox.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    sandbox.fails(LOGITS, 1, "401");
    sandbox.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "");
    assert!(!sandbox.succeeds(&format!("{LOGITS} -vv")).stderr.contains(TOKEN));
    assert_eq!(mock.sent(), ["m.gguf"]);
    assert!(!mock.state().store_saw_token);
}

#[test]
fn offline_mode_makes_no_request() {
    let (mut sandbox, mock) = serve(safetensors(Weights::Random(1)));
    sandbox.set("HF_HUB_OFFLINE", "1");
    sandbox.fails(LOGITS, 1, "HF_HUB_OFFLINE is set");
    assert_eq!(mock.state().requests, 0);
    sandbox.set("HF_HUB_OFFLINE", "0");
    let (online, requests) = (sandbox.logits_of("hf:o/r"), mock.state().requests);
    sandbox.set("HF_HUB_OFFLINE", "True");
    sandbox.succeeds("pull hf:o/r:f16");
    assert_eq!(sandbox.logits_of("hf:o/r"), online);
    assert_eq!(mock.state().requests, requests);
}

#[test]
fn safetensors_that_cannot_run_are_refused_before_the_weights() {
    let good = safetensors(Weights::Random(3));
    let with = |key, value| vec![configured(key, value)];
    let tokenizer = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.5}}).to_string();
    for (side_files, cause) in [
        (with("model_type", json!("mamba")), "mamba"),
        (with("architectures", json!(["LlamaForSequenceClassification"])), "architectures"),
        (vec![good[0].clone(), ("tokenizer.json".into(), tokenizer.into())], "dropout"),
        (good[..1].to_vec(), "no vocabulary"),
    ] {
        for hides_listing in [false, true] {
            let (sandbox, mock) = serve([&side_files, &good[1..]].concat());
            mock.state().hides_listing = hides_listing;
            sandbox.fails("run hf:o/r -p hi", 1, cause);
            assert!(mock.sent().iter().all(|name| name.ends_with(".json")), "{cause}");
        }
    }
    let (sandbox, mock) = serve(good);
    sandbox.fails("pull hf:o/r:q9", 1, "q9");
    assert!(mock.sent().is_empty());
}

#[test]
fn a_gguf_file_that_cannot_run_is_refused_at_its_header() {
    let with = |key: &str, value: &str| {
        let mut metadata = base();
        metadata.insert(key, value);
        gguf("m.gguf", &metadata, 1).1
    };
    // A tensor's name is followed by its rank, its two sizes and its type.
    let (mut strange_type, name) = (gguf("m.gguf", &base(), 1).1, b"token_embd.weight");
    let at = strange_type.windows(name.len()).position(|bytes| bytes == name).unwrap() + name.len() + 20;
    strange_type[at] = 200;
    for (mut bytes, cause) in [
        (with("general.architecture", "rwkv6"), "rwkv6"),
        (with("tokenizer.ggml.model", "rwkv"), "rwkv"),
        (strange_type, "token_embd.weight"),
    ] {
        bytes.resize(1 << 20, 0);
        let (sandbox, mock) = serve(vec![("m.gguf".into(), bytes)]);
        // The second half never comes, so only the header can have told.
        mock.state().fault = Some((Fault::CutShort, "m.gguf", 1));
        sandbox.fails("run hf:o/r -p hi", 1, cause);
        assert_eq!(mock.sent(), ["m.gguf"]);
        sandbox.fails("pull hf:o/r", 1, cause);
        assert_eq!(sandbox.succeeds("list --json").stdout, "[]\n");
        sandbox.succeeds("inspect hf:o/r");
    }
}
