//! Which layers each rank holds. Rank 1 has the first and rank 0 the last, so logits are made where they are read.

use super::Ranks;
use crate::layout::{Header, home_of};
use crate::weights::{EMBEDDING, OUTPUT};
use std::ops::Range;
use tensorite::{Result, ensure};

/// This rank's layers, chosen so that all ranks hold about as many bytes of weights.
pub(crate) fn layers_of(ranks: &Ranks, header: &Header) -> Result<Range<usize>> {
    let (layers, count) = (header.config.layers, ranks.count());
    // Layers that read another's cache stay with it, and so do all between.
    let first_shared = header.config.model.layers.iter().filter_map(|layer| layer.borrows_from()).min();
    let units = first_shared.map_or(layers, |layer| layer + 1);
    let joined = first_shared.map_or(String::new(), |layer| format!(", and those from {layer} on share their caches"));
    ensure!(count <= units, "{count} ranks cannot share {layers} layers: each needs one{joined}");
    let (tensors, mut bytes) = (header.inventory.tensors(), vec![0; units]);
    let is_tied = !tensors.iter().any(|tensor| tensor.name == format!("{OUTPUT}.weight"));
    for tensor in tensors {
        let (size, is_embedding) = (tensor.ty.bytes()? as u64, tensor.name == format!("{EMBEDDING}.weight"));
        bytes[home_of(&tensor.name, units)] += size;
        if is_embedding && is_tied {
            bytes[units - 1] += size;
        }
    }
    let (mut cuts, stage) = (cuts(&bytes, count), (ranks.own() + count - 1) % count);
    cuts[count] = layers;
    Ok(cuts[stage]..cuts[stage + 1])
}

/// Where each of `count` parts starts, and where the last ends. Each takes the nearest to its share of what is left.
fn cuts(sizes: &[u64], count: usize) -> Vec<usize> {
    let mut cuts = vec![0];
    for later in (0..count).rev() {
        let rest = &sizes[cuts[cuts.len() - 1]..];
        let share = rest.iter().sum::<u64>() / (later as u64 + 1);
        let lens = (1..=rest.len() - later).rev();
        let len = lens.min_by_key(|&len| rest[..len].iter().sum::<u64>().abs_diff(share));
        cuts.push(sizes.len() - rest.len() + len.expect("there is a size for each part"));
    }
    cuts
}

#[cfg(test)]
mod tests {
    use super::cuts;

    #[test]
    fn parts_are_even_and_none_is_empty() {
        assert_eq!(cuts(&[1; 6], 3), [0, 2, 4, 6]);
        assert_eq!(cuts(&[1, 1, 1, 1, 4], 2), [0, 4, 5]);
        assert_eq!(cuts(&[100, 1, 1, 1, 1], 3), [0, 1, 3, 5]);
        assert_eq!(cuts(&[1, 1, 100], 3), [0, 1, 2, 3]);
    }
}
