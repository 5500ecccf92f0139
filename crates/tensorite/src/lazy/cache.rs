//! What an evaluator keeps for reuse, within bounds.

use crate::{Tensor, TensorType};
use rustc_hash::FxHashMap;
use std::{borrow::Borrow, hash::Hash, mem};

/// A map that forgets what has not been used while new entries of `budget` in weight came in.
pub(super) struct Recent<K, V> {
    young: FxHashMap<K, (V, usize)>,
    old: FxHashMap<K, (V, usize)>,
    weight: usize,
    budget: usize,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub(super) fn new(budget: usize) -> Self {
        Self { young: FxHashMap::default(), old: FxHashMap::default(), weight: 0, budget }
    }

    pub(super) fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        if !self.old.is_empty()
            && let Some((key, (value, weight))) = self.old.remove_entry(key)
        {
            return Some(self.insert(key, value, weight));
        }
        self.young.get_mut(key).map(|(value, _)| value)
    }

    pub(super) fn insert(&mut self, key: K, value: V, weight: usize) -> &mut V {
        if self.weight > self.budget {
            (self.old, self.weight) = (mem::take(&mut self.young), 0);
        }
        self.weight += weight;
        &mut self.young.entry(key).insert_entry((value, weight)).into_mut().0
    }
}

/// The tensors of arrays that are gone. Allocating one takes longer than a small op.
#[derive(Default)]
pub(super) struct Spares {
    tensors: FxHashMap<TensorType, Vec<Tensor>>,
    bytes: usize,
}

impl Spares {
    const MOST_BYTES: usize = 256 << 20;

    /// A tensor takes whole pages, and some of the system's mappings.
    fn cost(ty: TensorType) -> usize {
        ty.bytes().unwrap_or(usize::MAX).max(64 << 10)
    }

    pub(super) fn keep(&mut self, tensor: Tensor) {
        let cost = Self::cost(tensor.ty());
        if cost <= Self::MOST_BYTES {
            if self.bytes + cost > Self::MOST_BYTES {
                *self = Self::default();
            }
            self.bytes += cost;
            self.tensors.entry(tensor.ty()).or_default().push(tensor);
        }
    }

    /// It holds stale values.
    pub(super) fn take(&mut self, ty: TensorType) -> Option<Tensor> {
        self.tensors.get_mut(&ty)?.pop().inspect(|_| self.bytes -= Self::cost(ty))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let mut recent = Recent::new(10);
        recent.insert(0, (), 1);
        for key in 1..100 {
            recent.insert(key, (), 1);
            assert!(recent.get(&0).is_some());
        }
        assert!(recent.get(&1).is_none() && recent.young.len() + recent.old.len() <= 22);
    }
}
