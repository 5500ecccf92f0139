//! SPIR-V, embedded or from a folder, and what is done to it before a driver sees it.
//!
//! One shader serves every type, rank and chain, so most of it is of no use to any one pipeline. A driver would inline
//! all of it first, and only then find what the constants rule out, which takes most of its time. So the constants are
//! fixed here, and what cannot run is cut out.

mod constants;
mod op;
mod prune;
mod reach;

use std::{borrow::Cow, fs, io::Cursor, path::Path};
use tensorite_base::{Error, Result};

const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/shaders.rs"));

const HEADER_WORDS: usize = 5;

/// A promise about floats that a device may make. It is added as a shader is loaded, so one copy serves all devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FloatMode {
    capability: u32,
    mode: u32,
    bits: u32,
}

impl FloatMode {
    /// Without it, some drivers round toward zero.
    pub(crate) const fn to_nearest_even(bits: u32) -> Self {
        Self { capability: 4467, mode: 4462, bits }
    }

    /// The scales of many blocks are too small to be normal in f16.
    pub(crate) const fn keeps_subnormals(bits: u32) -> Self {
        Self { capability: 4464, mode: 4459, bits }
    }

    /// And NaN, and the sign of zero. Masks are made of infinities.
    pub(crate) const fn keeps_infinities(bits: u32) -> Self {
        Self { capability: 4466, mode: 4461, bits }
    }
}

#[derive(Clone, Copy)]
struct Instruction<'a> {
    op: u32,
    operands: &'a [u32],
}

/// Appends an instruction.
fn emit(words: &mut Vec<u32>, op: u32, operands: &[u32]) {
    words.push((operands.len() as u32 + 1) << 16 | op);
    words.extend(operands);
}

struct Block<'a> {
    label: u32,
    /// The last says where to go next.
    code: &'a [Instruction<'a>],
}

struct Function<'a> {
    id: u32,
    /// The function's own instruction, and then its parameters'.
    head: &'a [Instruction<'a>],
    blocks: Vec<Block<'a>>,
}

impl<'a> Function<'a> {
    fn parse(all: &'a [Instruction<'a>]) -> Option<Self> {
        let (_, all) = all.split_last().filter(|(last, _)| last.op == op::FUNCTION_END)?;
        let mut parts = all.chunk_by(|_, next| next.op != op::LABEL);
        let block = |all: &'a [Instruction]| Some(Block { label: *all[0].operands.first()?, code: &all[1..] });
        let head = parts.next()?;
        Some(Self { id: *head[0].operands.get(1)?, head, blocks: parts.map(block).collect::<Option<_>>()? })
    }
}

/// The shader of this name with these values for its constants, which are named as in its source. `name` is the
/// source's path below `shaders`, with no extension.
pub(crate) fn load(name: &str, folder: Option<&Path>, values: &[(&str, u32)], modes: &[FloatMode]) -> Result<Vec<u32>> {
    let path = folder.map(|folder| folder.join(format!("{name}.spv")));
    let bytes = match &path {
        Some(path) => fs::read(path).map(Cow::Owned).map_err(Error::from),
        None => (EMBEDDED.iter().find(|own| own.0 == name).map(|own| Cow::Borrowed(own.1)))
            .ok_or_else(|| Error::unsupported(format!("there is no shader {name}"))),
    };
    let words = bytes.and_then(|bytes| specialize(&bytes, values, modes));
    words.map_err(|error| path.map_or(error.clone(), |path| error.context(path.display())))
}

fn specialize(bytes: &[u8], values: &[(&str, u32)], modes: &[FloatMode]) -> Result<Vec<u32>> {
    let broken = || Error::malformed("it is not whole SPIR-V");
    let given = ash::util::read_spv(&mut Cursor::new(bytes)).map_err(|_| broken())?;
    let (header, rest) = given.split_at_checked(HEADER_WORDS).ok_or_else(broken)?;
    let all = instructions(rest).ok_or_else(broken)?;
    let (globals, code) = all.split_at(all.iter().position(|own| own.op == op::FUNCTION).ok_or_else(broken)?);
    let functions = code.split_inclusive(|own| own.op == op::FUNCTION_END).map(Function::parse);
    let functions: Vec<_> = functions.collect::<Option<_>>().ok_or_else(broken)?;
    let main = globals.iter().find(|own| own.op == op::ENTRY_POINT).and_then(|own| own.operands.get(1).copied());
    let main = main.ok_or_else(broken)?;

    let constants = constants::Constants::new(globals, values)?;
    let reached = reach::from(main, &functions, &constants).ok_or_else(broken)?;
    let (code, gone) = prune::functions(&functions, &reached, globals);

    let mut words = header.to_vec();
    modes.iter().for_each(|own| emit(&mut words, op::CAPABILITY, &[own.capability]));
    for &own in globals {
        match (own.op, own.operands) {
            (op::NAME | op::DECORATE, [target, ..]) if gone.contains(target) => {}
            _ => constants.emit(&mut words, own),
        }
        if own.op == op::ENTRY_POINT {
            modes.iter().for_each(|own| emit(&mut words, op::EXECUTION_MODE, &[main, own.mode, own.bits]));
        }
    }
    words.extend(code);
    Ok(words)
}

fn instructions(mut words: &[u32]) -> Option<Vec<Instruction<'_>>> {
    let mut all = Vec::new();
    while let Some(&first) = words.first() {
        let own;
        (own, words) = words.split_at_checked(first as usize >> 16)?;
        all.push(Instruction { op: first & 0xffff, operands: own.get(1..)? });
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codes::FIELD_STAGE;
    use tensorite_base::UnaryOp::{self, Exp, Sqrt};
    use tensorite_plan::Stage;

    #[test]
    fn a_folder_replaces_the_embedded_copy_and_its_faults_name_the_file() {
        let (folder, (_, bytes)) = (tempfile::tempdir().unwrap(), EMBEDDED.iter().find(|own| own.0 == "copy").unwrap());
        let with = |constant| load("map", Some(folder.path()), &[(constant, 4)], &[]);
        assert!(with("BYTES").unwrap_err().to_string().contains("map.spv"));
        for cut in [0, 3, 20, 400, bytes.len() - 4] {
            fs::write(folder.path().join("map.spv"), &bytes[..cut]).unwrap();
            assert!(with("BYTES").unwrap_err().to_string().ends_with("map.spv: it is not whole SPIR-V"));
        }
        fs::write(folder.path().join("map.spv"), bytes).unwrap();
        assert_eq!(with("BYTES").unwrap(), load("copy", None, &[("BYTES", 4)], &[]).unwrap());
        assert!(with("STAGES").unwrap_err().to_string().ends_with("map.spv: it has no constant STAGES"));
    }

    #[test]
    fn only_the_stages_in_use_are_left() {
        // The numbers of two functions in GLSL.std.450.
        let (exp, sqrt) = (27, 31);
        let calls = |stages: &[UnaryOp]| {
            let codes = stages.iter().map(|&op| (Stage::Unary(op).code() << FIELD_STAGE) as u32);
            let codes = ["STAGE_0", "STAGE_1"].into_iter().zip(codes);
            let values = Vec::from_iter(codes.chain([("STAGES", stages.len() as u32)]));
            let words = load("map", None, &values, &[]).unwrap();
            let all = instructions(&words[HEADER_WORDS..]).unwrap();
            [exp, sqrt].map(|name| all.iter().filter(|own| own.op == op::EXT_INST && own.operands[3] == name).count())
        };
        assert_eq!(calls(&[]), [0, 0]);
        assert_eq!(calls(&[Sqrt]), [0, 1]);
        assert_eq!(calls(&[Exp, Sqrt]), [1, 1]);
    }

    #[test]
    fn no_specialization_is_left_to_the_driver() {
        for (name, _) in EMBEDDED {
            let words = load(name, None, &[], &[]).unwrap();
            for own in instructions(&words[HEADER_WORDS..]).unwrap() {
                assert!(!(op::SPEC_CONSTANT_TRUE..=op::SPEC_CONSTANT).contains(&own.op), "{name}");
            }
        }
    }
}
