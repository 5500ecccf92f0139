//! Drives the bridge through its tables as ggml would, on the reference back end. What each op means is checked
//! against ggml itself, in `tests/peer`.

mod host_buffers;
mod remembering;
mod watched;

use crate::abi::{self, Buffer, BufferFunctions, BufferType, status, usage};
use crate::buffer::{self, BASE};
use crate::codes::op;
use crate::graph::{Graph, Tensor, flag};
use crate::host::Host;
use crate::{registry, stream, translate};
use std::ptr;
use std::sync::Arc;
use tensorite_base::{Backend, StorageKind};
use tensorite_reference::ReferenceBackend;

type Ref = &'static Tensor<'static>;

/// A device with one buffer, whose tensors are vectors of four floats.
struct Ggml {
    device: &'static abi::Device,
    buffer: &'static Buffer,
    stream: Box<abi::Stream>,
}

extern "C" fn new_buffer(
    buffer_type: &'static BufferType,
    functions: BufferFunctions,
    context: *mut std::ffi::c_void,
    size: usize,
) -> *mut Buffer {
    Box::into_raw(Box::new(Buffer { functions, buffer_type, context, size, usage: 0 }))
}

impl Ggml {
    fn new() -> Self {
        Self::with_usage(usage::COMPUTE)
    }

    fn with_usage(usage: i32) -> Self {
        Self::on(ReferenceBackend::new(), usage)
    }

    fn on(backend: impl Backend + 'static, usage: i32) -> Self {
        let registry = registry::new(Box::new(backend), Host { new_buffer, log: None }).unwrap();
        let device = (registry.device)(registry, 0).unwrap();
        let buffer_type = (device.buffer_type)(device);
        // SAFETY: `new_buffer` never frees what it makes.
        let buffer = unsafe { (buffer_type.allocate)(buffer_type, 1024).as_mut() }.unwrap();
        buffer.usage = usage;
        Self { device, buffer, stream: (device.open)(device, ptr::null()).unwrap() }
    }

    fn tensor(&self, op: i32, sources: &[Ref], offset: usize) -> Tensor<'static> {
        Tensor {
            dtype: 0,
            buffer: Some(self.buffer),
            lengths: [4, 1, 1, 1],
            strides: [4, 16, 16, 16],
            op,
            params: [0; 16],
            flags: flag::COMPUTE,
            sources: std::array::from_fn(|index| sources.get(index).copied()),
            owner: None,
            offset_in_owner: 0,
            address: BASE + offset,
            name: [0; 64],
            extra: 0,
            padding: [0; 8],
        }
    }

    fn node(&self, op: i32, sources: &[Ref], offset: usize) -> Ref {
        keep(self.tensor(op, sources, offset))
    }

    fn input(&self, offset: usize, values: [f32; 4]) -> Ref {
        let tensor = self.node(op::NONE, &[], offset);
        // SAFETY: the buffer is ours, and the values take 16 bytes.
        unsafe { self.buffer.functions.set_tensor.unwrap()(self.buffer, tensor, values.as_ptr().cast(), 0, 16) };
        tensor
    }

    fn read(&self, tensor: Ref) -> [f32; 4] {
        let mut values = [0f32; 4];
        // SAFETY: the buffer is ours, and the values take 16 bytes.
        unsafe { self.buffer.functions.get_tensor.unwrap()(self.buffer, tensor, values.as_mut_ptr().cast(), 0, 16) };
        values
    }

    /// Computes the first `count` nodes of a graph.
    fn compute(&mut self, nodes: &[Ref], count: usize, uid: u64) -> i32 {
        Graph::with(nodes, 0..count, uid, |graph| (self.stream.compute)(&mut self.stream, graph))
    }

    fn temporaries(&self, nodes: &[Ref], count: usize, uid: u64) -> usize {
        let buffer_type = (self.device.buffer_type)(self.device);
        let program = Graph::with(nodes, 0..count, uid, |graph| translate::graph(graph, buffer_type)).unwrap().program;
        program.storages().iter().filter(|storage| storage.kind == StorageKind::Temporary).count()
    }

    fn supports(&self, tensor: &Tensor) -> bool {
        (self.device.supports_op)(self.device, tensor)
    }
}

fn keep(tensor: Tensor<'static>) -> Ref {
    Box::leak(Box::new(tensor))
}

#[test]
fn the_layouts_have_the_sizes_that_ggml_gives_them() {
    if cfg!(target_pointer_width = "64") {
        let sizes = [size_of::<Tensor>(), size_of::<Graph>(), size_of::<Buffer>(), size_of::<BufferType>()];
        assert_eq!(sizes, [336, 96, 144, 80]);
        assert_eq!([size_of::<abi::Stream>(), size_of::<abi::Device>(), size_of::<abi::Registry>()], [152, 136, 48]);
    }
}

#[test]
fn only_what_nobody_else_can_read_is_a_temporary() {
    let ggml = Ggml::new();
    let x = ggml.input(0, [1.0; 4]);
    let graph = |change: fn(&mut Tensor)| {
        let mut square = ggml.tensor(op::SQR, &[x], 128);
        change(&mut square);
        let square = keep(square);
        let view = keep(Tensor { owner: Some(square), ..ggml.tensor(op::RESHAPE, &[square], 128) });
        let sum = ggml.node(op::ADD, &[view, x], 256);
        [square, view, sum, ggml.node(op::MUL, &[sum, x], 384), ggml.node(op::SQRT, &[view], 512)]
    };
    let plain = graph(|_| {});
    assert_eq!(ggml.temporaries(&plain, 5, 1), 2);
    assert_eq!(ggml.temporaries(&plain, 4, 1), 1, "a later slice reads the square through its view");
    assert_eq!(ggml.temporaries(&plain, 5, 0), 1, "a callback may read the last node's sources");
    assert_eq!(ggml.temporaries(&plain[..2], 2, 1), 0, "a view that nothing uses is a result");
    assert_eq!(ggml.temporaries(&graph(|square| square.flags |= flag::OUTPUT), 5, 1), 1);
}

#[test]
fn a_result_may_reuse_the_bytes_of_its_inputs() {
    // The same bytes, some of them, and an address that is no multiple of a binding's alignment.
    for offset in [0, 8, 12, 20] {
        let mut ggml = Ggml::new();
        let (x, y) = (ggml.input(0, [1.0, 2.0, 3.0, 4.0]), ggml.input(16, [10.0; 4]));
        let square = ggml.node(op::SQR, &[x], 128);
        let sum = ggml.node(op::ADD, &[square, y], 128);
        let product = ggml.node(op::MUL, &[sum, x], offset);
        assert_eq!(ggml.compute(&[square, sum, product], 3, 1), status::SUCCESS);
        assert_eq!(ggml.read(product), [11.0, 28.0, 57.0, 104.0]);
    }
}

#[test]
fn a_graph_of_a_known_structure_runs_on_its_own_tensors() {
    let mut ggml = Ggml::new();
    for (uid, start, value) in [(1, 0, 2.0), (2, 256, 3.0), (0, 512, 4.0), (0, 768, 5.0), (1, 0, 6.0)] {
        let square = ggml.node(op::SQR, &[ggml.input(start, [value; 4])], start + 128);
        assert_eq!(ggml.compute(&[square], 1, uid), status::SUCCESS);
        assert_eq!(ggml.read(square), [value * value; 4]);
    }
}

#[test]
fn a_remembered_graph_does_not_keep_a_freed_buffer() {
    let mut ggml = Ggml::new();
    let square = ggml.node(op::SQR, &[ggml.input(0, [2.0; 4])], 128);
    assert_eq!(ggml.compute(&[square], 1, 1), status::SUCCESS);
    let memory = Arc::downgrade(&buffer::locate(square, (ggml.device.buffer_type)(ggml.device)).unwrap().buffer);
    // SAFETY: the buffer is not used again.
    unsafe { ggml.buffer.functions.free.unwrap()(ggml.buffer) };
    assert_eq!(memory.strong_count(), 0);
}

#[test]
fn a_node_without_the_compute_flag_is_skipped() {
    let mut ggml = Ggml::new();
    let old = ggml.input(128, [7.0; 4]);
    let square = keep(Tensor { flags: 0, ..ggml.tensor(op::SQR, &[ggml.input(0, [2.0; 4])], 128) });
    assert_eq!(ggml.compute(&[square], 1, 1), status::SUCCESS);
    assert_eq!(ggml.read(old), [7.0; 4]);
}

#[test]
fn what_is_not_understood_is_refused() {
    let ggml = Ggml::new();
    let x = keep(Tensor { buffer: None, address: 0, ..ggml.tensor(op::NONE, &[], 0) });
    let softmax = || Tensor { buffer: None, address: 0, ..ggml.tensor(op::SOFT_MAX, &[x], 0) };
    assert!(ggml.supports(&softmax()));
    for change in [
        (|node| node.params[2] = 1) as fn(&mut Tensor),
        |node| node.sources[3] = node.sources[0],
        |node| node.sources[0] = None,
        |node| node.dtype = 1000,
        |node| node.lengths[1] = -1,
        |node| node.op = 1000,
    ] {
        let mut node = softmax();
        change(&mut node);
        assert!(!ggml.supports(&node));
    }
    assert!(ggml.supports(&Tensor { dtype: 1000, ..ggml.tensor(op::VIEW, &[x], 0) }));
}

#[test]
fn failures_are_statuses() {
    let mut ggml = Ggml::new();
    let buffer_type = (ggml.device.buffer_type)(ggml.device);
    assert!((buffer_type.allocate)(buffer_type, usize::MAX / 2).is_null());

    let foreign = Ggml::new().input(0, [1.0; 4]);
    assert_eq!(ggml.compute(&[ggml.node(op::SQR, &[foreign], 128)], 1, 0), status::FAILED);

    let square = ggml.node(op::SQR, &[ggml.input(0, [2.0; 4])], 128);
    let outside = ggml.input(1 << 20, [1.0; 4]);
    assert!(ggml.read(outside)[0].is_nan());
    assert_eq!(ggml.compute(&[square], 1, 0), status::FAILED, "after a failed copy");
    assert_eq!(ggml.compute(&[square], 1, 0), status::SUCCESS);
}

#[test]
fn every_stream_learns_of_a_failed_copy() {
    let mut ggml = Ggml::new();
    let square = ggml.node(op::SQR, &[ggml.input(0, [2.0; 4])], 128);
    let other = (ggml.device.open)(ggml.device, ptr::null()).unwrap();
    ggml.input(1 << 20, [1.0; 4]);
    assert_eq!([0; 2].map(|uid| ggml.compute(&[square], 1, uid)), [status::FAILED, status::SUCCESS]);
    ggml.stream = other;
    assert_eq!([0; 2].map(|uid| ggml.compute(&[square], 1, uid)), [status::FAILED, status::SUCCESS]);
    ggml.stream = (ggml.device.open)(ggml.device, ptr::null()).unwrap();
    assert_eq!(ggml.compute(&[square], 1, 0), status::SUCCESS, "a later stream starts clean");
}

#[test]
fn a_weight_that_failed_to_load_fails_every_computation() {
    let mut ggml = Ggml::with_usage(usage::WEIGHTS);
    let square = ggml.node(op::SQR, &[ggml.input(0, [2.0; 4])], 128);
    assert_eq!(ggml.compute(&[square], 1, 1), status::SUCCESS);
    ggml.input(1 << 20, [1.0; 4]);
    assert_eq!([(); 3].map(|()| ggml.compute(&[square], 1, 1)), [status::FAILED; 3]);
}

#[test]
fn work_in_place_is_left_to_whoever_computes_the_tensor() {
    let ggml = Ggml::new();
    let unplaced = |op, sources: &[Ref]| Tensor { buffer: None, address: 0, ..ggml.tensor(op, sources, 0) };
    for (owner_op, expected) in [(op::SQR, true), (1000, false)] {
        let owner = keep(unplaced(owner_op, &[ggml.input(0, [1.0; 4])]));
        assert_eq!(ggml.supports(&Tensor { owner: Some(owner), ..unplaced(op::SQRT, &[owner]) }), expected);
    }
}

#[test]
fn the_abort_callback_stops_a_computation() {
    extern "C" fn always(_: *mut std::ffi::c_void) -> bool {
        true
    }
    let mut ggml = Ggml::new();
    let square = ggml.node(op::SQR, &[ggml.input(0, [2.0; 4])], 128);
    for (callback, expected) in [(Some(always as _), status::ABORTED), (None, status::SUCCESS)] {
        // SAFETY: the callback ignores its data.
        unsafe { stream::set_abort_callback(&mut ggml.stream, callback, ptr::null_mut()) };
        assert_eq!(ggml.compute(&[square], 1, 1), expected);
    }
}
