//! Shares out attention among the blocks of `kernels/flash.cu`, and divides their shared memory.

use super::encoder::{Block, Encoder};
use super::narrow;
use crate::args::{AttentionArgs, DESK_BYTES, Layout, Query, Tiling};
use crate::hardware::Hardware;
use crate::kernels::{Function, Launch};
use bytemuck::Zeroable;
use std::ffi::CStr;
use tensorite_base::{DType, Result};

/// The columns of a strip, the bytes of its rows, and those at which its swizzle starts again.
const STRIP: usize = 64;
const LINE: usize = 2 * STRIP;
const SWIZZLE: usize = 1024;
const TEAM_ROWS: usize = 16;
/// With more rows than this for a key head, the tensor cores are the bound.
const MOST_FEW_ROWS: usize = 64;
/// With few rows, a block that reads less than this of the cache costs more in merging than it saves.
const LEAST_SPLIT_BYTES: usize = 128 << 10;
/// With many, a block's start and end take as long as so many tiles, and twice that if its results must be merged.
const OVERHEAD_TILES: usize = 3;
const MOST_PROMPT_SPLITS: usize = 32;
/// The partial results that the last block to finish merges sooner than another launch could.
const MOST_MERGED_BYTES: usize = 72 << 10;

struct Kernel {
    name: &'static CStr,
    /// The most columns of the values.
    width: usize,
    /// The warps of a team, and the keys of a tile.
    sharers: usize,
    keys: usize,
}

const fn kernel(name: &'static CStr, width: usize, sharers: usize, keys: usize) -> Kernel {
    Kernel { name, width, sharers, keys }
}

/// For each width, in the order of preference. The short tiles are for GPUs with little shared memory.
const KERNELS: [Kernel; 13] = [
    kernel(c"flash_many_64", 64, 1, 64),
    kernel(c"flash_few_64", 64, 4, 64),
    kernel(c"flash_many_128", 128, 1, 64),
    kernel(c"flash_one_128", 128, 8, 64),
    kernel(c"flash_few_128", 128, 4, 64),
    kernel(c"flash_many_256", 256, 1, 64),
    kernel(c"flash_one_256", 256, 8, 64),
    kernel(c"flash_few_256", 256, 4, 64),
    kernel(c"flash_short_256", 256, 4, 32),
    kernel(c"flash_many_512", 512, 2, 64),
    kernel(c"flash_one_512", 512, 8, 64),
    kernel(c"flash_few_512", 512, 4, 64),
    kernel(c"flash_short_512", 512, 4, 32),
];

impl Kernel {
    fn is_for_many(&self) -> bool {
        self.sharers < 4
    }
}

/// A kernel, and what one of its blocks holds.
pub(super) struct Shape {
    kernel: &'static Kernel,
    tiling: Tiling,
    /// Of the keys and the values.
    places: [u32; 2],
    shared_bytes: usize,
}

impl Shape {
    /// The best that fits in shared memory, if any does.
    pub(super) fn choose(hardware: &Hardware, args: &AttentionArgs, is_latent: bool) -> Option<Self> {
        let (rows, width) = (args.tokens as usize * args.group as usize, args.caches[1].width as usize);
        let kernels = KERNELS.iter().filter(|own| own.width == width.max(STRIP).next_power_of_two());
        let shapes = kernels.filter(|own| rows > MOST_FEW_ROWS || !own.is_for_many()).flat_map(|kernel| {
            // More rows in a block read the cache less often, but may leave multiprocessors with nothing to do.
            let blocks = (args.heads as usize).saturating_mul(rows.div_ceil(8 * TEAM_ROWS));
            let fills =
                blocks.saturating_mul((args.key_count as usize).div_ceil(1024)) >= hardware.multiprocessors * 9 / 10;
            let teams: &[usize] = match kernel.sharers {
                1 if fills => &[8, 4],
                1 | 2 => &[4],
                8 if rows > TEAM_ROWS => &[],
                8 => &[1],
                // A team with no rows still helps to fetch.
                _ => &[2, 1],
            };
            teams.iter().flat_map(move |&teams| [2, 1].map(|stages| Self::new(kernel, args, is_latent, teams, stages)))
        });
        shapes.into_iter().find(|own| own.shared_bytes <= hardware.shared_per_block)
    }

    fn new(kernel: &'static Kernel, args: &AttentionArgs, is_latent: bool, teams: usize, stages: usize) -> Self {
        let (rows, strip_bytes) = (teams * TEAM_ROWS, kernel.keys * LINE);
        let (key_strips, value_strips) = ((args.caches[0].width as usize).div_ceil(STRIP), kernel.width / STRIP);
        let is_latent = is_latent && key_strips >= value_strips;
        let head = Launch::args_bytes::<AttentionArgs>() + DESK_BYTES as usize + rows * size_of::<Query>();
        let queries = head.next_multiple_of(SWIZZLE);
        let keys = queries + key_strips * rows * LINE;
        let values = if is_latent { keys } else { keys + key_strips * strip_bytes };
        let stage_bytes = (key_strips + if is_latent { 0 } else { value_strips }) * strip_bytes;
        let end = keys + stages * stage_bytes;
        // Columns that only the keys have are spent once the scores are made, and the weights can take their place.
        let (weights, weights_step, shared_bytes) = match kernel.sharers {
            1 => (0, 0, end),
            _ if is_latent && key_strips > value_strips => (keys + value_strips * strip_bytes, stage_bytes, end),
            _ => (end, 0, end + rows * kernel.keys * size_of::<u16>()),
        };
        let tiling = Tiling {
            rows: rows as u32,
            pitch: kernel.width as u32 + 4,
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
            queries_place: queries as u32,
            weights_place: weights as u32,
            weights_step: weights_step as u32,
            ..Tiling::zeroed()
        };
        Self { kernel, tiling, places: [keys as u32, values as u32], shared_bytes }
    }

    /// The most splits of so many tiles of keys, the tiles that each should have at least, and the most that stay whole.
    fn splits(&self, hardware: &Hardware, blocks: usize, tiles: usize) -> [usize; 3] {
        let is_paired = self.shared_bytes <= hardware.share_of_shared(2);
        let room = hardware.multiprocessors << usize::from(is_paired);
        if !self.kernel.is_for_many() {
            let whole = (LEAST_SPLIT_BYTES / self.tiling.stage_bytes as usize).clamp(1, 4);
            // Once there is merging, more splits add little to it.
            return [(room / blocks).clamp(1, tiles.div_ceil(whole)), 1, whole];
        }
        // Blocks run in waves, and the last may be mostly empty. Two that share a multiprocessor fill each other's waits.
        let time = |splits: usize| {
            let overhead = OVERHEAD_TILES << usize::from(splits > 1);
            let rounds = (blocks * splits).div_ceil(hardware.multiprocessors);
            let thirds = if is_paired { rounds / 2 * 4 + rounds % 2 * 3 } else { 3 * rounds };
            thirds * (tiles.div_ceil(splits) + overhead)
        };
        let most = (8 * room / blocks).clamp(1, MOST_PROMPT_SPLITS);
        [(1..=most).min_by_key(|&splits| time(splits)).unwrap_or(1), 2 * OVERHEAD_TILES, 2 * OVERHEAD_TILES]
    }

    pub(super) fn encode(self, encoder: &mut Encoder, mut args: AttentionArgs) -> Result<()> {
        let (mut tiling, all_rows) = (self.tiling, args.tokens as usize * args.group as usize);
        let varies =
            |spans: &Layout| spans.strides[0] != 0 || !spans.lengths[0].value.is_multiple_of(args.group.into());
        tiling.are_alike =
            (args.tokens == 1 && (args.group == 1 || args.spans.rank == 0 || !varies(&args.spans))).into();
        let (rows, pitch) = (tiling.rows as usize, tiling.pitch as usize);
        tiling.blocks = narrow((args.heads as usize).saturating_mul(all_rows.div_ceil(rows)), "blocks")?;
        let (blocks, tiles) = (tiling.blocks as usize, (args.key_count as usize).div_ceil(self.kernel.keys));
        let [splits, least_share, most_whole] = self.splits(encoder.hardware, blocks, tiles);
        [tiling.splits, tiling.least_share, tiling.most_whole] =
            [splits, least_share, most_whole].map(|own| own as u32);
        if splits > 1 {
            tiling.partials = encoder.scratch(&[blocks, splits, rows, pitch, size_of::<f32>()]);
            if splits * rows.min(all_rows) * pitch * size_of::<f32>() <= MOST_MERGED_BYTES {
                tiling.counters = encoder.counters(blocks)?;
            } else {
                // A lane takes up to eight splits at once. The narrowest rows have 16 quads.
                tiling.mergers =
                    splits.div_ceil(8).next_power_of_two().clamp(128usize.div_ceil(self.kernel.width), 16) as u32;
            }
        }
        args.tiling = tiling;
        let page = args.page_len as usize;
        let has_whole_tiles = page == 0 || page.is_power_of_two() && page >= self.kernel.keys;
        for (cache, place) in args.caches.iter_mut().zip(self.places) {
            let (width, is_f16) = (cache.width as usize, cache.layout.dtype == DType::F16.id());
            let is_plain = has_whole_tiles && is_f16 && width >= self.kernel.width && width.is_multiple_of(STRIP);
            (cache.place, cache.is_plain, cache.page_shift) = (place, is_plain.into(), page.max(1).ilog2());
        }
        let threads = (rows / TEAM_ROWS * self.kernel.sharers * 32) as u32;
        let shared = self.shared_bytes - Launch::args_bytes::<AttentionArgs>();
        encoder.launch(Block(Function("flash", self.kernel.name), threads, shared), blocks * splits, args)?;
        if tiling.mergers == 0 {
            return Ok(());
        }
        let threads = blocks * rows.min(all_rows) * self.kernel.width / 4 * tiling.mergers as usize;
        encoder.launch_over(Block(Function("attention", c"merge_attention"), 256, 0), threads, args)
    }
}
