//! Fusion, ordering and memory placement for Tensorite's back ends: pure functions over a [`Program`].
//!
//! **This crate is internal, and any release may change it.** A back end that uses it should name an exact version.
//!
//! [`schedule`] fuses first and places memory second, because fusion changes lifetimes. It offers a back end the
//! widest [`Kernel`] that it can form, and narrows the offer until the back end accepts. [`verify`] then proves the
//! result safe, with code of its own.
//!
//! The rest is what the hosts of all back ends need: stage codes, merged axes, and a record of packed weights.

#![forbid(unsafe_code)]

mod axes;
mod codes;
mod dependencies;
mod describe;
mod fuse;
mod kernel;
mod packed;
mod pattern;
mod place;
mod sweep;
mod verify;

pub use axes::{Axis, axes_of, merge_axes};
pub use codes::{STAGE_RMS_NORM, STAGE_ROPE, functions_missing_from, stage_codes};
pub use kernel::{Chain, Gate, Kernel, Pass, Product, Products, Recurrent, Sink, Stage};
pub use packed::{PackedRanges, panels_touched, range_within};
pub use verify::verify;

use tensorite_base::{Error, ErrorKind, Program, Result, StorageKind, View, ensure};

/// One launch: a kernel, and the instructions that it stands for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Indices into the program, in an order in which they may run.
    pub instructions: Vec<usize>,
    /// What the back end runs.
    pub kernel: Kernel,
}

impl Step {
    /// [`verify`] proves things of instructions. They hold for the kernel if it touches the very same memory.
    fn check_views(&self, program: &Program, offsets: &[Option<usize>]) -> Result<()> {
        let in_memory = |view: &View| {
            offsets[view.storage.0].is_some() || program.storages()[view.storage.0].kind == StorageKind::External
        };
        let views = self.instructions.iter().flat_map(|&index| program.instructions()[index].views());
        let (wanted, found) = (Vec::from_iter(views.filter(|view| in_memory(view))), self.kernel.views());
        ensure!(
            wanted.iter().all(|view| found.contains(view)) && found.iter().all(|view| wanted.contains(&view)),
            "the kernel of instructions {:?} touches other memory than they do",
            self.instructions
        );
        Ok(())
    }
}

/// A program, ready to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule {
    /// The steps, in order. Instructions with an empty output are in none.
    pub steps: Vec<Step>,
    /// Each storage's place in the arena: `None` if it is external or was fused away.
    pub offsets: Vec<Option<usize>>,
    /// The bytes that all temporaries need together.
    pub arena: usize,
}

/// Plans a program for a back end that `accepts` some fused kernels. With one that accepts none, each instruction
/// is a step. A kernel of one instruction is never offered: it cannot be narrowed.
pub fn schedule(program: &Program, accepts: impl Fn(&Kernel) -> bool) -> Result<Schedule> {
    schedule_with_rest(program, &accepts, 0)
}

/// [`schedule`] for a back end that runs steps side by side unless their bytes conflict. A small temporary's bytes rest
/// for a while before another gets them, so that neighbouring steps conflict only if one needs the other.
pub fn schedule_side_by_side(program: &Program, accepts: impl Fn(&Kernel) -> bool) -> Result<Schedule> {
    /// About a layer's.
    const RESTING_STEPS: usize = 32;
    schedule_with_rest(program, &accepts, RESTING_STEPS)
}

fn schedule_with_rest(program: &Program, accepts: &dyn Fn(&Kernel) -> bool, rest: usize) -> Result<Schedule> {
    let steps = sweep::join(program, fuse::fuse(program, accepts), accepts);
    let (offsets, arena) = place::place(program, &steps, rest)?;
    let order: Vec<_> = steps.iter().map(|step| step.instructions.clone()).collect();
    verify(program, &order, &offsets, arena)
        .and_then(|()| steps.iter().try_for_each(|step| step.check_views(program, &offsets)))
        .map_err(|error| Error::new(ErrorKind::Internal, format!("the planner made an unsafe plan: {error}")))?;
    Ok(Schedule { steps, offsets, arena })
}
