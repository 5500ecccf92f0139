//! Sorts a product's input rows into blocks that each meet one weight matrix.

use crate::kernels::layout::Layout;
use crate::kernels::pieces;
use crate::memory::Memory;
use crate::region::Scratch;
use tensorite_base::{Result, ensure};

/// The most rows in a block: its records for one slab, and its sums, stay in the second-level cache.
/// It is a multiple of every kernel's tile.
pub(super) const BLOCK_ROWS: usize = 288;

pub(super) struct Routing {
    pub rows: usize,
    /// The batches of a plain product, or the experts.
    pub matrices: usize,
    pub experts: Option<Layout>,
}

/// One run's order of rows.
pub(super) struct Routes<'a> {
    /// The row in each slot. A matrix's rows have neighbouring slots.
    pub rows: &'a [usize],
    /// Each block's matrix, first slot and length. Rows with no expert have the matrix past the last.
    pub blocks: &'a [[usize; 3]],
}

impl Routing {
    /// The most rows that a block can have.
    pub(super) fn block_rows(&self) -> usize {
        BLOCK_ROWS.min(if self.experts.is_some() { self.rows } else { self.rows / self.matrices })
    }

    fn lengths(&self) -> [usize; 3] {
        [self.rows, self.matrices + 1, 3 * (self.rows.min(self.matrices + 1) + self.rows / BLOCK_ROWS)]
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.lengths().map(Scratch::size::<usize>).iter().sum()
    }

    /// A counting sort, which keeps each matrix's rows in order.
    pub(super) fn route<'a>(&self, memory: &Memory, scratch: &mut Scratch<'a>) -> Result<Routes<'a>> {
        let [rows, next_slots, blocks] = self.lengths().map(|len| scratch.take::<usize>(len));
        let blocks = blocks.as_chunks_mut().0;
        let matrix_of = |row: usize| match &self.experts {
            None => Ok(row / (self.rows / self.matrices)),
            Some(ids) => {
                let (id, experts) = (ids.integer(memory, row), self.matrices);
                ensure!((-1..experts as i64).contains(&id), "expert {id} is not among {experts}");
                Ok(usize::try_from(id).unwrap_or(experts))
            }
        };
        next_slots.fill(0);
        for row in 0..self.rows {
            next_slots[matrix_of(row)?] += 1;
        }
        let (mut first, mut count) = (0, 0);
        for (matrix, next_slot) in next_slots.iter_mut().enumerate() {
            let len = std::mem::replace(next_slot, first);
            for slots in pieces(first..first + len, BLOCK_ROWS) {
                blocks[count] = [matrix, slots.start, slots.len()];
                count += 1;
            }
            first += len;
        }
        for row in 0..self.rows {
            let slot = &mut next_slots[matrix_of(row)?];
            rows[*slot] = row;
            *slot += 1;
        }
        Ok(Routes { rows, blocks: &blocks[..count] })
    }
}
