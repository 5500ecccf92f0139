//! What needs a GPU, or the emulator in its place.

use std::io::Write;
use std::sync::Arc;
use tensorite_base::{Backend, DType, Device, ErrorKind};
use tensorite_conformance::{Options, Outcome};
use tensorite_cuda::{CudaBackend, Kernels};

/// Whether a case was declined because it quantizes with a search, which is the CPU's work.
fn needs_search(reason: &str) -> bool {
    let mut searched = DType::ALL.iter().filter(|own| own.is_quantized() && !own.has_rounding_rule());
    reason.contains("converting") && searched.any(|own| reason.ends_with(&format!(" to {own}")))
}

fn gpu(backend: CudaBackend) -> Option<Arc<dyn Device>> {
    // Unlike `eprintln`, this is not captured, so the skip shows.
    let skip = |reason: &_| drop(writeln!(std::io::stderr(), "skipped a GPU test: {reason}"));
    backend.devices().inspect_err(skip).ok().map(|mut devices| devices.remove(0))
}

#[test]
fn both_paths_conform() {
    for device in [Kernels::Hopper, Kernels::Portable].map(CudaBackend::with_kernels).into_iter().filter_map(gpu) {
        let (mut options, mut faults) = (Options::default(), Vec::new());
        options.quick = true;
        let summary = tensorite_conformance::run(&*device, &options, |case| match &case.outcome {
            Outcome::Passed => {}
            Outcome::Unsupported(reason) if needs_search(reason) => {}
            other => faults.push(format!("{}: {other:?}", case.name)),
        });
        assert!(summary.unwrap().passed > 900 && faults.is_empty(), "{}", faults.join("\n"));
    }
}

#[test]
fn running_out_of_memory_gives_the_sizes_and_leaves_the_device_usable() {
    let Some(device) = gpu(CudaBackend::new()) else { return };
    let total = device.memory().unwrap().total;
    let error = device.allocate(2 * total as usize).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        [format!("{} bytes", 2 * total), format!("of {total} are free")]
            .iter()
            .all(|part| error.to_string().contains(part))
    );
    let (buffer, mut bytes) = (device.allocate(4).unwrap(), [0; 4]);
    buffer.write(0, &[1, 2, 3, 4]).and_then(|()| buffer.read(0, &mut bytes)).unwrap();
    assert_eq!(bytes, [1, 2, 3, 4]);
}
