//! Fetches and packs a weight with several threads, each on the node that will read what it writes.

use crate::kernels::matmul::Packing;
use crate::topology::Topology;
use std::sync::{Mutex, PoisonError};
use std::thread;
use tensorite_base::{Error, ErrorKind, Result, Source};

/// Weights are fetched and packed in pieces that stay in the second-level cache.
const PIECE: usize = 128 << 10;
/// Less than this for each thread, and starting one costs more than it saves.
const PER_THREAD: usize = 1 << 20;

/// Runs of panels, each with its offset in the weight.
type Parts<'a> = Vec<(usize, &'a mut [u8])>;

/// `matrix` is the bytes of whole panels that the nodes share out, one such run after another.
pub(crate) fn load(
    topology: &Topology,
    packing: Packing,
    source: &dyn Source,
    panels: &mut [u8],
    matrix: usize,
) -> Result<()> {
    let per_node = (panels.len() / PER_THREAD).min(topology.threads).div_ceil(topology.nodes()).max(1);
    let shares = share_out(topology, per_node, panels, matrix, packing.panel_bytes());
    let shares: Vec<_> = shares.into_iter().map(Mutex::new).collect();
    let load_share = |share: &Mutex<Parts>| {
        let parts = std::mem::take(&mut *share.lock().unwrap_or_else(PoisonError::into_inner));
        load_parts(packing, source, parts)
    };
    // The caller's thread is not ours to move to another node, so it has a share only if there is one node.
    let (threads, helpers) = (shares.len(), shares.len() - usize::from(topology.nodes() == 1));
    thread::scope(|scope| {
        let spawn = |(index, share)| {
            let help = move || {
                topology.settle_on(index / per_node, threads);
                load_share(share)
            };
            thread::Builder::new().spawn_scoped(scope, help).ok()
        };
        // Where the system refuses more threads, the caller loads what is left.
        let started: Vec<_> = shares[..helpers].iter().enumerate().map_while(spawn).collect();
        let own = shares[started.len()..].iter().try_for_each(load_share);
        let panicked = |_| Error::new(ErrorKind::Internal, "a thread panicked while loading a weight");
        started.into_iter().map(|helper| helper.join().map_err(panicked)?).fold(own, Result::and)
    })
}

/// What each thread loads, node by node.
fn share_out<'a>(
    topology: &Topology,
    per_node: usize,
    mut rest: &'a mut [u8],
    matrix: usize,
    panel: usize,
) -> Vec<Parts<'a>> {
    let (mut shares, mut offset) = (Vec::from_iter((0..topology.nodes() * per_node).map(|_| Parts::new())), 0);
    while !rest.is_empty() {
        for (index, parts) in shares.iter_mut().enumerate() {
            let (count, own) = (topology.share(index / per_node, matrix / panel).len(), index % per_node);
            let part;
            (part, rest) = rest.split_at_mut(panel * (count * (own + 1) / per_node - count * own / per_node));
            offset += part.len();
            parts.push((offset - part.len(), part));
        }
    }
    shares
}

fn load_parts(packing: Packing, source: &dyn Source, parts: Parts) -> Result<()> {
    let size = packing.panel_bytes();
    let piece = PIECE.next_multiple_of(size);
    let mut fetched = vec![0; parts.iter().map(|part| part.1.len().min(piece)).max().unwrap_or(0)];
    for (offset, panels) in parts {
        for (index, panels) in panels.chunks_mut(piece).enumerate() {
            source.read_at(offset + index * piece, &mut fetched[..panels.len()])?;
            fetched.chunks(size).zip(panels.chunks_mut(size)).for_each(|(rows, panel)| packing.pack(rows, panel));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_loads_its_share_of_every_matrix() {
        let mut bytes = [0; 160];
        let shares = share_out(&Topology::made_up(&[&[0], &[1, 2, 3]]), 2, &mut bytes, 80, 10);
        let places = |parts: &Parts| Vec::from_iter(parts.iter().map(|(offset, part)| *offset..offset + part.len()));
        let expected = [[0..10, 80..90], [10..20, 90..100], [20..50, 100..130], [50..80, 130..160]];
        assert_eq!(Vec::from_iter(shares.iter().map(places)), expected);
    }
}
