//! A compiled program, and what it becomes once its storages have addresses.

use crate::buffer::GpuBuffer;
use crate::gpu::Gpu;
use crate::hardware::Hardware;
use crate::steps::{self, Encoded, Places, Use};
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use tensorite_base::{Binding, Error, PlanInfo, Program, Result, StorageKind};
use tensorite_plan::Schedule;

pub(crate) struct Compiled {
    pub info: PlanInfo,
    /// The bytes of the arguments, and of the workspace, if the weights that can be packed are.
    pub args_bytes: usize,
    pub workspace_bytes: usize,
    program: Program,
    schedule: Schedule,
    uses: Vec<Use>,
    profiles: bool,
}

/// What a binding came to.
pub(crate) enum Resolved<'a> {
    Places(Places),
    /// These bytes are packed in a way that the plan cannot read.
    MustUnpack(&'a GpuBuffer, Range<usize>),
}

impl Compiled {
    pub(crate) fn new(program: &Program, hardware: &Hardware, fuse: bool, profiles: bool) -> Result<Self> {
        let accepts = |kernel: &_| fuse && steps::check(kernel, hardware).is_ok();
        let schedule = tensorite_plan::schedule_side_by_side(program, accepts)?;
        let mut info = PlanInfo::default();
        info.steps = schedule.steps.iter().map(|step| step.describe(program)).collect();
        let mut plan = Self {
            info,
            args_bytes: 0,
            workspace_bytes: 0,
            program: program.clone(),
            schedule,
            uses: Vec::new(),
            profiles,
        };

        let mut places = Places { packed: vec![false; program.storages().len()], ..Places::default() };
        program.externals().for_each(|storage| places.packed[storage.0] = !program.writes(storage));
        let encoded = plan.encode(hardware, &places)?;
        plan.uses = vec![Use::Unused; program.storages().len()];
        encoded.uses.iter().for_each(|&(storage, how)| plan.uses[storage.0] = plan.uses[storage.0].and(how));
        // A weight is packed only if it is whole panels, and stays so only if no step reads the standard layout.
        for ((packed, how), storage) in places.packed.iter_mut().zip(&plan.uses).zip(program.storages()) {
            *packed &= matches!(how, Use::Tiles(packing) if storage.bytes.is_multiple_of(packing.panel_bytes()));
        }
        let encoded = plan.encode(hardware, &places)?;
        (plan.args_bytes, plan.workspace_bytes) = (encoded.args.len(), plan.workspace_for(&encoded));
        plan.info.memory = plan.workspace_bytes.saturating_add(plan.args_bytes);
        Ok(plan)
    }

    /// The workspace holds the temporaries, and then the kernels' scratch.
    fn scratch_offset(&self) -> usize {
        self.schedule.arena.saturating_add(steps::ALIGNMENT - 1) / steps::ALIGNMENT * steps::ALIGNMENT
    }

    pub(crate) fn workspace_for(&self, encoded: &Encoded) -> usize {
        self.scratch_offset().saturating_add(encoded.scratch_bytes)
    }

    pub(crate) fn encode(&self, hardware: &Hardware, places: &Places) -> Result<Encoded> {
        steps::encode(self.schedule.steps.iter().map(|step| &step.kernel), hardware, places, self.profiles)
    }

    /// Checks the bindings, and gives every storage its address. The caller holds the packing epoch.
    pub(crate) fn resolve<'a>(&self, gpu: &Arc<Gpu>, bindings: &'a [Binding], workspace: u64) -> Result<Resolved<'a>> {
        self.program.check_bindings(bindings)?;
        let mut places = Places {
            addresses: self.schedule.offsets.iter().map(|offset| workspace + offset.unwrap_or(0) as u64).collect(),
            packed: vec![false; self.uses.len()],
            scratch: workspace + self.scratch_offset() as u64,
            ..Places::default()
        };
        let externals = self.program.storages().iter().enumerate().filter(|(_, own)| own.kind == StorageKind::External);
        for ((id, storage), Binding { buffer, offset }) in externals.zip(bindings) {
            let own =
                (&**buffer as &dyn Any).downcast_ref::<GpuBuffer>().filter(|own| Arc::ptr_eq(&own.memory.gpu, gpu));
            let buffer =
                own.ok_or_else(|| Error::invalid(format!("storage %{id} is bound to another device's buffer")))?;
            let range = *offset..offset + storage.bytes;
            places.addresses[id] = buffer.memory.address + *offset as u64;
            places.packed[id] = match (&buffer.packed_in(&range)[..], self.uses[id]) {
                ([], _) | (_, Use::Unused) => false,
                ([(own, packing)], Use::Tiles(wanted))
                    if own.start == range.start && own.end >= range.end && *packing == wanted =>
                {
                    true
                }
                _ => return Ok(Resolved::MustUnpack(buffer, range)),
            };
        }
        Ok(Resolved::Places(places))
    }
}
