//! Arrays on the host: printing, conversions, devices and files.

use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Array, DType, DType::*, ErrorKind, Registry, Result, Session};

/// 0, 1, 2, ...
fn counting(dtype: DType, shape: &[usize]) -> Array {
    let values: Vec<_> = (0..shape.iter().product::<usize>() as i32).collect();
    Array::from_slice(shape, &values).unwrap().cast(dtype).unwrap()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn floats_share_a_notation() -> Result<()> {
    let cases: [(&[f32], _); 5] = [
        (&[1.0, -20.0], "[  1.0, -20.0]"),
        (&[0.123456, 0.5], "[0.1235, 0.5000]"),
        (&[1.5e-7, 0.0, 2e10], "[1.5e-07, 0.0e+00, 2.0e+10]"),
        (&[f32::NAN, f32::NEG_INFINITY, 1.0], "[ NaN, -inf,  1.0]"),
        (&[], "[]"),
    ];
    for (values, text) in cases {
        assert_eq!(Array::from_slice(&[values.len()], values)?.to_string(), text);
    }
    assert_eq!(format!("{:.2?}", Array::from_slice(&[], &[1e-6f32])?), "f32 []: 0.00");
    Ok(())
}

#[test]
fn axes_nest_and_large_arrays_show_their_edges() {
    assert_eq!(format!("{:?}", counting(I64, &[2, 2, 1])), "i64 [2, 2, 1]:\n[[[0],\n  [1]],\n\n [[2],\n  [3]]]");
    let large = counting(I32, &[100, 11]);
    let edges = "\
[[   0,    1,    2, ...,    8,    9,   10],
 [  11,   12,   13, ...,   19,   20,   21],
 [  22,   23,   24, ...,   30,   31,   32],
 ...,
 [1067, 1068, 1069, ..., 1075, 1076, 1077],
 [1078, 1079, 1080, ..., 1086, 1087, 1088],
 [1089, 1090, 1091, ..., 1097, 1098, 1099]]";
    assert_eq!(large.to_string(), edges);
    assert!(format!("{large:#?}").ends_with(edges));
    assert_eq!(format!("{large:#}").lines().count(), 100);
    assert!(counting(F32, &[1000]).to_string().lines().all(|line| line.len() <= 100));
}

#[test]
fn every_type_prints_what_it_decodes_to() -> Result<()> {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_integer()) {
        let array = counting(dtype, &[2, 512]);
        assert_eq!(array.to_string(), array.cast(F32)?.to_string(), "{dtype}");
    }
    Ok(())
}

#[test]
fn casts_round_and_saturate() -> Result<()> {
    assert_eq!(Array::from_slice(&[3], &[-1.9f32, 3e10, f32::NAN])?.to_vec::<i32>()?, [-1, i32::MAX, 0]);
    assert_eq!(Array::from_slice(&[2], &[16_777_217, i64::MIN])?.to_vec::<i32>()?, [16_777_217, i32::MIN]);
    let decoded = counting(Q8_0, &[32]).to_vec::<f32>()?;
    assert!(decoded.iter().enumerate().all(|(index, value)| (value - index as f32).abs() < 0.13));
    Ok(())
}

#[test]
fn permuting_moves_values_and_whole_blocks() -> Result<()> {
    let cases: [(&[usize], &[usize], &[i32]); 6] = [
        (&[2, 3], &[1, 0], &[0, 3, 1, 4, 2, 5]),
        (&[2, 2, 2], &[1, 0, 2], &[0, 1, 4, 5, 2, 3, 6, 7]),
        (&[2, 2, 2], &[2, 0, 1], &[0, 2, 4, 6, 1, 3, 5, 7]),
        (&[2, 2, 1, 1], &[0, 2, 3, 1], &[0, 1, 2, 3]),
        (&[0, 2], &[1, 0], &[]),
        (&[], &[], &[0]),
    ];
    for (shape, axes, values) in cases {
        let lens: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
        assert_eq!(counting(I32, shape).permute(axes)?, Array::from_slice(&lens, values)?);
    }
    let blocks = counting(Q4_0, &[2, 3, 64]);
    assert_eq!(blocks.permute(&[1, 0, 2])?.cast(F32)?, blocks.cast(F32)?.permute(&[1, 0, 2])?);
    Ok(())
}

#[test]
fn mistakes_are_named() {
    refused(Array::from_slice(&[2, 3], &[0; 5]), "[2, 3] holds 6 values, not 5");
    refused(Array::from_bytes(Q8_0, &[32], &[0; 32]), "takes 34 bytes, not 32");
    refused(counting(F16, &[2]).as_slice::<f32>(), "f16 [2], not f32");
    refused(counting(F32, &[2, 3]).cast(Q8_0), "not a whole number of q8_0 blocks");
    refused(counting(F32, &[2, 3]).reshape(&[4]), "[2, 3] and [4]");
    refused(counting(F32, &[2, 3]).permute(&[1, 1]), "each axis");
    refused(counting(Q8_0, &[32, 32]).permute(&[1, 0]), "split the blocks");
    assert_eq!(Array::zeros(F32, &[1 << 30, 1 << 30]).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn arrays_come_back_from_a_device() -> Result<()> {
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    for device in registry.devices() {
        let mut session = Session::new(device)?;
        for array in [F32, F16, BF16, I32, I64, Q8_0, Q4_K, F8_E4M3].map(|dtype| counting(dtype, &[33, 256])) {
            assert_eq!(Array::download(&mut session, &array.upload(device)?)?, array);
            assert_eq!(Array::download(&mut session, &array.upload_weight(device)?)?, array);
        }
        let (tensor, new) = (Array::zeros(Q8_0, &[33, 32])?.upload_weight(device)?, counting(Q8_0, &[33, 32]));
        session.write_bytes(&tensor, new.as_bytes())?;
        assert_eq!(Array::download(&mut session, &tensor)?, new);
        refused(session.write_bytes(&tensor, &[0; 34]), "takes 1122 bytes, not 34");
        refused(session.read_bytes(&tensor.first(1)?, &mut [0; 68]), "takes 34 bytes, not 68");
    }
    Ok(())
}

#[test]
fn arrays_come_back_from_gguf() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("arrays.gguf");
    let arrays = [("q", &counting(Q4_K, &[2, 256])), ("empty", &counting(F16, &[0])), ("ids", &counting(I64, &[3]))];
    Array::save_gguf(&path, &Metadata::new(), arrays)?;
    let file = Gguf::open(&path)?;
    for (name, array) in arrays {
        assert_eq!(Array::from_gguf(&file, name)?, *array);
    }
    refused(Array::from_gguf(&file, "w"), "no tensor named \"w\"");
    assert_eq!(file.metadata().get("general.quantization_version"), Some(&2u32.into()));
    Ok(())
}

#[test]
fn an_ndarray_view_needs_the_right_rank() -> Result<()> {
    let array = counting(F32, &[2, 3]);
    assert_eq!(array.as_ndarray::<f32, ndarray::IxDyn>()?[[1, 2]], 5.0);
    refused(array.as_ndarray::<f32, ndarray::Ix3>(), "f32 [2, 3] cannot be viewed with 3 axes");
    Ok(())
}

mod safetensors {
    use super::*;
    use std::fs;
    use tensorite::Safetensors;

    #[test]
    fn arrays_come_back_and_a_refusal_keeps_the_old_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("arrays");
        let (odd, scalar, empty) = (counting(BF16, &[3]), counting(I64, &[]), counting(F32, &[2, 0]));
        let arrays = [("a \"quoted\" имя", &odd), ("scalar", &scalar), ("empty", &empty)];
        Array::save_safetensors(&path, &[("format", "pt")], arrays)?;
        refused(Array::save_safetensors(&path, &[], [("a", &odd), ("a", &odd)]), "two tensors");
        refused(Array::save_safetensors(&path, &[], [("q", &counting(Q8_0, &[32]))]), "q8_0 [32]");
        refused(Array::save_safetensors(folder.path(), &[], arrays), "names a folder");

        let file = Safetensors::open(&path)?;
        assert_eq!(file.metadata().collect::<Vec<_>>(), [("format", "pt")]);
        assert_eq!(file.shape("empty"), Some(&[2, 0][..]));
        for (name, array) in arrays {
            assert_eq!(Array::from_safetensors(&file, name)?, *array);
        }
        refused(Array::from_safetensors(&file, "w"), "\"w\": the file has no such tensor");
        assert_eq!(fs::read_dir(folder.path())?.count(), 1);
        Ok(())
    }

    #[test]
    fn other_types_are_converted_and_other_files_named() -> Result<()> {
        let header = br#"{"a":{"dtype":"I8","shape":[1],"data_offsets":[0,1]},
            "b":{"dtype":"F64","shape":[1],"data_offsets":[1,9]}}"#;
        let whole = [&(header.len() as u64).to_le_bytes()[..], header, &[0xff], &2.5f64.to_le_bytes()].concat();
        let folder = tempfile::tempdir()?;
        let open = |bytes: &[u8]| {
            let path = folder.path().join(bytes.len().to_string());
            fs::write(&path, bytes)?;
            Safetensors::open(path)
        };
        let file = open(&whole)?;
        assert_eq!(Array::from_safetensors(&file, "a")?.as_slice::<i32>()?, [-1]);
        assert_eq!(Array::from_safetensors(&file, "b")?.as_slice::<f32>()?, [2.5]);
        (0..whole.len()).for_each(|len| refused(open(&whole[..len]), "cut short"));
        refused(open(b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer");
        refused(open(b"<!DOCTYPE html>"), "not a safetensors file");
        Ok(())
    }
}
