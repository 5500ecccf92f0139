//! The time, memory and stack that one render may use.

use crate::Result;
use serde_json::Value as Json;
use std::cell::Cell;

/// How deep statements, expressions and calls may nest while they run. A macro that calls itself takes three or four.
const DEEPEST_RECURSION: usize = 1000;

/// What a render may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A step evaluates one name or operator, or looks at one item or a few bytes.
    pub steps: usize,
    /// The bytes of all values that are alive at once.
    pub memory: usize,
    /// The bytes of one string, and of the output.
    pub text: usize,
}

impl Limits {
    /// A fixed allowance, and a share for each value and each byte of input, so that no chat is too long for an honest
    /// template. Some of those look at every message again for each message.
    pub fn of<'j>(input: impl IntoIterator<Item = &'j Json>) -> Self {
        let (mut values, mut bytes, mut pending) = (0usize, 0usize, Vec::from_iter(input));
        while let Some(value) = pending.pop() {
            values += 1;
            bytes += value.as_str().map_or(0, str::len);
            pending.extend(value.as_array().into_iter().flatten());
            for (key, value) in value.as_object().into_iter().flatten() {
                bytes += key.len();
                pending.push(value);
            }
        }
        let limit = |fixed: usize, value, byte| {
            fixed.saturating_add(values.saturating_mul(value)).saturating_add(bytes.saturating_mul(byte))
        };
        Self { steps: limit(10_000_000, 20_000, 32), memory: limit(64 << 20, 4096, 64), text: limit(2 << 20, 256, 8) }
    }
}

pub(crate) struct Budget {
    pub(crate) limits: Limits,
    steps: Cell<usize>,
    memory: Cell<usize>,
    depth: Cell<usize>,
}

impl Budget {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { limits, steps: Cell::new(0), memory: Cell::new(0), depth: Cell::new(0) }
    }

    pub(crate) fn spent(&self) -> usize {
        self.steps.get()
    }

    pub(crate) fn spend(&self, steps: usize) -> Result<()> {
        self.steps.set(self.steps.get().saturating_add(steps));
        if self.steps.get() > self.limits.steps {
            fail!("it takes more steps than the limit of {}", self.limits.steps);
        }
        Ok(())
    }

    /// Pays for text that is read character by character.
    pub(crate) fn scan(&self, bytes: usize) -> Result<()> {
        self.spend(1 + bytes / 4)
    }

    /// Pays for text that is copied, counted or compared in bulk.
    pub(crate) fn copy(&self, bytes: usize) -> Result<()> {
        self.spend(1 + bytes / 128)
    }

    /// Runs one level of a recursion.
    pub(crate) fn nested<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.spend(1)?;
        if self.depth.get() == DEEPEST_RECURSION {
            fail!("it recurses deeper than the limit of {DEEPEST_RECURSION} levels");
        }
        self.depth.update(|depth| depth + 1);
        let result = work();
        self.depth.update(|depth| depth - 1);
        result
    }
}

/// A value's share of the memory, which is given back with the value.
pub(crate) struct Lease<'a> {
    pub(crate) budget: &'a Budget,
    bytes: Cell<usize>,
}

impl<'a> Lease<'a> {
    /// What a value takes on the heap even if it is empty.
    const HEADER: usize = 256;

    pub(crate) fn new(budget: &'a Budget) -> Result<Self> {
        let lease = Self { budget, bytes: Cell::new(0) };
        budget.spend(1)?;
        lease.extend(Self::HEADER).map(|()| lease)
    }

    pub(crate) fn extend(&self, bytes: usize) -> Result<()> {
        let Budget { limits, memory, .. } = self.budget;
        if bytes > limits.memory - memory.get() {
            fail!("its values take more memory than the limit of {} bytes", limits.memory);
        }
        memory.update(|used| used + bytes);
        self.bytes.update(|held| held + bytes);
        Ok(())
    }

    /// Makes room for items of a collection that doubles when it is full.
    pub(crate) fn extend_by<T>(&self, count: usize) -> Result<()> {
        self.extend(count.saturating_mul(2 * size_of::<T>()))
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.budget.memory.update(|used| used - self.bytes.get());
    }
}
