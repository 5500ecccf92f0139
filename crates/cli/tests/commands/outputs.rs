//! Where results may be written, and where not.

#![cfg(unix)]

use crate::{
    fixture::{Weights, chat, safetensors, write_gguf, write_split_gguf},
    *,
};
use std::{io::Write, os::unix::fs::symlink, path::Path};

const PARTS: [&str; 2] = ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"];

fn sandbox() -> Sandbox {
    let (sandbox, weights) = (Sandbox::new(), Weights::Random(1));
    write_gguf(&sandbox.path("model"), &chat(), weights);
    write_split_gguf([&sandbox.path(PARTS[0]), &sandbox.path(PARTS[1])], &chat(), weights);
    fs::create_dir(sandbox.path("folder")).unwrap();
    safetensors(weights).iter().for_each(|(name, bytes)| sandbox.write(&format!("folder/{name}"), bytes));
    sandbox.write("text", "some words ".repeat(20));
    sandbox
}

/// Every file below a folder, with its bytes.
fn contents(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let each =
        |path: PathBuf| if path.is_dir() { contents(&path) } else { vec![(path.clone(), fs::read(path).unwrap())] };
    let mut all = Vec::from_iter(paths.flat_map(each));
    all.sort();
    all
}

#[test]
fn no_part_of_an_input_is_written_over() {
    let sandbox = sandbox();
    fs::hard_link(sandbox.path("folder/model.safetensors"), sandbox.path("hard")).unwrap();
    symlink(PARTS[1], sandbox.path("soft")).unwrap();
    sandbox.write("a.checkpoint", sandbox.read("text"));
    let before = contents(sandbox.folder.path());
    for (line, cause) in [
        ("convert folder folder/model.safetensors --type f16", "part of the model"),
        ("convert folder folder/../folder/config.json --type f16", "part of the model"),
        ("convert folder folder/tokenizer.json --type f16", "part of the model"),
        ("convert folder hard --type f16", "part of the model"),
        ("convert split-00001-of-00002.gguf split-00002-of-00002.gguf --type f16", "part of the model"),
        ("logits split-00001-of-00002.gguf --tokens 1 -o soft", "part of the model"),
        ("logits folder --tokens 1 -o out --profile folder/config.json", "part of the model"),
        ("run model -f text --profile text", "the text itself"),
        ("finetune model -f a.checkpoint -o a --restart", "the text itself"),
        ("finetune model -f text -o b --profile b.checkpoint", "the output itself"),
        ("logits model --tokens 1 -o new/", "names a folder"),
        ("convert model new/ --type f16", "names a folder"),
    ] {
        sandbox.fails(line, 1, cause);
    }
    assert!(contents(sandbox.folder.path()) == before);
    (0..2).for_each(|_| drop(sandbox.succeeds("convert folder folder/model.gguf --type f16")));
}

#[test]
fn a_folder_s_conversion_in_the_cache_is_an_input_too() {
    let sandbox = sandbox();
    sandbox.succeeds("inspect folder");
    let (path, bytes) = contents(&sandbox.path("cache")).into_iter().find(|file| file.1.starts_with(b"GGUF")).unwrap();
    sandbox.fails(&format!("logits folder --tokens 1 -o {}", path.display()), 1, "the model itself");
    assert!(fs::read(path).unwrap() == bytes);
}

#[test]
fn standard_output_gets_the_bytes_wherever_it_was_sent() {
    let sandbox = sandbox();
    for line in ["logits model --tokens 1 -o OUT", "convert model OUT --type f16"] {
        sandbox.succeeds(&line.replace("OUT", "plain"));
        let command = || sandbox.command(&line.replace("OUT", "/dev/stdout"));
        assert!(command().output().unwrap().stdout == sandbox.read("plain"), "{line}");

        let mut file = fs::File::create(sandbox.path("sent")).unwrap();
        file.write_all(b"before").unwrap();
        assert!(command().stdout(file.try_clone().unwrap()).output().unwrap().status.success());
        file.write_all(b"after").unwrap();
        assert!(sandbox.read("sent") == [b"before", &sandbox.read("plain")[..], b"after"].concat(), "{line}");
    }
}

#[test]
fn training_removes_the_draft_of_a_checkpoint_that_a_killed_run_left() {
    let sandbox = sandbox();
    let before = contents(sandbox.folder.path()).len();
    sandbox.write(".adapter.checkpoint.tensorite-draft-0", "GGUF");
    sandbox.succeeds("finetune model -f text -o adapter --steps 2 --checkpoint-every 0");
    assert_eq!(contents(sandbox.folder.path()).len(), before + 1);
}
