//! What needs a GPU, or a software driver in its place.

use std::io::Write;
use std::sync::Arc;
use tensorite_base::{
    Backend, Binding, DType, Device, DeviceKind, ErrorKind, Op, Program, StorageKind, StreamOptions, TensorType,
    UnaryOp,
};
use tensorite_conformance::{Options, Outcome};
use tensorite_vulkan::VulkanBackend;

fn skip(reason: impl std::fmt::Display) {
    // Unlike `eprintln`, this is not captured, so the skip shows.
    drop(writeln!(std::io::stderr(), "skipped a GPU test: {reason}"));
}

fn gpu(without: &str) -> Option<Arc<dyn Device>> {
    let devices = VulkanBackend::new().without(without).devices();
    devices.inspect_err(|reason| skip(reason)).ok().map(|mut devices| devices.remove(0))
}

/// Quantizing with a search is the CPU's work.
fn needs_search(reason: &str) -> bool {
    let to = reason.rsplit_once(" to ").filter(|(start, _)| start.contains("converting")).map(|(_, to)| to.parse());
    to.is_some_and(|to: Result<DType, _>| to.is_ok_and(|to| to.is_quantized() && !to.has_rounding_rule()))
}

#[test]
fn every_tier_conforms() {
    let mut seen = Vec::new();
    // On NVIDIA's compute queue, workers that build pipelines would take turns.
    let tiers = ["", ",coopmat2", ",coopmat", ",coopmat,int-dot"];
    for device in tiers.into_iter().map_while(|off| gpu(&format!("compute-queue{off}"))) {
        if device.info().kind == DeviceKind::Software {
            return skip("a software driver takes minutes for each tier; run `tensorite check` on it");
        } else if seen.contains(device.info()) {
            continue;
        }
        seen.push(device.info().clone());
        let (mut options, mut faults) = (Options::default(), Vec::new());
        options.quick = true;
        let summary = tensorite_conformance::run(&*device, &options, |case| match &case.outcome {
            Outcome::Passed => {}
            Outcome::Unsupported(reason) if needs_search(reason) => {}
            other => faults.push(format!("{}: {other:?}", case.name)),
        });
        assert!(summary.unwrap().passed > 900 && faults.is_empty(), "{:?}\n{}", device.info(), faults.join("\n"));
    }
}

#[test]
fn running_out_of_memory_gives_the_sizes_and_leaves_the_device_usable() {
    let Some(device) = gpu("mapping") else { return };
    let total = device.memory().unwrap().total;
    let error = device.allocate(16 * total as usize).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains(&format!("{} bytes", 16 * total)), "{error}");
    // More than one piece of staging memory.
    let sent: Vec<_> = (0..9_000_001u32).map(|index| (index % 251) as u8).collect();
    let (buffer, mut back) = (device.allocate(sent.len() + 3).unwrap(), vec![0; sent.len()]);
    buffer.write(3, &sent).and_then(|()| buffer.read(3, &mut back)).unwrap();
    assert!(back == sent);
}

#[test]
fn small_writes_keep_their_order_and_end_with_their_buffer() {
    let Some(device) = gpu("mapping") else { return };
    let (buffer, mut expected) = (device.allocate(4096).unwrap(), vec![0; 4096]);
    // Many apart, then some that overlap, then one that is not whole words.
    let apart = (0..100).map(|index| (8 * index, 8));
    for ((offset, len), value) in apart.chain([(4, 2000), (1000, 2000), (1500, 4), (1501, 2), (0, 8)]).zip(1..) {
        buffer.write(offset, &vec![value; len]).unwrap();
        expected[offset..offset + len].fill(value);
    }
    let mut found = vec![0; 4096];
    buffer.read(0, &mut found).unwrap();
    assert!(found == expected);

    // The next buffer gets the same memory.
    buffer.write(0, &[1; 64]).unwrap();
    drop(buffer);
    device.allocate(4096).unwrap().read(0, &mut found).unwrap();
    assert!(found == [0; 4096]);
}

#[test]
fn copies_reach_just_their_part_of_lent_memory() {
    const BYTES: usize = 100_000;
    let Some(device) = gpu("mapping") else { return };
    let (host, buffer) = (device.host_memory().unwrap(), device.allocate(BYTES).unwrap());
    // The second round gets the memory of the first.
    for _ in 0..2 {
        let [mut from, mut to] = [(); 2].map(|()| host.allocate(BYTES).unwrap());
        assert!(from.iter().chain(to.iter()).all(|&byte| byte == 0));
        from.iter_mut().zip(0..).for_each(|(byte, index): (_, usize)| *byte = (index % 251) as u8);
        buffer.write(3, &from[5..90_005]).and_then(|()| buffer.read(3, &mut to[7..90_007])).unwrap();
        assert!(to[7..90_007] == from[5..90_005] && to[..7].iter().chain(&to[90_007..]).all(|&byte| byte == 0));
    }
    assert!(host.allocate(0).unwrap().is_empty());
}

#[test]
fn runs_in_flight_keep_their_order_through_replays_and_new_bindings() {
    // Enough for several batches.
    const STEPS: usize = 150;
    let Some(device) = gpu("") else { return };
    let mut program = Program::new();
    let x = program.add_tensor(StorageKind::External, TensorType::new(DType::F32, &[1]).unwrap()).unwrap();
    (0..STEPS).for_each(|_| program.push(Op::Unary(UnaryOp::Affine { scale: 1.0, bias: 1.0 }), &[x], x).unwrap());
    for profile in [false, true] {
        let mut options = StreamOptions::default();
        // A sweep would join the steps.
        (options.profile, options.fuse) = (profile, false);
        let (mut stream, buffer) = (device.open_stream(&options).unwrap(), device.allocate(32).unwrap());
        let plan = stream.compile(&program).unwrap();
        for offset in [0; 70].into_iter().chain([16, 16, 0]) {
            stream.run(&*plan, &[Binding { buffer: Arc::clone(&buffer), offset }]).unwrap();
        }
        drop(plan);
        let mut found = [0f32; 8];
        stream.synchronize().and_then(|()| buffer.read(0, bytemuck::cast_slice_mut(&mut found))).unwrap();
        assert_eq!([found[0], found[4]], [71.0 * STEPS as f32, 2.0 * STEPS as f32]);
        assert_eq!(stream.step_times().len(), if profile { STEPS } else { 0 });
        assert!(stream.step_times().is_sorted_by_key(|time| time.start));
    }
}
