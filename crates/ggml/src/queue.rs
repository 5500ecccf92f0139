//! Runs ggml's graphs on a stream, and remembers their plans: by a graph's uid, and failing that by its structure.

use crate::abi::BufferType;
use crate::graph::Graph;
use crate::profile::Profile;
use crate::simplify::simplify;
use crate::translate::{self, Question, Translation};
use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use tensorite_base::{Binding, Buffer, ErrorKind, Interrupt, Plan, Program, Result, Stream, StreamOptions};

/// The instructions and bindings that are remembered before all are forgotten: some dozens of a large model's graphs.
/// Counting these and not graphs also suits a model that ggml has cut into hundreds of slices.
const CAPACITY: usize = 1 << 15;

pub(crate) struct Queue {
    /// A graph has a plan for each set of answers that its inputs have given.
    by_uid: HashMap<u64, Vec<Known>>,
    by_program: HashMap<Vec<u8>, Rc<dyn Plan>>,
    remembered: usize,
    profile: Option<Profile>,
    buffer_type: &'static BufferType,
    stream: Box<dyn Stream>,
}

struct Known {
    plan: Rc<dyn Plan>,
    /// A buffer that the host frees must not live on here.
    bindings: Vec<(Weak<dyn Buffer>, usize)>,
    answers: Vec<(Question, bool)>,
    _constants: Vec<Arc<dyn Buffer>>,
}

impl Known {
    /// The plan and its bindings, if they still hold.
    fn current(&self) -> Option<(Rc<dyn Plan>, Vec<Binding>)> {
        let binding = |(buffer, offset): &(Weak<_>, _)| Some(Binding { buffer: buffer.upgrade()?, offset: *offset });
        let bindings = self.bindings.iter().map(binding).collect::<Option<Vec<_>>>()?;
        let holds = self.answers.iter().all(|(question, old)| question.answer(&bindings).is_ok_and(|new| new == *old));
        holds.then(|| (Rc::clone(&self.plan), bindings))
    }
}

impl Queue {
    pub(crate) fn new(buffer_type: &'static BufferType, threads: Option<NonZeroUsize>) -> Result<Self> {
        let mut options = StreamOptions::default();
        let profile = Profile::if_wanted()?;
        (options.threads, options.profile) = (threads, profile.is_some());
        let stream = buffer_type.device.context.device.open_stream(&options)?;
        Ok(Self { by_uid: HashMap::new(), by_program: HashMap::new(), remembered: 0, profile, buffer_type, stream })
    }

    pub(crate) fn run(&mut self, graph: &Graph, interrupt: Option<Interrupt>) -> Result<()> {
        let known = self.by_uid.get(&graph.uid).and_then(|known| known.iter().find_map(Known::current));
        let (plan, bindings) = known.map_or_else(|| self.prepare(graph), Ok)?;
        self.stream.set_interrupt(interrupt);
        let started = self.stream.run(&*plan, &bindings);
        started.and(self.stream.synchronize())?;
        self.profile.iter_mut().for_each(|profile| profile.record(&plan, self.stream.step_times()));
        Ok(())
    }

    /// The device has promised to take the instructions of each node alone, and not what they are rewritten into.
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        match self.stream.compile(&simplify(program)?) {
            Err(error) if error.kind() == ErrorKind::Unsupported => self.stream.compile(program),
            compiled => compiled,
        }
    }

    fn write_profile(&mut self) -> Result<()> {
        self.profile.as_mut().map_or(Ok(()), Profile::write)
    }

    fn prepare(&mut self, graph: &Graph) -> Result<(Rc<dyn Plan>, Vec<Binding>)> {
        if self.remembered > CAPACITY {
            self.by_uid.clear();
            self.by_program.clear();
            self.remembered = 0;
            self.write_profile()?;
        }
        let Translation { program, mut bindings, constants, answers } = translate::graph(graph, self.buffer_type)?;
        let key = program.to_bytes();
        let plan = match self.by_program.get(&key) {
            Some(plan) => Rc::clone(plan),
            None => {
                let plan = Rc::from(self.compile(&program)?);
                self.remembered += 1 + program.instructions().len();
                self.by_program.insert(key, Rc::clone(&plan));
                plan
            }
        };
        let upload = |bytes: &Vec<u8>| {
            let buffer = self.buffer_type.device.context.device.allocate(bytes.len())?;
            buffer.write(0, bytes).map(|()| buffer)
        };
        let constants = constants.iter().map(upload).collect::<Result<Vec<_>>>()?;
        bindings.extend(constants.iter().cloned().map(Binding::from));
        if graph.uid != 0 {
            self.remembered += 1 + bindings.len();
            let bindings = bindings.iter().map(|binding| (Arc::downgrade(&binding.buffer), binding.offset)).collect();
            let known = Known { plan: Rc::clone(&plan), bindings, answers, _constants: constants };
            self.by_uid.entry(graph.uid).or_default().push(known);
        }
        Ok((plan, bindings))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.write_profile().unwrap_or_else(|error| self.buffer_type.device.report(&error));
    }
}
