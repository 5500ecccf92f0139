//! Gathers neighbouring steps into one launch of `kernels/sequence.cuh`. A streamed product starts a sequence, and
//! small steps join one if they can. There, a step waits only for those whose memory it shares.

use super::encoder::Encoder;
use crate::args::{
    self, Board, Chain, MOST_TASKS, Progress, STREAM_WARPS, SlabsArgs, StreamArgs, TASK_PRODUCT, TASK_SLABS, Task,
};
use crate::kernels::{Function, Launch};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
use tensorite_base::View;

pub(super) const THREADS: usize = STREAM_WARPS as usize * 32;
/// Of a line of the cache, and of a turn's scratch.
const LINE: usize = 128;
const LAUNCH_BEFORE: u32 = 1 << MOST_TASKS;
/// A little work is spread over up to so many blocks, since one multiprocessor reads slowly. Products leave these free.
pub(super) const FEW_PARTS: usize = 4;

/// A task's arguments. Every block copies them, so a chain comes last in them, and its spare stages are left out.
pub(super) trait TaskArgs: Pod {
    fn chain(&self) -> Option<&Chain> {
        None
    }

    fn bytes(&self) -> &[u8] {
        let all = bytemuck::bytes_of(self);
        let Some(chain) = self.chain() else { return all };
        debug_assert_eq!(chain.stages.as_ptr_range().end.addr(), all.as_ptr_range().end.addr());
        &all[..all.len() - spare_bytes(chain)]
    }
}

pub(super) fn spare_bytes(chain: &Chain) -> usize {
    size_of_val(&chain.stages[chain.count as usize..])
}

macro_rules! task_args {
    ($($name:ident $(: $($field:ident).+)?,)+) => {
        $(impl TaskArgs for args::$name {
            $(fn chain(&self) -> Option<&Chain> {
                Some(&self.$($field).+)
            })?
        })+
    };
}

task_args! {
    SlabsArgs,
    TopKArgs,
    MapArgs: chain,
    ReduceArgs: chain,
    DotArgs: product.chain,
    StreamArgs: product.chain,
    RecurrenceArgs: sequences.chain,
    ConvolutionArgs: sequences.chain,
}

/// The addresses that a step reads or writes, and those that it writes.
#[derive(Clone, Default)]
pub(super) struct Footprint {
    pub touched: Vec<Range<u64>>,
    pub written: Vec<Range<u64>>,
}

impl Footprint {
    pub(super) fn claim(&mut self, range: Range<u64>) {
        self.touched.push(range.clone());
        self.written.push(range);
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |some: &[Range<u64>], others: &[Range<u64>]| {
            some.iter().any(|a| others.iter().any(|b| a.start < b.end && b.start < a.end))
        };
        meet(&self.written, &other.touched) || meet(&self.touched, &other.written)
    }
}

pub(super) struct Sequence {
    /// The most that its products take.
    tokens: usize,
    has_rare_formats: bool,
    tasks: Vec<(Task, Footprint)>,
    args: Vec<u8>,
    /// The most shared memory that a task wants for itself.
    scratch: usize,
}

/// The shared memory before a turn's scratch, if all tasks' arguments take these bytes.
pub(super) fn head_bytes(args: usize) -> usize {
    (size_of::<Board>() + args).next_multiple_of(LINE)
}

/// The parts for so many threads' work.
pub(super) fn parts_for(threads: usize) -> usize {
    threads.div_ceil(THREADS).max(threads.div_ceil(128).min(FEW_PARTS))
}

impl Sequence {
    fn has_room<Args>(&self, tasks: usize, scratch: usize, room: usize) -> bool {
        let bytes = head_bytes(self.args.len() + tasks * size_of::<Args>()) + scratch.max(self.scratch);
        self.tasks.len() + tasks <= MOST_TASKS as usize && bytes <= room
    }

    fn needed_by(&self, footprint: &Footprint) -> u32 {
        let needed = self.tasks.iter().enumerate().filter(|(_, task)| task.1.conflicts_with(footprint));
        needed.fold(LAUNCH_BEFORE, |set, (index, _)| set | 1 << index)
    }

    fn add<Args: TaskArgs>(&mut self, task: Task, footprint: &Footprint, scratch: usize, args: &Args) {
        let offset = (size_of::<Board>() + self.args.len()) as u32;
        self.tasks.push((Task { offset, ..task }, footprint.clone()));
        self.args.extend_from_slice(args.bytes());
        self.scratch = self.scratch.max(scratch);
    }

    /// For each task, the longest line of others that it waits for.
    fn depths(&self) -> Vec<usize> {
        let mut depths: Vec<usize> = Vec::new();
        for (task, _) in &self.tasks {
            let needed = depths.iter().enumerate().filter(|(index, _)| task.needs >> index & 1 == 1);
            depths.push(needed.map(|(_, depth)| depth + 1).max().unwrap_or(0));
        }
        depths
    }

    /// The tasks in the order of their tickets. Each comes as early as those that it needs allow, so that a side branch,
    /// such as a shared expert, is done while the main one keeps few blocks busy.
    fn in_order(&self) -> Vec<Task> {
        let depths = self.depths();
        let mut order: Vec<_> = (0..self.tasks.len()).collect();
        order.sort_by_key(|&index| (depths[index], self.tasks[index].0.kind == TASK_PRODUCT));
        let renumber = |set: u32| {
            let places = order.iter().enumerate().filter(|&(_, &index)| set >> index & 1 == 1);
            places.fold(set & LAUNCH_BEFORE, |set, (place, _)| set | 1 << place)
        };
        let place = |end: &mut u32, &index: &usize| {
            let task @ Task { needs, weights_need, parts, .. } = self.tasks[index].0;
            *end += parts;
            Some(Task { end: *end, needs: renumber(needs), weights_need: renumber(weights_need), ..task })
        };
        order.iter().scan(0, place).collect()
    }
}

impl Encoder<'_> {
    /// Adds a step of independent products, each with its number of parts. They fit in a sequence of their own.
    pub(super) fn stream(
        &mut self,
        scratch: usize,
        slabs: Option<SlabsArgs>,
        jobs: &[(usize, StreamArgs)],
        has_rare_formats: bool,
        experts: Option<&View>,
    ) {
        let (room, tokens) = (self.hardware.shared_per_block, if jobs[0].1.product.tokens == 1 { 1 } else { 8 });
        let fits = |own: &Sequence| {
            own.tokens == tokens && own.has_room::<StreamArgs>(jobs.len() + usize::from(slabs.is_some()), scratch, room)
        };
        if !self.sequence.as_ref().is_some_and(fits) {
            self.end_sequence();
        }
        let ids = experts.map(|ids| Footprint { touched: vec![self.range(ids)], written: Vec::new() });
        let empty = || Sequence { tokens, has_rare_formats, tasks: Vec::new(), args: Vec::new(), scratch: 0 };
        let sequence = self.sequence.get_or_insert_with(empty);
        sequence.has_rare_formats |= has_rare_formats;
        if let Some(args) = slabs {
            // It has the whole step's footprint, so the products wait for it.
            let (needs, parts) =
                (sequence.needed_by(&self.footprint), (args.rows * args.sharers).div_ceil(STREAM_WARPS));
            let task =
                Task { kind: TASK_SLABS, parts, needs, clock: std::mem::take(&mut self.clock), ..Task::zeroed() };
            sequence.add(task, &self.footprint, 0, &args);
        }
        let needs = sequence.needed_by(&self.footprint);
        let ids_need = ids.map_or(0, |ids| sequence.needed_by(&ids));
        // Waiting for the ids first pays only if a product follows them. Other tasks end as soon.
        let after_ids = (ids_need & !LAUNCH_BEFORE).checked_ilog2().map_or(0, |last| last as usize + 1);
        let ids_are_early = ids_need == 0 || sequence.tasks[after_ids..].iter().any(|own| own.0.kind == TASK_PRODUCT);
        for (parts, args) in jobs {
            let task = Task {
                kind: TASK_PRODUCT,
                parts: *parts as u32,
                needs,
                weights_need: if args.product.is_constant != 0 && ids_are_early { ids_need } else { needs },
                clock: std::mem::take(&mut self.clock),
                ..Task::zeroed()
            };
            sequence.add(task, &self.footprint, scratch, args);
        }
    }

    /// How many tokens the open sequence's kernel takes at a time.
    pub(super) fn sequence_tokens(&self) -> usize {
        self.sequence.as_ref().map_or(1, |sequence| sequence.tokens)
    }

    /// Adds a step to the open sequence, if there is one and this many blocks of [`THREADS`] can all run at once.
    pub(super) fn join<Args: TaskArgs>(&mut self, kind: u32, parts: usize, scratch: usize, args: &Args) -> bool {
        self.join_early(kind, parts, scratch, args, &[])
    }

    /// The same for a step that reads some views while it waits for the rest.
    pub(super) fn join_early<Args: TaskArgs>(
        &mut self,
        kind: u32,
        parts: usize,
        scratch: usize,
        args: &Args,
        early: &[View],
    ) -> bool {
        let early = Footprint { touched: early.iter().map(|view| self.range(view)).collect(), written: Vec::new() };
        let is_small = (1..=self.hardware.multiprocessors).contains(&parts);
        let fits = |own: &&mut Sequence| is_small && own.has_room::<Args>(1, scratch, self.hardware.shared_per_block);
        let Some(sequence) = self.sequence.as_mut().filter(fits) else { return false };
        let (needs, weights_need) = (sequence.needed_by(&self.footprint), sequence.needed_by(&early));
        let task = Task { kind, parts: parts as u32, needs, weights_need, ..Task::zeroed() };
        sequence.add(Task { clock: std::mem::take(&mut self.clock), ..task }, &self.footprint, scratch, args);
        true
    }

    pub(super) fn end_sequence(&mut self) {
        let Some(mut sequence) = self.sequence.take() else { return };
        let (tasks, head) = (sequence.in_order(), head_bytes(sequence.args.len()));
        let tickets = tasks.last().map_or(0, |task| task.end);
        let blocks = tickets.min(self.hardware.multiprocessors as u32);
        let progress = self.push(&[Progress::zeroed()], LINE);
        let mut board = Board {
            tasks: [Task { end: tickets, ..Task::zeroed() }; _],
            progress,
            per_run: tickets + blocks,
            ..Board::zeroed()
        };
        for (place, task) in board.tasks.iter_mut().zip(tasks) {
            *place = Task { scratch: head as u32, ..task };
        }
        let mut board = bytemuck::bytes_of(&board).to_vec();
        board.append(&mut sequence.args);
        board.resize(head, 0);
        let launch = Launch {
            function: match (sequence.tokens, sequence.has_rare_formats || !self.hardware.has_lean_kernels()) {
                (1, false) => Function("sequence", c"stream_one"),
                (_, false) => Function("sequence", c"stream_few"),
                (1, true) => Function("sequence_all", c"stream_one_all"),
                (_, true) => Function("sequence_all", c"stream_few_all"),
            },
            blocks,
            threads: THREADS as u32,
            shared_bytes: (head + sequence.scratch) as u32,
            parameter: args::Launch { args: self.push(&board, 1), bytes: head as u32, tickets, ..Zeroable::zeroed() },
        };
        self.encoded.launches.push(launch);
    }
}
