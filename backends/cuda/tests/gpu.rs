//! What needs a GPU, or the emulator in its place.

use std::io::Write;
use std::sync::Arc;
use tensorite_base::{Backend, Device, ErrorKind};
use tensorite_conformance::{Options, Outcome};
use tensorite_cuda::{CudaBackend, Kernels};

const MADE: [&str; 8] = ["f32", "f16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl"];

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
            // Other formats than those of caches are made by a search, on the CPU.
            Outcome::Unsupported(reason) if reason.contains("converting") && !MADE.iter().any(|own| reason.ends_with(own)) => {}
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
