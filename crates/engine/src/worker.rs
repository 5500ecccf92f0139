//! The engine's thread: it schedules a step, starts it, and chooses each sequence's tokens from its logits.
//!
//! All else that the host does for those tokens, such as text, stop strings, events and a grammar's next mask, waits
//! until a GPU has the next step to work on.

mod ahead;
mod draft_layer;

use crate::drafter::{self, Drafter, Drafts};
use crate::job::{Job, Order, Row};
use crate::sampling::{DeviceSampler, Drawn};
use crate::scheduler::{Bounds, Budget, Geometry, Next, Piece, Scheduler, Sequence};
use crate::speculation::{Costs, LONGEST_DRAFT};
use crate::{EngineOptions, Hooks, Moment, Stats, engine::Shared, memory};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;
use tensorite::{DeviceKind, Error, ErrorKind, Result, Tensor};
use tensorite_models::{Model, PAGE, PagedRunner, Segment, Variant};

/// With more sequences than this, no draft could pay, and none is looked for.
const MOST_TO_SPECULATE: usize = 32;
/// The most tokens that share one unpacking of the weights, on CUDA and on Vulkan.
const GPU_TILE: usize = 128;

/// A model with its cache.
struct Loaded {
    runner: PagedRunner,
    /// `None` if the device with the logits cannot sample.
    sampler: Option<DeviceSampler>,
    is_head_on_gpu: bool,
    /// Whether starting a step returns before it ends.
    is_asynchronous: bool,
    /// Whether a step can also start before the host knows its tokens.
    can_run_ahead: bool,
    costs: Costs,
    /// That of a guess of the model's own draft layer, in steps, if it is used.
    guess_cost: Option<f32>,
    geometry: Geometry,
    bounds: [Bounds; 3],
}

impl Loaded {
    fn new(model: &Model, options: &EngineOptions, shared: &Shared, hooks: &mut Hooks) -> Result<Self> {
        let mut context = options.context.clone();
        context.length = context.length.min(options.cache_tokens.unwrap_or(usize::MAX));
        let adapters = Vec::from_iter(options.adapters.iter().map(|(_, adapter)| adapter));
        let guess_bytes = model.bytes_per_guess().filter(|_| options.uses_draft_layer());
        let mut runner = PagedRunner::new(model, &context, shared.longest, &adapters, guess_bytes.is_some())?;
        hooks.watch.iter_mut().for_each(|watch| watch(runner.session(), Moment::Opened));

        // Requests may be admitted to a step that already has its drafts.
        let rows =
            (options.sequences.min(options.context.batch) + MOST_TO_SPECULATE * LONGEST_DRAFT).next_power_of_two();
        let sizes = [rows.min(options.context.batch), shared.tokens(), shared.config.vocabulary];
        let (devices, head) = (model.devices(), runner.head().clone());
        let sampler = DeviceSampler::new(runner.session(), &head, sizes)?;

        let geometry = Geometry { page: PAGE, window: runner.window(), is_recurrent: runner.is_recurrent() };
        let (rooms, pages) =
            (runner.rooms(options.sequences)?, options.cache_tokens.map(|tokens| tokens.div_ceil(PAGE)));
        let bounds = memory::bounds(runner.sizes(), rooms, geometry, options.sequences, pages);
        let on_gpus = devices.iter().filter(|device| device.info().kind > DeviceKind::Cpu).count();
        let is_head_on_gpu = head.info().kind > DeviceKind::Cpu;
        // A further token shares the weights that a step reads, but for experts that it alone chooses.
        let token = match (on_gpus == devices.len(), model.config().has_experts()) {
            (true, false) => 0.08,
            (true, true) | (false, false) => 0.25,
            (false, true) => 0.5,
        };
        let costs = Costs { token, rejection: f32::from(geometry.is_recurrent) };
        let is_asynchronous = on_gpus == 1 && devices.len() == 1 && !runner.has_ranks();
        Ok(Self {
            can_run_ahead: is_asynchronous && sampler.is_some() && runner.can_stage(),
            runner,
            sampler,
            is_head_on_gpu,
            is_asynchronous,
            costs,
            guess_cost: guess_bytes.map(|bytes| drafter::cost(bytes, model)),
            geometry,
            bounds,
        })
    }

    /// Waits for the work in flight, and gives what was drawn.
    fn wait(&mut self) -> Result<Vec<Drawn>> {
        self.runner.session().synchronize()?;
        self.sampler.as_ref().map_or(Ok(Vec::new()), DeviceSampler::finish)
    }
}

pub(crate) struct Worker<'t> {
    shared: &'t Shared,
    options: EngineOptions,
    hooks: Hooks,
    /// An error only after the model could not be loaded again.
    loaded: Result<Loaded>,
    drafter: Option<Drafter>,
    scheduler: Scheduler<Job<'t>>,
    /// Those that have left the scheduler, and still have events to send.
    ended: Vec<Job<'t>>,
    /// The step that was started before the last one was entered.
    ahead: Option<Flight>,
    /// Holds a row of logits.
    row: Vec<f32>,
    stats: Stats,
}

/// A step that has started.
struct Flight {
    pieces: Vec<Piece>,
    logits: Option<Tensor>,
    /// Where each piece starts, if the draft layer is to follow it.
    followed: Option<Vec<usize>>,
}

/// One row of a step that has ended.
struct StepRow<'a> {
    drawn: Option<&'a Drawn>,
    /// Unless they are overwritten: the step's logits, the row's place, room for it, and the count of such reads.
    logits: Option<(&'a Tensor, usize, &'a mut [f32], &'a mut u64)>,
}

impl Row for StepRow<'_> {
    fn drawn(&self) -> Option<&Drawn> {
        self.drawn
    }

    fn whole(&mut self) -> Result<&[f32]> {
        let (logits, index, values, fetched) = self.logits.as_mut().expect("no step starts before rows are fetched");
        logits.read_bytes_at(*index * logits.shape()[1] * size_of::<f32>(), bytemuck::cast_slice_mut(values))?;
        **fetched += 1;
        Ok(values)
    }
}

fn grow(runner: &mut PagedRunner, sizes: [usize; 3]) -> bool {
    runner.grow(sizes).inspect_err(|error| tracing::debug!("the cache cannot grow: {error}")).is_ok()
}

fn segments<'a, T>(running: &'a [Sequence<T>], pieces: &'a [Piece]) -> Vec<Segment<'a>> {
    Vec::from_iter(pieces.iter().map(|&Piece { sequence, ref tokens, rows, state, .. }| {
        let (own, held) = (&running[sequence], &running[sequence].holding);
        let (past, window_pages, skipped) = (&own.tokens[..held.len], &held.present.window[..], held.present.skipped);
        Segment { past, tokens, rows, pages: &held.pages, window_pages, skipped, states: [held.present.state, state] }
    }))
}

impl<'t> Worker<'t> {
    pub(crate) fn new(model: Model, shared: &'t Shared, options: EngineOptions, mut hooks: Hooks) -> Result<Self> {
        let loaded = Loaded::new(&model, &options, shared, &mut hooks)?;
        // Experts gain more from further tokens than their tiles lose.
        let are_gpus = model.devices().iter().all(|device| device.info().kind > DeviceKind::Cpu);
        let tile = if are_gpus && !model.config().has_experts() { GPU_TILE } else { 1 };
        let (tokens, sequences) = (options.context.batch, options.sequences);
        let budget = Budget { tokens, sequences, prompts_first: hooks.prompts_first, tile };
        let drafter = options.draft.clone().map(|draft| Drafter::new(draft, &model, &options.context));
        let (scheduler, row) = (Scheduler::new(budget, loaded.geometry, loaded.bounds), vec![0.0; shared.tokens()]);
        Ok(Self {
            shared,
            options,
            hooks,
            loaded: Ok(loaded),
            drafter,
            scheduler,
            ended: Vec::new(),
            ahead: None,
            row,
            stats: Stats::default(),
        })
    }

    /// Works until the engine and all its replies are dropped.
    pub(crate) fn serve(mut self, orders: &Receiver<Vec<Order>>) {
        let mut is_idle = true;
        loop {
            let received = if is_idle { orders.recv().map_err(TryRecvError::from) } else { orders.try_recv() };
            match received {
                Ok(orders) => orders.into_iter().for_each(|order| self.accept(order)),
                Err(TryRecvError::Empty) => {
                    is_idle = !self.advance();
                    continue;
                }
                Err(TryRecvError::Disconnected) => return,
            }
            is_idle = false;
        }
    }

    fn accept(&mut self, order: Order) {
        let variant = Variant { adapter: order.adapter, is_long: self.shared.config.is_long(order.tokens.len()) };
        let drafts = Drafts::new(self.drafter.is_none());
        let (job, tokens) = Job::new(order, self.shared.processor.as_ref().map(|own| own.tokenizer()), drafts);
        self.scheduler.waiting.push_back(Sequence::new(job, tokens, variant));
    }

    /// Does one step, and says whether there may be more to do.
    fn advance(&mut self) -> bool {
        if let Some(mut flight) = self.ahead.take() {
            // The figures must be right when a reply ends, and stop strings are only found as events are made.
            self.withdraw(&mut flight.pieces);
            self.deliver();
            self.withdraw(&mut flight.pieces);
            if !flight.pieces.is_empty() {
                self.complete(&flight);
            }
            return true;
        }
        if let Err(error) = &self.loaded {
            self.scheduler.waiting.iter_mut().for_each(|own| own.job.outcome = Some(Err(error.clone())));
        }
        self.sweep();
        if !self.loaded.as_ref().is_ok_and(|own| own.is_asynchronous) {
            // There is nothing to overlap with, and a stop string saves a step.
            self.deliver();
            self.sweep();
        }
        self.shared.config.short_length().into_iter().for_each(|most| self.scheduler.lengthen(most));
        self.speculate();
        match self.scheduler.next(&mut |sizes| self.loaded.as_mut().is_ok_and(|own| grow(&mut own.runner, sizes))) {
            Next::Step(pieces) => {
                let followed = self.starts_to_follow(&pieces);
                match self.start(&pieces, followed.is_some()) {
                    Ok(logits) => {
                        self.deliver();
                        self.complete(&Flight { pieces, logits, followed });
                    }
                    Err(error) => self.abort(&pieces, &error),
                }
            }
            Next::Outgrown(sequence) => self.reload(sequence),
            Next::Idle => {
                self.deliver();
                return false;
            }
        }
        true
    }

    /// Takes the requests that have ended or were cancelled from the scheduler.
    fn sweep(&mut self) {
        self.ended.extend(self.scheduler.remove(|own| own.job.is_over()).into_iter().map(|own| own.job));
    }

    /// Fails the requests of a step.
    fn abort(&mut self, pieces: &[Piece], error: &Error) {
        self.scheduler.abort(pieces).into_iter().for_each(|own| self.fail(own.job, error));
    }

    fn fail(&mut self, mut job: Job<'t>, error: &Error) {
        if error.kind() == ErrorKind::DeviceLost {
            self.shared.failure.get_or_init(|| error.clone());
        }
        job.outcome.get_or_insert(Err(error.clone()));
        self.ended.push(job);
    }

    /// Places the layers anew for a sequence that does not fit alone, if that can be done, and reads it again.
    fn reload(&mut self, sequence: Sequence<Job<'t>>) {
        let (tokens, placed) = (sequence.tokens.len(), self.options.context.length);
        let is_on_gpu = self.loaded.as_ref().is_ok_and(|own| own.is_head_on_gpu && !own.runner.has_ranks());
        let can_help = is_on_gpu && tokens > placed && self.options.cache_tokens.is_none();
        let message = format!("the cache has no room for a sequence of {tokens} tokens");
        let full = Error::new(ErrorKind::OutOfMemory, message);
        let Some(reload) = self.hooks.reload.as_mut().filter(|_| can_help) else {
            return self.fail(sequence.job, &full);
        };
        // The old weights must leave the devices first.
        self.loaded = Err(full);
        self.options.context.length = tokens.next_power_of_two().min(self.shared.longest);
        let model = reload(self.options.context.length);
        self.loaded = model.and_then(|model| Loaded::new(&model, &self.options, self.shared, &mut self.hooks));
        self.scheduler.waiting.push_front(sequence);
        match &self.loaded {
            Ok(loaded) => self.scheduler.restart(loaded.bounds),
            Err(error) => _ = self.shared.failure.get_or_init(|| error.clone()),
        }
    }

    fn may_speculate(&self) -> bool {
        let running = &self.scheduler.running;
        let has_prompt = || running.iter().any(|own| own.tokens.len() == own.prompt);
        self.options.speculate && running.len() <= MOST_TO_SPECULATE && !has_prompt()
    }

    /// Gives a draft to each reply for which one should pay.
    fn speculate(&mut self) {
        let (Ok(Loaded { costs, .. }), true) = (&self.loaded, self.may_speculate()) else { return };
        let (costs, count, running) = (*costs, self.scheduler.running.len(), &mut self.scheduler.running);
        for Sequence { job, tokens, prompt, draft, .. } in
            running.iter_mut().filter(|own| costs.allow_draft(own.unread()))
        {
            *draft = job.lookup.draft(tokens, *prompt, costs, count);
            if let Some(drafter) =
                self.drafter.as_mut().filter(|_| draft.len() <= 1 && count <= drafter::MOST_SEQUENCES)
            {
                let sampling = (&job.rules.sampler, self.row.len());
                if let Err(error) = drafter.draft(&mut job.drafts, (tokens, *prompt), sampling, costs, count) {
                    tracing::debug!("the draft model failed: {error}");
                }
            }
            if draft.len() <= 1 && !job.drafts.after(tokens).is_empty() {
                *draft = job.drafts.after(tokens).to_vec();
            }
            draft.truncate(job.end() - tokens.len() - 1);
            // Past this, the rows would need the other rope.
            draft.truncate(
                self.shared.config.short_length().and_then(|most| most.checked_sub(tokens.len())).unwrap_or(usize::MAX),
            );
            if let Some(constraint) = job.rules.constraint.as_mut().filter(|_| !draft.is_empty()) {
                draft.truncate(constraint.accepted(draft).unwrap_or(0));
            }
        }
    }

    fn start(&mut self, pieces: &[Piece], is_followed: bool) -> Result<Option<Tensor>> {
        let (loaded, running) = (self.loaded.as_mut().map_err(|error| error.clone())?, &self.scheduler.running);
        loaded.runner.start(running[pieces[0].sequence].variant, &segments(running, pieces), is_followed)
    }

    /// Samples a step that has started, and enters it.
    fn complete(&mut self, flight: &Flight) {
        match self.start_sampling(flight) {
            Ok(()) if self.may_run_ahead(flight) => self.run_ahead(&flight.pieces),
            started => {
                started.and_then(|()| self.finish(flight)).unwrap_or_else(|error| self.abort(&flight.pieces, &error))
            }
        }
    }

    fn start_sampling(&mut self, Flight { pieces, logits, .. }: &Flight) -> Result<()> {
        let Ok(Loaded { runner, sampler: Some(sampler), .. }) = &mut self.loaded else { return Ok(()) };
        sampler.clear();
        for piece in pieces.iter().filter(|piece| piece.rows > 0) {
            let Sequence { job, tokens, .. } = &mut self.scheduler.running[piece.sequence];
            if job.outcome.is_none() {
                job.outcome = job.prepare(sampler, piece.first_row, tokens, piece.draft()).err().map(Err);
            }
        }
        logits.iter().try_for_each(|logits| sampler.start(runner.session(), logits))
    }

    /// Adds a step to the figures, and says of what kind it is.
    fn count(&mut self, pieces: &[Piece]) -> Moment {
        let mut moment = Moment::Generation;
        for piece in pieces {
            let Sequence { job, tokens, prompt, cached, .. } = &mut self.scheduler.running[piece.sequence];
            moment = if tokens.len() == *prompt { Moment::Prompt } else { moment };
            job.usage.cached_tokens = cached.unwrap_or(0);
            job.usage.drafted_tokens += piece.draft().len();
            self.stats.computed_tokens += piece.tokens.len() as u64;
        }
        self.stats.steps += 1;
        self.stats.most_running = self.stats.most_running.max(self.scheduler.running.len());
        moment
    }

    /// Waits for a step, and gives each reply its tokens.
    fn finish(&mut self, Flight { pieces, logits, followed }: &Flight) -> Result<()> {
        let drawn = self.loaded.as_mut().map_err(|error| error.clone())?.wait()?;
        let (now, moment) = (Instant::now(), self.count(pieces));
        for piece in pieces {
            let Sequence { job, tokens, .. } = &mut self.scheduler.running[piece.sequence];
            for (row, logits) in (0..piece.rows).zip(logits.iter().cycle()) {
                // A stop string may have been found since the step began.
                if job.outcome.is_some() {
                    break;
                }
                let index = piece.first_row + row;
                let logits = Some((logits, index, &mut self.row[..], &mut self.stats.fetched_rows));
                job.choose(&mut StepRow { drawn: drawn.get(index), logits }, tokens, now);
                if job.outcome.is_some() || piece.draft().get(row) != tokens.last() {
                    break;
                }
                job.usage.accepted_tokens += 1;
            }
            self.scheduler.commit(piece);
        }
        if let (Some(watch), Ok(loaded)) = (&mut self.hooks.watch, &mut self.loaded) {
            watch(loaded.runner.session(), moment);
        }
        // The step stands whatever becomes of the guesses.
        if let Some(Err(error)) = followed.as_ref().map(|starts| self.follow(pieces, starts)) {
            tracing::debug!("the draft layer failed: {error}");
        }
        Ok(())
    }

    /// Publishes the figures first, so that they are current for whoever sees a reply end.
    fn deliver(&mut self) {
        let Scheduler { running, waiting, preemptions, .. } = &self.scheduler;
        let [tokens_in_use, cache_tokens] = self.scheduler.pages().map(|pages| pages * PAGE);
        let (running, waiting, preemptions) = (running.len(), waiting.len(), *preemptions);
        self.shared.publish(Stats { running, waiting, tokens_in_use, cache_tokens, preemptions, ..self.stats });
        self.scheduler.started().for_each(|own| own.job.deliver());
        self.ended.drain(..).for_each(|mut job| job.deliver());
    }
}
