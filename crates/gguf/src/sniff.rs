//! Says what a file is, when it is not GGUF.

use crate::MAGIC;
use tensorite_base::Error;

/// How much of a file [`explain`] wants to see.
pub(crate) const BYTES: u64 = 64;

pub(crate) fn explain(start: &[u8]) -> Error {
    // The older formats began with "ggml", "ggmf", "ggjt" or "ggla" as a little-endian number.
    const OLD: [&[u8]; 4] = [b"lmgg", b"fmgg", b"tjgg", b"algg"];
    Error::malformed(match start {
        [] => "the file is empty, as a download that was cut short may be".into(),
        _ if MAGIC.starts_with(start) => format!("the file is cut short after {} bytes", start.len()),
        _ if start.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the model itself; fetch it with `git lfs pull`".into()
        }
        _ if OLD.iter().any(|magic| start.starts_with(magic)) => {
            "this is a pre-GGUF ggml file; get the model as GGUF, or convert its original weights".into()
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "this is a safetensors file, not GGUF; name the folder that holds it and config.json".into()
        }
        [b'P', b'K', 3, 4, ..] => "this is a zip archive or a PyTorch checkpoint, not a GGUF file".into(),
        _ if start.trim_ascii_start().starts_with(b"<") => {
            "this is a web page, not a GGUF file; download the model itself, not the page about it".into()
        }
        _ => format!("this is not a GGUF file: it starts with \"{}\"", start[..start.len().min(8)].escape_ascii()),
    })
}
