//! The C API as an archive to link into a program, and the system's libraries that it needs.

use crate::output_of;
use anyhow::Result;
use std::{fs, path::Path, process::Command};

/// MSVC's import library is `tensorite.lib` already.
pub(super) const NAME: &str = if cfg!(target_env = "msvc") { "tensorite-static.lib" } else { "libtensorite.a" };

/// What `rustc --print native-static-libs` names, less what a C compiler links by itself.
pub(super) const SYSTEM_LIBRARIES: &str = if cfg!(windows) {
    "-lkernel32 -lntdll -luserenv -lws2_32 -ldbghelp -ladvapi32 -lbcrypt"
} else if cfg!(target_vendor = "apple") {
    "-liconv -framework CoreFoundation"
} else {
    "-lutil -lrt -lpthread -lm -ldl"
};

/// Cargo's archive has every dependency whole, with Rust's own symbols, which clash with those of another Rust library
/// in the same program. On Linux it becomes one object of what the header's functions reach, and only those are global.
pub(super) fn install(archive: &Path, header: &str, to: &Path) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Ok(fs::copy(archive, to).map(drop)?);
    }
    let folder = tempfile::tempdir()?;
    let object = folder.path().join("tensorite.o");
    let mut link = Command::new("ld");
    link.args(["--relocatable", "--gc-sections", "--force-group-allocation", "--strip-debug"]);
    link.args(functions(header).map(|name| format!("--require-defined={name}")));
    output_of(link.arg(archive).arg("-o").arg(&object))?;
    let hide = ["--wildcard", "--keep-global-symbol=tensorite_*", "--remove-section=.llvm*"];
    output_of(Command::new("objcopy").args(hide).arg(&object))?;
    output_of(Command::new("strip").arg("--strip-unneeded").arg(&object))?;
    output_of(Command::new("ar").arg("crsD").arg(to).arg(&object)).map(drop)
}

/// Our names that come before a parenthesis.
fn functions(header: &str) -> impl Iterator<Item = &str> {
    let pieces = header.split_inclusive('(').filter_map(|piece| piece.strip_suffix('('));
    let names = pieces.filter_map(|piece| piece.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next());
    names.filter(|name| name.starts_with("tensorite_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_told_from_types_and_comments() {
        let header =
            "/* See tensorite_b (below). */ char *tensorite_a(void (**f)(void));\ntensorite_t tensorite_b(int);";
        assert_eq!(Vec::from_iter(functions(header)), ["tensorite_a", "tensorite_b"]);
    }
}
