//! The commands that run models, driven as a user drives them.

mod chat;
mod debug;
mod embed;
mod finetune;
mod fixture;
mod hub;
mod measure;
mod outputs;
mod run;
mod spellings;
mod stored;
mod terminal;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::PathBuf,
    process::{Command, Output},
};
use tempfile::TempDir;

/// A working folder, with its own cache and no way to the real hub.
struct Sandbox {
    folder: TempDir,
    /// Variables that differ from the usual ones. An empty one counts as not set.
    variables: BTreeMap<&'static str, OsString>,
}

struct Done {
    code: i32,
    stdout: String,
    stderr: String,
}

impl From<Output> for Done {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).expect("the output is UTF-8");
        Self {
            code: output.status.code().expect("no signal"),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Sandbox {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), variables: BTreeMap::new() }
    }

    fn set(&mut self, variable: &'static str, value: impl Into<OsString>) {
        self.variables.insert(variable, value.into());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// The program with the words of `line` as its arguments.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorite"));
        command.args(line.split(' ')).current_dir(self.folder.path()).env_remove("TENSORITE_LOG");
        command.env("TENSORITE_CACHE", self.path("cache")).env("NO_PROXY", "*");
        for (name, _) in std::env::vars_os() {
            if ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", "offline:").env("HF_HOME", self.path("huggingface")).envs(&self.variables);
        command
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> Done {
        let done = Done::from(self.command(line).output().unwrap());
        assert_eq!(done.code, 0, "{line}: {}", done.stderr);
        done
    }

    #[track_caller]
    fn fails(&self, line: &str, code: i32, cause: &str) {
        let Done { code: found, stdout, stderr } = self.command(line).output().unwrap().into();
        assert!(found == code && stdout.is_empty(), "{line}: exit {found}: {stdout}{stderr}");
        assert!(stderr.contains(cause) && stderr.matches("error:").count() == 1, "{line}: {stderr}");
    }

    /// The values of `tensorite logits ARGUMENTS`.
    #[track_caller]
    fn logits(&self, arguments: &str) -> Vec<f32> {
        self.succeeds(&format!("logits {arguments} -o out.npy"));
        self.values()
    }

    /// The values in `out.npy`.
    fn values(&self) -> Vec<f32> {
        self.read("out.npy")[128..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}

fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap()
}
