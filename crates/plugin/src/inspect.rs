//! Looks at a file before the system's loader does. That loader trusts headers: glibc's dies of `SIGBUS` on a library
//! that is cut short, and calls one for another processor missing. It also runs the code of any library that it opens.

use crate::abi::ENTRY;
use object::{Architecture, NameOrOrdinal, Object, ObjectKind, ObjectSegment, ReadCache, ReadRef};
use std::{env::consts::ARCH, fmt::Display, fs::File, io::Read, path::Path};
use tensorite_base::{Error, Result};

const APPLE: bool = cfg!(target_vendor = "apple");

/// The format that this system loads.
const NATIVE: &str = match (cfg!(windows), APPLE) {
    (true, _) => "PE",
    (_, true) => "Mach-O",
    _ => "ELF",
};

/// How each format's files start.
const MAGICS: [(&[u8], &str); 5] = [
    (b"\x7fELF", "ELF"),
    (b"MZ", "PE"),
    (b"\xcf\xfa\xed\xfe", "Mach-O"),
    (b"\xca\xfe\xba\xbe", "Mach-O"),
    (b"\xca\xfe\xba\xbf", "Mach-O"),
];

/// What a library's headers say.
#[derive(Default)]
pub(crate) struct Names {
    /// Its symbols, as C names them, unless only the loader can find them.
    pub(crate) exports: Option<Vec<String>>,
    /// The libraries that it needs.
    pub(crate) needed: Vec<String>,
}

/// Checks that a regular file is a whole library for this machine.
pub(crate) fn inspect(path: &Path) -> Result<Names> {
    let (file, mut start) = (File::open(path)?, Vec::new());
    (&file).take(4).read_to_end(&mut start)?;
    match MAGICS.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, NATIVE)) => {}
        Some((_, format)) => {
            return Err(Error::unsupported(format!("it is for another system: {format}, and this one loads {NATIVE}")));
        }
        None if start.is_empty() => return Err(Error::malformed("the file is empty")),
        None => return Err(Error::malformed(format!("it is not a library: it has no {NATIVE} header"))),
    }
    let (len, file) = (file.metadata()?.len(), ReadCache::new(file));
    #[cfg(target_vendor = "apple")]
    if let Some((offset, size)) = universal::own_part(&file)? {
        return check(file.range(offset, size), len.saturating_sub(offset).min(size));
    }
    check(&file, len)
}

fn check<'a>(data: impl ReadRef<'a>, len: u64) -> Result<Names> {
    let file = object::File::parse(data).map_err(damaged)?;
    if own_architecture().is_some_and(|own| own != file.architecture()) {
        let built_for = format!("{:?}", file.architecture()).to_lowercase();
        return Err(Error::unsupported(format!("it is built for {built_for}, and this process is {ARCH}")));
    }
    if matches!(file.kind(), ObjectKind::Executable | ObjectKind::Relocatable) {
        return Err(Error::malformed("it is a program or an object file, not a shared library"));
    }
    let ranges = file.segments().map(|segment| segment.file_range()).filter(|&(_, size)| size > 0);
    let end = ranges.map(|(offset, size)| offset.saturating_add(size)).max();
    let end = end.ok_or_else(|| damaged("it has no segments"))?;
    if end > len {
        return Err(damaged(format!("it has {len} bytes, and its headers claim {end}")));
    }
    // Without sections, which ELF can do without, only the loader finds the symbols.
    if file.sections().next().is_none() {
        return Ok(Names::default());
    }
    let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
    let exports = file.exports().map_err(damaged)?.map_while(Result::ok).filter_map(|export| match export.name() {
        NameOrOrdinal::Name(name) => name.strip_prefix(if APPLE { &b"_"[..] } else { b"" }).map(text),
        _ => None,
    });
    let needed = file.import_libraries().map_err(damaged)?.map_while(Result::ok);
    Ok(Names { exports: Some(exports.collect()), needed: needed.map(|library| text(library.name())).collect() })
}

pub(crate) fn no_plugin() -> Error {
    Error::unsupported(format!("it is not a Tensorite plug-in: it does not export {ENTRY}"))
}

fn damaged(detail: impl Display) -> Error {
    Error::malformed(format!("the library is cut short or damaged: {detail}"))
}

/// On other processors, the loader's own check has to do.
fn own_architecture() -> Option<Architecture> {
    match ARCH {
        "x86_64" => Some(Architecture::X86_64),
        "x86" => Some(Architecture::I386),
        "aarch64" => Some(Architecture::Aarch64),
        "arm" => Some(Architecture::Arm),
        "riscv64" => Some(Architecture::Riscv64),
        _ => None,
    }
}

/// Files that hold one library for each of several processors.
#[cfg(target_vendor = "apple")]
mod universal {
    use super::{Error, Result, damaged, own_architecture};
    use object::read::macho::{FatArch, MachOFatFile};
    use object::{FileKind, ReadRef, macho};

    /// The offset and size of this process's library, if the file is universal.
    pub(super) fn own_part<'a>(data: impl ReadRef<'a>) -> Result<Option<(u64, u64)>> {
        match FileKind::parse(data).map_err(damaged)? {
            FileKind::MachOFat32 => find::<macho::FatArch32>(data).map(Some),
            FileKind::MachOFat64 => find::<macho::FatArch64>(data).map(Some),
            _ => Ok(None),
        }
    }

    fn find<'a, Part: FatArch>(data: impl ReadRef<'a>) -> Result<(u64, u64)> {
        let parts = MachOFatFile::<Part>::parse(data).map_err(damaged)?.arches();
        let own = parts.iter().find(|part| Some(part.architecture()) == own_architecture());
        own.map(Part::file_range).ok_or_else(|| Error::unsupported(format!("it is not built for {}", super::ARCH)))
    }
}
