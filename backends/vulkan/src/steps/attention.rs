//! Flash attention, for the shaders of `shaders/attention`.

use super::call::{Call, Use};
use super::encoder::Encoder;
use super::layout::{axes_of, has_aligned_rows};
use super::no_shader;
use crate::codes::{ACCESS_QUAD, ACCESS_SINGLE, MASK_ADDITIVE, MASK_CAUSAL, MASK_NONE};
use crate::hardware::{BASE_THREADS, Feature, Hardware, Shape};
use tensorite_base::{Attention, DType, Mask, Result, View};

/// The most queries whose sums a thread of the plain shader keeps.
const PLAIN_ROWS: usize = 8;
/// Threads for each compute unit, below which the keys are divided too.
const WANTED_THREADS: usize = 512;
/// With fewer keys, a part saves less than the dispatch that joins them costs.
const LEAST_KEYS: usize = 128;

/// A shader, and how it divides the work.
struct Choice {
    shader: &'static str,
    constants: Vec<(&'static str, usize)>,
    threads: usize,
    /// The queries of a workgroup.
    rows: usize,
    /// The workgroups that share the values' columns.
    bands: usize,
}

pub(super) fn encode(encoder: &mut Encoder, params: Attention, inputs: &[View], output: &View) -> Result<()> {
    let (hardware, (q, k, v)) = (encoder.hardware, (&inputs[0], &inputs[1], &inputs[2]));
    let outer = q.rank() - 3;
    let [tokens, heads, key_width] = [0, 1, 2].map(|axis| q.shape[outer + axis]);
    let [keys, key_heads, value_width] = [0, 1, 2].map(|axis| v.shape[outer + axis]);
    let (queries, rows) = (output.shape.elements() / value_width, tokens * (heads / key_heads));

    let has_blocks = |view: &View| matches!(view.dtype, DType::Q8_0 | DType::Q4_0);
    if let Some(cache) = [k, v].iter().find(|cache| !cache.dtype.is_float() && !has_blocks(cache)) {
        return Err(no_shader(format_args!("attention over a {} cache", cache.dtype)));
    }
    let quads =
        [q, k, v, output].iter().all(|own| has_blocks(own) || has_aligned_rows(own, 4 * own.dtype.block_bytes()));
    let gives_halves = |cache: &View| has_blocks(cache) || cache.dtype == DType::F16 && has_aligned_rows(cache, 16);
    let suits_matrices = quads && rows > PLAIN_ROWS && gives_halves(k) && gives_halves(v);
    let widths = [key_width, value_width];
    let choice =
        (hardware.matrices.filter(|_| suits_matrices).and_then(|shape| in_matrices(hardware, shape, rows, widths)))
            .or_else(|| plain(hardware, rows, widths, quads))
            .ok_or_else(|| no_shader(format_args!("heads of {key_width} values")))?;

    let row_tiles = rows.div_ceil(choice.rows);
    let wholes = (queries / rows * row_tiles).saturating_mul(choice.bands);
    let groups = WANTED_THREADS * hardware.compute_units / choice.threads;
    let wanted = groups / wholes / if choice.rows > PLAIN_ROWS { 2 } else { 1 };
    let parts = wanted.min(keys.div_ceil(LEAST_KEYS)).clamp(1, BASE_THREADS);

    let mut call = encoder.call();
    choice.constants.iter().for_each(|&(name, value)| _ = call.set(name, value));
    call.set("ROWS", choice.rows).set("KEY_WIDTH", key_width).set("VALUE_WIDTH", value_width).mark("ARGS");
    call.divisor(parts)?.divisor(row_tiles)?.divisor(key_heads)?.divisor(heads / key_heads)?;
    call.number(tokens)?.number(keys)?.float(params.scale);
    call.mask(params.mask, inputs.get(3))?.view("QUERIES", q, Use::Read, quads)?;
    call.cache("KEYS", k, quads)?.cache("VALUES", v, quads)?.view("SINK", output, Use::Write, quads)?;
    let operations = queries.saturating_mul(keys).saturating_mul(2 * (key_width + value_width));
    if parts == 1 {
        return encoder.dispatch(choice.shader, call, choice.threads, wholes).map(|()| encoder.weigh(operations));
    }
    let totals = encoder.scratch(DType::F32, &[queries, parts, 2])?;
    let sums = encoder.scratch(DType::F32, &[queries, parts, value_width])?;
    call.mark("PARTS").address(&totals, Use::Write).address(&sums, Use::Write);
    encoder.dispatch(choice.shader, call, choice.threads, wholes * parts)?;
    encoder.weigh(operations);

    let mut call = encoder.call();
    call.mark("ARGS").address(&totals, Use::Read).address(&sums, Use::Read).number(parts)?.number(value_width)?;
    call.view("SINK", output, Use::Write, false)?;
    encoder.dispatch("attention/combine", call, BASE_THREADS, queries)
}

fn plain(hardware: &Hardware, rows: usize, [key_width, value_width]: [usize; 2], quads: bool) -> Option<Choice> {
    // With a few rows the time is that of one thread's work, so that is spread thinly.
    let (threads, sharers, most_rows) = match rows {
        ..=PLAIN_ROWS => (hardware.most_threads.min(2 * BASE_THREADS), 4, PLAIN_ROWS / 2),
        _ => (BASE_THREADS, 1, PLAIN_ROWS),
    };
    let unit = if quads { 4 } else { 1 };
    let lanes = (value_width / unit).min(threads).next_power_of_two();
    let sharers = 1 << ((key_width / unit) | lanes | sharers).trailing_zeros();
    let tile = threads / sharers;
    // Each row's query, weights and peaks; then the keys' flags, and the sums on their way out.
    let row_bytes = (key_width / unit).saturating_mul(16).saturating_add(4 * (tile + threads / hardware.subgroup));
    let slab = if hardware.shared_bytes >= 32 << 10 { 512 } else { 256 } / threads;
    let room = (hardware.shared_bytes - 8 * tile - 16 * slab * threads) / row_bytes;
    let rows =
        rows.min(most_rows).min(hardware.tuning.attention_rows).next_power_of_two().min(1 << room.checked_ilog2()?);
    let constants = vec![("UNIT", unit), ("LANES", lanes), ("SHARERS", sharers), ("SLAB", slab.min(rows))];
    Some(Choice { shader: "attention/plain", constants, threads, rows, bands: (value_width / unit).div_ceil(lanes) })
}

fn in_matrices(hardware: &Hardware, Shape { m, n, k }: Shape, queries: usize, widths: [usize; 2]) -> Option<Choice> {
    let suits = |(width, most): (usize, usize)| (1..=most).contains(&width) && width.is_multiple_of(n.max(k));
    if !widths.into_iter().zip(hardware.widest_in_matrices).all(suits) {
        return None;
    }
    let subgroups = (hardware.most_threads / hardware.subgroup).min(4);
    let (rows, sharers, [key_pitch, value_pitch]) =
        (subgroups * m, hardware.subgroup / m, widths.map(|own| own / 8 + 1));
    // The scores become the weights, so they must have the shape of a left operand.
    let in_registers = hardware.has(Feature::Coopmat2) && n == k;
    let fits = |&tile: &usize| {
        // The shaders' shared memory, with a quad for each row's and subgroup's few words.
        let quads = match in_registers {
            true => (tile * (key_pitch + value_pitch)).max(rows * key_pitch).max(2 * rows * value_pitch),
            false => tile.max(rows) * key_pitch.max(value_pitch) + rows * (tile / 4 + 1) + rows * (tile / 8 + 1),
        };
        (8..=32).contains(&(tile / sharers)) && 16 * (quads + rows + subgroups) <= hardware.shared_bytes
    };
    // A workgroup that has all the queries runs few tiles, and would spend its time fetching a large one's code.
    let most_keys = hardware.tuning.attention_keys.min(if queries <= rows { 32 } else { 64 });
    let tile = [64, 32, 16].into_iter().filter(|tile| (k..=most_keys).contains(tile)).find(fits)?;
    let shader = if in_registers { "attention/coopmat2" } else { "attention/coopmat" };
    let constants = vec![("TILE", tile), ("M", m), ("N", n), ("K", k)];
    Some(Choice { shader, constants, threads: subgroups * hardware.subgroup, rows, bands: 1 })
}

impl Call<'_> {
    /// Where each head of the keys or values starts, after the strides within it.
    fn cache(&mut self, name: &'static str, view: &View, quads: bool) -> Result<&mut Self> {
        let mut axes = axes_of(view);
        let (key, value) = (axes.remove(view.rank() - 3), axes.remove(view.rank() - 2));
        self.number(key.1)?.number(value.1)?;
        let layout = self.walk(view, Use::Read, &axes, if quads { ACCESS_QUAD } else { ACCESS_SINGLE })?;
        Ok(self.set(name, layout))
    }

    fn mask(&mut self, kind: Mask, mask: Option<&View>) -> Result<&mut Self> {
        match (kind, mask) {
            (Mask::None, _) => Ok(self.set("MASK_KIND", MASK_NONE)),
            (Mask::Causal, Some(positions)) => {
                self.set("MASK_KIND", MASK_CAUSAL).view("MASK", positions, Use::Read, false)
            }
            (Mask::Additive, Some(mask)) => {
                let (axes, last) = (axes_of(mask), mask.rank() - 1);
                let layout = self.number(axes[last].1)?.walk(mask, Use::Read, &axes[..last], ACCESS_SINGLE)?;
                Ok(self.set("MASK_KIND", MASK_ADDITIVE).set("MASK", layout))
            }
            _ => Err(no_shader(format_args!("a mask of kind {kind:?}"))),
        }
    }
}
