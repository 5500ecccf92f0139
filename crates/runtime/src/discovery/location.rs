//! Where this code is installed.

use std::{env, path::PathBuf};

/// The folders of the real library that holds this code, if it is in one, and of the real program.
pub(super) fn homes() -> Vec<PathBuf> {
    // A relative path would depend on the current folder, which may have changed since the file was opened.
    let files = [this_file(), env::current_exe().ok()].into_iter().flatten().filter(|file| file.is_absolute());
    let mut homes: Vec<_> = files.filter_map(|file| Some(super::real(&file).parent()?.to_owned())).collect();
    homes.dedup();
    homes
}

/// `dladdr` would repeat the name that the file was opened by, which is often relative. The kernel knows the real one.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn this_file() -> Option<PathBuf> {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    let address = (this_file as *const ()).addr();
    // Each line is `START-END permissions offset device inode   PATH`.
    std::fs::read("/proc/self/maps").ok()?.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = OsStr::from_bytes(fields.nth(4)?.trim_ascii_start());
        range.contains(&address).then(|| path.into())
    })
}

#[cfg(any(target_os = "macos", target_os = "freebsd", windows))]
fn this_file() -> Option<PathBuf> {
    process_path::get_dylib_path()
}

#[cfg(not(any(target_os = "linux", target_os = "android", target_os = "macos", target_os = "freebsd", windows)))]
fn this_file() -> Option<PathBuf> {
    None
}
