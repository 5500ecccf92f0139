//! Real libraries: the C example, variations of it, and a back end in Rust.

#![cfg(unix)]

mod c;
mod files;
mod rust;

use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};
use tensorite_base::{Device, Result};
use tensorite_conformance::{Options, Outcome};
use tensorite_plugin::Plugin;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const EXAMPLE: &str = include_str!("../../../../examples/c-backend/backend.c");

fn load(path: &Path) -> Result<Plugin> {
    // SAFETY: every whole plug-in in these tests is our own.
    unsafe { Plugin::load(path) }
}

/// Compiles C into the library `name` in `folder`.
fn compile(folder: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let (file, library) = (folder.join(format!("{name}.c")), folder.join(name));
    fs::write(&file, source).unwrap();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC", "-I"]);
    let output = cc.arg(format!("{ROOT}/include")).arg(file).args(flags).arg("-lm").arg("-o").arg(&library).output();
    let output = output.expect("these tests need a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    library
}

/// Runs the quick suite, requires that no case fails, and gives the ops of those that passed and the others' reasons.
fn conform(device: &dyn Device) -> (Vec<&'static str>, Vec<String>) {
    let mut options = Options::default();
    options.quick = true;
    let (mut passed, mut declined) = (Vec::new(), Vec::new());
    let summary = tensorite_conformance::run(device, &options, |case| match &case.outcome {
        Outcome::Passed => passed.push(case.op),
        Outcome::Unsupported(reason) => declined.push(reason.clone()),
        outcome => panic!("{}: {outcome:?}", case.name),
    });
    assert_eq!(summary.unwrap().failed, 0);
    (passed, declined)
}
