//! Files that are not good plug-ins, and good ones in odd places.

use crate::{EXAMPLE, compile, load};
use std::os::unix::fs::symlink;
use std::{fs, path::Path};
use tensorite_base::Backend;

#[track_caller]
fn assert_refused(path: &Path, reason: &str) {
    let given = load(path).unwrap_err().to_string();
    assert!(given.contains(reason), "{given:?} lacks {reason:?}");
    assert!(!given.contains(path.to_str().unwrap()), "{given:?} repeats the path");
}

#[test]
fn what_is_no_library_is_called_what_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.so");
    assert_refused(&path, "No such file");
    assert_refused(folder.path(), "it is a folder");
    assert_refused("/dev/null".as_ref(), "it is not a regular file");
    symlink("gone.so", &path).unwrap();
    assert_refused(&path, "it is a dangling link to gone.so");
    for (bytes, reason) in [("", "the file is empty"), ("INPUT(-lm)", "it is not a library"), ("MZ", "another system")]
    {
        fs::write(&path, bytes).unwrap();
        assert_refused(&path, reason);
    }
}

#[test]
fn a_library_that_is_no_plugin_is_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }";
    assert_refused(&compile(folder.path(), "other.so", source, &[]), "it does not export tensorite_backend_entry");
    assert_refused(&compile(folder.path(), "other.o", source, &["-c", "-w"]), "not a shared library");
}

#[test]
fn a_library_is_refused_wherever_it_is_cut() {
    let folder = tempfile::tempdir().unwrap();
    let path = compile(folder.path(), "cut.so", EXAMPLE, &[]);
    let file = fs::File::options().write(true).open(&path).unwrap();
    for len in (4..file.metadata().unwrap().len()).rev() {
        file.set_len(len).unwrap();
        assert_refused(&path, "cut short");
    }
}

#[test]
fn a_missing_library_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let driver = compile(folder.path(), "libdriver.so", "int drive(void) { return 0; }", &[]);
    let source = format!("{EXAMPLE}\nint drive(void);\nint use(void) {{ return drive(); }}");
    let path = compile(folder.path(), "needy.so", &source, &["-L", folder.path().to_str().unwrap(), "-ldriver"]);
    fs::remove_file(driver).unwrap();
    let glibc = cfg!(all(target_os = "linux", target_env = "gnu"));
    assert_refused(&path, if glibc { "it needs libdriver.so, which was not found" } else { "libdriver.so" });
}

#[test]
fn a_plugin_loads_through_a_link_from_any_folder() {
    let folder = tempfile::tempdir().unwrap();
    let (odd, link) = (folder.path().join("модули и 空格"), folder.path().join("link"));
    fs::create_dir(&odd).unwrap();
    symlink(compile(&odd, "no extension", EXAMPLE, &[]), &link).unwrap();
    assert_eq!(load(&link).unwrap().name(), "example");
}

#[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
mod elf {
    use super::*;
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    #[test]
    fn a_name_need_not_be_utf8_and_is_never_searched_for() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(OsStr::from_bytes(b"caf\xe9.so"));
        fs::rename(compile(folder.path(), "a.so", EXAMPLE, &[]), &path).unwrap();
        assert_eq!(load(&path).unwrap().name(), "example");
        assert_refused("libm.so.6".as_ref(), "No such file");
    }

    #[test]
    fn a_missing_symbol_fails_the_load_and_not_a_later_call() {
        let folder = tempfile::tempdir().unwrap();
        let source =
            format!("{EXAMPLE}\nint from_a_later_driver(void);\nint use(void) {{ return from_a_later_driver(); }}");
        assert_refused(&compile(folder.path(), "a.so", &source, &[]), "from_a_later_driver");
    }

    #[test]
    fn headers_are_held_against_the_file_and_the_machine() {
        const MACHINE: usize = 18;
        const SECTION_TABLE: std::ops::Range<usize> = 40..48;
        const SECTION_COUNTS: std::ops::Range<usize> = 60..64;
        let folder = tempfile::tempdir().unwrap();
        let whole = fs::read(compile(folder.path(), "a.so", EXAMPLE, &[])).unwrap();
        let write =
            |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).map(|()| folder.path().join(name));

        let mut foreign = whole.clone();
        foreign[MACHINE] = 22;
        assert_refused(&write("foreign.so", &foreign).unwrap(), "it is built for s390x, and this process is");

        // A download that reserved the file's size, and stopped.
        let mut padded = whole.clone();
        padded[whole.len() / 2..].fill(0);
        assert!(load(&write("padded.so", &padded).unwrap()).is_err());

        // With no section table at its end, only the segments show that a file is cut.
        let mut stripped = whole;
        stripped[SECTION_TABLE].fill(0);
        stripped[SECTION_COUNTS].fill(0);
        assert_refused(&write("cut.so", &stripped[..5000]).unwrap(), "it has 5000 bytes, and its headers claim");
        assert_eq!(load(&write("stripped.so", &stripped).unwrap()).unwrap().name(), "example");
    }
}
