//! Prints arrays in NumPy's manner: nested brackets, aligned columns, and only the edges of a large one.

use crate::{Array, DType};
use std::fmt::{self, Write};

/// An array of more values than this is abbreviated.
const THRESHOLD: usize = 1000;
/// How many entries an abbreviated axis keeps at each end.
const EDGE: usize = 3;
const DECIMALS: usize = 4;
const LINE_WIDTH: usize = 100;

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = self.shape();
        if shape.contains(&0) {
            return f.write_str("[]");
        }
        let abbreviate = shape.elements() > THRESHOLD && !f.alternate();
        let axes: Vec<_> = shape.iter().map(|&len| shown(len, abbreviate)).collect();
        let places = shape.iter().zip(&axes).fold(vec![0], |outer: Vec<usize>, (len, shown)| {
            outer.iter().flat_map(|start| shown.iter().flatten().map(move |index| start * len + index)).collect()
        });
        let cells = self.cells(&places, f.precision()).map_err(|_| fmt::Error)?;
        let width = cells.iter().map(String::len).fold(0, usize::max);
        nest(f, &axes, 1, width, &mut cells.iter())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `dbg!` asks for `{:#?}`, which should not print a million values.
        let gap = if self.shape().len() > 1 { '\n' } else { ' ' };
        match f.precision() {
            Some(decimals) => write!(f, "{}:{gap}{self:.decimals$}", self.ty()),
            None => write!(f, "{}:{gap}{self}", self.ty()),
        }
    }
}

impl Array {
    /// The values at these places in row-major order, as text. Only their blocks are decoded.
    fn cells(&self, places: &[usize], decimals: Option<usize>) -> crate::Result<Vec<String>> {
        fn integers<T: ToString>(values: &[T], places: &[usize]) -> Vec<String> {
            places.iter().map(|&place| values[place].to_string()).collect()
        }
        let dtype = match self.dtype() {
            DType::I32 => return Ok(integers::<i32>(self.as_slice()?, places)),
            DType::I64 => return Ok(integers::<i64>(self.as_slice()?, places)),
            dtype => dtype,
        };
        let (len, size) = (dtype.block_len(), dtype.block_bytes());
        let (mut block, mut values) = (vec![0.0; len], Vec::new());
        for neighbours in places.chunk_by(|a, b| a / len == b / len) {
            tensorite_quant::dequantize(dtype, &self.as_bytes()[neighbours[0] / len * size..][..size], &mut block)?;
            values.extend(neighbours.iter().map(|place| block[place % len]));
        }
        Ok(floats(&values, decimals))
    }
}

/// The indices that are printed of an axis, with `None` for the gap.
fn shown(len: usize, abbreviate: bool) -> Vec<Option<usize>> {
    if abbreviate && len > 2 * EDGE {
        (0..EDGE).map(Some).chain([None]).chain((len - EDGE..len).map(Some)).collect()
    } else {
        (0..len).map(Some).collect()
    }
}

/// All in one notation and with one number of decimals, so that the points line up.
fn floats(values: &[f32], decimals: Option<usize>) -> Vec<String> {
    let magnitudes = || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let scientific = magnitudes().any(|size| size >= 1e8 || size < 1e-4 && decimals.is_none());
    let text = |value: f32, decimals: usize| {
        if !scientific || !value.is_finite() {
            return format!("{value:.decimals$}");
        }
        let text = format!("{value:.decimals$e}");
        let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (sign, exponent) = exponent.strip_prefix('-').map_or(('+', exponent), |exponent| ('-', exponent));
        format!("{digits}e{sign}{exponent:0>2}")
    };
    let needed = |size: f32| {
        let text = text(size, DECIMALS);
        text.split(['.', 'e']).nth(1).map_or(0, |fraction| fraction.trim_end_matches('0').len())
    };
    let decimals = decimals.unwrap_or_else(|| magnitudes().map(needed).fold(1, usize::max));
    values.iter().map(|&value| text(value, decimals)).collect()
}

/// Writes the cells of one entry of the axes outside `axes`. Its lines after the first start with `indent` spaces.
fn nest<'a>(
    f: &mut fmt::Formatter<'_>,
    axes: &[Vec<Option<usize>>],
    indent: usize,
    width: usize,
    cells: &mut impl Iterator<Item = &'a String>,
) -> fmt::Result {
    let Some((entries, inner)) = axes.split_first() else {
        return write!(f, "{:>width$}", cells.next().ok_or(fmt::Error)?);
    };
    let per_line = if inner.is_empty() { ((LINE_WIDTH - indent) / (width + 2)).max(1) } else { 1 };
    f.write_char('[')?;
    for (position, entry) in entries.iter().enumerate() {
        match position {
            0 => {}
            _ if !position.is_multiple_of(per_line) => f.write_str(", ")?,
            _ => write!(f, ",{}{:indent$}", "\n".repeat(inner.len().max(1)), "")?,
        }
        match entry {
            Some(_) => nest(f, inner, indent + 1, width, cells)?,
            None => f.write_str("...")?,
        }
    }
    f.write_char(']')
}
