//! Moves bytes between the host and a GPU through pinned memory, packing and unpacking weights on the way.

use crate::args::{Fault, PackArgs};
use crate::gpu::{Gpu, lock};
use crate::host_memory::Lender;
use crate::kernels::{Function, Launch};
use crate::mailbox::Mailbox;
use crate::objects::{Allocation, Pinned, Queue};
use crate::packing::{LARGEST_PANEL, PACK, PACK_THREADS, Packing, UNPACK};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;
use tensorite_base::{Result, Source};

/// What moves at once: enough to reach the bus's speed.
const PIECE: usize = LARGEST_PANEL;
const FAULT_AT: usize = PIECE + size_of::<PackArgs>();
/// The bus is about so many times as fast as one thread can fill pinned memory.
const WRITERS: usize = 4;
/// A new thread may wait some milliseconds for a core, as when a host's own threads spin. So it must have more to do.
const LEAST_SHARE: usize = 32 << 20;

/// A GPU's idle couriers. Each thread that is copying has one to itself.
pub(crate) struct Couriers {
    pub gpu: Arc<Gpu>,
    pub mailbox: Mailbox,
    pub lender: Lender,
    idle: Mutex<Vec<Courier>>,
}

/// It has two lanes, so that the host works on one piece while another travels. Between uses both are idle.
pub(crate) struct Courier([Lane; 2]);

struct Lane {
    queue: Queue,
    /// A piece, a kernel's arguments, and its fault.
    host: Pinned,
    /// A piece in the standard layout, once there was one to pack or unpack.
    device: Option<Allocation>,
}

impl Couriers {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), mailbox: Mailbox::new(gpu), lender: Lender::new(gpu), idle: Mutex::default() }
    }

    /// Lends a courier, and waits for all that it was sent to do.
    pub(crate) fn with(&self, body: impl FnOnce(&mut Courier) -> Result<()>) -> Result<()> {
        let lane = || -> Result<_> {
            let (queue, host) = (Queue::new(&self.gpu)?, Pinned::new(&self.gpu, FAULT_AT + size_of::<Fault>())?);
            Ok(Lane { queue, host, device: None })
        };
        self.mailbox.deliver()?;
        let idle = lock(&self.idle).pop();
        let mut courier = match idle {
            Some(courier) => courier,
            None => Courier([lane()?, lane()?]),
        };
        let result = body(&mut courier);
        courier.0.iter().try_for_each(|lane| lane.queue.wait())?;
        lock(&self.idle).push(courier);
        result
    }

    /// One copy between memories that the GPU reaches. It has ended when this returns.
    ///
    /// # Safety
    /// Both have this many bytes.
    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|courier| unsafe { courier.0[0].queue.copy(to, from, bytes) })
    }

    /// # Safety
    /// There is room for the bytes at `to` until the mail is delivered.
    pub(crate) unsafe fn write(&self, to: u64, bytes: &[u8]) -> Result<()> {
        if (1..=Mailbox::LARGEST).contains(&bytes.len()) {
            // SAFETY: the caller's promise.
            return unsafe { self.mailbox.send(to, bytes) };
        }
        if let Some(from) = self.lender.address_of(bytes) {
            // SAFETY: the caller's promise.
            return unsafe { self.copy(to, from, bytes.len()) };
        }
        let share = bytes.len().div_ceil(WRITERS).max(LEAST_SHARE);
        let send = |(index, part): (usize, &[u8])| {
            // SAFETY: the caller's promise.
            self.with(|courier| unsafe { courier.send(&part, to + (index * share) as u64, part.len(), None) })
        };
        thread::scope(|scope| {
            let mut parts = bytes.chunks(share).enumerate();
            let own = parts.next();
            let start = |part| (part, thread::Builder::new().spawn_scoped(scope, move || send(part)));
            let helpers: Vec<_> = parts.map(start).collect();
            own.map_or(Ok(()), send)?;
            helpers.into_iter().try_for_each(|(part, helper)| match helper {
                Ok(helper) => helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(_) => send(part),
            })
        })
    }
}

impl Lane {
    /// The pinned bytes, once the device has done with them.
    fn host(&mut self) -> Result<&mut [u8]> {
        self.queue.wait()?;
        // SAFETY: only this lane's queue uses them.
        Ok(unsafe { self.host.bytes() })
    }

    fn device(&mut self) -> Result<u64> {
        Ok(match &self.device {
            Some(memory) => memory.address,
            None => self.device.insert(Allocation::new(&self.queue.gpu, PIECE)?).address,
        })
    }

    /// Starts a kernel between this lane's device memory and `bytes` at `packed`.
    ///
    /// # Safety
    /// Those are whole panels, at most a piece, and stay valid. The lane has no other kernel in flight.
    unsafe fn convert(&mut self, function: Function, packing: Packing, packed: u64, bytes: usize) -> Result<()> {
        let [at, fault] = [PIECE, FAULT_AT].map(|offset| self.host.address() + offset as u64);
        let args = packing.args(self.device()?, packed, bytes, fault);
        let launch = Launch::new::<PackArgs>(function, packing.blocks(bytes) as u32, PACK_THREADS, 0, at);
        // SAFETY: the caller's promises. The arguments have their own part of the pinned memory.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<PackArgs>(at as usize).write(args);
            self.queue.launch(&[launch])
        }
    }
}

/// Cuts a range into pieces, of whole panels if there is a packing.
fn pieces(bytes: usize, packing: Option<Packing>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let piece = PIECE - PIECE % packing.map_or(1, Packing::panel_bytes);
    (0..bytes).step_by(piece).map(move |start| start..bytes.min(start + piece)).enumerate()
}

impl Courier {
    pub(crate) fn clear(&self, memory: &Allocation) -> Result<()> {
        self.0[0].queue.clear(memory)
    }

    /// Whether products can read all that was packed since the last call.
    pub(crate) fn has_packed_well(&mut self) -> Result<bool> {
        let is_well =
            |lane: &mut Lane| Ok(bytemuck::from_bytes_mut::<Fault>(&mut lane.host()?[FAULT_AT..]).take().is_ok());
        self.0.iter_mut().map(is_well).try_fold(true, |all, own: Result<bool>| Ok(all & own?))
    }

    /// # Safety
    /// There are `bytes` at `to` for as long as the courier is lent, and with a packing they are whole panels.
    pub(crate) unsafe fn send(
        &mut self,
        source: &dyn Source,
        to: u64,
        bytes: usize,
        packing: Option<Packing>,
    ) -> Result<()> {
        pieces(bytes, packing).try_for_each(|(index, piece)| {
            let (lane, to, len) = (&mut self.0[index % 2], to + piece.start as u64, piece.len());
            source.read_at(piece.start, &mut lane.host()?[..len])?;
            let first_stop = packing.map_or(Ok(to), |_| lane.device())?;
            // SAFETY: the caller's promise, and the lane was just waited for.
            unsafe {
                lane.queue.copy(first_stop, lane.host.address(), len)?;
                packing.map_or(Ok(()), |packing| lane.convert(PACK, packing, to, len))
            }
        })
    }

    /// Hands `take` each piece in the standard layout, with its offset.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn fetch(
        &mut self,
        from: u64,
        bytes: usize,
        packing: Option<Packing>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let mut travelling = None;
        for next in pieces(bytes, packing).map(Some).chain([None]) {
            if let Some((index, piece)) = &next {
                let (lane, from, len) = (&mut self.0[index % 2], from + piece.start as u64, piece.len());
                let last_stop = packing.map_or(Ok(from), |_| lane.device())?;
                // SAFETY: the caller's promise, and the lane's last piece was taken.
                unsafe {
                    packing.map_or(Ok(()), |packing| lane.convert(UNPACK, packing, from, len))?;
                    lane.queue.copy(lane.host.address(), last_stop, len)?;
                }
            }
            if let Some((index, piece)) = std::mem::replace(&mut travelling, next) {
                take(piece.start, &self.0[index % 2].host()?[..piece.len()]);
            }
        }
        Ok(())
    }

    /// Restores the standard layout in place.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn unpack(&mut self, at: u64, bytes: usize, packing: Packing) -> Result<()> {
        // Running out of memory later would leave a weight in two layouts.
        self.0.iter_mut().try_for_each(|lane| lane.device().map(drop))?;
        pieces(bytes, Some(packing)).try_for_each(|(index, piece)| {
            let (lane, at) = (&mut self.0[index % 2], at + piece.start as u64);
            let unpacked = lane.queue.wait().and_then(|()| lane.device())?;
            // SAFETY: the caller's promise, and the lane was just waited for.
            unsafe {
                lane.convert(UNPACK, packing, at, piece.len())?;
                lane.queue.copy(at, unpacked, piece.len())
            }
        })
    }
}
