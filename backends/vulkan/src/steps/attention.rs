//! Flash attention, for the shaders of `shaders/attention`.

use super::call::{Call, Use};
use super::encoder::Encoder;
use super::layout::{axes_of, has_aligned_rows, has_quads};
use super::no_shader;
use crate::codes::{ACCESS_QUAD, ACCESS_SINGLE, MASK_ADDITIVE, MASK_CAUSAL, MASK_NONE, MASK_RANGES};
use crate::hardware::{BASE_THREADS, Feature, Hardware, Shape};
use tensorite_base::{Attention, AttentionInputs, DType, Dims, Mask, Result, View};

/// The most queries whose sums a thread of the plain shader keeps.
const PLAIN_ROWS: usize = 8;
/// Threads for each compute unit, below which the keys are divided too.
const WANTED_THREADS: usize = 512;
/// With fewer keys, a part saves less than the dispatch that joins them costs.
const LEAST_KEYS: usize = 128;
/// The most columns of the queries and of their sums that one subgroup keeps in matrices. More would spill its
/// registers, and NVIDIA's driver 580 then computes them wrongly.
const WIDEST_BANDS: [usize; 2] = [192, 128];
/// The quads of the next tile that a thread has registers for, beside those matrices.
const ARRIVING_QUADS: usize = 6;

const STREAMED: &str = "attention/streamed";

/// A shader, and how it divides the work.
struct Choice {
    shader: &'static str,
    constants: Vec<(&'static str, usize)>,
    threads: usize,
    /// The queries of a workgroup.
    rows: usize,
    /// The workgroups that share the values' columns.
    bands: usize,
    /// The fewest keys that are worth a part.
    least_keys: usize,
    /// The keys that are read together, if any are.
    tile: Option<usize>,
}

impl Choice {
    /// Whether pages of this length are whole tiles.
    fn fits_in(&self, page_len: Option<usize>) -> bool {
        self.tile.zip(page_len).is_some_and(|(tile, len)| len.is_multiple_of(tile))
    }
}

pub(super) fn encode(encoder: &mut Encoder, params: Attention, inputs: &[View], output: &View) -> Result<()> {
    let AttentionInputs { queries: q, keys: k, values: v, mask, sinks, pages } = params.inputs(inputs)?;
    let (hardware, outer) = (encoder.hardware, q.rank() - 3);
    let [tokens, heads, key_width] = [0, 1, 2].map(|axis| q.shape[outer + axis]);
    let [slots, key_heads, value_width] = [0, 1, 2].map(|axis| v.shape[outer + axis]);
    let keys = pages.map_or(slots, |pages| pages.shape.row_len() * params.page_len);
    let (queries, rows) = (output.shape.elements() / value_width, tokens * (heads / key_heads));

    let has_blocks = |view: &View| matches!(view.dtype, DType::Q8_0 | DType::Q4_0);
    if let Some(cache) = [k, v].iter().find(|cache| !cache.dtype.is_float() && !has_blocks(cache)) {
        return Err(no_shader(format_args!("attention over a {} cache", cache.dtype)));
    }
    // Masks count keys in signed words, and a bad page is read as the first.
    if keys > i32::MAX as usize || keys > 0 && slots == 0 {
        return Err(no_shader(format_args!("attention over {keys} keys of a cache of {slots}")));
    }
    let quads =
        [q, k, v, output].iter().all(|own| has_blocks(own) || has_aligned_rows(own, 4 * own.dtype.block_bytes()));
    let gives_halves = |cache: &View| has_blocks(cache) || cache.dtype == DType::F16 && has_aligned_rows(cache, 16);
    let matrices = hardware.matrices.filter(|_| quads && gives_halves(k) && gives_halves(v));
    let (widths, is_latent) =
        ([key_width, value_width], value_width <= key_width && View { shape: k.shape, ..*v } == *k);
    let can_stream =
        quads && key_width == value_width && [k, v].iter().all(|own| own.dtype == DType::F16 && gives_halves(own));
    let page_len = pages.map(|_| params.page_len).filter(|&len| len <= slots);
    let choice = (can_stream.then(|| streamed(hardware, rows, queries, key_width)).flatten())
        .filter(|own| pages.is_none() || own.fits_in(page_len))
        .or_else(|| matrices.and_then(|shape| in_matrices(hardware, shape, rows, widths, is_latent)))
        .or_else(|| plain(hardware, rows, widths, quads))
        .ok_or_else(|| no_shader(format_args!("heads of {key_width} values")))?;

    let row_tiles = rows.div_ceil(choice.rows);
    let wholes = (queries / rows * row_tiles).saturating_mul(choice.bands);
    let groups = WANTED_THREADS * hardware.compute_units / choice.threads;
    let wanted = groups / wholes / if choice.rows > PLAIN_ROWS { 2 } else { 1 };
    let parts = wanted.min(keys.div_ceil(choice.least_keys)).clamp(1, BASE_THREADS);

    let mut call = encoder.call();
    choice.constants.iter().for_each(|&(name, value)| _ = call.set(name, value));
    call.set("ROWS", choice.rows).set("KEY_WIDTH", key_width).set("VALUE_WIDTH", value_width).mark("ARGS");
    call.divisor(parts)?.divisor(row_tiles)?.divisor(key_heads)?.divisor(heads / key_heads)?;
    call.number(tokens)?.number(keys)?.float(params.scale);
    call.mask(params.mask, mask)?.view("QUERIES", q, Use::Read, quads)?;
    call.cache("KEYS", k, quads)?.cache("VALUES", v, quads)?.view("SINK", output, Use::Write, quads)?;
    // One token reads its mask only once anyway.
    if let Some(mask) = mask.filter(|_| params.mask == Mask::Additive && tokens > 1 && keys > 0) {
        let spans = find_spans(encoder, mask)?;
        let layout = call.walk(&spans, Use::Read, &axes_of(&spans)[..spans.rank() - 1], ACCESS_SINGLE)?;
        call.set("SPANS", layout);
    }
    if params.soft_cap != 0.0 {
        call.mark("CAP").float(params.soft_cap);
    }
    if let Some(pages) = pages {
        if choice.fits_in(page_len) && choice.shader != STREAMED {
            call.set("IS_TILE_IN_PAGE", 1);
        }
        call.divisor(params.page_len)?.number(pages.shape.row_len())?.ids("PAGES", pages, slots / params.page_len)?;
    }
    let sinks = sinks.map(|sinks| sinks.broadcast(Dims::new(&q.shape[..outer + 2])?)).transpose()?;
    call.operations = queries.saturating_mul(keys).saturating_mul(2 * (key_width + value_width));
    if parts == 1 {
        call.sinks(sinks)?;
        return encoder.dispatch(choice.shader, call, choice.threads, wholes);
    }
    let totals = encoder.scratch(DType::F32, &[queries, parts, 2])?;
    let sums = encoder.scratch(DType::F32, &[queries, parts, value_width])?;
    call.mark("PARTS").address(&totals, Use::Write).address(&sums, Use::Write);
    encoder.dispatch(choice.shader, call, choice.threads, wholes * parts)?;

    let (mut call, lanes) = (encoder.call(), if parts <= 8 { BASE_THREADS } else { BASE_THREADS / 4 });
    let bands = value_width.div_ceil(lanes);
    call.mark("ARGS").address(&totals, Use::Read).address(&sums, Use::Read).number(parts)?.number(value_width)?;
    call.divisor(bands)?.set("LANES", lanes).sinks(sinks)?.view("SINK", output, Use::Write, false)?;
    encoder.dispatch("attention/combine", call, BASE_THREADS, queries * bands)
}

/// Has `spans.comp` sum up each distinct row of an additive mask in four words, and gives those of every query.
fn find_spans(encoder: &mut Encoder, mask: &View) -> Result<View> {
    let (last, mut distinct) = (mask.rank() - 1, *mask);
    (0..last).filter(|&axis| mask.strides[axis] == 0).for_each(|axis| distinct.shape[axis] = 1);
    let (keys, [mut own, mut all]) = (mask.shape[last], [distinct.shape, mask.shape]);
    (own[last], all[last]) = (4, 4);
    let (spans, mut call) = (encoder.scratch(DType::I32, &own)?, encoder.call());
    call.mark("ARGS").number(keys)?.address(&spans, Use::Write);
    call.view("MASK", &distinct, Use::Read, keys.is_multiple_of(4) && has_quads(&distinct))?;
    encoder.dispatch("attention/spans", call, encoder.hardware.threads_for(keys / 8), own.elements() / 4)?;
    spans.broadcast(all)
}

fn streamed(hardware: &Hardware, rows: usize, queries: usize, width: usize) -> Option<Choice> {
    // A thread has registers for eight columns of so many queries and their sums, and of so many keys and values.
    const MOST_ROWS: usize = 4;
    const MOST_KEYS: usize = 4;
    let lanes = width / 8;
    if rows > PLAIN_ROWS || !width.is_power_of_two() || !(MOST_ROWS..=hardware.subgroup).contains(&lanes) {
        return None;
    }
    let rows = rows.next_power_of_two().min(MOST_ROWS);
    let batch = (lanes / rows).min(MOST_KEYS);
    // Larger workgroups, as long as all run at once, need fewer parts.
    let wanted = (WANTED_THREADS * hardware.compute_units * rows / queries).clamp(BASE_THREADS, 2 * BASE_THREADS);
    let room = hardware.shared_bytes / (rows * (4 * width + 8)) * hardware.subgroup;
    let threads = 1 << wanted.min(room).min(hardware.most_threads).ilog2();
    let constants = vec![("BATCH", batch)];
    Some(Choice { shader: STREAMED, constants, threads, rows, bands: 1, least_keys: LEAST_KEYS, tile: Some(batch) })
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
    let bands = (value_width / unit).div_ceil(lanes);
    Some(Choice {
        shader: "attention/plain",
        constants,
        threads,
        rows,
        bands,
        least_keys: tile.clamp(LEAST_KEYS / 2, LEAST_KEYS),
        tile: None,
    })
}

fn in_matrices(
    hardware: &Hardware,
    Shape { m, n, k }: Shape,
    queries: usize,
    widths @ [key_width, value_width]: [usize; 2],
    is_latent: bool,
) -> Option<Choice> {
    let bands = [1, 2, 4, 8].into_iter().find(|bands| {
        let suits = |(width, most): (usize, usize)| (1..=bands * most).contains(&width);
        widths.into_iter().zip(WIDEST_BANDS).all(suits)
    })?;
    // The plain shader takes wide heads slowly, so it keeps fewer of those.
    let most_plain = if bands == 1 { PLAIN_ROWS } else { PLAIN_ROWS / 2 };
    if queries <= most_plain || !key_width.is_multiple_of(bands * k) || !value_width.is_multiple_of(bands * n) {
        return None;
    }
    // The scores become the weights, so they must have the shape of a left operand.
    let in_registers = hardware.has(Feature::Coopmat2) && n == k && bands == 1;
    let [key_pitch, value_pitch] = widths.map(|own| own / 8 + 1);
    let fits = |&(subgroups, tile): &(usize, usize)| {
        let (rows, threads) = (subgroups / bands * m, subgroups * hardware.subgroup);
        // The shaders' shared memory, with the few words of each row and subgroup.
        let quads = match in_registers {
            true => (tile * (key_pitch + value_pitch)).max(rows * key_pitch).max(2 * rows * value_pitch) + 2 * rows,
            false => tile * key_pitch.max(value_pitch) + bands * rows * (tile / 4 + 1) + rows * (tile / 8 + 1),
        };
        let arriving = (tile * key_width.max(value_width) / 8).div_ceil(threads);
        (2..=32).contains(&(tile * rows / threads))
            && (in_registers || arriving <= ARRIVING_QUADS || tile == k.max(16))
            && threads <= hardware.most_threads
            && 16 * (quads + subgroups) <= hardware.shared_bytes
    };
    // A workgroup that has all the queries runs few tiles, and would spend its time fetching a large one's code.
    let most_keys = hardware.tuning.attention_keys.min(if queries <= 4 * m { 32 } else { 64 });
    let tiles = [64, 32, 16].into_iter().filter(|tile| (k..=most_keys).contains(tile));
    let sizes = [8, 4, 2].into_iter().filter(|subgroups| (bands..=4 * bands).contains(subgroups));
    let (subgroups, tile) = sizes.flat_map(|subgroups| tiles.clone().map(move |tile| (subgroups, tile))).find(fits)?;

    let mut constants = vec![("TILE", tile), ("M", m), ("N", n), ("K", k)];
    if !in_registers {
        constants.extend([("BANDS", bands), ("IS_LATENT", is_latent.into())]);
    }
    Some(Choice {
        shader: if in_registers { "attention/coopmat2" } else { "attention/coopmat" },
        constants,
        threads: subgroups * hardware.subgroup,
        rows: subgroups / bands * m,
        bands: 1,
        least_keys: if bands == 1 { LEAST_KEYS } else { 2 * tile },
        tile: Some(tile),
    })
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

    fn sinks(&mut self, sinks: Option<View>) -> Result<&mut Self> {
        match sinks {
            Some(sinks) => self.view("SINK_SCORES", &sinks, Use::Read, false),
            None => Ok(self),
        }
    }

    fn mask(&mut self, kind: Mask, mask: Option<&View>) -> Result<&mut Self> {
        match (kind, mask) {
            (Mask::None, _) => Ok(self.set("MASK_KIND", MASK_NONE)),
            (Mask::Causal, Some(positions)) => {
                self.set("MASK_KIND", MASK_CAUSAL).view("MASK", positions, Use::Read, false)
            }
            (Mask::Ranges, Some(ranges)) => self.set("MASK_KIND", MASK_RANGES).view("MASK", ranges, Use::Read, false),
            (Mask::Additive, Some(mask)) => {
                let (axes, last) = (axes_of(mask), mask.rank() - 1);
                let layout = self.number(axes[last].1)?.walk(mask, Use::Read, &axes[..last], ACCESS_SINGLE)?;
                Ok(self.set("MASK_KIND", MASK_ADDITIVE).set("MASK", layout))
            }
            _ => Err(no_shader(format_args!("a mask of kind {kind:?}"))),
        }
    }
}
