//! A plug-in's device.

use super::{OpenBackend, answers::ask, buffer::PluginBuffer, host_memory, stream::PluginStream};
use crate::abi::{Handle, Table};
use std::sync::Arc;
use tensorite_base::{
    Buffer, Device, DeviceInfo, DeviceMemory, HostBytes, HostMemory, Instruction, Program, Result, StorageId,
    StorageKind, Stream, StreamOptions, View,
};

pub(super) struct PluginDevice {
    open: Arc<OpenDevice>,
    info: DeviceInfo,
}

/// What buffers and streams hold. Its address is the device's identity, since handles need not differ.
pub(super) struct OpenDevice {
    pub handle: Handle,
    backend: Arc<OpenBackend>,
}

impl OpenDevice {
    pub(super) fn table(&self) -> &Table {
        &self.backend.table
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        if let Some(close) = self.table().close_device {
            // SAFETY: its buffers and streams are gone, since each held it.
            unsafe { close(self.handle) }
        }
    }
}

impl PluginDevice {
    pub(super) fn new(backend: &Arc<OpenBackend>, handle: Handle, info: DeviceInfo) -> Self {
        Self { open: Arc::new(OpenDevice { handle, backend: backend.clone() }), info }
    }
}

impl Device for PluginDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        let (supports, bytes) = (self.open.table().supports, program_of(instruction)?.to_bytes());
        // SAFETY: the device is open, and the bytes are a checked program.
        ask(|reply| unsafe { supports(self.open.handle, bytes.as_ptr(), bytes.len(), reply) }).map(drop)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        let (memory, mut free, mut total) = (self.open.table().memory?, 0, 0);
        // SAFETY: the device is open.
        unsafe { memory(self.open.handle, &mut free, &mut total) }.then(|| DeviceMemory::new(free, total))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(PluginBuffer::allocate(&self.open, bytes)?))
    }

    fn host_memory(&self) -> Option<&dyn HostMemory> {
        self.open.table().allocate_host.map(|_| self as _)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(PluginStream::open(&self.open, options)?))
    }
}

impl HostMemory for PluginDevice {
    fn allocate(&self, bytes: usize) -> Result<HostBytes> {
        host_memory::allocate(&self.open, bytes)
    }
}

/// The instruction alone, over storages that are numbered anew and just large enough. This also checks it.
fn program_of(instruction: &Instruction) -> Result<Program> {
    let mut storages: Vec<_> = instruction.views().map(|view| view.storage).collect();
    storages.sort_unstable();
    storages.dedup();
    let mut program = Program::new();
    for &storage in &storages {
        // A view that lacks a stride has no span, and `push` will refuse it.
        let views = instruction.views().filter(|view| view.storage == storage && view.strides.len() == view.rank());
        program.add_storage(StorageKind::External, views.map(|view| view.span().end).max().unwrap_or(0));
    }
    let renumber =
        |view: &View| View { storage: StorageId(storages.partition_point(|&id| id < view.storage)), ..*view };
    let inputs: Vec<_> = instruction.inputs.iter().map(renumber).collect();
    program.push(instruction.op, &inputs, renumber(&instruction.output))?;
    Ok(program)
}
