//! Writing. The `safetensors` crate's own writer would replace a link and make the file private, so it only
//! encodes the header.

use super::TYPES;
use crate::{Array, Error, Result, ensure};
use safetensors::tensor::{Metadata, TensorInfo};
use std::io::{self, Write};
use std::{cmp::Reverse, collections::HashSet, path::Path};
use tensorite_files::Output;

/// Readers refuse more.
const MAX_HEADER_BYTES: usize = 100_000_000;

impl Array {
    /// Writes named arrays as a safetensors file, which appears whole or not at all. The format has no block types.
    /// It needs the feature `safetensors`.
    pub fn save_safetensors<'a, N: AsRef<str>>(
        path: impl AsRef<Path>,
        metadata: &[(&str, &str)],
        arrays: impl IntoIterator<Item = (N, &'a Self)>,
    ) -> Result<()> {
        let arrays = arrays.into_iter().map(|(name, array)| (name.as_ref().to_owned(), array)).collect();
        save(path.as_ref(), metadata, arrays).map_err(|error| error.context(path.as_ref().display()))
    }
}

fn save(path: &Path, metadata: &[(&str, &str)], mut arrays: Vec<(String, &Array)>) -> Result<()> {
    // The format allows no padding, so only this order aligns every tensor.
    arrays.sort_by_key(|(_, array)| Reverse(array.dtype().block_bytes()));
    let header = encode_header(metadata, &arrays)?;
    let mut out = Output::create(path)?;
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    arrays.iter().try_for_each(|(_, array)| out.write_all(array.as_bytes()))?;
    Ok(out.finish()?)
}

fn encode_header(metadata: &[(&str, &str)], arrays: &[(String, &Array)]) -> Result<Vec<u8>> {
    let (mut names, mut infos, mut end) = (HashSet::new(), Vec::new(), 0);
    for (name, array) in arrays {
        ensure!(name != "__metadata__", "safetensors reserves the name {name:?}");
        ensure!(names.insert(name), "two tensors are named {name:?}");
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, ours)| *ours == array.dtype()) else {
            let ty = array.ty();
            return Err(Error::unsupported(format!("{name:?} is {ty}, which safetensors lacks; cast it, or use GGUF")));
        };
        let start = end;
        end += array.as_bytes().len();
        infos.push((name.clone(), TensorInfo { dtype, shape: array.shape().to_vec(), data_offsets: (start, end) }));
    }
    let pairs = metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned()));
    let header = Metadata::new((!metadata.is_empty()).then(|| pairs.collect()), infos);
    let mut header = serde_json::to_vec(&header.map_err(io::Error::other)?).map_err(io::Error::from)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(header.len() <= MAX_HEADER_BYTES, "the header has {} bytes; the limit is {MAX_HEADER_BYTES}", header.len());
    Ok(header)
}
