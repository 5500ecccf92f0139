//! Tensorite's chores, so that cargo is the only build tool.

#![forbid(unsafe_code)]

mod cargo;
mod dist;
mod wheel;

use anyhow::{Context, Result, ensure};
use std::env;
use std::process::{Command, ExitCode, Stdio};

const USAGE: &str = "\
Usage: cargo xtask dist [--profile NAME]
       cargo xtask wheel [--profile NAME]
       cargo xtask shaders

dist     Builds the package for this system into target/dist, and an archive of it. The default profile is release.
wheel    Builds the same, as a wheel for Python in target/wheels.
shaders  Compiles the Vulkan shaders that have changed into target/shaders, for TENSORITE_SHADER_DIR.";

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect();
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    let outcome = match words[..] {
        ["dist"] => dist::run("release"),
        ["dist", "--profile", profile] => dist::run(profile),
        ["wheel"] => wheel::run("release"),
        ["wheel", "--profile", profile] => wheel::run(profile),
        ["shaders"] => shaders(),
        [.., "-h" | "--help"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn shaders() -> Result<()> {
    let workspace = cargo::Workspace::find()?;
    let (sources, output) = (workspace.root.join("backends/vulkan/shaders"), workspace.target.join("shaders"));
    cargo::run("tensorite-vulkan-compiler", &[&sources, &output])?;
    println!("{}", output.display());
    Ok(())
}

/// The standard output of a program that must succeed. Its standard error goes to the user.
fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    String::from_utf8(output.stdout).with_context(|| format!("cannot read the output of {program}"))
}
