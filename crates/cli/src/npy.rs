//! NumPy's format, version 1: a magic string, the header's length, a Python dictionary, and the values.

use std::io::{self, Write};

/// Holds any two sizes, and starts the values at byte 128, a multiple of 64 as the format asks.
const HEADER: u16 = 118;

/// Starts a float32 matrix.
pub(crate) fn write_header(out: &mut dyn Write, rows: usize, columns: usize) -> io::Result<()> {
    out.write_all(b"\x93NUMPY\x01\x00")?;
    out.write_all(&HEADER.to_le_bytes())?;
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    writeln!(out, "{header:0$}", usize::from(HEADER) - 1)
}

/// Appends values, in row-major order.
pub(crate) fn write_values(out: &mut dyn Write, values: &[f32]) -> io::Result<()> {
    values.chunks(4096).try_for_each(|some| out.write_all(&Vec::from_iter(some.iter().flat_map(|x| x.to_le_bytes()))))
}
