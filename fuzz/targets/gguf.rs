//! Any bytes are refused with an error, or give a file whose every tensor of a known type can be read.

#![no_main]

use std::{fs, sync::LazyLock};
use tempfile::NamedTempFile;
use tensorite_base::Source;
use tensorite_gguf::Gguf;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FILE.path(), bytes).unwrap();
    let Ok(file) = Gguf::open(FILE.path()) else { return };
    for (key, value) in file.metadata().iter() {
        assert_eq!(format!("{:?}", file.metadata().get(key)), format!("{:?}", Some(value)));
        let _ = (file.metadata().optional::<usize>(key), file.metadata().optional::<f32>(key));
    }
    for tensor in file.tensors() {
        assert_eq!(file.tensor(tensor.name()).unwrap().shape(), tensor.shape());
        let Ok(ty) = tensor.ty() else { continue };
        let mut read = vec![0; ty.bytes().unwrap()];
        tensor.read_at(0, &mut read).unwrap();
        assert_eq!(tensor.bytes().unwrap(), read);
    }
});
