//! The most that a file may hold. Each is far above real use, and a file beyond one is refused at once.
//!
//! A tensor has at most [`tensorite_base::MAX_RANK`] axes.

use tensorite_base::{Error, Result};

/// Bytes of metadata and of the tensor table, in each part.
pub const HEADER_BYTES: u64 = 256 << 20;
/// Metadata keys.
pub const KEYS: u64 = 1 << 16;
/// Tensors, in all parts together.
pub const TENSORS: u64 = 1 << 20;
/// Bytes in a key or in a tensor's name.
pub const NAME_BYTES: u64 = (1 << 16) - 1;
/// Levels of arrays within arrays.
pub const NESTING: u64 = 8;
/// Bytes that `general.alignment` may ask for.
pub const ALIGNMENT: u64 = 1 << 24;
/// Parts of a split model.
pub const PARTS: u64 = (1 << 16) - 1;

pub(crate) fn check(count: u64, limit: u64, what: &str) -> Result<()> {
    if count > limit {
        return Err(Error::unsupported(format!("{count} {what}, and the limit is {limit}")));
    }
    Ok(())
}
