//! `cargo xtask shaders` runs this, so that xtask itself need not wait for glslang to be built.

use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> ExitCode {
    let [_, sources, output] = &std::env::args_os().map(PathBuf::from).collect::<Vec<_>>()[..] else {
        eprintln!("Usage: tensorite-vulkan-compiler SOURCES OUTPUT");
        return ExitCode::from(2);
    };
    match tensorite_vulkan_compiler::compile_all(sources, output) {
        Ok(shaders) => {
            shaders.iter().filter(|shader| shader.was_stale).for_each(|shader| eprintln!("compiled {}", shader.name));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
