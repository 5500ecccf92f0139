//! For a back end's build script: compiles the kernels with the `instructions.cuh` of the back end's folder `kernels`.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// A build script's.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

macro_rules! sources {
    ($extension:literal: $($name:ident)+) => {
        &[$((stringify!($name), include_str!(concat!("../kernels/", stringify!($name), $extension)))),+]
    };
}

/// They are embedded, since a build script cannot know where another package lies. The slowest to compile come first.
const MODULES: &[(&str, &str)] = sources!(".cu": gemm_all sequence_all gemm sequence flash experts recurrence attention copy pack map periodic reduce sample prepare splits floats dot probe);
const HEADERS: &[(&str, &str)] = sources!(".cuh": ahead attention common convolution dot eight_tokens formats found gemm layout map recurrence reduce results sequence slabs stages staging stream tile turn);

/// One way to compile all the kernels.
pub struct Build {
    /// Its name in [`Images`](crate::Images).
    pub name: String,
    /// It also gets the folders of headers, a source, and `-o` with a file.
    pub compiler: PathBuf,
    /// The compiler's first arguments.
    pub flags: Vec<String>,
    /// Whether a file that has a twin with every format is compiled too.
    pub has_lean_kernels: bool,
}

/// An environment variable whose change runs the build script again.
pub fn variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
}

/// The words of a variable that lists them with commas.
pub fn list(name: &str, default: &str) -> Vec<String> {
    let words = variable(name).unwrap_or_else(|| default.into());
    words.to_string_lossy().split(',').map(str::trim).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// Writes `images.rs` in cargo's folder for outputs: an expression for the [`Images`](crate::Images) of these builds.
pub fn compile(builds: &[Build]) -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let headers = write_sources(&out)?;
    let is_lean = |name| MODULES.iter().any(|twin| twin.0.strip_suffix("_all") == Some(name));
    let all = || MODULES.iter().flat_map(|&module| builds.iter().map(move |build| (build, module)));
    let images = || all().filter(|&(build, (name, _))| build.has_lean_kernels || !is_lean(name));
    let queue = Mutex::new(images());
    let work = || {
        let mut own = std::iter::from_fn(|| queue.lock().ok()?.next());
        own.try_for_each(|(build, module)| build.compile(module, &out, &headers))
    };
    let jobs = env::var("NUM_JOBS")?.parse()?;
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a thread panicked")?)
    })?;
    let lines = images().map(|(build, (module, _))| {
        let (name, file) = (&build.name, build.file(module, &out));
        format!("    ({name:?}, {module:?}, &tensorite_simt::Aligned(*include_bytes!({file:?}))),\n")
    });
    Ok(fs::write(out.join("images.rs"), format!("tensorite_simt::Images(&[\n{}])\n", lines.collect::<String>()))?)
}

/// Gives the text of every header, the back end's own too.
fn write_sources(out: &Path) -> Result<Vec<String>> {
    let codes = tensorite_plan::stage_codes().map(|(name, code)| format!("constexpr u32 {name} = {code};\n"));
    let (args, codebooks) = (crate::args::HEADER.to_owned() + &codes.collect::<String>(), codebooks());
    let headers = [HEADERS, &[("args", args.as_str()), ("codebooks", &codebooks)]].concat();
    for (files, extension) in [(MODULES, "cu"), (&headers, "cuh")] {
        files.iter().try_for_each(|(name, text)| fs::write(out.join(name).with_extension(extension), text))?;
    }
    let mut texts =
        fs::read_dir("kernels")?.map(|own| fs::read_to_string(own?.path())).collect::<std::io::Result<Vec<_>>>()?;
    texts.sort();
    texts.extend(headers.iter().map(|&(_, text)| text.to_owned()));
    Ok(texts)
}

impl Build {
    fn file(&self, module: &str, out: &Path) -> PathBuf {
        out.join(format!("{module}-{}.image", self.name))
    }

    /// Compiles a module, unless that was done from the same text with the same flags.
    fn compile(&self, (module, text): (&str, &str), out: &Path, headers: &[String]) -> Result<()> {
        let (file, compiler) = (self.file(module, out), self.compiler.display());
        let (source, stamp) = (out.join(module).with_extension("cu"), file.with_extension("stamp"));
        let mut hasher = DefaultHasher::new();
        (&self.compiler, &self.flags, headers, text).hash(&mut hasher);
        let hash = hasher.finish().to_le_bytes();
        if fs::read(&stamp).is_ok_and(|known| known == hash) {
            return Ok(());
        }
        // A compiler that fails may have removed or damaged the last image.
        fs::write(&stamp, [])?;
        let mut command = Command::new(&self.compiler);
        command.args(&self.flags).args(["-Ikernels", "-I"]).arg(out).arg(source).arg("-o").arg(file);
        let done = command.output().map_err(|error| format!("cannot run {compiler}: {error}"))?;
        // An assembler tells of lost speed, such as products that it had to run one by one, only in its messages.
        String::from_utf8_lossy(&done.stderr).lines().for_each(|line| println!("cargo::warning={line}"));
        if !done.status.success() {
            return Err(format!("{compiler} failed on {module}.cu for {}", self.name).into());
        }
        Ok(fs::write(stamp, hash)?)
    }
}

/// The codebooks as words of four values. IQ1's levels move up by one.
fn codebooks() -> String {
    use tensorite_quant::codebooks::*;
    let iq1 = IQ1.map(|entry| entry.map(|level| (level + 1) as u8));
    let books = [
        ("IQ1", iq1.as_flattened()),
        ("IQ2_XXS", IQ2_XXS.as_flattened()),
        ("IQ2_XS", IQ2_XS.as_flattened()),
        ("IQ2_S", IQ2_S.as_flattened()),
        ("IQ3_XXS", IQ3_XXS.as_flattened()),
        ("IQ3_S", IQ3_S.as_flattened()),
    ];
    let table = |(name, bytes): (&str, &[u8])| {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word).to_string()).collect();
        format!("alignas(8) static __device__ const u32 BOOK_{name}[] = {{{}}};\n", words.join(", "))
    };
    books.map(table).concat()
}

#[test]
fn every_source_is_embedded() {
    assert_eq!(fs::read_dir("kernels").unwrap().count(), MODULES.len() + HEADERS.len());
}

#[test]
fn the_kernels_have_every_function() {
    assert_eq!(tensorite_plan::functions_missing_from(include_str!("../kernels/stages.cuh")), [""; 0]);
}
