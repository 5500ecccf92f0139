//! Makes a product's input ready for [`gemm`](super::gemm) or [`experts`](super::experts), with the kernels of `kernels/prepare.cu`.

use super::encoder::{Block, Derived, Encoder};
use super::product::Groups;
use super::{narrow, no_kernel, threads_for};
use crate::args::{Batch, CHUNK, Input, PREPARE_THREADS, PrepareArgs, Prepared, RouteArgs};
use crate::kernels::Function;
use bytemuck::Zeroable;
use tensorite_base::{Result, View};

/// One token's chunk.
pub(super) const LINE_BYTES: usize = 2 * CHUNK as usize;
/// A group's slots start at a multiple of this, where the swizzle starts again.
const SLOT_ALIGNMENT: usize = 8;
/// Their counts must fit in shared memory.
const MOST_EXPERTS: usize = 4095;
const WORD: usize = size_of::<u32>();

/// Sorts the input's rows into batches of at most `tokens`, and stores them as `f16`.
pub(super) fn prepare(encoder: &mut Encoder, groups: &Groups, input: Input, tokens: usize) -> Result<Prepared> {
    let (rows, group_slots) = (groups.count * groups.tokens, groups.tokens.next_multiple_of(SLOT_ALIGNMENT));
    let (slots, batches) = match groups.experts() {
        Some((_, count)) if count > MOST_EXPERTS => {
            return Err(no_kernel(format_args!("{count} experts; the limit is {MOST_EXPERTS}")));
        }
        Some((_, count)) => {
            // Each expert that has rows, and id -1, may leave a batch and some slots unfilled.
            let used = rows.min(count + 1);
            (rows + used * (SLOT_ALIGNMENT - 1), rows / tokens + used)
        }
        None => (groups.count * group_slots, groups.count * groups.tokens.div_ceil(tokens)),
    };
    let mut prepared = Prepared {
        slots: narrow(slots, "rows in a product")?,
        batch_count: batches as u32,
        batch_rows: tokens as u32,
        tokens: groups.tokens as u32,
        group_slots: group_slots as u32,
        depth: groups.depth as u32,
        ..Prepared::zeroed()
    };
    if let Some(experts) = groups.experts() {
        prepared = route(encoder, prepared, rows, experts)?;
    }
    prepared.values = encoder.scratch(&[groups.depth.div_ceil(CHUNK as usize), slots, LINE_BYTES]);
    prepared.scales = encoder.scratch(&[slots, size_of::<f32>()]);

    // A few rows leave the device idle, so each has more threads.
    let values_each = if rows > encoder.hardware.multiprocessors { 16 } else { 8 };
    let threads = threads_for(groups.depth.div_ceil(values_each)).min(PREPARE_THREADS);
    let args = PrepareArgs { input, prepared, are_plain: input.has_plain_rows(groups.depth).into() };
    encoder.launch(Block(Function("prepare", c"prepare"), threads, 32 * WORD), rows, args).map(|()| prepared)
}

/// Adds the tables that sort rows by their experts. A layer's products share them.
fn route(encoder: &mut Encoder, prepared: Prepared, rows: usize, (ids, count): (View, usize)) -> Result<Prepared> {
    let slots = prepared.slots as usize;
    let with_tables = |start: u64| {
        let at = |word: usize| start.wrapping_add((word * WORD) as u64);
        Prepared { row_slots: start, slot_rows: at(rows), batches: at(rows + slots), ..prepared }
    };
    let bytes = (rows + slots) * WORD + (prepared.batch_count as usize + 1) * size_of::<Batch>();
    let make = |encoder: &mut Encoder, start| {
        let args = RouteArgs { experts: encoder.ids(&ids, count), prepared: with_tables(start), rows: rows as u64 };
        // Two words for each expert, for id -1, and for each warp.
        encoder.launch(Block(Function("prepare", c"route"), 1024, 2 * (count + 1 + 32) * WORD), 1, args)
    };
    encoder.derive(Derived::Routes(ids, count, prepared.batch_rows), &[bytes], make).map(with_tables)
}
