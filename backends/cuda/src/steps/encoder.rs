//! Collects a plan's launches, their arguments, and the memory that they need.

use super::rope::RopeTable;
use super::{narrow, no_kernel};
use crate::args::{Portion, ProbeArgs};
use crate::hardware::Hardware;
use crate::kernels::{Function, Launch};
use crate::packing::Packing;
use bytemuck::{Pod, Zeroable};
use tensorite_base::{Result, StorageId, View};

/// Of each piece of scratch.
pub(crate) const ALIGNMENT: usize = 256;
/// How many counters a step may use. Work is split only while there are fewer blocks than the device holds at once.
pub(crate) const COUNTERS: usize = 4096;

/// Where things lie. The default is for when only the choice of kernels matters.
#[derive(Default)]
pub(crate) struct Places {
    /// For each storage.
    pub addresses: Vec<u64>,
    pub packed: Vec<bool>,
    pub args: u64,
    pub scratch: u64,
    pub counters: u64,
    pub fault: u64,
}

/// How a plan's kernels can read a storage.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Unused,
    /// In the standard layout, or packed in this way.
    Tiles(Packing),
    /// In the standard layout alone.
    Standard,
}

impl Use {
    pub(crate) fn and(self, other: Self) -> Self {
        if self == Self::Unused || self == other { other } else { Self::Standard }
    }
}

#[derive(Default)]
pub(crate) struct Encoded {
    pub launches: Vec<Launch>,
    /// What goes to [`Places::args`].
    pub args: Vec<u8>,
    pub scratch_bytes: usize,
    pub uses: Vec<(StorageId, Use)>,
}

/// A kernel with the size of its blocks, and the shared memory that it wants after its arguments.
#[derive(Clone, Copy)]
pub(super) struct Block(pub Function, pub u32, pub usize);

pub(super) struct Encoder<'a> {
    pub hardware: &'a Hardware,
    places: &'a Places,
    encoded: Encoded,
    /// Those that are still right, with their addresses.
    pub rope_tables: Vec<(RopeTable, u64)>,
    /// The scratch that outlives its step.
    lasting: usize,
    /// Where the next step writes its time, in a profile.
    clock: Option<u64>,
    /// What this step has taken.
    scratch: usize,
    counters: usize,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(hardware: &'a Hardware, places: &'a Places, profiled_steps: Option<usize>) -> Self {
        let args = vec![0; profiled_steps.map_or(0, |steps| (steps + 1) * size_of::<u64>())];
        let (encoded, clock) = (Encoded { args, ..Encoded::default() }, profiled_steps.map(|_| places.args));
        Self { hardware, places, encoded, rope_tables: Vec::new(), lasting: 0, clock, scratch: 0, counters: 0 }
    }

    pub(super) fn step(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let first = self.encoded.launches.len();
        (self.scratch, self.counters) = (self.lasting, 0);
        body(self)?;
        if let Some(clock) = self.clock {
            if self.encoded.launches.len() == first {
                self.launch(Block(Function("probe", c"mark_time"), 32, 0), 1, ProbeArgs::zeroed())?;
            }
            self.encoded.launches[first].parameter.clock = clock;
            self.clock = Some(clock + size_of::<u64>() as u64);
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Encoded {
        self.encoded
    }

    fn locate(&mut self, view: &View, how: Use) -> u64 {
        self.encoded.uses.push((view.storage, how));
        self.places.addresses.get(view.storage.0).copied().unwrap_or(0).wrapping_add(view.offset as u64)
    }

    /// Where a view starts, which will be read or written in the standard layout.
    pub(super) fn address(&mut self, view: &View) -> u64 {
        self.locate(view, Use::Standard)
    }

    /// Where a view of weights starts, and its packing if it is packed.
    pub(super) fn weights(&mut self, view: &View) -> (u64, Option<Packing>) {
        let packing = Packing::of_view(view);
        let address = self.locate(view, packing.map_or(Use::Standard, Use::Tiles));
        (address, packing.filter(|_| self.places.packed.get(view.storage.0) == Some(&true)))
    }

    pub(super) fn fault(&self) -> u64 {
        self.places.fault
    }

    /// Memory for this step alone. A size that overflows becomes one that cannot be allocated.
    pub(super) fn scratch(&mut self, factors: &[usize]) -> u64 {
        let (start, bytes) = (self.scratch, factors.iter().fold(1, |all: usize, &own| all.saturating_mul(own)));
        self.scratch = start.saturating_add(bytes).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        self.encoded.scratch_bytes = self.encoded.scratch_bytes.max(self.scratch);
        self.places.scratch.wrapping_add(start as u64)
    }

    /// Memory that later steps leave alone.
    pub(super) fn lasting_scratch(&mut self, factors: &[usize]) -> u64 {
        let address = self.scratch(factors);
        self.lasting = self.scratch;
        address
    }

    /// Zeros that the kernel must leave as zeros.
    pub(super) fn counters(&mut self, count: usize) -> Result<u64> {
        let first = self.counters;
        self.counters += count;
        if self.counters > COUNTERS {
            return Err(no_kernel(format_args!("a step of {} split tiles", self.counters)));
        }
        Ok(self.places.counters + (first * size_of::<u32>()) as u64)
    }

    fn push(&mut self, bytes: &[u8]) -> u64 {
        let start = self.encoded.args.len();
        self.encoded.args.extend_from_slice(bytes);
        self.places.args + start as u64
    }

    /// Where the kernels find these values.
    pub(super) fn constant(&mut self, values: &[f64]) -> u64 {
        self.push(bytemuck::cast_slice(values))
    }

    pub(super) fn launch<Args: Pod>(&mut self, block: Block, blocks: usize, args: Args) -> Result<()> {
        self.launch_jobs(block, &[(blocks, args)])
    }

    /// Gives the last launch its blocks' portions, and shows them to the last before it that had any.
    pub(super) fn share_portions(&mut self, portions: &[Portion]) {
        let address = self.push(bytemuck::cast_slice(portions));
        let mut launches = self.encoded.launches.iter_mut().rev().map(|launch| &mut launch.parameter);
        launches.next().into_iter().for_each(|own| own.portions = address);
        if let Some(earlier) = launches.find(|launch| launch.portions != 0) {
            (earlier.next_portions, earlier.next_blocks) = (address, portions.len() as u64);
        }
    }

    /// A launch whose threads go round until `work` items are done.
    pub(super) fn launch_over<Args: Pod>(&mut self, block: Block, work: usize, args: Args) -> Result<()> {
        self.launch(block, work.div_ceil(block.1 as usize).min(64 * self.hardware.multiprocessors), args)
    }

    /// One launch for up to four jobs, each with its number of blocks.
    pub(super) fn launch_jobs<Args: Pod>(
        &mut self,
        Block(function, threads, shared): Block,
        jobs: &[(usize, Args)],
    ) -> Result<()> {
        let blocks = narrow(jobs.iter().fold(0, |all: usize, job| all.saturating_add(job.0)), "blocks")?;
        let mut launch = Launch::new::<Args>(function, blocks, threads, shared, self.push(&[]));
        if launch.shared_bytes as usize > self.hardware.shared_per_block || jobs.len() > launch.parameter.starts.len() {
            return Err(no_kernel(format_args!(
                "{:?} with {} bytes of shared memory",
                function.1, launch.shared_bytes
            )));
        }
        let mut next = 0;
        for (start, (blocks, args)) in launch.parameter.starts.iter_mut().zip(jobs) {
            (*start, next) = (next, next + *blocks as u32);
            self.push(bytemuck::bytes_of(args));
        }
        self.encoded.launches.extend((blocks > 0).then_some(launch));
        Ok(())
    }
}
