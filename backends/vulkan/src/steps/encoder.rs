//! Collects dispatches, and gives them scratch memory.

use super::call::Call;
use super::narrow;
use super::waves::Waves;
use crate::codes::GRID_WIDTH;
use crate::hardware::Hardware;
use crate::packing::Packing;
use crate::pipelines::Variant;
use tensorite_base::{DType, Error, Result, StorageId, TensorType, View};

/// Of each piece of scratch.
pub(crate) const ALIGNMENT: usize = 256;
/// The storage of views of scratch.
const SCRATCH: StorageId = StorageId(usize::MAX);
/// Every device allows a grid this high.
const GRID_HEIGHT: usize = 65_535;
/// Steps take fresh scratch until this much is used, so that small ones need not wait for each other's.
const FRESH_SCRATCH: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub address: u64,
    pub packing: Option<Packing>,
}

/// Where everything is. The default has no addresses, and serves to try an encoding.
#[derive(Default)]
pub(crate) struct Places {
    pub storages: Vec<Place>,
    pub scratch: u64,
    pub fault: u64,
    pub codebooks: u64,
}

impl Places {
    pub(super) fn of(&self, storage: StorageId) -> Place {
        match storage {
            SCRATCH => Place { address: self.scratch, packing: None },
            _ => self.storages.get(storage.0).copied().unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Dispatch {
    pub variant: Variant,
    /// The first is the number of workgroups.
    pub args: Vec<u32>,
    /// Whether a barrier comes before it.
    pub waits: bool,
    pub step: usize,
    /// The most that it may do: those of attention, or of its step's products, which the plan gives to the step's last.
    pub operations: u64,
}

#[derive(Default)]
pub(crate) struct Encoded {
    pub dispatches: Vec<Dispatch>,
    pub scratch_bytes: usize,
    /// The packed storages that a shader takes to have the standard layout. If there are any, the rest is of no use.
    pub must_unpack: Vec<StorageId>,
}

pub(super) struct Encoder<'a> {
    pub hardware: &'a Hardware,
    places: &'a Places,
    encoded: Encoded,
    step: usize,
    scratch_used: usize,
    waves: Waves,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(hardware: &'a Hardware, places: &'a Places) -> Self {
        Self { hardware, places, encoded: Encoded::default(), step: 0, scratch_used: 0, waves: Waves::default() }
    }

    pub(super) fn call(&self) -> Call<'a> {
        Call::new(self.places)
    }

    /// A tensor that lasts until the end of the step.
    pub(super) fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let ty = TensorType::new(dtype, shape)?;
        let view = View { offset: self.scratch_used, ..View::contiguous(SCRATCH, ty) };
        self.scratch_used = self.scratch_used.saturating_add(ty.bytes()?.next_multiple_of(ALIGNMENT));
        self.encoded.scratch_bytes = self.encoded.scratch_bytes.max(self.scratch_used);
        Ok(view)
    }

    pub(super) fn dispatch(
        &mut self,
        shader: &'static str,
        mut call: Call,
        threads: usize,
        groups: usize,
    ) -> Result<()> {
        if groups > GRID_WIDTH * GRID_HEIGHT {
            return Err(Error::unsupported(format!("{groups} workgroups are more than a grid holds")));
        }
        call.set("THREADS", threads);
        call.args[0] = narrow(groups)?;
        self.encoded.must_unpack.extend(call.must_unpack);
        let (variant, operations) = (Variant { shader, constants: call.constants }, call.operations as u64);
        self.waves.add(Dispatch { variant, args: call.args, waits: false, step: self.step, operations }, call.touches);
        Ok(())
    }

    /// For a shader whose threads each take one of `items`.
    pub(super) fn dispatch_over(&mut self, shader: &'static str, call: Call, items: usize) -> Result<()> {
        let threads = crate::hardware::BASE_THREADS;
        self.dispatch(shader, call, threads, items.div_ceil(threads))
    }

    pub(super) fn end_step(&mut self, next_waits: bool) {
        self.step += 1;
        if self.scratch_used > FRESH_SCRATCH {
            self.scratch_used = 0;
        }
        if next_waits {
            self.waves.close();
        }
    }

    pub(super) fn finish(self) -> Encoded {
        Encoded { dispatches: self.waves.into_dispatches(), ..self.encoded }
    }
}
