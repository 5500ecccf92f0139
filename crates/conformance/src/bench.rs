//! Runs a case on the device, in every way that must give the same answer.

use crate::case::{Case, Contents};
use crate::data::poison;
use crate::oracle::{Expected, first_difference};
use crate::random::Random;
use crate::{Options, failure, promises_same_bits};
use std::num::NonZeroUsize;
use tensorite_base::{Binding, Device, Error, ErrorKind, Plan, Result, Stream, StreamOptions, ensure};

/// The poison on each side of every storage: several of the widest vectors.
const GUARD: usize = 256;

/// A device with its streams. They last from case to case, so whatever one leaves behind meets the next.
pub(crate) struct Bench<'a> {
    device: &'a dyn Device,
    main: Box<dyn Stream>,
    unfused: Box<dyn Stream>,
    /// Streams with other numbers of threads.
    others: Vec<Box<dyn Stream>>,
    quick: bool,
}

pub(crate) fn open_stream(device: &dyn Device, threads: Option<NonZeroUsize>, fuse: bool) -> Result<Box<dyn Stream>> {
    let mut options = StreamOptions::default();
    (options.threads, options.fuse) = (threads, fuse);
    device.open_stream(&options)
}

/// Fails as unsupported if the device declines any instruction. No later error counts as that.
pub(crate) fn require_support(device: &dyn Device, program: &tensorite_base::Program) -> Result<()> {
    let declined = |error: Error| Error::unsupported(error.to_string());
    program.instructions().iter().try_for_each(|instruction| device.supports(instruction).map_err(declined))
}

impl<'a> Bench<'a> {
    pub(crate) fn open(device: &'a dyn Device, options: &Options) -> Result<Self> {
        let main = open_stream(device, options.threads, true)?;
        let mut others = Vec::new();
        for threads in [1, 2, 3, 7] {
            let stream = open_stream(device, NonZeroUsize::new(threads), true)?;
            if stream.threads() != main.threads() {
                others.push(stream);
            }
        }
        let unfused = open_stream(device, options.threads, false)?;
        Ok(Self { device, main, unfused, others, quick: options.quick })
    }

    pub(crate) fn check(&mut self, case: &Case) -> Result<()> {
        require_support(self.device, &case.program)?;
        let expected = Expected::compute(case, self.device).map_err(|error| failure(error.context("the reference")))?;
        let is_allowed = |error: &Error| {
            error.kind() == ErrorKind::Unsupported
                && case.allowed_limit.is_some_and(|limit| error.to_string().contains(limit))
        };
        self.compare(case, &expected).or_else(|error| if is_allowed(&error) { Ok(()) } else { Err(failure(error)) })
    }

    fn compare(&mut self, case: &Case, expected: &Expected) -> Result<()> {
        let run_on = |stream: &mut dyn Stream| {
            let plan = stream.compile(&case.program)?;
            Memory::allocate(self.device, case)?.load()?.run(stream, &*plan)
        };
        let unfused = (case.program.instructions().len() > 1).then(|| {
            let found = run_on(&mut *self.unfused)?;
            expected.compare(&found).map(|()| found)
        });
        let unfused = unfused.transpose().map_err(|error| error.context("unfused"))?;

        // The plan first meets zeros at the same addresses, to show up anything that it keeps from one run to the next.
        let (plan, memory) = (self.main.compile(&case.program)?, Memory::allocate(self.device, case)?);
        match launch(&mut *self.main, &*plan, &memory.bindings) {
            // Even an id of 0 is out of range for an empty table.
            Err(error) if error.kind() != ErrorKind::Invalid => return Err(error.context("on zeros")),
            _ => {}
        }
        let first = memory.load()?.run(&mut *self.main, &*plan)?;
        expected.compare(&first)?;
        if let Some(unfused) = unfused.filter(|_| case.matches_unfused) {
            crate::unfused::compare(&case.program, expected, &first, &unfused)?;
        }

        let same_bits = |found: Result<Vec<Vec<u8>>>| {
            let found = found?;
            for ((id, first), again) in case.program.externals().zip(&first).zip(&found) {
                if let Some(at) = first_difference(first, again).filter(|_| !case.must_fail) {
                    expected.compare(&found)?;
                    return Err(failure(format!("byte {at} of %{} differs from the first run's", id.0)));
                }
            }
            Ok(())
        };
        same_bits(memory.load()?.run(&mut *self.main, &*plan)).map_err(|error| error.context("run again"))?;
        let count = self.others.len();
        for (index, stream) in self.others.iter_mut().enumerate() {
            if !self.quick || index == case.seed / 4 % count {
                let (threads, found) = (stream.threads(), run_on(&mut **stream));
                let outcome = match promises_same_bits(self.device) {
                    true => same_bits(found),
                    false => found.and_then(|found| expected.compare(&found)),
                };
                outcome.map_err(|error| error.context(format!("threads = {threads}")))?;
            }
        }
        Ok(())
    }
}

pub(crate) fn launch(stream: &mut dyn Stream, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
    let started = stream.run(plan, bindings);
    started.and(stream.synchronize())
}

/// A case's external storages on the device, each between guards.
pub(crate) struct Memory<'a> {
    case: &'a Case,
    pub(crate) bindings: Vec<Binding>,
}

impl<'a> Memory<'a> {
    /// By turns, storages share one buffer or have their own, and lie on cache lines or as badly as is allowed.
    pub(crate) fn allocate(device: &dyn Device, case: &'a Case) -> Result<Self> {
        let (shared, skew) = (case.seed % 2 == 1, case.seed / 2 % 2 * Binding::ALIGNMENT);
        let room = |contents: &Contents| (skew + contents.bytes.len() + 2 * GUARD).next_multiple_of(64);
        let mut bindings = Vec::new();
        for together in case.contents.chunks(if shared { usize::MAX } else { 1 }) {
            let (buffer, mut offset) = (device.allocate(together.iter().map(room).sum())?, skew + GUARD);
            for contents in together {
                bindings.push(Binding { buffer: buffer.clone(), offset });
                offset += room(contents);
            }
        }
        Ok(Self { case, bindings })
    }

    /// Each storage with its binding and the poison of its guards.
    fn storages(&self) -> impl Iterator<Item = (&Contents, &Binding, Vec<u8>)> {
        let mut random = Random::named("guards");
        let storages = self.case.contents.iter().zip(&self.bindings);
        storages.map(move |(contents, binding)| (contents, binding, poison(GUARD, &mut random)))
    }

    pub(crate) fn load(&self) -> Result<&Self> {
        for (Contents { bytes, weight }, Binding { buffer, offset }, guard) in self.storages() {
            buffer.write(offset - GUARD, &guard)?;
            buffer.write(offset + bytes.len(), &guard)?;
            let Some((ty, patch)) = weight else {
                buffer.write(*offset, bytes)?;
                continue;
            };
            let mut stale = bytes.clone();
            stale[patch.clone()].fill(0x55);
            buffer.load_weight(*offset, *ty, &stale.as_slice())?;
            if !patch.is_empty() {
                buffer.write(offset + patch.start, &bytes[patch.clone()])?;
            }
        }
        Ok(self)
    }

    /// Runs a plan, checks the guards, and gives what the storages hold.
    pub(crate) fn run(&self, stream: &mut dyn Stream, plan: &dyn Plan) -> Result<Vec<Vec<u8>>> {
        match launch(stream, plan, &self.bindings) {
            Err(error) if !self.case.must_fail || error.kind() != ErrorKind::Invalid => return Err(error),
            outcome => ensure!(outcome.is_err() == self.case.must_fail, "an index is out of range, and no error came"),
        }
        let mut found = Vec::new();
        for (id, (contents, Binding { buffer, offset }, guard)) in self.case.program.externals().zip(self.storages()) {
            let mut bytes = vec![0; contents.bytes.len() + 2 * GUARD];
            buffer.read(offset - GUARD, &mut bytes)?;
            if let Some(at) = first_difference(&bytes[..GUARD], &guard) {
                return Err(failure(format!(
                    "a guard was overwritten, {} bytes before the start of %{}",
                    GUARD - at,
                    id.0
                )));
            }
            if let Some(at) = first_difference(&bytes[GUARD + contents.bytes.len()..], &guard) {
                return Err(failure(format!("a guard was overwritten, {at} bytes past the end of %{}", id.0)));
            }
            found.push(bytes[GUARD..][..contents.bytes.len()].to_vec());
        }
        Ok(found)
    }
}
