//! What is remembered serves the same graph or node again, and no other.

use super::watched::{Watched, WatchedBackend};
use super::*;
use crate::content::Speller;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

type Change = fn(&mut Tensor<'static>);

fn watched() -> (Ggml, Arc<Watched>) {
    let device = Watched::new();
    (Ggml::on(WatchedBackend(Arc::clone(&device)), usage::COMPUTE), device)
}

fn changed(mut tensor: Tensor<'static>, change: Change) -> Ref {
    change(&mut tensor);
    keep(tensor)
}

/// A sum of a leaf and a view of another, and its square. The changes are to the owner, the view and the sum.
fn graph(ggml: &Ggml, changes: [Change; 3]) -> [Ref; 2] {
    let owner = changed(ggml.tensor(op::NONE, &[], 0), changes[0]);
    let view = changed(Tensor { owner: Some(owner), ..ggml.tensor(op::VIEW, &[owner], 0) }, changes[1]);
    let sum = changed(ggml.tensor(op::ADD, &[view, ggml.node(op::NONE, &[], 64)], 128), changes[2]);
    [sum, ggml.node(op::SQR, &[sum], 256)]
}

fn words(ggml: &Ggml, nodes: &[Ref], count: usize, uid: u64) -> Vec<u64> {
    let buffer_type = (ggml.device.buffer_type)(ggml.device);
    Graph::with(nodes, 0..count, uid, |graph| Speller::default().graph(graph, buffer_type).to_vec())
}

#[test]
fn every_difference_shows_in_the_content() {
    const NONE: Change = |_| {};
    let of_any: [Change; 9] = [
        |own| own.dtype = 1,
        |own| own.op = op::MUL,
        |own| own.lengths[3] = 2,
        |own| own.strides[3] = 32,
        |own| own.params[0] = 1,
        |own| own.params[1] = 1,
        |own| own.params[14] = 1,
        |own| own.params[15] = 1,
        |own| own.buffer = None,
    ];
    let of_places: [Change; 3] = [|own| own.address += 16, |own| own.flags = 0, |own| own.flags |= flag::OUTPUT];
    let of_edges: [(usize, Change); 6] = [
        (1, |view| view.offset_in_owner = 16),
        (1, |view| view.owner = None),
        (2, |sum| sum.sources.swap(0, 1)),
        (2, |sum| sum.sources.swap(1, 9)),
        (2, |sum| sum.sources[1] = sum.sources[0]),
        (2, |sum| sum.owner = sum.sources[1]),
    ];
    let everywhere = |changes: &[Change]| Vec::from_iter(changes.iter().flat_map(|&own| [0, 1, 2].map(|at| (at, own))));
    let ggml = Ggml::new();
    let with = |(at, change): (usize, Change)| graph(&ggml, [0, 1, 2].map(|own| if own == at { change } else { NONE }));
    let alone = |nodes: [Ref; 2]| Speller::default().alone(nodes[0]).to_vec();

    let plain = with((0, NONE));
    let (mut graphs, mut nodes) = (HashSet::from([words(&ggml, &plain, 2, 1)]), HashSet::from([alone(plain)]));
    assert!(graphs.contains(&words(&ggml, &with((2, |sum| sum.name[0] = b'a')), 2, 2)), "rebuilt, with another uid");
    for (index, change) in everywhere(&of_any).into_iter().chain(of_edges).enumerate() {
        assert!(graphs.insert(words(&ggml, &with(change), 2, 1)) && nodes.insert(alone(with(change))), "{index}");
    }
    for (index, change) in everywhere(&of_places).into_iter().enumerate() {
        assert!(graphs.insert(words(&ggml, &with(change), 2, 1)) && nodes.contains(&alone(with(change))), "{index}");
    }
    assert!(graphs.insert(words(&ggml, &plain, 2, 0)), "with no uid");
    let later = ggml.node(op::SQRT, &[plain[0]], 384);
    assert!(graphs.insert(words(&ggml, &[plain[0], plain[1], later], 2, 1)), "with a reader in a later slice");
    let buffer = Buffer { functions: BufferFunctions::default(), usage: 0, ..*ggml.buffer };
    let unmarked = Ggml { buffer: Box::leak(Box::new(buffer)), ..Ggml::new() };
    assert!(graphs.insert(words(&ggml, &graph(&unmarked, [NONE; 3]), 2, 1)), "in a buffer with another usage");
}

#[test]
fn graphs_that_differ_a_little_each_get_their_own_results() {
    let cases: [(Change, usize, f32); 6] = [
        (|_| {}, 256, 3.0),
        (|own| own.op = op::ADD, 256, 7.0),
        (|own| own.sources.swap(0, 1), 256, -3.0),
        (|own| own.address += 128, 384, 3.0),
        (|own| own.flags = 0, 256, 0.0),
        (|own| (own.op, own.sources[1], own.params[0]) = (op::FILL, None, 9f32.to_bits().cast_signed()), 256, 9.0),
    ];
    let mut ggml = Ggml::new();
    for (uid, (change, offset, expected)) in (1..).zip(cases.repeat(2)) {
        let sources = [ggml.input(0, [5.0; 4]), ggml.input(128, [2.0; 4])];
        let result = ggml.input(offset, [0.0; 4]);
        assert_eq!(ggml.compute(&[changed(ggml.tensor(op::SUB, &sources, 256), change)], 1, uid), status::SUCCESS);
        assert_eq!(ggml.read(result), [expected; 4], "{uid}");
    }
}

#[test]
fn the_same_graph_in_another_buffer_runs_there() {
    let mut ggml = Ggml::new();
    let buffer_type = (ggml.device.buffer_type)(ggml.device);
    for (uid, value) in [(1, 2.0), (2, 3.0)] {
        // SAFETY: `new_buffer` never frees what it makes.
        ggml.buffer = unsafe { (buffer_type.allocate)(buffer_type, 1024).as_ref() }.unwrap();
        let square = ggml.node(op::SQR, &[ggml.input(0, [value; 4])], 128);
        assert_eq!(ggml.compute(&[square], 1, uid), status::SUCCESS);
        assert_eq!(ggml.read(square), [value * value; 4]);
    }
}

#[test]
fn constants_are_shared_until_too_much_is_remembered() {
    let (mut ggml, device) = watched();
    let x = ggml.input(0, [0.0; 4]);
    // Gives the number of new buffers.
    let mut fill = |value: f32, offset| {
        let (before, mut node) = (device.allocations.load(Relaxed), ggml.tensor(op::FILL, &[x], offset));
        node.params[0] = value.to_bits().cast_signed();
        let node = keep(node);
        assert_eq!((ggml.compute(&[node], 1, 0), ggml.read(node)), (status::SUCCESS, [value; 4]));
        device.allocations.load(Relaxed) - before
    };
    assert_eq!([fill(-1.0, 128), fill(-1.0, 128), fill(-1.0, 256), fill(-2.0, 128)], [1, 0, 0, 1]);
    (0..25_000).for_each(|value| _ = fill(value as f32, 128));
    assert_eq!(fill(-1.0, 128), 1);
}

#[test]
fn the_device_is_asked_once_about_nodes_that_are_alike() {
    let (ggml, device) = watched();
    for offset in [0, 256, 512] {
        let mut square = ggml.tensor(op::SQR, &[ggml.node(op::NONE, &[], offset)], offset + 128);
        assert!(ggml.supports(&square));
        square.params[15] = 1;
        assert!(!ggml.supports(&square));
    }
    assert_eq!(device.questions.load(Relaxed), 1);
}
