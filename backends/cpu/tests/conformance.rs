//! The conformance suite's quick sample, on every instruction set of this machine.

use tensorite_base::Backend;
use tensorite_conformance::{Options, Outcome};
use tensorite_cpu::{CpuBackend, Isa};

#[test]
fn every_instruction_set_conforms() {
    let mut options = Options::default();
    options.quick = true;
    let mut faults = Vec::new();
    for isa in Isa::available() {
        let device = CpuBackend::with_isa(isa).devices().unwrap().remove(0);
        let summary = tensorite_conformance::run(&*device, &options, |case| {
            if case.outcome != Outcome::Passed {
                faults.push(format!("{isa}: {}: {:?}", case.name, case.outcome));
            }
        });
        assert!(summary.unwrap().passed > 100);
    }
    assert!(faults.is_empty(), "{} cases did not pass:\n{}", faults.len(), faults.join("\n"));
}
