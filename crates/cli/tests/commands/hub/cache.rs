//! The caches: other clients' files, the first release's, damage, `list` and `remove`.

use super::*;

/// The rows of `list --json`, as name, kind and type.
fn listed(sandbox: &Sandbox) -> Vec<String> {
    let row = |entry: &serde_json::Value| ["name", "kind", "type"].map(|key| entry[key].as_str().unwrap()).join(" ");
    json(&sandbox.succeeds("list --json").stdout).as_array().unwrap().iter().map(row).collect()
}

fn pull(sandbox: &Sandbox, model: &str) -> String {
    sandbox.succeeds(&format!("pull {model}")).stdout.trim_end().into()
}

/// Zeroes some weights, and keeps the file's size.
fn damage(sandbox: &Sandbox, path: &str) {
    let mut bytes = sandbox.read(path);
    let half = bytes.len() / 2;
    bytes[half..].fill(0);
    sandbox.write(path, bytes);
}

#[cfg(unix)]
#[test]
fn the_standard_cache_is_shared_with_the_hubs_client() {
    let files = safetensors(Weights::Random(1));
    let (mut sandbox, mock) = serve(Vec::new());
    let (commit, repository) = (mock.publish("main", files.clone()), "huggingface/hub/models--o--r");
    sandbox.set("TENSORITE_CACHE", "");
    // Tensorite's own cache, on Linux and on macOS.
    sandbox.set("XDG_CACHE_HOME", sandbox.path("own"));
    sandbox.set("HOME", sandbox.path("own"));
    let snapshot = sandbox.path(repository).join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    sandbox.write_all(repository, &[("refs/main".into(), commit.into())]);
    let links = files.iter().map(|(name, bytes)| (snapshot.join(name), format!("blobs/{}", mock::tag(name, bytes))));
    let links: Vec<_> = links.collect();
    for ((link, blob), (_, bytes)) in links.iter().zip(&files) {
        sandbox.write_all(repository, &[(blob.clone(), bytes.clone())]);
        std::os::unix::fs::symlink(format!("../../{blob}"), link).unwrap();
    }

    for offline in ["1", "0"] {
        sandbox.set("HF_HUB_OFFLINE", offline);
        assert_eq!(sandbox.logits_of("hf:o/r"), expected(&files));
    }
    assert!(mock.sent().is_empty());

    // What we download lies just as that client would have left it.
    fs::remove_dir_all(sandbox.path(repository)).unwrap();
    pull(&sandbox, "hf:o/r");
    for (link, blob) in &links {
        assert_eq!(fs::read_link(link).unwrap(), PathBuf::from(format!("../../{blob}")));
    }
    assert!(snapshot.ends_with(String::from_utf8(sandbox.read(&format!("{repository}/refs/main"))).unwrap()));
}

#[test]
fn an_encoder_that_may_lack_its_pooling_is_not_guessed_at() {
    let (mut sandbox, repository, commit) = (embed::sandbox(), "cache/hub/models--o--r", "a".repeat(40));
    sandbox.set("HF_HUB_OFFLINE", "1");
    sandbox.write_all(repository, &[("refs/main".into(), commit.clone().into())]);
    let snapshot = sandbox.path(repository).join("snapshots").join(commit);
    fs::create_dir(snapshot.parent().unwrap()).unwrap();
    fs::rename(sandbox.path("bert"), &snapshot).unwrap();
    sandbox.succeeds("inspect hf:o/r");
    fs::remove_file(snapshot.join("modules.json")).unwrap();
    sandbox.fails("inspect hf:o/r", 1, "modules.json has not been downloaded");
}

#[test]
fn a_named_cache_keeps_everything() {
    let (sandbox, _mock) = serve(safetensors(Weights::Random(1)));
    assert!(PathBuf::from(pull(&sandbox, "hf:o/r")).starts_with(sandbox.path("cache")));
    assert!(sandbox.path("cache/hub/models--o--r/refs/main").is_file() && !sandbox.path("huggingface").exists());
}

#[test]
fn what_the_first_release_downloaded_opens_and_is_not_fetched_again() {
    for files in [vec![gguf("m-Q8_0.gguf", &bare(), 1)], sharded_safetensors(Weights::Random(1))] {
        let (mut sandbox, mock) = serve(files.clone());
        let (right, endpoint) = (expected(&files), sandbox.variables["HF_ENDPOINT"].clone());
        let names: Vec<_> = files.iter().map(|(name, _)| name.as_str()).chain(["README.md"]).collect();
        sandbox.write_all("cache/hub/o/r", &files);
        sandbox.write("cache/hub/o/r/.listing", json!(names).to_string());
        assert!(listed(&sandbox)[0].starts_with("hf:o/r"));

        for (endpoint, offline) in [("offline:".into(), "0"), (endpoint.clone(), "1"), (endpoint, "0")] {
            sandbox.set("HF_ENDPOINT", endpoint);
            sandbox.set("HF_HUB_OFFLINE", offline);
            assert_eq!(sandbox.logits_of("hf:o/r"), right);
        }
        assert!(mock.sent().is_empty());
        assert!(files.iter().all(|(name, bytes)| sandbox.read(&format!("cache/hub/o/r/{name}")) == *bytes));
        sandbox.succeeds("remove hf:o/r");
        assert!(listed(&sandbox).is_empty());
    }
}

#[test]
fn what_the_first_release_kept_damaged_is_fetched_again() {
    let files = vec![gguf("m.gguf", &bare(), 1)];
    let (sandbox, _mock) = serve(files.clone());
    sandbox.write_all("cache/hub/o/r", &files);
    sandbox.write("cache/hub/o/r/.listing", r#"["m.gguf"]"#);
    damage(&sandbox, "cache/hub/o/r/m.gguf");
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&files));
}

#[test]
fn a_damaged_download_is_fetched_again_and_no_older_one_stands_in() {
    let [old, new] = [1, 2].map(|seed| vec![gguf("m.gguf", &base(), seed)]);
    let (mut sandbox, mock) = serve(old);
    pull(&sandbox, "hf:o/r");
    mock.publish("main", new.clone());
    let path = pull(&sandbox, "hf:o/r");
    damage(&sandbox, &path);
    sandbox.set("HF_HUB_OFFLINE", "1");
    sandbox.fails(LOGITS, 1, "m.gguf is damaged");
    sandbox.set("HF_HUB_OFFLINE", "");
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&new));
    fs::remove_file(fs::canonicalize(path).unwrap()).unwrap();
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&new));
}

#[test]
fn a_damaged_conversion_is_made_again() {
    let files = safetensors(Weights::Random(1));
    let (right, (sandbox, _mock)) = (expected(&files), serve(files.clone()));
    sandbox.write_all("m", &files);
    for model in ["m", "hf:o/r"] {
        let path = pull(&sandbox, model);
        damage(&sandbox, &path);
        assert_eq!(sandbox.logits_of(model), right);
        sandbox.write(&path, "");
        assert_eq!(sandbox.logits_of(model), right);
        sandbox.write(&path.replace(".gguf", ".stamp"), "{");
        assert_eq!(sandbox.logits_of(model), right);
    }
}

#[test]
fn another_converters_file_is_replaced() {
    let sandbox = Sandbox::new();
    sandbox.write_all("m", &safetensors(Weights::Random(1)));
    let path = PathBuf::from(pull(&sandbox, "m"));
    // The name holds a digest of the source and of the converter.
    let outdated = path.with_file_name("0123456789abcdef-q8_0.gguf");
    for extension in ["gguf", "stamp"] {
        fs::rename(path.with_extension(extension), outdated.with_extension(extension)).unwrap();
    }
    sandbox.logits_of("m");
    assert!(path.exists() && !outdated.exists());
}

#[test]
fn a_changed_folder_is_converted_again() {
    let sandbox = Sandbox::new();
    for seed in [4, 5] {
        let files = safetensors(Weights::Random(seed));
        sandbox.write_all("m", &files);
        // As after `cp -p` or `tar`, neither the size nor the date shows the change.
        #[cfg(unix)]
        for (name, _) in &files {
            fs::File::open(sandbox.path("m").join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        assert_eq!(sandbox.logits_of("m"), expected(&files));
    }
    assert_eq!(listed(&sandbox).len(), 1);
}

#[test]
fn remove_takes_the_names_that_list_gives() {
    let same = gguf("m-Q8_0.gguf", &base(), 1);
    let (sandbox, mock) = serve(vec![same.clone(), gguf("m-F16.gguf", &base(), 2)]);
    mock.publish("v2", vec![same]);
    mock.publish("raw", safetensors(Weights::Random(3)));
    assert_eq!(sandbox.succeeds("list").stdout, "");
    for model in ["hf:o/r", "hf:o/r:f16", "hf:o/r@v2", "hf:o/r@raw:q4_0"] {
        pull(&sandbox, model);
    }
    let mut left = vec![
        "hf:o/r:f16 download f16",
        "hf:o/r:q8_0 download q8_0",
        "hf:o/r@raw download safetensors",
        "hf:o/r@raw:q4_0 conversion q4_0",
        "hf:o/r@v2:q8_0 download q8_0",
    ];
    assert_eq!(listed(&sandbox), left);
    assert_eq!(sandbox.succeeds("list").stdout.lines().count(), 1 + left.len());

    mock.sent();
    for name in ["hf:o/r@v2:q8_0", "hf:o/r@raw:q4_0", "hf:o/r:f16", "hf:o/r@raw"] {
        sandbox.succeeds(&format!("remove {name}"));
        left.retain(|row| !row.starts_with(&format!("{name} ")));
        assert_eq!(listed(&sandbox), left);
        sandbox.fails(&format!("remove {name}"), 1, "is not in the cache");
    }
    // The file that two revisions shared is still there.
    sandbox.succeeds(LOGITS);
    assert!(mock.sent().is_empty());
    sandbox.succeeds("remove hf:o/r");
    assert!(listed(&sandbox).is_empty() && !sandbox.path("cache/hub/models--o--r").exists());
}

#[test]
fn remove_never_deletes_a_users_own_files() {
    let (sandbox, files) = (Sandbox::new(), safetensors(Weights::Random(1)));
    sandbox.write_all("m", &files);
    let conversion = pull(&sandbox, "m");
    sandbox.fails("remove m/model.safetensors", 1, "never your own files");
    sandbox.succeeds("remove m");
    sandbox.fails("remove m", 1, "never your own files");
    assert!(!sandbox.path(&conversion).exists());
    assert!(files.iter().all(|(name, bytes)| sandbox.read(&format!("m/{name}")) == *bytes));
}
