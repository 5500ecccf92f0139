//! Tensorite's oracle: every op as plain loops with `f64` sums.
//!
//! **This crate is internal, and any release may change it.** Use the feature `reference` of the crate `tensorite`.
//!
//! It runs one instruction after another on one thread, and shares no kernel and no planning with the back ends
//! that are checked against it. Each result is computed in `f64`, rounded to `f32`, and then stored.
//!
//! ```
//! use tensorite_base::{Backend, DType, Op, Program, StorageKind, StreamOptions, TensorType, UnaryOp};
//! use tensorite_reference::ReferenceBackend;
//!
//! let mut program = Program::new();
//! let x = program.add_tensor(StorageKind::External, TensorType::new(DType::F32, &[1])?)?;
//! program.push(Op::Unary(UnaryOp::Sqrt), &[x], x)?;
//!
//! let device = ReferenceBackend::new().devices()?.remove(0);
//! let buffer = device.allocate(4)?;
//! buffer.write(0, &9f32.to_le_bytes())?;
//! let mut stream = device.open_stream(&StreamOptions::default())?;
//! let plan = stream.compile(&program)?;
//! stream.run(&*plan, &[buffer.clone().into()])?;
//!
//! let mut root = [0; 4];
//! buffer.read(0, &mut root)?;
//! assert_eq!(f32::from_le_bytes(root), 3.0);
//! # Ok::<(), tensorite_base::Error>(())
//! ```

#![forbid(unsafe_code)]

mod attention;
mod memory;
mod ops;
mod recurrence;
mod sample;
mod stream;
mod tensor;

use std::sync::Arc;
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, Guid, Instruction, Result, Stream, StreamOptions,
};

/// The back end whose one device is `reference`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReferenceBackend;

impl ReferenceBackend {
    /// The back end. It runs everywhere.
    pub fn new() -> Self {
        Self
    }
}

impl Backend for ReferenceBackend {
    fn name(&self) -> &str {
        "reference"
    }

    fn guid(&self) -> Guid {
        Guid::from_u128(0x6f1d42c7_93ab_4e58_b20c_7a5e81d3f964)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let info = DeviceInfo::new("reference", "plain loops with f64 sums", DeviceKind::Software);
        Ok(vec![Arc::new(ReferenceDevice(info))])
    }
}

struct ReferenceDevice(DeviceInfo);

impl Device for ReferenceDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        match instruction.op {
            tensorite_base::Op::Custom(_) => Err(ops::unknown(instruction.op)),
            _ => Ok(()),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(memory::Memory::zeroed(bytes)?))
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::ReferenceStream::new(options)))
    }
}
