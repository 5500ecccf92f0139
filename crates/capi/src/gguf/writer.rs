//! `tensorite_writer`.

use super::entries::{Entry, metadata};
use crate::arguments::{Items, Out, Text, required};
use crate::status::{Status, create, free, status};
use crate::types::Type;
use tensorite::{Error, Result, gguf::Writer};

/// Empty once the file is finished.
struct WriterHandle(Option<Writer>);

/// `tensorite_gguf_tensor`, on its way in.
#[repr(C)]
struct Planned<'a> {
    name: Option<Text<'a>>,
    ty: Type,
}

fn finished() -> Error {
    Error::invalid("the writer has finished")
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_writer_new(
    path: Option<Text>,
    entries: Items<Entry>,
    entry_count: usize,
    tensors: Items<Planned>,
    tensor_count: usize,
    out: Out<Box<WriterHandle>>,
) -> Status {
    create(out, "writer", || {
        let metadata = metadata(entries.take(entry_count, "entries")?)?;
        let tensors = tensors.take(tensor_count, "tensors")?.iter().map(|tensor| {
            let name = required(tensor.name, "name")?.str()?;
            Ok((name, tensor.ty.get().map_err(|error| error.context(format_args!("the tensor {name:?}")))?))
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        Ok(WriterHandle(Some(Writer::create(required(path, "path")?.path()?, &metadata, tensors)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_writer_write(handle: Option<&mut WriterHandle>, data: Items<u8>, bytes: usize) -> Status {
    status(|| required(handle, "writer")?.0.as_mut().ok_or_else(finished)?.write(data.take(bytes, "data")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_writer_finish(handle: Option<&mut WriterHandle>) -> Status {
    status(|| required(handle, "writer")?.0.take().ok_or_else(finished)?.finish())
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_writer_free(handle: Option<Box<WriterHandle>>) {
    free(handle);
}
