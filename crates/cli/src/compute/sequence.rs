//! A context that grows with its tokens, so that memory follows use.

use super::Compute;
use crate::progress::note;
use anyhow::Result;
use tensorite::{DeviceKind, ErrorKind, gguf::Gguf};
use tensorite_models::{Context, Logits};

pub(crate) struct Sequence<'a> {
    pub(crate) compute: Compute,
    /// Opens the model's file again.
    open: &'a dyn Fn() -> Result<Gguf>,
    /// None only while the model is loaded anew.
    context: Option<Context>,
    /// The length that it may grow to.
    pub(crate) longest: usize,
}

impl<'a> Sequence<'a> {
    /// Loads the model, with its layers placed for a context of `length`.
    pub(crate) fn new(
        compute: Compute,
        (gguf, open): (Gguf, &'a dyn Fn() -> Result<Gguf>),
        length: usize,
        longest: usize,
    ) -> Result<Self> {
        let mut sequence = Self { compute, open, context: None, longest };
        sequence.load(gguf, length).map(|()| sequence)
    }

    fn load(&mut self, gguf: Gguf, length: usize) -> Result<()> {
        let model = self.compute.load(&gguf, length, Logits::Last)?;
        drop(gguf);
        self.context = Some(self.compute.context(&model, length)?);
        Ok(())
    }

    pub(crate) fn context(&mut self) -> &mut Context {
        self.context.as_mut().expect("a failure to load ends the command")
    }

    /// Reads the end of `tokens`, whose beginning is in the cache, and gives `choose` the logits that follow.
    pub(crate) fn extend<T>(&mut self, tokens: &[u32], choose: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
        let can_move =
            self.compute.ranks().is_none() && self.compute.used.iter().any(|it| it.info().kind > DeviceKind::Cpu);
        let (longest, context) = (self.longest, self.context());
        let (held, grows) = (context.tokens().len(), tokens.len() > context.length());
        let length = if grows { tokens.len().max(2 * context.length()).min(longest) } else { context.length() };
        match context.grow(length).and_then(|()| context.feed(&tokens[held..], Logits::Last)) {
            // Placing counted the memory for a shorter context, whose GPU may be full now.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && can_move => {
                note(format_args!("A context of {length} tokens does not fit, so the layers are placed again."));
                self.context = None;
                self.load((self.open)()?, length)?;
                choose(self.context().feed(tokens, Logits::Last)?)
            }
            logits => choose(logits?),
        }
    }
}

#[cfg(test)]
#[allow(dead_code)]
#[path = "../../tests/commands/fixture.rs"]
mod fixture;

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite::Registry;
    use tensorite_faulty::{FaultyBackend, FaultyDevice};
    use tensorite_models::PlacementOptions;

    #[test]
    fn layers_leave_a_gpu_that_the_cache_has_outgrown() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model");
        fixture::write_two_layers(&path, fixture::Weights::Random(1));
        let (open, tokens) = (|| Ok(Gguf::open(&path)?), Vec::from_iter((0..600).map(|index| index % 251)));
        let run = |capacity| -> Result<_> {
            let (mut registry, mut options) = (Registry::empty(), PlacementOptions::default());
            let cpu = FaultyDevice::new("cpu", DeviceKind::Cpu, 1 << 30);
            registry.register(FaultyBackend(vec![cpu, FaultyDevice::new("gpu", DeviceKind::Gpu, capacity)]));
            (options.devices, options.context.batch) = (vec![registry.best()?], 8);
            let compute = Compute { registry, options, verify: false, ranks: None, used: Vec::new() };
            let (mut sequence, mut seen) = (Sequence::new(compute, (open()?, &open), 16, 1000)?, Vec::new());
            for count in [10, 17, 600] {
                let logits = sequence.extend(&tokens[..count], |logits| Ok(logits.to_vec()))?;
                seen.push((logits, sequence.context().length(), sequence.compute.used.len()));
            }
            Ok(seen)
        };
        let (mut ample, tight) = (run(1 << 30)?, run(200_000)?);
        assert!(ample.iter().map(|&(_, length, devices)| (length, devices)).eq([(16, 1), (32, 1), (600, 1)]));
        ample[2].2 = 2;
        assert!(tight == ample);
        Ok(())
    }
}
