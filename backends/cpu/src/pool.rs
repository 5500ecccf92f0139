//! The thread pool.
//!
//! Threads claim tasks one at a time, and a job ends when its tasks are done, not when every thread has come by.
//! So a job never waits for a thread that the operating system is not running, unless that thread holds a task.
//! Fast cores simply claim more. Each NUMA node has a queue, and a thread that has emptied its own helps the others.

use crate::region::{Region, Scratch};
use crate::topology::Topology;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use tensorite_base::{Error, Result, ensure};

/// Far above any machine's cores, and far below what would exhaust it.
const MAX_THREADS: usize = 4096;
/// Rounds of a busy wait before it starts to offer its core to others: a few microseconds.
const SPINS: usize = 200;
/// How long an idle worker stays awake: long enough to bridge the sampling between two tokens.
const PATIENCE: Duration = Duration::from_micros(500);

/// Takes a node, and an index among that node's tasks.
type Task<'a> = dyn Fn(usize, usize, Scratch) + Sync + 'a;

/// Keeps a busy counter off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// What belongs to one thread.
struct Seat {
    /// Used by that thread while it runs a task, and by the pool's owner between jobs.
    scratch: UnsafeCell<Region>,
    asleep: AtomicBool,
}

/// One node's tasks.
#[derive(Default)]
struct Queue {
    count: AtomicUsize,
    unclaimed: AtomicUsize,
}

struct Shared {
    /// Written between jobs, and read only by a thread that holds one of the tasks.
    job: UnsafeCell<Option<&'static Task<'static>>>,
    queues: Vec<Padded<Queue>>,
    topology: Arc<Topology>,
    unfinished: Padded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
    closing: AtomicBool,
    seats: Vec<Padded<Seat>>,
}

// SAFETY: the counters order every access to the cells, as their comments describe.
unsafe impl Sync for Shared {}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, of which the caller is one.
    pub(crate) fn new(threads: usize, topology: &Arc<Topology>) -> Result<Self> {
        ensure!(threads <= MAX_THREADS, "{threads} threads were asked for, and the limit is {MAX_THREADS}");
        let seat = |_| Ok(Padded(Seat { scratch: Region::new(0)?.into(), asleep: false.into() }));
        let shared = Arc::new(Shared {
            job: None.into(),
            queues: (0..topology.nodes()).map(|_| Padded::default()).collect(),
            topology: Arc::clone(topology),
            unfinished: Padded::default(),
            panic: Mutex::default(),
            closing: false.into(),
            seats: (0..threads).map(seat).collect::<Result<_>>()?,
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for seat in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name(format!("tensorite-{seat}")).spawn(move || shared.serve(seat));
            pool.workers
                .push(worker.map_err(|error| Error::from(error).context(format!("cannot start thread {seat}")))?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.seats.len()
    }

    pub(crate) fn topology(&self) -> Arc<Topology> {
        Arc::clone(&self.shared.topology)
    }

    /// Gives each thread at least this much scratch.
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<()> {
        // SAFETY: `&mut self` means that no job is running.
        self.shared.seats.iter().try_for_each(|seat| unsafe { &mut *seat.0.scratch.get() }.reserve(bytes))
    }

    /// Calls `task` with each index below `count` and its thread's scratch. A task's panic resumes here.
    pub(crate) fn run(&mut self, count: usize, task: &(dyn Fn(usize, Scratch) + Sync)) {
        let topology = self.topology();
        let share = |node| topology.share(node, count);
        self.run_by_node(|node| share(node).len(), &|node, index, scratch| task(share(node).start + index, scratch));
    }

    /// The same with a number of tasks for each node, whose own threads take them first.
    pub(crate) fn run_by_node(&mut self, count_of: impl Fn(usize) -> usize, task: &Task) {
        let shared = &*self.shared;
        let nodes = 0..shared.queues.len();
        let count = nodes.clone().map(&count_of).sum();
        if count == 1 || self.workers.is_empty() {
            // SAFETY: seat 0 is the caller's, and `&mut self` means that there is one caller.
            let scratch = unsafe { &mut *shared.seats[0].0.scratch.get() };
            return nodes.for_each(|node| (0..count_of(node)).for_each(|index| task(node, index, Scratch(scratch))));
        }
        // SAFETY: no task is held between jobs, so nobody reads the cell. The body is called only by the holder of
        // an unfinished task, and this function neither returns nor unwinds until there is none.
        unsafe { *shared.job.get() = Some(std::mem::transmute::<&Task, &'static Task<'static>>(task)) };
        shared.unfinished.0.store(count, SeqCst);
        nodes.for_each(|node| shared.queues[node].0.count.store(count_of(node), SeqCst));
        shared.queues.iter().for_each(|queue| queue.0.unclaimed.store(queue.0.count.load(SeqCst), SeqCst));
        for (seat, worker) in shared.seats[1..].iter().zip(&self.workers).take(count.saturating_sub(1)) {
            if seat.0.asleep.load(SeqCst) && seat.0.asleep.swap(false, SeqCst) {
                worker.thread().unpark();
            }
        }
        shared.work(0, shared.topology.current_node());
        wait(Duration::MAX, || shared.unfinished.0.load(SeqCst) == 0);
        // SAFETY: every task is finished.
        unsafe { *shared.job.get() = None };
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    /// Runs tasks until none is left to claim.
    fn work(&self, seat: usize, home: usize) {
        let mut finished = 0;
        for node in (home..self.queues.len()).chain(0..home) {
            let Queue { count, unclaimed } = &self.queues[node].0;
            while let Ok(left) = unclaimed.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
                // SAFETY: this thread holds a task, so the job cannot change, and the seat is this thread's own.
                let (job, scratch) = unsafe { (*self.job.get(), &mut *self.seats[seat].0.scratch.get()) };
                let index = count.load(SeqCst) - left;
                if let Some(task) = job
                    && let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(node, index, Scratch(scratch))))
                {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, SeqCst);
        }
    }

    fn serve(&self, seat: usize) {
        let seats_of = |&node: &usize| self.topology.share(node, self.seats.len()).contains(&seat);
        let home = (0..self.queues.len()).find(seats_of).unwrap_or(0);
        self.topology.settle_on(home, self.seats.len());
        let is_needed =
            || self.queues.iter().any(|queue| queue.0.unclaimed.load(SeqCst) > 0) || self.closing.load(SeqCst);
        let asleep = &self.seats[seat].0.asleep;
        while !self.closing.load(SeqCst) {
            self.work(seat, home);
            if !wait(PATIENCE, is_needed) {
                // The flag goes up before the last look, so a job either is seen here or sees the flag.
                asleep.store(true, SeqCst);
                if !is_needed() {
                    thread::park();
                }
                asleep.store(false, SeqCst);
            }
        }
    }
}

/// Waits for a condition, and says whether it came in time. Yielding lets a thread that holds a task have the core.
fn wait(patience: Duration, condition: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if condition() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > patience {
            return false;
        }
        thread::yield_now();
    }
    true
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        // A worker catches its tasks' panics, so joining has no error to report.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(threads: usize, nodes: usize) -> Result<Pool> {
        // Every node has the cores that there are, so that its threads can run.
        let cores = [crate::system::allowed_cores(), vec![0]].concat();
        Pool::new(threads, &Topology::made_up(&vec![&cores[..]; nodes]).into())
    }

    #[test]
    fn every_task_runs_once_whether_workers_are_awake_or_asleep() {
        let mut pools = [1, 3].map(|nodes| pool(5, nodes).unwrap());
        for count in 0..300 {
            let pool = &mut pools[count % 2];
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|index, _| _ = runs[index].fetch_add(1, SeqCst));
            assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1), "{count} tasks");
            if count % 50 == 0 {
                thread::sleep(4 * PATIENCE);
            }
        }
    }

    #[test]
    fn a_thread_starts_with_its_own_nodes_tasks_and_then_takes_over_a_slow_ones() {
        let (mut pool, done) = (pool(2, 2).unwrap(), Mutex::new(Vec::new()));
        let (caller, has_started) = (thread::current().id(), AtomicBool::new(false));
        pool.run_by_node(|_| 4, &|node, _, _| {
            if thread::current().id() == caller {
                // The caller is the slow core: its first task lasts until all others are done.
                has_started.store(true, SeqCst);
                wait(Duration::MAX, || done.lock().unwrap().len() == 7);
            } else {
                wait(Duration::MAX, || has_started.load(SeqCst));
                done.lock().unwrap().push(node);
            }
        });
        assert_eq!(done.into_inner().unwrap(), [1, 1, 1, 1, 0, 0, 0]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = pool(3, 1).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|index, _| assert_ne!(index, 40)))).is_err());
        let runs = AtomicUsize::new(0);
        pool.run(64, &|_, _| _ = runs.fetch_add(1, SeqCst));
        assert_eq!(runs.into_inner(), 64);
    }

    #[test]
    fn an_absurd_thread_count_is_refused() {
        assert!(pool(MAX_THREADS + 1, 1).is_err());
    }
}
