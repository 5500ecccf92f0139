//! Any bytes are refused with an error, or give a program that is written back alike and that the planner can take.

#![no_main]

use tensorite_base::{ErrorKind, Program};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(program) = Program::from_bytes(bytes) else { return };
    // Parameters may be NaN, so bytes are compared and not programs.
    let written = program.to_bytes();
    assert_eq!(Program::from_bytes(&written).unwrap().to_bytes(), written);
    for fuses in [false, true] {
        match tensorite_plan::schedule(&program, |_| fuses) {
            Ok(schedule) => schedule.steps.iter().for_each(|step| drop(step.describe(&program))),
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}\n{program}"),
        }
    }
});
