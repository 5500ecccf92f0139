//! SPIR-V, embedded or from a folder, and the names of its specialization constants.

use std::collections::HashMap;
use std::{borrow::Cow, fs, io::Cursor, path::Path};
use tensorite_base::{Error, Result};

const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/shaders.rs"));

// From the SPIR-V specification.
const HEADER_WORDS: usize = 5;
const OP_NAME: u32 = 5;
const OP_ENTRY_POINT: u32 = 15;
const OP_EXECUTION_MODE: u32 = 16;
const OP_CAPABILITY: u32 = 17;
const OP_FUNCTION_END: u32 = 56;
const OP_DECORATE: u32 = 71;
const SPEC_ID: u32 = 1;

/// A promise about floats that a device may make. It is added as a shader is loaded, so one copy serves all devices.
#[derive(Clone, Copy)]
pub(crate) struct FloatMode {
    capability: u32,
    mode: u32,
    bits: u32,
}

impl FloatMode {
    /// Without it, some drivers round toward zero.
    pub(crate) const F16_TO_NEAREST_EVEN: Self = Self { capability: 4467, mode: 4462, bits: 16 };
    /// And NaN, and the sign of zero. Masks are made of infinities.
    pub(crate) const F32_KEEPS_INFINITIES: Self = Self { capability: 4466, mode: 4461, bits: 32 };
}

pub(crate) struct Shader {
    pub words: Vec<u32>,
    /// Each specialization constant's id, by its name in the source.
    pub constants: HashMap<String, u32>,
}

impl Shader {
    /// `name` is the source's path below `shaders`, with no extension.
    pub(crate) fn load(name: &str, folder: Option<&Path>, modes: &[FloatMode]) -> Result<Self> {
        let path = folder.map(|folder| folder.join(format!("{name}.spv")));
        let bytes = match &path {
            Some(path) => fs::read(path).map(Cow::Owned).map_err(Error::from),
            None => (EMBEDDED.iter().find(|own| own.0 == name).map(|own| Cow::Borrowed(own.1)))
                .ok_or_else(|| Error::unsupported(format!("there is no shader {name}"))),
        };
        let shader = bytes
            .and_then(|bytes| Self::parse(&bytes, modes).ok_or_else(|| Error::malformed("it is not whole SPIR-V")));
        shader.map_err(|error| path.map_or(error.clone(), |path| error.context(path.display())))
    }

    fn parse(bytes: &[u8], modes: &[FloatMode]) -> Option<Self> {
        let given = ash::util::read_spv(&mut Cursor::new(bytes)).ok()?;
        let (mut names, mut ids, mut last) = (HashMap::new(), Vec::new(), 0);
        let (header, mut rest) = given.split_at_checked(HEADER_WORDS)?;
        let mut words = header.to_vec();
        words.extend(modes.iter().flat_map(|own| [2 << 16 | OP_CAPABILITY, own.capability]));
        while let Some(&first) = rest.first() {
            let instruction;
            (instruction, rest) = rest.split_at_checked(first as usize >> 16)?;
            last = first & 0xffff;
            words.extend(instruction);
            match (last, instruction.get(1..)?) {
                (OP_ENTRY_POINT, &[_, main, ..]) => {
                    words.extend(modes.iter().flat_map(|own| [4 << 16 | OP_EXECUTION_MODE, main, own.mode, own.bits]));
                }
                (OP_NAME, [target, text @ ..]) => {
                    let text = text.iter().flat_map(|word| word.to_le_bytes()).take_while(|&byte| byte != 0);
                    names.insert(*target, text.map(char::from).collect::<String>());
                }
                (OP_DECORATE, &[target, SPEC_ID, id]) => ids.push((target, id)),
                _ => {}
            }
        }
        let constants = ids.into_iter().filter_map(|(target, id)| Some((names.remove(&target)?, id))).collect();
        (last == OP_FUNCTION_END).then_some(Self { words, constants })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_replaces_the_embedded_copy_and_its_faults_name_the_file() {
        let (folder, (_, bytes)) = (tempfile::tempdir().unwrap(), EMBEDDED.iter().find(|own| own.0 == "copy").unwrap());
        let load = || Shader::load("map", Some(folder.path()), &[]);
        assert!(load().err().unwrap().to_string().contains("map.spv"));
        for cut in [0, 3, 20, 400, bytes.len() - 4] {
            fs::write(folder.path().join("map.spv"), &bytes[..cut]).unwrap();
            assert!(load().err().unwrap().to_string().ends_with("map.spv: it is not whole SPIR-V"));
        }
        fs::write(folder.path().join("map.spv"), bytes).unwrap();
        assert_eq!(load().unwrap().constants["BYTES"], 103);
    }
}
