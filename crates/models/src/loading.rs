//! From a file to the devices, on several threads.

use crate::{layout::Weight, pieces::Within, weights::Inventory};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{cmp::Reverse, collections::HashMap, panic::resume_unwind, thread};
use tensorite::{Result, Tensor};

/// More threads than this only queue for the disk and for the kernel's page tables.
const LOADING_THREADS: usize = 8;

impl Inventory<'_> {
    /// Moves those weights that are in the file to their devices, several at a time.
    pub(crate) fn load(&self, weights: &HashMap<String, Weight>) -> Result<HashMap<String, Tensor>> {
        let mut queue = Vec::new();
        for (name, weight) in weights {
            if let Some(source) = weight.source.map(|index| &self.tensors()[index]) {
                queue.extend(weight.pieces(name)?.into_iter().map(|piece| (piece, &weight.device, source)));
            }
        }
        // The largest go first, so that the threads end together.
        queue.sort_by_cached_key(|(piece, ..)| (Reverse(piece.ty.shape.elements()), piece.name.clone()));
        let next = AtomicUsize::new(0);
        let work = || -> Result<Vec<_>> {
            let mut loaded = Vec::new();
            while let Some((piece, device, source)) = queue.get(next.fetch_add(1, Relaxed)) {
                let tensor = Tensor::weight(device, piece.ty, &Within(piece, *source)).map_err(|error| {
                    next.store(queue.len(), Relaxed);
                    error.context(format_args!("loading {}", source.name))
                })?;
                loaded.push((piece.name.clone(), tensor));
            }
            Ok(loaded)
        };
        let threads = thread::available_parallelism().map_or(1, |threads| threads.get().min(LOADING_THREADS));
        thread::scope(|scope| {
            // A thread that cannot start leaves its share to the others.
            let helpers: Vec<_> = (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
            let mut weights = HashMap::from_iter(work()?);
            for helper in helpers {
                weights.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic))?);
            }
            Ok(weights)
        })
    }
}
