//! Which examples each step trains on.

use crate::{Result, ensure};
use fastrand::Rng;

/// Far more than fit in memory with their data, and it keeps a mistaken count from taking all of it.
const MOST_EXAMPLES: usize = 1 << 30;

/// The indices of a data set's examples: some held out for validation, and the others in shuffled batches.
///
/// ```
/// let mut batches = tensorite::train::Batches::new(100, 8, 0.1, 42)?;
/// assert_eq!(batches.validation().len(), 10);
/// assert!(batches.batch(0).iter().all(|index| !batches.validation().contains(index)));
/// # Ok::<(), tensorite::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Batches {
    training: Vec<usize>,
    validation: Vec<usize>,
    size: usize,
    seed: u64,
    /// The epoch that was last asked for, and its order.
    current: Option<(u128, Vec<usize>)>,
}

impl Batches {
    /// Holds out the share `validation` of the examples, chosen by the seed. That is rounded up, but leaves at least
    /// one to train on.
    pub fn new(examples: usize, size: usize, validation: f32, seed: u64) -> Result<Self> {
        let fits = [examples, size].iter().all(|count| (1..=MOST_EXAMPLES).contains(count));
        ensure!(fits, "there are {examples} examples and {size} in a batch, and each may be from 1 to {MOST_EXAMPLES}");
        ensure!((0.0..1.0).contains(&validation), "the share for validation is {validation}, not from 0 to below 1");
        // An `f32` may lie just above the share that was meant, as 0.1 does.
        let held = (examples as f64 * f64::from(validation.next_down().max(0.0))).ceil() as usize;
        let mut training: Vec<_> = (0..examples).collect();
        Rng::with_seed(seed).shuffle(&mut training);
        let mut validation = training.split_off((examples - held).max(1));
        training.sort_unstable();
        validation.sort_unstable();
        Ok(Self { training, validation, size, seed, current: None })
    }

    /// The examples of a step, counted from 0. They depend on nothing else, so a run resumes from its step alone.
    ///
    /// Each epoch has every training example once, in an order of its own. Every batch is full, so one may span epochs.
    pub fn batch(&mut self, step: usize) -> Vec<usize> {
        let (first, len) = (step as u128 * self.size as u128, self.training.len() as u128);
        (first..first + self.size as u128).map(|place| self.order(place / len)[(place % len) as usize]).collect()
    }

    /// The examples that batches are drawn from, ascending.
    pub fn training(&self) -> &[usize] {
        &self.training
    }

    /// The examples that are held out, ascending.
    pub fn validation(&self) -> &[usize] {
        &self.validation
    }

    fn order(&mut self, epoch: u128) -> &[usize] {
        self.current.take_if(|current| current.0 != epoch);
        let shuffled = || {
            let mut order = self.training.clone();
            Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ Rng::with_seed(!(epoch as u64)).u64(..))
                .shuffle(&mut order);
            (epoch, order)
        };
        &self.current.get_or_insert_with(shuffled).1
    }
}
