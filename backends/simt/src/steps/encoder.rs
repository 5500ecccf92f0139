//! Collects a plan's launches, their arguments, and the memory that they need.

use super::rope::RopeTable;
use super::sequence::{Footprint, Sequence};
use super::{narrow, no_kernel};
use crate::args::ProbeArgs;
use crate::hardware::Hardware;
use crate::kernels::{Function, Launch};
use crate::packing::Packing;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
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

/// A table that one launch computes for all the steps that follow it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Derived {
    Rope(RopeTable),
    /// Of an additive mask.
    Spans(View),
    /// The rows that have these ids of so many experts, sorted into batches of so many.
    Routes(View, usize, u32),
}

impl Derived {
    pub(super) fn depends_on(&self, view: &View) -> bool {
        match self {
            Self::Rope(table) => table.factors.iter().chain([&table.positions]).any(|source| source.overlaps(view)),
            Self::Spans(source) | Self::Routes(source, ..) => source.overlaps(view),
        }
    }
}

/// A kernel with the size of its blocks, and the shared memory that it wants after its arguments.
#[derive(Clone, Copy)]
pub(super) struct Block(pub Function, pub u32, pub usize);

pub(super) struct Encoder<'a> {
    pub hardware: &'a Hardware,
    places: &'a Places,
    pub encoded: Encoded,
    /// The launch that further steps may still join.
    pub sequence: Option<Sequence>,
    /// This step's.
    pub footprint: Footprint,
    /// Those that are still right, with their addresses.
    pub derived: Vec<(Derived, u64)>,
    /// The scratch that outlives its step.
    lasting: usize,
    /// In a profile: where the next step writes its time, and this one unless it has started.
    next_clock: Option<u64>,
    pub clock: u64,
    /// What this step has taken.
    scratch: usize,
    counters: usize,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(hardware: &'a Hardware, places: &'a Places, profiled_steps: Option<usize>) -> Self {
        let args = vec![0; profiled_steps.map_or(0, |steps| (steps + 1) * size_of::<u64>())];
        Self {
            hardware,
            places,
            encoded: Encoded { args, ..Encoded::default() },
            sequence: None,
            footprint: Footprint::default(),
            derived: Vec::new(),
            lasting: 0,
            next_clock: profiled_steps.map(|_| places.args),
            clock: 0,
            scratch: 0,
            counters: 0,
        }
    }

    pub(super) fn step(
        &mut self,
        touched: Vec<View>,
        written: &[View],
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let ranges = |views: &[View]| views.iter().map(|view| self.range(view)).collect();
        self.footprint = Footprint { touched: ranges(&touched), written: ranges(written) };
        // A step's time ends where the next one's starts, so they must not overlap.
        if self.next_clock.is_some() {
            self.footprint.claim(0..u64::MAX);
        }
        (self.scratch, self.counters, self.clock) = (self.lasting, 0, self.next_clock.unwrap_or(0));
        self.next_clock = self.next_clock.map(|clock| clock + size_of::<u64>() as u64);
        body(self)?;
        if self.clock != 0 {
            self.launch(Block(Function("probe", c"mark_time"), 32, 0), 1, ProbeArgs::zeroed())?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Encoded {
        self.end_sequence();
        self.encoded
    }

    /// The addresses from a view's first byte to its last.
    pub(super) fn range(&self, view: &View) -> Range<u64> {
        let start = self.places.addresses.get(view.storage.0).copied().unwrap_or(0).wrapping_add(view.offset as u64);
        start..start.saturating_add(view.span().len() as u64)
    }

    fn locate(&mut self, view: &View, how: Use) -> u64 {
        self.encoded.uses.push((view.storage, how));
        self.range(view).start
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
        let address = self.places.scratch.wrapping_add(start as u64);
        self.footprint.claim(address..address.saturating_add(bytes as u64));
        address
    }

    /// Where a table is. Unless an earlier step left it there, `make` fills memory that later steps leave alone.
    pub(super) fn derive(
        &mut self,
        wanted: Derived,
        size: &[usize],
        make: impl FnOnce(&mut Self, u64) -> Result<()>,
    ) -> Result<u64> {
        if let Some(&(_, address)) = self.derived.iter().find(|known| known.0 == wanted) {
            return Ok(address);
        }
        // What this step has taken so far would last too, and may be a whole copy of some weights.
        let (can_last, address) = (self.scratch == self.lasting, self.scratch(size));
        if can_last {
            self.lasting = self.scratch;
            self.derived.push((wanted, address));
        }
        make(self, address).map(|()| address)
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

    /// Adds to the arguments, and says where the kernels find these values.
    pub(super) fn push<T: Pod>(&mut self, values: &[T], alignment: usize) -> u64 {
        let start = self.encoded.args.len().next_multiple_of(alignment);
        self.encoded.args.resize(start, 0);
        self.encoded.args.extend_from_slice(bytemuck::cast_slice(values));
        self.places.args + start as u64
    }

    pub(super) fn launch<Args: Pod>(&mut self, block: Block, blocks: usize, args: Args) -> Result<()> {
        self.launch_jobs(block, &[(blocks, args)])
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
        if !self.hardware.can_launch(blocks, threads) {
            return Err(no_kernel(format_args!("{blocks} blocks of {threads} threads")));
        }
        self.end_sequence();
        let args = self.push(&jobs.iter().map(|job| job.1).collect::<Vec<_>>(), size_of::<u64>());
        let mut launch = Launch::new::<Args>(function, blocks, threads, shared, args);
        if launch.shared_bytes as usize > self.hardware.shared_per_block || jobs.len() > launch.parameter.starts.len() {
            return Err(no_kernel(format_args!(
                "{:?} with {} bytes of shared memory",
                function.1, launch.shared_bytes
            )));
        }
        let mut next = 0;
        for (start, (blocks, _)) in launch.parameter.starts.iter_mut().zip(jobs) {
            (*start, next) = (next, next + *blocks as u32);
        }
        if blocks > 0 {
            launch.parameter.clock = std::mem::take(&mut self.clock);
            self.encoded.launches.push(launch);
        }
        Ok(())
    }
}
