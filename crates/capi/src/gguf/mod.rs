//! `tensorite_gguf`: a file that is open for reading.

mod entries;
mod writer;

use crate::arguments::{Out, Text, required};
use crate::device::DeviceHandle;
use crate::status::{Status, create, free, give, give_array, lent};
use crate::types::Type;
use entries::{Entry, Store};
use std::{collections::HashMap, ffi::c_char, ptr, sync::OnceLock};
use tensorite::gguf::{self, FromValue, Gguf};
use tensorite::{Error, Result, Tensor};

pub(crate) struct GgufHandle {
    pub(crate) file: Gguf,
    /// Made when first asked for: a program that only runs a model never pays for it.
    listing: OnceLock<Listing>,
}

/// `tensorite_gguf_tensor`, on its way out.
#[repr(C)]
struct Listed {
    name: *const c_char,
    ty: Type,
}

/// The header in the shapes that are lent to the caller.
struct Listing {
    entries: Vec<Entry>,
    places: HashMap<String, usize>,
    tensors: Vec<Listed>,
    _store: Store,
}

impl GgufHandle {
    fn listing(&self) -> &Listing {
        self.listing.get_or_init(|| {
            let (metadata, mut store) = (self.file.metadata(), Store::default());
            let entries = metadata.iter().map(|(key, value)| store.entry(key, value)).collect();
            let places = metadata.iter().enumerate().map(|(place, (key, _))| (key.to_owned(), place)).collect();
            let tensors = self.file.tensors().map(|tensor| Listed {
                name: store.text(tensor.name()).data,
                ty: Type::new(tensor.ty().ok().map(|ty| ty.dtype), tensor.shape()),
            });
            Listing { entries, places, tensors: tensors.collect(), _store: store }
        })
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        let listing = self.listing();
        listing.places.get(key).map(|&place| &listing.entries[place])
    }
}

fn tensor<'a>(handle: Option<&'a GgufHandle>, name: Option<Text>) -> Result<gguf::Tensor<'a>> {
    let (handle, name) = (required(handle, "gguf")?, required(name, "name")?.str()?);
    handle.file.tensor(name).ok_or_else(|| Error::malformed(format!("the file has no tensor named {name:?}")))
}

fn require<'a, T: FromValue<'a>>(handle: Option<&'a GgufHandle>, key: Option<Text>) -> Result<T> {
    required(handle, "gguf")?.file.metadata().require(required(key, "key")?.str()?)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_open(path: Option<Text>, out: Out<Box<GgufHandle>>) -> Status {
    create(out, "gguf", || {
        Ok(GgufHandle { file: Gguf::open(required(path, "path")?.path()?)?, listing: OnceLock::new() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_free(handle: Option<Box<GgufHandle>>) {
    free(handle);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_entries(handle: Option<&GgufHandle>, out: Out<*const Entry>, count: Out<usize>) -> Status {
    give_array((out, "entries"), (count, "count"), || Ok(lent(&required(handle, "gguf")?.listing().entries)))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_find(handle: Option<&GgufHandle>, key: Option<Text>, out: Out<*const Entry>) -> Status {
    give(out, "entry", || {
        Ok(required(handle, "gguf")?.entry(required(key, "key")?.str()?).map_or(ptr::null(), ptr::from_ref))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_integer(handle: Option<&GgufHandle>, key: Option<Text>, value: Out<i64>) -> Status {
    give(value, "value", || require(handle, key))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_number(handle: Option<&GgufHandle>, key: Option<Text>, value: Out<f64>) -> Status {
    give(value, "value", || require(handle, key))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_string(
    handle: Option<&GgufHandle>,
    key: Option<Text>,
    value: Out<*const c_char>,
) -> Status {
    give(value, "value", || {
        require::<&str>(handle, key)?;
        let entry = required(handle, "gguf")?.entry(required(key, "key")?.str()?).expect("the key was found");
        Ok(entry.items::<entries::Span>()?[0].data)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_tensors(
    handle: Option<&GgufHandle>,
    out: Out<*const Listed>,
    count: Out<usize>,
) -> Status {
    give_array((out, "tensors"), (count, "count"), || Ok(lent(&required(handle, "gguf")?.listing().tensors)))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_type(handle: Option<&GgufHandle>, name: Option<Text>, ty: Out<Type>) -> Status {
    give(ty, "type", || tensor(handle, name)?.ty().map(Type::from))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_data(
    handle: Option<&GgufHandle>,
    name: Option<Text>,
    data: Out<*const u8>,
    bytes: Out<usize>,
) -> Status {
    give_array((data, "data"), (bytes, "bytes"), || tensor(handle, name)?.bytes().map(lent))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_gguf_load(
    handle: Option<&GgufHandle>,
    name: Option<Text>,
    device: Option<&DeviceHandle>,
    out: Out<Box<Tensor>>,
) -> Status {
    create(out, "tensor", || {
        let source = tensor(handle, name)?;
        Tensor::weight(&required(device, "device")?.device, source.ty()?, &source)
    })
}
