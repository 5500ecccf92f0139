use crate::raw::{F32, Raw, assert_fails, contents, open, text};
use std::fs;
use tempfile::TempDir;
use tensorite_base::{DType, Source, TensorType};
use tensorite_gguf::{Gguf, Metadata, Strings};

#[test]
fn keys_and_tensors_come_back_in_order() {
    let gguf = open(&Raw::new().sample().bytes()).unwrap();
    let keys: Vec<_> = gguf.metadata().iter().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(keys, [r#"name="sample""#, r#"tokens=["a", "", "жук"]"#, "nested=[[1, 2], [true]]"]);
    assert_eq!(gguf.metadata().require::<&Strings>("tokens").unwrap().get(2), Some("жук"));

    let second = gguf.tensor("second").unwrap();
    assert_eq!(second.ty().unwrap(), TensorType::new(DType::Q8_0, &[2, 32]).unwrap());
    assert_eq!(second.bytes().unwrap(), [2; 68]);
    let mut end = [0; 8];
    second.read_at(60, &mut end).unwrap();
    assert_eq!(end, [2; 8]);
    assert_fails(gguf.tensor("first").unwrap().read_at(5, &mut end), "among the 12");
    assert_fails(second.read_at(usize::MAX, &mut end), "among the 68");
}

#[test]
fn getters_convert_only_what_fits() {
    let mut metadata = Metadata::new();
    metadata.insert("wide", 300u64);
    metadata.insert("negative", -1i32);
    assert_eq!((metadata.require("wide"), metadata.require("wide")), (Ok(300u16), Ok(300f32)));
    assert_eq!(metadata.optional::<u32>("absent"), Ok(None));
    assert_fails(metadata.require::<u32>("absent"), "absent is missing");
    assert_fails(metadata.optional::<u8>("wide"), "fits u8, and is 300");
    assert_fails(metadata.require::<usize>("negative"), "negative should be");
    assert_fails(metadata.require::<&str>("wide"), "a string");
}

#[test]
fn version_2_and_other_alignments_read_like_the_plain_file() {
    let plain = contents(&open(&Raw::new().sample().bytes()).unwrap());
    let mut old = Raw::new();
    old.version = 2;
    for raw in [old, Raw::new().aligned(1), Raw::new().aligned(24), Raw::new().aligned(4096)] {
        assert_eq!(contents(&open(&raw.sample().bytes()).unwrap()), plain);
    }
}

#[test]
fn odd_shapes_and_long_names_stay_intact() {
    let names = ["a", "b"].map(|end| "n".repeat(64) + end);
    let raw = Raw::new().tensor(&names[0], &[1, 2, 1, 3, 2], F32, &[1; 48]).tensor(&names[1], &[], F32, &[2; 4]);
    let gguf = open(&raw.row("empty", &[0], F32, 96).bytes()).unwrap();
    let found: Vec<_> = gguf.tensors().map(|tensor| (tensor.name(), tensor.shape(), tensor.bytes().unwrap())).collect();
    let expected: [(&str, &[usize], &[u8]); 3] =
        [(&names[0], &[2, 3, 1, 2, 1], &[1; 48]), (&names[1], &[], &[2; 4]), ("empty", &[0], &[])];
    assert_eq!(found, expected);
    gguf.tensor("empty").unwrap().read_at(0, &mut []).unwrap();
}

#[test]
fn types_that_cannot_run_are_listed_and_named() {
    let raw = Raw::new().tensor("bytes", &[66], 24, &[7; 66]).tensor("old", &[32], 31, &[0; 18]);
    let gguf = open(&raw.tensor("new", &[5], 999, &[0; 5]).bytes()).unwrap();
    let listed: Vec<_> = gguf.tensors().map(|tensor| (tensor.type_name(), tensor.size())).collect();
    assert_eq!(listed, [("i8".into(), Some(66)), ("q4_0_4_4".into(), None), ("unknown(999)".into(), None)]);
    assert_eq!(gguf.tensor("bytes").unwrap().bytes().unwrap(), [7; 66]);
    assert_fails(gguf.tensor("bytes").unwrap().ty(), r#""bytes" has type i8"#);
    assert_fails(gguf.tensor("old").unwrap().ty(), r#""old" has type q4_0_4_4, which ggml has withdrawn"#);
    assert_fails(gguf.tensor("new").unwrap().bytes(), r#""new" has type unknown(999)"#);
}

#[test]
fn parts_read_as_one_model() {
    let folder = TempDir::new().unwrap();
    let path = |part: u32| folder.path().join(format!("m-0000{part}-of-00003.gguf"));
    let parts = [
        Raw::new().part(0, 3, 2).key("name", 8, &text("split")),
        Raw::new().part(1, 3, 2).tensor("first", &[3, 1], F32, &[1; 12]),
        Raw::new().aligned(64).part(2, 3, 2).tensor("second", &[32, 2], 8, &[2; 68]),
    ];
    (1..).zip(&parts).for_each(|(part, raw)| fs::write(path(part), raw.bytes()).unwrap());
    let plain = contents(&open(&Raw::new().sample().bytes()).unwrap());
    let gguf = Gguf::open(path(1)).unwrap();
    assert_eq!((contents(&gguf), gguf.metadata().require("name")), (plain.clone(), Ok("split")));
    drop(gguf);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(path(1), folder.path().join("link")).unwrap();
        assert_eq!(contents(&Gguf::open(folder.path().join("link")).unwrap()), plain);
    }

    assert_fails(Gguf::open(path(2)), "part 2 of 3; name the first, which ends in -00001-of-00003.gguf");
    assert_fails(open(&parts[0].bytes()), "its name must end in -00001-of-00003.gguf");
    for (third, words) in [
        (parts[1].clone(), "part 2 of 3, not part 3 of 3"),
        (Raw::new().part(2, 3, 2), "should hold 2 tensors, and hold 1"),
        (Raw::new().part(2, 3, 2).tensor("first", &[1], F32, &[0; 4]), "two tensors are named"),
    ] {
        fs::write(path(3), third.bytes()).unwrap();
        assert_fails(Gguf::open(path(1)), words);
    }
    fs::remove_file(path(3)).unwrap();
    assert_fails(Gguf::open(path(1)), "m-00003-of-00003.gguf");
}

#[cfg(unix)]
#[test]
fn any_name_will_do() {
    let root = TempDir::new().unwrap();
    let folder = root.path().join("мои модели");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("3f9a"), Raw::new().sample().bytes()).unwrap();
    std::os::unix::fs::symlink("3f9a", folder.join("лама")).unwrap();
    assert_eq!(Gguf::open(folder.join("лама")).unwrap().tensors().len(), 2);
    assert_fails(Gguf::open(&folder), "мои модели: this is a folder");
}
