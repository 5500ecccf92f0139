//! Where the command finds plug-ins, and which it chooses. These hold with and without the feature `cpu`.

#![cfg(unix)]

use serde_json::Value;
use std::env::consts::DLL_SUFFIX;
use std::path::{Path, PathBuf};
use std::{fs, os::unix::fs::symlink, process::Command};
use tempfile::TempDir;

/// A folder with the program in `bin`, far from what else cargo has built.
struct Prefix(TempDir);

/// What `devices --json` said, with paths relative to the prefix and without the libraries' suffix.
#[derive(Debug)]
struct Listing {
    /// The names and origins of the devices of plug-ins.
    devices: Vec<[String; 2]>,
    /// Paths and reasons.
    skipped: Vec<[String; 2]>,
    /// What the plug-ins said.
    calls: Vec<String>,
}

impl Prefix {
    fn new() -> Self {
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap();
        let prefix = Self(TempDir::with_prefix_in("папка с пробелом", scratch).unwrap());
        fs::hard_link(env!("CARGO_BIN_EXE_tensorite"), prefix.file("bin/tensorite")).unwrap();
        prefix
    }

    /// A path whose folder exists.
    fn file(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn library(&self, stem: &str) -> PathBuf {
        self.file(&format!("{stem}{DLL_SUFFIX}"))
    }

    /// Compiles `toy.c` with these macros.
    fn toy(&self, stem: &str, macros: &str) -> PathBuf {
        let (root, library) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), self.library(stem));
        let mut cc = Command::new("cc");
        cc.current_dir(root).args(["-shared", "-fPIC", "-Iinclude", "tests/package/toy.c", "-o"]).arg(&library);
        assert!(cc.args(macros.split(' ').map(|it| format!("-D{it}"))).status().unwrap().success());
        library
    }

    /// The program, started in the prefix with this `TENSORITE_BACKEND_PATH`.
    fn command(&self, search: &str) -> Command {
        let mut command = Command::new(self.file("bin/tensorite"));
        command.current_dir(self.0.path()).env_remove("TENSORITE_LOG").env("TENSORITE_BACKEND_PATH", search);
        command
    }

    fn list(&self, command: &mut Command) -> Listing {
        let output = command.args(["devices", "--json"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8(output.stdout).unwrap().replace(&format!("{}/", self.0.path().display()), "");
        let listing: Value = serde_json::from_str(&text.replace(DLL_SUFFIX, "")).unwrap();
        let pairs = |list: &str, keys: [&str; 2]| {
            let items = listing[list].as_array().unwrap().iter().filter(|item| item["origin"] != "built in");
            items.map(|item| keys.map(|key| item[key].as_str().unwrap().to_owned())).collect()
        };
        Listing {
            devices: pairs("devices", ["name", "origin"]),
            skipped: pairs("skipped", ["path", "reason"]),
            calls: String::from_utf8(output.stderr).unwrap().lines().map(String::from).collect(),
        }
    }
}

#[test]
fn plugins_are_found_around_the_real_program_and_strangers_are_not_opened() {
    let prefix = Prefix::new();
    prefix.toy("bin/libtensorite_a", "NAME=a GUID=1");
    prefix.toy("lib/tensorite/any name", "NAME=b GUID=2");
    let stranger = prefix.toy("bin/libstranger", "NAME=stranger GUID=3");
    for stem in ["libtensorite_here", "lib/libtensorite_c", "far/bin/libtensorite_d", "far/lib/tensorite/e"] {
        fs::copy(&stranger, prefix.library(stem)).unwrap();
    }
    fs::copy(&stranger, prefix.file("lib/tensorite/libdependency.so.1")).unwrap();
    symlink("../../bin/tensorite", prefix.file("far/bin/link")).unwrap();

    let mut through_link = Command::new(prefix.file("far/bin/link"));
    let listing = prefix.list(through_link.current_dir(prefix.0.path()).env("TENSORITE_BACKEND_PATH", "::"));
    assert_eq!(listing.devices, [["a", "bin/libtensorite_a"], ["b", "lib/tensorite/any name"]]);
    assert_eq!(listing.calls, ["opened a", "opened b", "started a", "started b"]);
    assert!(listing.skipped.is_empty(), "{listing:?}");
}

#[test]
fn bad_files_are_reported_and_the_good_one_loads_with_the_current_folder_deleted() {
    let prefix = Prefix::new();
    let good = fs::read(prefix.toy("lib/tensorite/good", "NAME=good")).unwrap();
    fs::write(prefix.library("lib/tensorite/cut"), &good[..good.len() / 3]).unwrap();
    symlink("nowhere", prefix.library("lib/tensorite/dangling")).unwrap();
    fs::create_dir(prefix.library("lib/tensorite/folder")).unwrap();
    fs::write(prefix.library("lib/tensorite/text"), "This is no library.\n".repeat(9)).unwrap();

    let mut shell = Command::new("sh");
    shell.args(["-c", r#"mkdir gone && cd gone && rmdir ../gone && exec "$0" "$@""#]).arg(prefix.file("bin/tensorite"));
    let listing = prefix.list(shell.current_dir(prefix.0.path()).env_remove("TENSORITE_BACKEND_PATH"));
    assert_eq!(listing.devices, [["good", "lib/tensorite/good"]]);
    let paths = Vec::from_iter(listing.skipped.iter().map(|[path, _]| path.trim_start_matches("lib/tensorite/")));
    assert_eq!(paths, ["cut", "dangling", "folder", "text"]);
    let reasons = std::collections::HashSet::<_>::from_iter(listing.skipped.iter().map(|[_, reason]| reason));
    assert_eq!(reasons.len(), 4, "each has a reason of its own: {listing:?}");

    let text = String::from_utf8(prefix.command("").arg("devices").output().unwrap().stdout).unwrap();
    assert_eq!(text.lines().filter(|line| line.starts_with("passed over (/")).count(), 4, "{text}");
}

#[test]
fn the_best_build_that_starts_wins_and_worse_ones_never_start() {
    let prefix = Prefix::new();
    prefix.toy("builds/1", "NAME=low SCORE=2");
    prefix.toy("builds/2", "NAME=high SCORE=5");
    prefix.toy("builds/3", "NAME=zero SCORE=0 FAULT=too_old");
    prefix.toy("builds/4", "NAME=top SCORE=9 FAULT=no_driver");
    let listing = prefix.list(&mut prefix.command("builds"));
    assert_eq!(listing.devices, [["high", "builds/2"]]);
    assert_eq!(listing.calls[4..], ["started top", "started high", "started zero"]);
    let outdone = "not needed: the toy back end in builds/2 suits this machine better, with a score of 5 to 2";
    assert_eq!(listing.skipped, [["builds/4", "toy: no_driver"], ["builds/1", outdone], ["builds/3", "toy: too_old"]]);

    let output = prefix.command("builds").args(["check", "--device", "top"]).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && message.contains("no_driver") && !message.contains("not needed"));
}

#[test]
fn the_variable_names_files_and_folders_and_each_is_opened_once() {
    let prefix = Prefix::new();
    let installed = prefix.toy("lib/tensorite/installed", "NAME=installed GUID=1");
    fs::rename(prefix.toy("plain", "NAME=plain GUID=2"), prefix.file("plain")).unwrap();
    symlink(installed, prefix.library("links/again")).unwrap();
    let listing = prefix.list(&mut prefix.command("plain:missing::links:./plain:lib/tensorite:missing"));
    assert_eq!(listing.devices, [["plain", "plain"], ["installed", "lib/tensorite/installed"]]);
    assert_eq!(listing.calls, ["opened plain", "opened installed", "started plain", "started installed"]);
    let [[path, reason]] = &listing.skipped[..] else { panic!("{listing:?}") };
    assert!(path == "missing" && reason.starts_with("named in TENSORITE_BACKEND_PATH: No such file"), "{reason}");
}

#[test]
fn a_tie_goes_to_what_is_named_and_then_to_what_is_built_in() {
    let prefix = Prefix::new();
    let guid = tensorite::guids::REFERENCE.to_bytes().map(|byte| byte.to_string()).join(",");
    prefix.toy("lib/tensorite/twin", &format!("NAME=reference GUID={guid}"));
    let found = prefix.list(&mut prefix.command(""));
    assert!(found.devices.is_empty() && found.calls == ["opened reference"], "{found:?}");
    assert_eq!(found.skipped, [["lib/tensorite/twin", "not needed: the built-in toy back end is as good"]]);
    let named = prefix.list(&mut prefix.command("lib/tensorite"));
    assert_eq!(named.devices, [["reference", "lib/tensorite/twin"]]);
    assert_eq!(named.skipped, [["built in", "not needed: the toy back end in lib/tensorite/twin is as good"]]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_path_need_not_be_unicode() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    let prefix = Prefix::new();
    prefix.toy("old/a", "NAME=a");
    let folder = prefix.0.path().join(OsStr::from_bytes(b"caf\xe9"));
    fs::rename(prefix.file("old"), &folder).unwrap();
    let listing = prefix.list(prefix.command("").env("TENSORITE_BACKEND_PATH", folder));
    assert_eq!(listing.devices, [["a", "caf\u{fffd}/a"]]);
}

#[test]
fn the_cpu_is_built_in_only_with_its_feature() {
    let output = Prefix::new().command("").args(["check", "--op", "abs", "--quick"]).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.success(), cfg!(feature = "cpu"), "{message}");
    assert_eq!(message.contains("no hardware device; the devices are reference"), !cfg!(feature = "cpu"));
}
