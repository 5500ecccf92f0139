//! ggml's tensors and graphs, as its `ggml.h` and `ggml-impl.h` lay them out.

use crate::abi::Buffer;
use crate::codes::op;
use std::ffi::c_int;
use std::{ptr, slice};
use tensorite_base::{DType, Dims, Error, Result, StorageId, View};

pub(crate) mod flag {
    pub(crate) const INPUT: i32 = 1;
    pub(crate) const OUTPUT: i32 = 2;
    pub(crate) const COMPUTE: i32 = 16;
}

/// `ggml_tensor`. Its axes are innermost first.
#[repr(C)]
pub(crate) struct Tensor<'a> {
    pub dtype: u32,
    pub buffer: Option<&'a Buffer>,
    pub lengths: [i64; 4],
    pub strides: [usize; 4],
    pub op: c_int,
    pub params: [i32; 16],
    pub flags: i32,
    pub sources: [Option<&'a Tensor<'a>>; 10],
    /// The tensor that owns the memory, if this one does not.
    pub owner: Option<&'a Tensor<'a>>,
    pub offset_in_owner: usize,
    pub address: usize,
    pub name: [u8; 64],
    pub extra: usize,
    pub padding: [u8; 8],
}

/// Tells tensors apart: it is their address.
pub(crate) type TensorId = usize;

impl<'a> Tensor<'a> {
    pub(crate) fn id(&self) -> TensorId {
        ptr::from_ref(self).addr()
    }

    /// The tensor that owns the memory.
    pub(crate) fn root(&self) -> &Self {
        self.owner.unwrap_or(self)
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &'a Self> {
        self.sources.into_iter().flatten()
    }

    pub(crate) fn name(&self) -> String {
        String::from_utf8_lossy(self.name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lengths.contains(&0)
    }

    /// Whether anything must be computed for it: not so for leaves, views and empty tensors.
    pub(crate) fn has_work(&self) -> bool {
        !matches!(self.op, op::NONE | op::RESHAPE | op::VIEW | op::PERMUTE | op::TRANSPOSE) && !self.is_empty()
    }

    /// The tensor's layout, if it starts at this place.
    pub(crate) fn view(&self, storage: StorageId, offset: usize) -> Result<View> {
        let unknown = || Error::unsupported(format!("ggml's type {} is unknown", self.dtype));
        let outermost_first = |[a, b, c, d]: [usize; 4]| Dims::from([d, c, b, a]);
        let view = View {
            storage,
            offset,
            dtype: DType::from_id(self.dtype).ok_or_else(unknown)?,
            shape: outermost_first(self.lengths.map(|len| len as usize)),
            strides: outermost_first(self.strides),
        };
        view.ty().bytes()?;
        // An axis of length 1 may have any stride, and views of the same bytes should compare equal.
        Ok(if view.is_contiguous() { View { offset, ..View::contiguous(storage, view.ty()) } } else { view })
    }

    /// The bytes from its first value to its last.
    pub(crate) fn bytes(&self) -> Result<usize> {
        Ok(self.view(StorageId(0), 0)?.span().end)
    }
}

/// `ggml_cgraph`: a whole graph, or a slice of one that shares its counts of uses.
#[repr(C)]
pub(crate) struct Graph<'a> {
    capacity: c_int,
    node_count: c_int,
    leaf_count: c_int,
    nodes: *const &'a Tensor<'a>,
    gradients_and_leaves: [usize; 3],
    /// One for each slot of the hash set that follows.
    use_counts: *const i32,
    slot_count: usize,
    slots_in_use: *const u32,
    slots: *const TensorId,
    order: c_int,
    /// The same for as long as the graph is, or 0 if nobody keeps track.
    pub uid: u64,
}

impl<'a> Graph<'a> {
    /// In the order of evaluation.
    pub(crate) fn nodes(&self) -> &[&'a Tensor<'a>] {
        match usize::try_from(self.node_count) {
            // SAFETY: a graph comes from the host, which has this many nodes there.
            Ok(count @ 1..) => unsafe { slice::from_raw_parts(self.nodes, count) },
            _ => &[],
        }
    }

    /// How many times the whole graph has this tensor as a source, if it kept count.
    pub(crate) fn uses(&self, tensor: TensorId) -> Option<usize> {
        let count = if self.use_counts.is_null() { 0 } else { self.slot_count };
        let first = (tensor >> 4).checked_rem(count)?;
        // SAFETY: the host has a bit for each slot, and a key and a count for each that is in use.
        unsafe {
            let in_use = |&slot: &usize| *self.slots_in_use.add(slot / 32) >> (slot % 32) & 1 == 1;
            let slot = (first..count).chain(0..first).take_while(in_use).find(|&slot| *self.slots.add(slot) == tensor);
            usize::try_from(*self.use_counts.add(slot?)).ok()
        }
    }

    /// Lends `body` the slice `range` of a graph of these nodes, with the uses counted as ggml counts them.
    #[cfg(test)]
    pub(crate) fn with<R>(
        nodes: &[&'a Tensor<'a>],
        range: std::ops::Range<usize>,
        uid: u64,
        body: impl FnOnce(&Self) -> R,
    ) -> R {
        const SLOTS: usize = 61;
        let (mut slots, mut in_use, mut counts) = ([0; SLOTS], [0u32; 2], [0; SLOTS]);
        let uses = nodes.iter().flat_map(|node| node.sources()).map(|source| (source.id(), 1));
        for (id, uses) in nodes.iter().map(|node| (node.id(), 0)).chain(uses) {
            let slot = (id >> 4..).map(|slot| slot % SLOTS).find(|&slot| [0, id].contains(&slots[slot])).unwrap();
            (slots[slot], counts[slot]) = (id, counts[slot] + uses);
            in_use[slot / 32] |= 1 << (slot % 32);
        }
        body(&Self {
            capacity: 0,
            node_count: range.len() as c_int,
            leaf_count: 0,
            nodes: nodes[range].as_ptr(),
            gradients_and_leaves: [0; 3],
            use_counts: counts.as_ptr(),
            slot_count: SLOTS,
            slots_in_use: in_use.as_ptr(),
            slots: slots.as_ptr(),
            order: 0,
            uid,
        })
    }
}
