//! Compiles the shaders for embedding, and gives Rust the constants that it shares with them.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=shaders");
    if let Err(error) = generate() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn generate() -> Result<(), Box<dyn Error>> {
    let output = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let mut table = String::new();
    for shader in tensorite_vulkan_compiler::compile_all(Path::new("shaders"), &output)? {
        writeln!(table, "({:?}, include_bytes!({:?})),", shader.name, shader.spirv)?;
    }
    fs::write(output.join("shaders.rs"), format!("&[{table}]"))?;

    let mut codes = String::new();
    for line in fs::read_to_string("shaders/common/codes.glsl")?.lines() {
        if let Some((name, value)) = line.strip_prefix("const uint ").and_then(|rest| rest.split_once(" = ")) {
            writeln!(codes, "pub(crate) const {name}: usize = {value}")?;
        }
    }
    Ok(fs::write(output.join("codes.rs"), codes)?)
}
