//! A compiled program, and the dispatches that it becomes once its storages have addresses.

use crate::buffer::VulkanBuffer;
use crate::gpu::Gpu;
use crate::hardware::Hardware;
use crate::recording::overflow_bytes;
use crate::steps::{self, Dispatch, Encoded, Place, Places};
use std::{any::Any, mem::replace, ops::Range, sync::Arc};
use tensorite_base::{Binding, Error, PlanInfo, Program, Result, StreamOptions};
use tensorite_plan::Schedule;

pub(crate) struct Compiled {
    pub info: PlanInfo,
    /// The temporaries, and then the kernels' scratch. Neither depends on which weights are packed.
    pub workspace_bytes: usize,
    pub overflow_bytes: usize,
    program: Program,
    schedule: Schedule,
    profiles: bool,
}

/// What a plan's bindings came to.
pub(crate) enum Bound<'a> {
    Ready(Vec<Dispatch>),
    /// These bytes are packed in a way that the plan cannot use.
    MustUnpack(Vec<(&'a VulkanBuffer, Range<usize>)>),
}

impl Compiled {
    pub(crate) fn new(program: &Program, hardware: &Hardware, options: &StreamOptions) -> Result<Self> {
        let accepts = |kernel: &_| options.fuse && steps::check(kernel, hardware).is_ok();
        let (schedule, mut info) = (tensorite_plan::schedule_side_by_side(program, accepts)?, PlanInfo::default());
        info.steps = schedule.steps.iter().map(|step| step.describe(program)).collect();
        let (program, profiles) = (program.clone(), options.profile);
        let mut plan = Self { info, workspace_bytes: 0, overflow_bytes: 0, program, schedule, profiles };
        let encoded = plan.encode(hardware, &Places::default())?;
        plan.workspace_bytes = plan.scratch_offset().saturating_add(encoded.scratch_bytes);
        plan.overflow_bytes = overflow_bytes(&encoded.dispatches, hardware.pushed_words);
        plan.info.memory = plan.workspace_bytes.saturating_add(plan.overflow_bytes);
        Ok(plan)
    }

    fn scratch_offset(&self) -> usize {
        self.schedule.arena.checked_next_multiple_of(steps::ALIGNMENT).unwrap_or(usize::MAX)
    }

    fn encode(&self, hardware: &Hardware, places: &Places) -> Result<Encoded> {
        steps::encode(self.schedule.steps.iter().map(|step| &step.kernel), hardware, places, self.profiles)
    }

    /// Checks the bindings, and encodes the plan for them. The caller holds the packing epoch.
    pub(crate) fn bind<'a>(
        &self,
        gpu: &Arc<Gpu>,
        bindings: &'a [Binding],
        workspace: u64,
        fault: u64,
        codebooks: u64,
    ) -> Result<Bound<'a>> {
        self.program.check_bindings(bindings)?;
        let temporary =
            |offset: &Option<usize>| Place { address: workspace + offset.unwrap_or(0) as u64, packing: None };
        let storages = self.schedule.offsets.iter().map(temporary).collect();
        let mut places = Places { storages, scratch: workspace + self.scratch_offset() as u64, fault, codebooks };
        let (mut ranges, mut unusable) = (Vec::new(), Vec::new());
        for (id, Binding { buffer, offset }) in self.program.externals().zip(bindings) {
            let own = (&**buffer as &dyn Any).downcast_ref::<VulkanBuffer>();
            let foreign = || Error::invalid(format!("storage %{} is bound to another device's buffer", id.0));
            let buffer = own.filter(|own| Arc::ptr_eq(&own.memory.gpu, gpu)).ok_or_else(foreign)?;
            let range = *offset..offset + self.program.storages()[id.0].bytes;
            let place = &mut places.storages[id.0];
            place.address = buffer.memory.address + *offset as u64;
            match &buffer.weights_in(&range)[..] {
                [] => {}
                [(own, packing)] if own.start == range.start && own.end >= range.end => place.packing = Some(*packing),
                _ => unusable.push(id),
            }
            ranges.push((id, (buffer, range)));
        }
        let mut encoded = self.encode(&gpu.adapter.hardware, &places)?;
        let mut is_weighed = vec![false; self.info.steps.len()];
        for last in encoded.dispatches.iter_mut().rev().filter(|own| !replace(&mut is_weighed[own.step], true)) {
            let step = &self.info.steps[last.step];
            last.operations = last.operations.max(step.integer_ops.saturating_add(step.float_ops));
        }
        unusable.extend(encoded.must_unpack);
        ranges.retain(|(id, _)| unusable.contains(id));
        Ok(match ranges[..] {
            [] => Bound::Ready(encoded.dispatches),
            _ => Bound::MustUnpack(ranges.into_iter().map(|own| own.1).collect()),
        })
    }
}
