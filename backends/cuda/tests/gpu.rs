//! What needs a GPU, or the emulator in its place.

use std::io::Write;
use std::sync::Arc;
use tensorite_base::{Backend, DType, Device, ErrorKind, TensorType};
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

#[test]
fn copies_with_the_devices_host_memory_are_like_any_others() {
    let Some(device) = gpu(CudaBackend::new()) else { return };
    let ty = TensorType::new(DType::Q8_0, &[512, 512]).unwrap();
    let size = ty.bytes().unwrap();
    let (buffer, mut host) = (device.allocate(size).unwrap(), device.host_memory().unwrap().allocate(size).unwrap());
    assert!(device.host_memory().unwrap().allocate(usize::MAX / 2).is_err());
    drop(device);
    assert!(host.len() == size && host.iter().all(|&byte| byte == 0));

    let mut expected: Vec<_> = (0..size).map(|index| (index % 59) as u8).collect();
    buffer.load_weight(0, ty, &&expected[..]).unwrap();
    buffer.read(0, &mut host).unwrap();
    assert!(**host == expected, "a packed weight is read in the standard layout");
    // Into the packed weight, then small, and then over a small write that may still be on its way.
    for (value, range) in [(1, 3..size / 2), (2, size / 2..size / 2 + 9), (3, size / 2 + 5..size - 1)] {
        host.fill(value);
        buffer.write(range.start, &host[1..=range.len()]).unwrap();
        host.fill(0);
        expected[range].fill(value);
    }
    buffer.write(7, &[4]).and_then(|()| buffer.read(2, &mut host[2..])).unwrap();
    expected[7] = 4;
    assert!(host[..2] == [0; 2] && host[2..] == expected[2..]);
}
