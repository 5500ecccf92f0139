//! Where an output's bytes go.

#![cfg(unix)]

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::{fd::AsRawFd, unix::fs::PermissionsExt, unix::fs::symlink};
use std::path::Path;
use tempfile::tempdir;
use tensorite_files::{Output, is_same_file};

fn write(path: impl AsRef<Path>, text: &str) -> io::Result<()> {
    Output::check(path.as_ref())?;
    let mut output = Output::create(path.as_ref())?;
    output.write_all(text.as_bytes())?;
    output.finish()
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn links_are_written_through_and_a_file_has_the_usual_mode_or_keeps_its_own() {
    let folder = tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir(path("below")).unwrap();
    symlink("below/second", path("first")).unwrap();
    symlink("../target", path("below/second")).unwrap();
    fs::write(path("usual"), "").unwrap();

    write(path("first"), "new").unwrap();
    assert_eq!(mode(path("target")), mode(path("usual")));
    fs::set_permissions(path("target"), Permissions::from_mode(0o640)).unwrap();
    write(path("first"), "newer").unwrap();
    assert_eq!((fs::read_to_string(path("target")).unwrap().as_str(), mode(path("target"))), ("newer", 0o640));
    assert!(path("first").is_symlink() && path("below/second").is_symlink());
}

#[test]
fn what_cannot_be_a_file_is_refused_and_nothing_is_made() {
    let folder = tempdir().unwrap();
    symlink("loop", folder.path().join("loop")).unwrap();
    symlink("new/", folder.path().join("to-folder")).unwrap();
    for (name, cause) in [
        ("new/", "names a folder"),
        ("new/.", "folder"),
        ("to-folder", "names a folder"),
        (".", "names a folder"),
        ("new/file", "its folder does not exist"),
        ("loop", "loop"),
    ] {
        let message = write(folder.path().join(name), "").unwrap_err().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_descriptor_s_file_is_added_to_and_not_replaced() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("log");
    fs::write(&path, "old, ").unwrap();
    let (mut reader, writer) = (File::open(&path).unwrap(), File::options().append(true).open(&path).unwrap());
    write(format!("/dev/fd/{}", writer.as_raw_fd()), "new").unwrap();
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "old, new");
    write("/dev/null", "nothing").unwrap();
}

#[test]
fn writers_at_once_leave_one_whole_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file");
    std::thread::scope(|scope| {
        for letter in ["a", "b", "c", "d"] {
            let path = &path;
            scope.spawn(move || (0..10).for_each(|_| write(path, &letter.repeat(50_000)).unwrap()));
        }
    });
    let bytes = fs::read(&path).unwrap();
    assert!(bytes == [bytes[0]; 50_000] && fs::read_dir(&folder).unwrap().count() == 1);
}

#[test]
fn a_file_is_the_same_under_any_name() {
    let folder = tempdir().unwrap();
    let path = |name| folder.path().join(name);
    ["file", "copy"].into_iter().for_each(|name| fs::write(path(name), "same").unwrap());
    fs::hard_link(path("file"), path("hard")).unwrap();
    symlink("file", path("soft")).unwrap();
    symlink("absent", path("dangling")).unwrap();
    for (a, b, expected) in
        [("file", "hard", true), ("soft", "hard", true), ("dangling", "./absent", true), ("file", "copy", false)]
    {
        assert_eq!(is_same_file(&path(a), &path(b)), expected, "{a}, {b}");
    }
    assert!(!is_same_file("/dev/null".as_ref(), "/dev/null".as_ref()));
}
