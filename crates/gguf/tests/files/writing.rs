use crate::raw::{Raw, assert_fails, open};
use std::fs;
use tempfile::TempDir;
use tensorite_base::{DType, TensorType};
use tensorite_gguf::{Array, Gguf, Metadata, Value, Writer};

fn floats(name: &str, len: usize) -> (&str, TensorType) {
    (name, TensorType::new(DType::F32, &[len]).unwrap())
}

#[test]
fn a_copy_has_the_same_bytes_however_it_is_cut_into_pieces() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("copy");
    for (alignment, piece) in [(32, 1), (8, 7), (256, 1000)] {
        let mut expected = Raw::new().aligned(alignment).sample().bytes();
        let gguf = open(&expected).unwrap();
        let table = gguf.tensors().map(|tensor| (tensor.name(), tensor.ty().unwrap()));
        let mut writer = Writer::create(&path, gguf.metadata(), table).unwrap();
        let data: Vec<_> = gguf.tensors().flat_map(|tensor| tensor.bytes().unwrap()).copied().collect();
        data.chunks(piece).for_each(|piece| writer.write(piece).unwrap());
        writer.finish().unwrap();
        expected.resize(expected.len().next_multiple_of(alignment as usize), 0);
        assert_eq!(fs::read(&path).unwrap(), expected);
    }
}

#[test]
fn a_copy_keeps_tokens_that_are_not_utf8() {
    let folder = TempDir::new().unwrap();
    let write = |metadata: &Metadata| {
        Writer::create(folder.path().join("copy"), metadata, [floats("a", 0)]).unwrap().finish().unwrap();
        fs::read(folder.path().join("copy")).unwrap()
    };
    let mut bytes = write(&Metadata::from_iter([("tokens", vec!["a", "~~", "b"].into())]));
    bytes.iter_mut().filter(|byte| **byte == b'~').for_each(|byte| *byte = 0xE2);
    assert_eq!(write(open(&bytes).unwrap().metadata()), bytes);
}

#[test]
fn every_kind_of_value_and_an_empty_tensor_come_back() {
    macro_rules! alone_and_in_arrays {
        ($($value:expr),*) => { [$(Value::from($value), Value::from(vec![$value; 3])),*] };
    }
    let values = alone_and_in_arrays![1u8, -2i8, 3u16, -4i16, 5u32, -6i32, 7u64, i64::MIN, 0.5f32, 1e300, true, "é\0"];
    let metadata: Metadata = values.into_iter().enumerate().map(|(key, value)| (key.to_string(), value)).collect();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("values");
    let mut writer = Writer::create(&path, &metadata, [floats("a", 0), floats("b", 1), floats("c", 0)]).unwrap();
    writer.write(&[9; 4]).unwrap();
    writer.finish().unwrap();
    let gguf = Gguf::open(&path).unwrap();
    assert_eq!(gguf.metadata(), &metadata);
    assert_eq!(gguf.tensors().map(|tensor| tensor.bytes().unwrap()).collect::<Vec<_>>(), [&[][..], &[9; 4], &[]]);
}

#[test]
fn a_file_appears_whole_or_not_at_all() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("out.gguf");
    fs::write(&path, "precious").unwrap();
    let start = || Writer::create(&path, &Metadata::new(), [floats("a", 2)]).unwrap();

    let mut short = start();
    short.write(&[0; 7]).unwrap();
    assert_fails(short.finish(), "not been written in full");
    assert_fails(start().write(&[0; 9]), "1 bytes are left");
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn what_could_not_be_read_back_is_refused() {
    let folder = TempDir::new().unwrap();
    let (path, none) = (folder.path().join("out.gguf"), Metadata::new());
    assert_fails(Writer::create(&path, &none, [floats("a", 1), floats("a", 1)]), "two tensors are named");
    assert_fails(Writer::create(&path, &none, [floats(&"n".repeat(1 << 16), 1)]), "bytes in a name");
    let deep = (0..8).fold(Array::U8(Vec::new()), |inner, _| Array::Array(vec![inner]));
    assert_fails(Writer::create(&path, &Metadata::from_iter([("k", Value::Array(deep))]), [floats("a", 1)]), "levels");
    assert_fails(Writer::create(&folder, &none, [floats("a", 1)]), "names a folder");
    assert_fails(Writer::create(path.join("below"), &none, [floats("a", 1)]), "its folder does not exist");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn what_the_specification_forbids_is_not_written() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("out.gguf");
    let write = |key: &str, value: Value| {
        Writer::create(&path, &Metadata::from_iter([(key, value)]), [floats("a", 0)]).and_then(Writer::finish)
    };
    assert_fails(write("", 1u32.into()), "a key is empty");
    assert_fails(write("general.alignment", 12u32.into()), "is 12, and must be a multiple of 8");
    for alignment in [Value::I32(64), Value::U8(64), Value::U64(64)] {
        write("general.alignment", alignment).unwrap();
        assert_eq!(Gguf::open(&path).unwrap().metadata().get("general.alignment"), Some(&Value::U32(64)));
    }
}

/// A process that is killed runs no destructor.
#[cfg(target_os = "linux")]
#[test]
fn a_writer_that_is_never_dropped_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let tensors = [("a", TensorType::new(DType::F32, &[1 << 16]).unwrap())];
    let mut writer = Writer::create(folder.path().join("model"), &Metadata::new(), tensors).unwrap();
    writer.write(&[1; 1 << 16]).unwrap();
    std::mem::forget(writer);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
