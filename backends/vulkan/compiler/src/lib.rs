//! Compiles the Vulkan back end's GLSL to SPIR-V: for its build script, and for `cargo xtask shaders`.
//!
//! **This crate is internal, and any release may change it.**

#![forbid(unsafe_code)]

use glslang::error::GlslangError;
use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Error, Result};
use std::path::{Path, PathBuf};

/// What each shader is compiled as: the end of the name, and the first lines.
const VARIANTS: [(&str, &str); 2] = [("", ""), (".int64", "#define INT64\n")];

/// One variant of a `.comp` file, compiled.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shader {
    /// Its path below the sources, with `/`, and with the variant in the extension's place.
    pub name: String,
    /// Where its SPIR-V is.
    pub spirv: PathBuf,
    /// Whether it had to be compiled, because it or a file that it includes had changed.
    pub was_stale: bool,
}

/// Brings the SPIR-V in `output` up to date with the shaders in `sources`. Includes are named from `sources` too.
///
/// The error of a shader that does not compile gives the file and the line.
pub fn compile_all(sources: &Path, output: &Path) -> Result<Vec<Shader>> {
    let mut shaders = Vec::new();
    for entry in walkdir::WalkDir::new(sources).sort_by_file_name() {
        let path = entry?.into_path();
        let relative = path.strip_prefix(sources).map_err(Error::other)?.to_string_lossy().replace('\\', "/");
        let Some(stem) = relative.strip_suffix(".comp") else { continue };
        for (suffix, preamble) in VARIANTS {
            let name = format!("{stem}{suffix}");
            // The record is a digest of the files that went into the shader, and then their names.
            let [spirv, record] = ["spv", "inputs"].map(|extension| output.join(format!("{name}.{extension}")));
            let known = fs::read_to_string(&record).unwrap_or_default();
            let was_stale = !spirv.exists() || known != describe(sources, known.lines().skip(1));
            if was_stale {
                let mut files = Files { sources, read: Vec::new() };
                let words = compile(&relative, preamble, &mut files)?;
                fs::create_dir_all(spirv.parent().unwrap_or(output))?;
                fs::write(&spirv, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())?;
                fs::write(&record, describe(sources, files.read.iter().map(String::as_str)))?;
            }
            shaders.push(Shader { name, spirv, was_stale });
        }
    }
    Ok(shaders)
}

fn describe<'a>(sources: &Path, files: impl Iterator<Item = &'a str>) -> String {
    let (mut digest, files) = (DefaultHasher::new(), files.collect::<Vec<_>>());
    files.iter().for_each(|file| read(sources, file).hash(&mut digest));
    format!("{:x}\n{}", digest.finish(), files.join("\n"))
}

/// The text of a source, or of the one file that is generated.
fn read(sources: &Path, file: &str) -> Option<String> {
    match file {
        "stage_codes.glsl" => {
            Some(tensorite_plan::stage_codes().map(|(name, code)| format!("const uint {name} = {code};\n")).collect())
        }
        _ => fs::read_to_string(sources.join(file)).ok(),
    }
}

/// Serves includes, and remembers them.
struct Files<'a> {
    sources: &'a Path,
    read: Vec<String>,
}

impl IncludeHandler for Files<'_> {
    fn include(&mut self, _: IncludeType, name: &str, _: &str, _: usize) -> Option<IncludeResult> {
        let path = self.sources.join(name);
        self.read.push(name.to_owned());
        Some(IncludeResult { name: path.display().to_string(), data: read(self.sources, name)? })
    }
}

fn compile(file: &str, preamble: &str, files: &mut Files) -> Result<Vec<u32>> {
    let compiler = Compiler::acquire().ok_or_else(|| Error::other("glslang did not start"))?;
    // Only an included file has its name in messages.
    let source =
        format!("#version 460\n#extension GL_GOOGLE_include_directive : require\n{preamble}#include \"{file}\"\n");
    let source = ShaderSource::from(source);
    // Shaders are for Vulkan 1.2, unless they use the one extension that needs more.
    let target = match fs::read_to_string(files.sources.join(file))?.contains("GL_NV_cooperative_matrix2") {
        true => Target::Vulkan { version: VulkanVersion::Vulkan1_3, spirv_version: SpirvVersion::SPIRV1_6 },
        false => Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 },
    };
    let options = CompilerOptions { target, ..CompilerOptions::default() };
    ShaderInput::new(&source, ShaderStage::Compute, &options, None::<&[(&str, Option<&str>)]>, Some(files))
        .and_then(|input| compiler.create_shader(input)?.compile())
        .map_err(|error| match error {
            GlslangError::PreprocessError(log) | GlslangError::ParseError(log) | GlslangError::LinkError(log) => {
                Error::other(format!("{file} does not compile:\n{}", log.log.trim_end()))
            }
            other => Error::other(format!("{file} does not compile: {other}")),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_an_edit_touches_is_compiled_and_errors_name_their_place() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(folder.path().join(name), text).unwrap();
        let stale = || -> Result<Vec<_>> {
            let shaders = compile_all(folder.path(), &folder.path().join("out"))?;
            Ok(shaders.into_iter().filter(|shader| shader.was_stale).map(|shader| shader.name).collect())
        };
        write("part.glsl", "void main() {}\n");
        write("user.comp", "#include \"part.glsl\"\n");
        write("alone.comp", "void main() {}\n");
        assert_eq!(stale().unwrap(), ["alone", "alone.int64", "user", "user.int64"]);
        assert!(stale().unwrap().is_empty());
        write("alone.comp", "void main() { barrier(); }\n");
        assert_eq!(stale().unwrap(), ["alone", "alone.int64"]);
        write("part.glsl", "void main() { barrier(); }\n");
        assert_eq!(stale().unwrap(), ["user", "user.int64"]);

        write("part.glsl", "void main() {\n\n    missing();\n}\n");
        let message = stale().unwrap_err().to_string();
        assert!(message.contains("part.glsl:3") && message.contains("missing"), "{message}");
    }
}
