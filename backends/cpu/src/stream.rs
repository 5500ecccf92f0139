//! Compiles programs into plans, and runs them on a thread pool.

use crate::bind::{Storages, Use};
use crate::kernels::{Context, CpuKernel, Needs, rope};
use crate::pool::Pool;
use crate::region::{Region, Scratch};
use crate::select::select;
use crate::simd::Token;
use crate::topology::Topology;
use std::any::Any;
use std::sync::Arc;
use std::time::Instant;
use tensorite_base::{
    Binding, Error, ErrorKind, Interrupt, Limits, Plan, PlanInfo, Program, Result, StepTime, Stream, StreamOptions,
    catch_panic,
};

pub(crate) struct CpuStream {
    token: Token,
    options: StreamOptions,
    pool: Pool,
    /// Temporaries, then rope tables, then the kernels' scratch. All plans share it, since only one runs at a time.
    workspace: Region,
    times: Vec<StepTime>,
    interrupt: Option<Interrupt>,
}

struct CpuPlan {
    info: PlanInfo,
    token: Token,
    storages: Storages,
    steps: Vec<Step>,
    needs: Needs,
    /// The floats that the largest step's rope tables take.
    table_len: usize,
}

struct Step {
    kernel: Box<dyn CpuKernel>,
    /// False if an earlier step left the same rope tables behind, as every layer but the first finds.
    fills_tables: bool,
}

impl Plan for CpuPlan {
    fn info(&self) -> &PlanInfo {
        &self.info
    }
}

impl CpuPlan {
    fn new(program: &Program, token: Token, fuse: bool) -> Result<Self> {
        let schedule = tensorite_plan::schedule(program, |kernel| fuse && select(kernel, token).is_ok())?;
        let (mut info, mut needs, mut table_len) = (PlanInfo::default(), Needs::default(), 0);
        let mut uses = vec![Use::Unused; program.storages().len()];
        let mut steps = Vec::new();
        let mut filled = rope::Tables::default();
        for step in &schedule.steps {
            let kernel = select(&step.kernel, token)?;
            let mut weights = kernel.packed_views();
            for view in step.kernel.views() {
                let weight = weights.iter().position(|(weight, _)| *weight == view).map(|at| weights.swap_remove(at));
                uses[view.storage.0] =
                    uses[view.storage.0].and(weight.map_or(Use::Standard, |(_, how)| Use::Panels(how)));
            }
            let tables = kernel.tables().filter(|tables| tables.len() > 0);
            let fills_tables = tables.is_some_and(|tables| *tables != filled);
            filled = tables.cloned().unwrap_or(filled);
            table_len = table_len.max(filled.len());
            if step.instructions.iter().any(|&index| filled.depend_on(&program.instructions()[index].output)) {
                filled = rope::Tables::default();
            }
            needs = needs.max(kernel.needs());
            info.steps.push(step.describe(program));
            steps.push(Step { kernel, fills_tables });
        }
        Ok(Self {
            info,
            token,
            storages: Storages { program: program.clone(), schedule, uses },
            steps,
            needs,
            table_len,
        })
    }

    fn workspace_bytes(&self) -> usize {
        Scratch::size::<u8>(self.storages.schedule.arena) + Scratch::size::<f32>(self.table_len) + self.needs.shared
    }
}

impl CpuStream {
    pub(crate) fn new(token: Token, topology: &Arc<Topology>, options: &StreamOptions) -> Result<Self> {
        let pool = Pool::new(options.threads.map_or(topology.threads, usize::from), topology)?;
        Ok(Self {
            token,
            options: options.clone(),
            pool,
            workspace: Region::new(0)?,
            times: Vec::new(),
            interrupt: None,
        })
    }

    fn plan(&self, program: &Program) -> Result<CpuPlan> {
        let mut plan = CpuPlan::new(program, self.token, self.options.fuse)?;
        plan.info.memory = plan.workspace_bytes() + plan.needs.per_thread * self.threads();
        Ok(plan)
    }

    fn reserve(&mut self, plan: &CpuPlan) -> Result<()> {
        self.workspace.reserve(plan.workspace_bytes())?;
        self.pool.reserve(plan.needs.per_thread)
    }

    fn execute(&mut self, plan: &CpuPlan, bindings: &[Binding]) -> Result<()> {
        let Self { options, pool, workspace, times, interrupt, .. } = self;
        let mut scratch = Scratch(workspace);
        let arena = scratch.take(plan.storages.schedule.arena);
        let tables = scratch.take(plan.table_len);
        times.clear();
        plan.storages.bind(bindings, arena, |memory| {
            let started = Instant::now();
            let mut start = std::time::Duration::ZERO;
            for (step, info) in plan.steps.iter().zip(&plan.info.steps) {
                if interrupt.as_mut().is_some_and(|interrupt| interrupt()) {
                    return Err(Error::new(ErrorKind::Interrupted, "the run was interrupted"));
                }
                if let Some(wanted) = step.kernel.tables().filter(|_| step.fills_tables) {
                    wanted.fill(memory, pool, tables);
                }
                let context = Context { token: plan.token, memory, tables };
                step.kernel.run(context, pool, Scratch(scratch.0)).map_err(|error| error.context(&info.label))?;
                if options.profile {
                    let end = started.elapsed();
                    times.push(StepTime { start, duration: end - start });
                    start = end;
                }
            }
            Ok(())
        })?
    }
}

impl Stream for CpuStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        let plan = self.plan(program)?;
        self.reserve(&plan)?;
        tracing::debug!(
            instructions = program.instructions().len(),
            steps = plan.steps.len(),
            memory = plan.info.memory,
            "compiled"
        );
        Ok(Box::new(plan))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        Ok(self.plan(program)?.info)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let plan = (plan as &dyn Any).downcast_ref().ok_or_else(|| Error::invalid("the plan is another device's"))?;
        // This does nothing for a plan of this stream, and makes one of another stream safe.
        self.reserve(plan)?;
        catch_panic(|| self.execute(plan, bindings))
    }

    fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.interrupt = interrupt;
    }

    fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn step_times(&self) -> &[StepTime] {
        &self.times
    }

    fn measure_limits(&mut self) -> Result<Limits> {
        crate::limits::measure(self.token, &mut self.pool)
    }
}
