//! Compiles the kernels with nvcc, and writes `images.rs`, which embeds them. Without nvcc it embeds none.

#[allow(dead_code, reason = "only the header is wanted here")]
#[path = "src/args.rs"]
mod args;

use std::error::Error;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Ampere's code also runs on Ada. The driver compiles the PTX for any chip from Hopper on.
const PORTABLE_TARGETS: &str = "sm_75,sm_80,compute_90";
const HOPPER_TARGET: &str = "sm_90a";

/// One file of kernels, for one path.
struct Image {
    module: String,
    path: &'static str,
    flags: Vec<String>,
}

fn variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
}

fn find_nvcc() -> Option<PathBuf> {
    let in_toolkit = variable("CUDA_PATH").map(|toolkit| Path::new(&toolkit).join("bin").join("nvcc"));
    // One that is named must work, so it is not tried here.
    variable("NVCC").map(PathBuf::from).or_else(|| {
        in_toolkit.into_iter().chain(["nvcc".into()]).find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok())
    })
}

fn gencode(target: &str) -> String {
    format!("-gencode=arch={},code={target}", target.replace("sm_", "compute_"))
}

impl Image {
    fn file(&self, out: &Path) -> PathBuf {
        out.join(format!("{}-{}.fatbin", self.module, self.path))
    }

    /// Compiles it, unless that was done from the same text with the same flags.
    fn compile(&self, nvcc: &Path, out: &Path, headers: &[Vec<u8>]) -> Result<()> {
        let (source, stamp) = (format!("kernels/{}.cu", self.module), self.file(out).with_extension("stamp"));
        let mut hasher = DefaultHasher::new();
        (nvcc, &self.flags, headers, fs::read(&source)?).hash(&mut hasher);
        let hash = hasher.finish().to_le_bytes();
        if fs::read(&stamp).is_ok_and(|known| known == hash) {
            return Ok(());
        }
        let mut command = Command::new(nvcc);
        command.args(["-fatbin", "-O3", "-std=c++17", "--compress-mode=size", "-Ikernels/nvidia", "-I"]).arg(out);
        let done = command.args(&self.flags).args([&source, "-o"]).arg(self.file(out)).output();
        let done = done.map_err(|error| format!("cannot run {}: {error}", nvcc.display()))?;
        // The assembler tells of lost speed, such as products that it had to run one by one, only in its messages.
        String::from_utf8_lossy(&done.stderr).lines().for_each(|line| println!("cargo::warning={line}"));
        if !done.status.success() {
            return Err(format!("nvcc failed on {source}").into());
        }
        Ok(fs::write(stamp, hash)?)
    }
}

fn files(folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|own| own == extension));
    paths.sort();
    Ok(paths)
}

fn compile_all(nvcc: &Path, out: &Path) -> Result<Vec<Image>> {
    let targets = variable("TENSORITE_CUDA_TARGETS").map(|targets| targets.to_string_lossy().into_owned());
    let targets = targets.as_deref().unwrap_or(PORTABLE_TARGETS).split(',').filter(|target| !target.is_empty());
    let is_old_ptx =
        |target: &&str| target.strip_prefix("compute_").is_some_and(|own| own.parse().is_ok_and(|own: u32| own < 90));
    if let Some(target) = targets.clone().find(is_old_ptx) {
        return Err(
            format!("{target} cannot wait for the launch before it, which a later chip would overlap it with").into()
        );
    }
    let paths = [
        ("Portable", targets.map(gencode).collect()),
        ("Hopper", vec![gencode(HOPPER_TARGET), "-DHOPPER_PATH".to_owned()]),
    ];
    let mut images = Vec::new();
    for source in files("kernels", "cu")? {
        let module = source.file_stem().unwrap_or_default().to_string_lossy();
        let wanted = paths.iter().filter(|(_, flags)| !flags.is_empty());
        images.extend(wanted.map(|(path, flags)| Image { module: module.to_string(), path, flags: flags.clone() }));
    }
    let headers = [
        files("kernels", "cuh")?,
        files("kernels/nvidia", "cuh")?,
        vec![out.join("args.cuh"), out.join("codebooks.cuh")],
    ]
    .concat();
    let headers = headers.iter().map(fs::read).collect::<std::io::Result<Vec<_>>>()?;
    let queue = Mutex::new(images.iter());
    let work =
        || std::iter::from_fn(|| queue.lock().ok()?.next()).try_for_each(|image| image.compile(nvcc, out, &headers));
    let jobs = env::var("NUM_JOBS")?.parse()?;
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a thread panicked")?)
    })?;
    Ok(images)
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

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("args.cuh"), args::HEADER)?;
    fs::write(out.join("codebooks.cuh"), codebooks())?;
    let images = match find_nvcc() {
        Some(nvcc) => compile_all(&nvcc, &out)?,
        None => {
            println!("cargo::warning=nvcc was not found, so CUDA is left out; put it in PATH, or set NVCC");
            Vec::new()
        }
    };
    let lines = images.iter().map(|image| {
        format!(
            "    (Kernels::{}, {:?}, &Aligned(*include_bytes!({:?}))),\n",
            image.path,
            image.module,
            image.file(&out)
        )
    });
    Ok(fs::write(out.join("images.rs"), format!("&[\n{}]\n", lines.collect::<String>()))?)
}
