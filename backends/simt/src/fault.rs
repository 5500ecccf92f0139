//! What kernels report to the host.

use crate::args::{FAULT_ID, FAULT_WEIGHT, Fault};
use tensorite_base::{Error, Result};

impl Fault {
    /// The error, if there was one. There is then room for the next.
    pub(crate) fn take(&mut self) -> Result<()> {
        let Self { value, limit, .. } = *self;
        match std::mem::take(&mut self.kind) as u32 {
            FAULT_ID => {
                Err(Error::invalid(format!("id {value} names none of {limit} rows, experts, pages, slots or tokens")))
            }
            FAULT_WEIGHT => Err(Error::unsupported(format!(
                "a weight is {}, and this GPU multiplies weights of at most 65,504; store that matrix as f32",
                f32::from_bits(value as u32)
            ))),
            _ => Ok(()),
        }
    }
}
