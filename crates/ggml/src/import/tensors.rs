//! Our views and nodes as ggml's tensors.

use super::api::RawTensor;
use super::lower::Node;
use crate::codes::op;
use crate::graph::{Tensor, flag};
use std::ptr;
use tensorite_base::{Result, View};

/// Owns tensors. They point at each other and ggml writes to them, so they are only ever reached through pointers.
#[derive(Default)]
pub(super) struct Tensors(Vec<RawTensor>);

// SAFETY: they are plain data that this owns, and a shared reference gives no way to them.
unsafe impl Send for Tensors {}

impl Tensors {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// A tensor with no memory and the layout of a view of at most four axes.
    pub(super) fn leaf(&mut self, view: &View) -> RawTensor {
        let (mut lengths, mut strides, mut next) = ([1; 4], [0; 4], view.dtype.block_bytes());
        for axis in 0..4 {
            let own = view.rank().checked_sub(axis + 1).map(|own| (view.shape[own], view.strides[own]));
            let (len, stride) = own.unwrap_or((1, 0));
            let steps = if axis == 0 { len / view.dtype.block_len() } else { len };
            // ggml tells layouts apart by their strides, even those of an axis that never moves.
            (lengths[axis], strides[axis]) = (len as i64, if steps > 1 { stride } else { next });
            next = strides[axis].saturating_mul(steps);
        }
        // ggml would take the time to make a name up.
        let mut name = [0; 64];
        name[0] = b't';
        self.0.push(Box::into_raw(Box::new(Tensor {
            dtype: view.dtype.id(),
            buffer: None,
            lengths,
            strides,
            op: op::NONE,
            params: [0; 16],
            flags: 0,
            sources: [None; 10],
            owner: None,
            offset_in_owner: 0,
            address: 0,
            name,
            extra: 0,
            padding: [0; 8],
        })));
        self.0[self.0.len() - 1]
    }

    /// Likewise, so many bytes into another tensor's memory.
    pub(super) fn within(&mut self, view: &View, owner: RawTensor, offset: usize) -> RawTensor {
        let tensor = self.leaf(view);
        // SAFETY: it was made just now, and an optional reference has the layout of a pointer.
        unsafe {
            (&raw mut (*tensor).owner).cast::<RawTensor>().write(owner);
            (*tensor).offset_in_owner = offset;
        }
        tensor
    }

    /// A node with a leaf for each source. No node is another's source, so a library fuses none of them away.
    pub(super) fn node(
        &mut self,
        node: &Node,
        mut leaf: impl FnMut(&mut Self, &View) -> Result<RawTensor>,
    ) -> Result<RawTensor> {
        let mut sources = [ptr::null_mut(); 10];
        for (source, view) in sources.iter_mut().zip(&node.sources) {
            *source = view.as_ref().map_or(Ok(ptr::null_mut()), |view| leaf(self, view))?;
        }
        let tensor = leaf(self, &node.output)?;
        // SAFETY: as above.
        unsafe {
            (&raw mut (*tensor).sources).cast::<[RawTensor; 10]>().write(sources);
            ((*tensor).op, (*tensor).params, (*tensor).flags) = (node.op, node.params, flag::COMPUTE);
        }
        Ok(tensor)
    }
}

impl Drop for Tensors {
    fn drop(&mut self) {
        // SAFETY: each came from a box, once.
        self.0.drain(..).for_each(|tensor| drop(unsafe { Box::from_raw(tensor) }));
    }
}
