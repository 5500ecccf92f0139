//! Proves that a plan means what its program means.
//!
//! It shares no code with the planner, nor even `View::span`, so that one mistake cannot hide in both.

use std::{collections::BTreeMap, ops::Range};
use tensorite_base::{Error, ErrorKind, Gives, Instruction, Op, Program, Result, StorageKind, View, ensure};

/// Placed temporaries start on a cache line.
const ALIGNMENT: usize = 64;

/// Checks a plan against its program, in `O(n log n)` time for steps of a bounded length.
///
/// `steps` lists the instructions of each step, in the order of running. `offsets` gives each storage's place in an
/// arena of `arena` bytes: `None` for an external, and for a temporary that is fused away or unused. The plan holds if:
///
/// - each instruction is in exactly one step, though one with an empty output may be in none;
/// - two instructions keep their order if one writes bytes that the other touches, where a view counts as touching
///   everything from its first byte to its last;
/// - a temporary with no place is touched by one step only, which writes its bytes before it reads them;
/// - since a step's instructions run interleaved, none touches real bytes that another of that step writes,
///   unless all are elementwise over as many values and touch those bytes through one and the same view, or the two
///   are the results and the states of one recurrence;
/// - placed temporaries are aligned and inside the arena, and no two that are live in one step share a byte.
///
/// The error is [`ErrorKind::Internal`]: a plan that fails is the planner's fault.
pub fn verify(program: &Program, steps: &[Vec<usize>], offsets: &[Option<usize>], arena: usize) -> Result<()> {
    let check = || {
        let (wanted, found) = (program.storages().len(), offsets.len());
        ensure!(wanted == found, "there are {found} offsets for {wanted} storages");
        let accesses = accesses(program, steps)?;
        let is_real = |id: usize| program.storages()[id].kind == StorageKind::External || offsets[id].is_some();
        let mut answers = vec![None; steps.len()];
        let may_share = |first: Turn, second: Turn| {
            is_one_recurrence(program, first, second)
                || *answers[first.step].get_or_insert_with(|| is_by_value(program, &steps[first.step]))
        };
        check_order(&accesses, is_real, may_share)?;
        check_fused(accesses.iter().filter(|access| !is_real(access.storage)))?;
        check_placement(program, &accesses, offsets, arena)
    };
    check().map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))
}

/// When an instruction runs. Turns compare in the order of running.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    step: usize,
    place: usize,
    instruction: usize,
}

/// An instruction's use of some bytes.
struct Access {
    turn: Turn,
    storage: usize,
    bytes: Range<usize>,
    writes: bool,
}

/// From the first byte of a view with values to its last. It lies in its storage, so nothing overflows.
fn reach(view: &View) -> Range<usize> {
    let (mut end, mut values_per_stride) = (view.offset + view.dtype.block_bytes(), view.dtype.block_len());
    for (len, stride) in view.shape.iter().zip(view.strides.iter()).rev() {
        end += (len / values_per_stride - 1) * stride;
        values_per_stride = 1;
    }
    view.offset..end
}

/// Checks that each instruction runs once, and lists the accesses in the program's order, reads before the write.
fn accesses(program: &Program, steps: &[Vec<usize>]) -> Result<Vec<Access>> {
    let mut turns = vec![None; program.instructions().len()];
    for (step, list) in steps.iter().enumerate() {
        for (place, &instruction) in list.iter().enumerate() {
            ensure!(instruction < turns.len(), "step {step} lists instruction {instruction}, which does not exist");
            let before = turns[instruction].replace(Turn { step, place, instruction });
            ensure!(before.is_none(), "instruction {instruction} is listed twice");
        }
    }
    let has_values = |view: &View| !view.shape.contains(&0);
    let mut accesses = Vec::new();
    for (index, instruction) in program.instructions().iter().enumerate().filter(|(_, i)| has_values(&i.output)) {
        let turn = turns[index].ok_or_else(|| Error::invalid(format!("instruction {index} is in no step")))?;
        for (operand, view) in instruction.views().enumerate().filter(|(_, view)| has_values(view)) {
            let writes = operand == instruction.inputs.len();
            accesses.push(Access { turn, storage: view.storage.0, bytes: reach(view), writes });
        }
    }
    Ok(accesses)
}

/// Whether each index of a step's values has bytes of its own in all that the step writes.
fn is_by_value(program: &Program, step: &[usize]) -> bool {
    let members = Vec::from_iter(step.iter().map(|&index| &program.instructions()[index]));
    let is_elementwise = |member: &&Instruction| {
        let converts = member.op == Op::Copy && member.inputs[0].dtype != member.output.dtype;
        (converts || matches!(member.op, Op::Unary(_) | Op::Binary(_)))
            && member.views().all(|view| view.dtype.block_len() == 1)
            && member.output.shape.elements() == members[0].output.shape.elements()
    };
    // Dense views give each index the same bytes in any shape.
    let places = |view: &View| (reach(view), view.dtype, (!view.is_contiguous()).then_some((view.shape, view.strides)));
    let agrees = |output: &View, view: &View| {
        let is_apart = reach(output).end <= reach(view).start || reach(view).end <= reach(output).start;
        output.storage != view.storage || is_apart || places(output) == places(view)
    };
    let views = || members.iter().flat_map(|member| member.views());
    members.iter().all(is_elementwise) && members.iter().all(|member| views().all(|view| agrees(&member.output, view)))
}

/// Whether a step starts with a recurrence's results, so that nothing else in it came before, and stores its states.
fn is_one_recurrence(program: &Program, first: Turn, second: Turn) -> bool {
    let [results, states] = [first, second].map(|turn| &program.instructions()[turn.instruction]);
    matches!((results.op, states.op), (Op::Recurrence(a, Gives::Results), Op::Recurrence(b, Gives::States)) if a == b)
        && results.inputs == states.inputs
        && first.place == 0
}

/// Walks the program in its own order. Of the earlier instructions that conflict with one, the last to run must run
/// before it, and in an earlier step if the bytes are real, unless the two `may_share` one.
fn check_order(
    accesses: &[Access],
    is_real: impl Fn(usize) -> bool,
    mut may_share: impl FnMut(Turn, Turn) -> bool,
) -> Result<()> {
    let ends = |access: &Access| [access.bytes.start, access.bytes.end].map(|byte| (access.storage, byte));
    let mut cuts: Vec<_> = accesses.iter().flat_map(ends).collect();
    cuts.sort_unstable();
    cuts.dedup();
    let pieces = |access: &Access| {
        let [start, end] = ends(access).map(|end| cuts.partition_point(|&cut| cut < end));
        start..end
    };
    let (mut written, mut touched) = (Latest::new(cuts.len()), Latest::new(cuts.len()));
    for of_one in accesses.chunk_by(|a, b| a.turn == b.turn) {
        for access @ Access { turn, storage, .. } in of_one {
            let Some(earlier) = (if access.writes { &touched } else { &written }).within(pieces(access)) else {
                continue;
            };
            let (a, b, step) = (earlier.instruction, turn.instruction, turn.step);
            ensure!(earlier < *turn, "instruction {b} runs before {a}, and they conflict in %{storage}");
            let apart = earlier.step < step || !is_real(*storage) || may_share(earlier, *turn);
            ensure!(apart, "instructions {a} and {b} share step {step}, and conflict in the real bytes of %{storage}");
        }
        for access in of_one {
            touched.record(pieces(access), access.turn);
            if access.writes {
                written.record(pieces(access), access.turn);
            }
        }
    }
    Ok(())
}

/// The latest turn recorded over any range of pieces: a segment tree, with node `i` above `2i` and `2i + 1`.
struct Latest {
    /// The latest turn that was recorded over all of a node.
    whole: Vec<Option<Turn>>,
    /// The latest turn that was recorded over some of a node, by a range that starts in it.
    part: Vec<Option<Turn>>,
}

impl Latest {
    fn new(pieces: usize) -> Self {
        let nodes = 2 * pieces.next_power_of_two();
        Self { whole: vec![None; nodes], part: vec![None; nodes] }
    }

    /// The fewest nodes that make up a range, and the nodes that hold its first piece.
    fn nodes(&self, range: Range<usize>) -> (impl Iterator<Item = usize> + use<>, impl Iterator<Item = usize> + use<>) {
        let (start, end) = (range.start + self.whole.len() / 2, range.end + self.whole.len() / 2);
        let levels = std::iter::successors(Some((start, end)), |&(start, end)| Some((start.div_ceil(2), end / 2)));
        let cover = (levels.take_while(|(start, end)| start < end))
            .flat_map(|(start, end)| [(start % 2 == 1).then_some(start), (end % 2 == 1).then_some(end - 1)]);
        (cover.flatten(), std::iter::successors(Some(start), |&node| (node > 1).then_some(node / 2)))
    }

    fn record(&mut self, range: Range<usize>, turn: Turn) {
        let (cover, above) = self.nodes(range);
        cover.for_each(|node| self.whole[node] = self.whole[node].max(Some(turn)));
        above.for_each(|node| self.part[node] = self.part[node].max(Some(turn)));
    }

    /// Two ranges meet exactly when one holds the other's first piece.
    fn within(&self, range: Range<usize>) -> Option<Turn> {
        let (cover, above) = self.nodes(range);
        cover.map(|node| self.part[node]).chain(above.map(|node| self.whole[node])).max().flatten()
    }
}

/// Checks the accesses to temporaries that have no place. Conflicts keep their order, so the program's order serves.
fn check_fused<'a>(accesses: impl Iterator<Item = &'a Access>) -> Result<()> {
    let mut fused = BTreeMap::new();
    for Access { turn, storage, bytes, writes } in accesses {
        // `written` maps the start of each unbroken run of written bytes to its end.
        let (step, written) = fused.entry(storage).or_insert((turn.step, BTreeMap::<usize, usize>::new()));
        ensure!(*step == turn.step, "%{storage} has no place, and steps {step} and {} both touch it", turn.step);
        let Range { mut start, mut end } = *bytes;
        if *writes {
            while let Some((&from, &to)) = written.range(..=end).next_back().filter(|&(_, &to)| to >= start) {
                written.remove(&from);
                (start, end) = (start.min(from), end.max(to));
            }
            written.insert(start, end);
        } else {
            let covered = written.range(..=start).next_back().is_some_and(|(_, &to)| to >= end);
            ensure!(covered, "%{storage} has no place, and instruction {} reads it unwritten", turn.instruction);
        }
    }
    Ok(())
}

fn check_placement(program: &Program, accesses: &[Access], offsets: &[Option<usize>], arena: usize) -> Result<()> {
    let mut lives = vec![None; offsets.len()];
    for &Access { turn: Turn { step, .. }, storage, .. } in accesses {
        let (first, last) = lives[storage].unwrap_or((step, step));
        lives[storage] = Some((first.min(step), last.max(step)));
    }
    let mut events = Vec::new();
    for (id, (storage, offset)) in program.storages().iter().zip(offsets).enumerate() {
        let Some(start) = *offset else { continue };
        ensure!(storage.kind == StorageKind::Temporary, "%{id} is external, and has a place in the arena");
        ensure!(start.is_multiple_of(ALIGNMENT), "%{id} is placed at {start}, no multiple of {ALIGNMENT}");
        let bytes = storage.bytes;
        ensure!(start <= arena && bytes <= arena - start, "%{id} has {bytes} bytes at {start} in an arena of {arena}");
        if let Some((first, last)) = lives[id] {
            // Within a step, every birth sorts before every death.
            events.extend([(first, false), (last, true)].map(|(step, dies)| (step, dies, id, start, start + bytes)));
        }
    }
    events.sort_unstable();
    let mut live = BTreeMap::new();
    for (step, dies, id, start, end) in events {
        if dies {
            live.remove(&start);
            continue;
        }
        if let Some((_, &(other_end, other))) = live.range(..end).next_back() {
            ensure!(other_end <= start, "%{other} and %{id} share bytes, and both are live in step {step}");
        }
        live.insert(start, (end, id));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use StorageKind::{External, Temporary};
    use tensorite_base::{DType, StorageId, TensorType, UnaryOp};

    /// Storages of 32 floats, and copies between them. An operand is `(storage, first value, length)`.
    fn copies(kinds: &[StorageKind], copies: &[[(usize, usize, usize); 2]]) -> Program {
        let mut program = Program::new();
        kinds.iter().for_each(|&kind| _ = program.add_storage(kind, 128));
        for operands in copies {
            let [from, to] = operands.map(|(storage, first, len)| floats(storage, first, len));
            program.push(Op::Copy, &[from], to).unwrap();
        }
        program
    }

    fn floats(storage: usize, first: usize, len: usize) -> View {
        View { offset: 4 * first, ..View::contiguous(StorageId(storage), TensorType::new(DType::F32, &[len]).unwrap()) }
    }

    /// %0 -> %1 -> %2 -> %3 -> %4, with temporaries in the middle.
    fn chain() -> Program {
        let kinds = [External, Temporary, Temporary, Temporary, External];
        copies(&kinds, &[0, 1, 2, 3].map(|from| [(from, 0, 32), (from + 1, 0, 32)]))
    }

    fn outcome(program: &Program, steps: &[&[usize]], offsets: &[Option<usize>]) -> String {
        let steps: Vec<_> = steps.iter().map(|step| step.to_vec()).collect();
        verify(program, &steps, offsets, 256).map_or_else(|error| error.to_string(), |()| "sound".into())
    }

    #[test]
    fn each_kind_of_fault_is_named() {
        let apart: &[&[usize]] = &[&[0], &[1], &[2], &[3]];
        let placed = [Some(0), Some(128), Some(0)];
        for (steps, temporaries, wanted) in [
            (apart, placed, "sound"),
            (&[&[0, 1, 2, 3]], [None; 3], "sound"),
            (&[&[0, 1], &[2, 3]], [None, Some(64), None], "sound"),
            (&[&[0], &[1], &[3]], placed, "instruction 2 is in no step"),
            (&[&[0], &[1], &[2], &[3], &[3]], placed, "listed twice"),
            (&[&[0], &[1], &[2], &[3], &[4]], placed, "does not exist"),
            (&[&[1], &[0], &[2], &[3]], placed, "instruction 1 runs before 0"),
            (&[&[0, 2, 1, 3]], [None; 3], "instruction 2 runs before 1"),
            (&[&[0, 1], &[2, 3]], [None; 3], "steps 0 and 1 both touch it"),
            (&[&[0, 1, 2, 3]], [None, Some(0), None], "1 and 2 share step 0"),
            (apart, [Some(0), Some(64), Some(0)], "%1 and %2 share bytes"),
            (apart, [Some(128), Some(0), Some(0)], "%2 and %3 share bytes"),
            (&[&[0], &[1, 2], &[3]], [Some(0), None, Some(0)], "%1 and %3 share bytes"),
            (apart, [Some(0), Some(192), Some(0)], "in an arena of 256"),
            (apart, [Some(0), Some(usize::MAX - 63), Some(0)], "in an arena of 256"),
            (&[&[0, 1], &[2, 3]], [None, Some(32), None], "no multiple of 64"),
        ] {
            let found = outcome(&chain(), steps, &[&[None], &temporaries[..], &[None]].concat());
            assert!(found.contains(wanted), "{steps:?} at {temporaries:?}: {found}");
        }
        assert!(outcome(&chain(), &[&[0, 1, 2, 3]], &[Some(0), None, None, None, None]).contains("is external"));
        assert!(outcome(&chain(), apart, &[None]).contains("1 offsets for 5 storages"));
    }

    #[test]
    fn a_fused_temporary_is_read_only_where_it_was_written() {
        for (second_write, wanted) in [((1, 8, 8), "sound"), ((1, 9, 8), "unwritten"), ((1, 0, 8), "unwritten")] {
            let list = [[(0, 0, 8), (1, 0, 8)], [(0, 0, 8), second_write], [(1, 0, 16), (2, 0, 16)]];
            let found = outcome(&copies(&[External, Temporary, External], &list), &[&[0, 1, 2]], &[None; 3]);
            assert!(found.contains(wanted), "{second_write:?}: {found}");
        }
    }

    #[test]
    fn one_step_may_update_real_bytes_only_value_by_value() {
        let (neg, state) = (Op::Unary(UnaryOp::Neg), floats(0, 0, 16));
        let every_other = View { strides: [8].into(), ..state };
        for (op, read, wanted) in [
            (neg, state, "sound"),
            (neg, floats(0, 1, 16), "share step 0"),
            (neg, floats(0, 0, 8), "share step 0"),
            (neg, every_other, "share step 0"),
            (Op::Softmax, state, "share step 0"),
        ] {
            let mut program = copies(&[External, External], &[]);
            program.push(neg, &[state], state).unwrap();
            program.push(op, &[read], floats(1, 0, read.shape[0])).unwrap();
            let found = outcome(&program, &[&[0, 1]], &[None; 2]);
            assert!(found.contains(wanted), "{op:?} of {read}: {found}");
        }
    }

    #[test]
    fn an_empty_instruction_may_be_left_out() {
        let program = copies(&[External, Temporary], &[[(0, 0, 0), (1, 0, 0)]]);
        assert_eq!(outcome(&program, &[], &[None; 2]), "sound");
        assert_eq!(outcome(&program, &[&[0]], &[None; 2]), "sound");
    }

    #[test]
    fn interleaved_views_conflict() {
        let mut program = copies(&[External; 2], &[]);
        for first in [0, 1] {
            program.push(Op::Copy, &[floats(0, 0, 8)], View { strides: [8].into(), ..floats(1, first, 8) }).unwrap();
        }
        assert!(outcome(&program, &[&[1], &[0]], &[None; 2]).contains("runs before"));
    }

    #[test]
    fn reorderings_are_judged_as_by_comparing_every_pair() {
        let mut state = 1u64;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % bound
        };
        let mut verdicts = [0; 2];
        for _ in 0..2000 {
            let list = [(); 6].map(|()| {
                let (len, from) = (1 + below(8), below(3));
                [(from, below(24), len), ((from + 1 + below(2)) % 3, below(24), len)]
            });
            let program = copies(&[External; 3], &list);
            let mut order = [0, 1, 2, 3, 4, 5];
            order.swap(below(6), below(6));
            let conflict = |a: usize, b: usize| {
                let [a, b] = [a, b].map(|index| &program.instructions()[index]);
                a.views().any(|view| view.overlaps(&b.output)) || b.views().any(|view| view.overlaps(&a.output))
            };
            let sound = (0..6).all(|i| order[..i].iter().all(|&early| early < order[i] || !conflict(early, order[i])));
            assert_eq!(verify(&program, &order.map(|i| vec![i]), &[None; 3], 0).is_ok(), sound, "{program}{order:?}");
            verdicts[usize::from(sound)] += 1;
        }
        assert!(verdicts.iter().all(|&count| count > 400), "{verdicts:?}");
    }

    /// Each piece of a cache is written in turn and the whole is read in between, so nearly all pairs conflict.
    #[test]
    fn a_long_program_with_dense_conflicts_is_checked() {
        const PIECES: usize = 50_000;
        let mut program = Program::new();
        [4, 4 * PIECES].into_iter().for_each(|bytes| _ = program.add_storage(External, bytes));
        let sum = Op::Reduce { op: tensorite_base::ReduceOp::Sum, axis: 0 };
        for piece in 0..PIECES {
            program.push(Op::Copy, &[floats(0, 0, 1)], floats(1, piece, 1)).unwrap();
            program.push(sum, &[floats(1, 0, PIECES)], floats(0, 0, 1)).unwrap();
        }
        let mut steps: Vec<_> = (0..2 * PIECES).map(|index| vec![index]).collect();
        verify(&program, &steps, &[None; 2], 0).unwrap();
        steps.swap(2, 3);
        assert!(verify(&program, &steps, &[None; 2], 0).is_err());
    }
}
