//! Runs ggml's graphs on a stream, and remembers their plans: by a graph's uid, its content, or its program.

use crate::abi::BufferType;
use crate::content::Speller;
use crate::graph::Graph;
use crate::profile::Profile;
use crate::simplify::simplify;
use crate::translate::{self, Question, Translation};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use tensorite_base::{Binding, Buffer, Device, ErrorKind, Interrupt, Plan, Program, Result, Stream, StreamOptions};

/// About the bytes that are remembered before all are forgotten: a dozen or two of a large model's graphs. Counting
/// these and not graphs also suits a model that ggml has cut into hundreds of slices.
const CAPACITY: usize = 64 << 20;
/// Roughly what a plan keeps for each instruction, and what any other entry costs beside its key.
const ENTRY_BYTES: usize = 1 << 10;

pub(crate) struct Queue {
    memory: Memory,
    speller: Speller,
    profile: Option<Profile>,
    buffer_type: &'static BufferType,
    stream: Box<dyn Stream>,
}

#[derive(Default)]
struct Memory {
    /// A graph has a plan for each set of answers that its inputs have given.
    graphs: Vec<Vec<Known>>,
    /// These two give indices of graphs.
    by_uid: FxHashMap<u64, usize>,
    by_content: FxHashMap<Box<[u64]>, usize>,
    by_program: FxHashMap<Vec<u8>, Rc<dyn Plan>>,
    /// Plans only read them, so all graphs share them.
    constants: FxHashMap<Vec<u8>, Arc<dyn Buffer>>,
    bytes: usize,
}

struct Known {
    plan: Rc<dyn Plan>,
    /// A buffer that the host frees must not live on here.
    bindings: Vec<(Weak<dyn Buffer>, usize)>,
    answers: Vec<(Question, bool)>,
}

impl Memory {
    fn current(&self, graph: usize) -> Option<(Rc<dyn Plan>, Vec<Binding>)> {
        self.graphs[graph].iter().find_map(Known::current)
    }

    /// The index of the graph with this content, which a uid other than 0 stands for from now on.
    fn index(&mut self, uid: u64, content: &[u64]) -> usize {
        let index = self.by_content.get(content).copied().unwrap_or_else(|| {
            self.bytes += ENTRY_BYTES + size_of_val(content);
            self.by_content.insert(content.into(), self.graphs.len());
            self.graphs.push(Vec::new());
            self.graphs.len() - 1
        });
        if uid != 0 && self.by_uid.insert(uid, index).is_none() {
            self.bytes += 2 * size_of::<(u64, usize)>();
        }
        index
    }

    fn constant(&mut self, device: &dyn Device, bytes: Vec<u8>) -> Result<Binding> {
        let buffer = match self.constants.entry(bytes) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let buffer = device.allocate(new.key().len())?;
                buffer.write(0, new.key())?;
                self.bytes += ENTRY_BYTES + 2 * buffer.size();
                new.insert(buffer)
            }
        };
        Ok(Arc::clone(buffer).into())
    }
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
        Ok(Self { memory: Memory::default(), speller: Speller::default(), profile, buffer_type, stream })
    }

    pub(crate) fn run(&mut self, graph: &Graph, interrupt: Option<Interrupt>) -> Result<()> {
        let known = self.memory.by_uid.get(&graph.uid).and_then(|&index| self.memory.current(index));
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
        if self.memory.bytes > CAPACITY {
            self.memory = Memory::default();
            self.write_profile()?;
        }
        let index = self.memory.index(graph.uid, self.speller.graph(graph, self.buffer_type));
        if let Some(known) = self.memory.current(index) {
            return Ok(known);
        }
        let Translation { program, mut bindings, constants, answers } = translate::graph(graph, self.buffer_type)?;
        let key = program.to_bytes();
        let plan = match self.memory.by_program.get(&key) {
            Some(plan) => Rc::clone(plan),
            None => {
                let plan = Rc::from(self.compile(&program)?);
                self.memory.bytes += key.len() + ENTRY_BYTES * (1 + program.instructions().len());
                self.memory.by_program.insert(key, Rc::clone(&plan));
                plan
            }
        };
        for bytes in constants {
            bindings.push(self.memory.constant(&*self.buffer_type.device.context.device, bytes)?);
        }
        let weak = Vec::from_iter(bindings.iter().map(|binding| (Arc::downgrade(&binding.buffer), binding.offset)));
        self.memory.bytes += ENTRY_BYTES + size_of_val(&weak[..]);
        self.memory.graphs[index].push(Known { plan: Rc::clone(&plan), bindings: weak, answers });
        Ok((plan, bindings))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.write_profile().unwrap_or_else(|error| self.buffer_type.device.report(&error));
    }
}
