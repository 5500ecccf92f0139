//! Several processes that share one model's layers, or one adapter's gradients.

pub(crate) mod pipeline;
mod stages;

pub(crate) use stages::layers_of;

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tensorite::{Result, ensure};

/// Carries bytes between the processes of one job, as MPI does. They are numbered from 0, by their *rank*.
pub trait Transport: Send {
    /// Sends a message. It may wait until the receiver takes it. Messages from one rank to another keep their order.
    fn send(&mut self, to: usize, message: &[u8]) -> Result<()>;

    /// Waits for the next message from a rank.
    fn receive(&mut self, from: usize) -> Result<Vec<u8>>;

    /// Replaces each value by its sum over all ranks, which all call this. Each must get the same bits.
    fn sum(&mut self, values: &mut [f32]) -> Result<()>;
}

/// This process's place in a job. Clones share the transport.
///
/// In [`PlacementOptions`](crate::PlacementOptions), it gives each rank a part of the layers. Rank 0 then uses its
/// model as usual, while the others [`serve`](crate::Model::serve). In [`TrainerOptions`](crate::TrainerOptions), each
/// rank has the whole model, and steps follow the mean gradient of them all.
#[derive(Clone)]
pub struct Ranks(Arc<Shared>);

struct Shared {
    own: usize,
    count: usize,
    transport: Mutex<Box<dyn Transport>>,
    contexts: AtomicU32,
}

impl Ranks {
    /// The rank `own` among `count`.
    pub fn new(own: usize, count: usize, transport: impl Transport + 'static) -> Result<Self> {
        ensure!(own < count, "there is no rank {own} among {count}");
        Ok(Self(Arc::new(Shared { own, count, transport: Mutex::new(Box::new(transport)), contexts: 0.into() })))
    }

    /// This process's rank.
    pub fn own(&self) -> usize {
        self.0.own
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.count
    }

    /// Gives rank 0's message to every rank. All call this, and what the others pass is ignored.
    pub fn broadcast(&self, message: &[u8]) -> Result<Vec<u8>> {
        let mut transport = self.transport();
        if self.own() > 0 {
            return transport.receive(0);
        }
        (1..self.count()).try_for_each(|rank| transport.send(rank, message))?;
        Ok(message.to_vec())
    }

    /// As [`Transport::sum`].
    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        self.transport().sum(values)
    }

    /// On rank 0, ends the others' [`serve`](crate::Model::serve). Drop the model's contexts first.
    pub fn dismiss(&self) -> Result<()> {
        ensure!(self.own() == 0, "only rank 0 dismisses the others");
        self.broadcast(&pipeline::Request::Stop.to_bytes()).map(drop)
    }

    /// Whoever holds it has a whole exchange to itself.
    fn transport(&self) -> MutexGuard<'_, Box<dyn Transport>> {
        self.0.transport.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_context(&self) -> u32 {
        self.0.contexts.fetch_add(1, Relaxed)
    }
}

impl PartialEq for Ranks {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.own(), self.count())
    }
}
