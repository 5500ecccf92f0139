//! Memory that is counted, and buffers that know their device.

use crate::FaultyDevice;
use std::{any::Any, sync::Arc};
use tensorite_base::{Binding, Buffer, Error, ErrorKind, Result, ensure};

/// A part of a device's capacity, until it is dropped.
pub(crate) struct Reservation {
    device: FaultyDevice,
    pub(crate) bytes: usize,
}

impl Reservation {
    pub(crate) fn new(device: &FaultyDevice, bytes: usize) -> Result<Self> {
        device.call()?;
        let mut state = device.state();
        if state.allocations_left == Some(0) || bytes as u64 > device.0.capacity - state.counts.held {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes")));
        }
        state.allocations_left = state.allocations_left.map(|left| left - 1);
        state.counts.allocations += 1;
        state.counts.held += bytes as u64;
        Ok(Self { device: device.clone(), bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.device.state().counts.held -= self.bytes as u64;
    }
}

pub(crate) struct FaultyBuffer {
    reservation: Reservation,
    /// Only work that waits holds clones of it.
    inner: Arc<dyn Buffer>,
}

impl FaultyBuffer {
    pub(crate) fn new(reservation: Reservation, inner: Arc<dyn Buffer>) -> Self {
        Self { reservation, inner }
    }

    /// The reference back end's binding behind one of `device`.
    pub(crate) fn unwrap(binding: &Binding, device: &FaultyDevice) -> Result<Binding> {
        let buffer = (&*binding.buffer as &dyn Any).downcast_ref::<Self>();
        let own = buffer.filter(|buffer| Arc::ptr_eq(&buffer.reservation.device.0, &device.0));
        let own = own.ok_or_else(|| Error::invalid("a buffer of another device is bound"))?;
        Ok(Binding { buffer: Arc::clone(&own.inner), offset: binding.offset })
    }

    fn touch(&self) -> Result<()> {
        self.reservation.device.call()?;
        ensure!(Arc::strong_count(&self.inner) == 1, "the host touched a buffer that unfinished work uses");
        Ok(())
    }
}

impl Buffer for FaultyBuffer {
    fn size(&self) -> usize {
        self.reservation.bytes
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.touch()?;
        self.reservation.device.state().counts.received += bytes.len();
        self.inner.write(offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.touch()?;
        self.inner.read(offset, bytes)
    }
}
