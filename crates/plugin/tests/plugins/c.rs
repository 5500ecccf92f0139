//! The C example, as it is and as an older, a newer or a careless author would have written it.

use crate::{EXAMPLE, compile, conform, load};
use std::ffi::{CStr, c_char};
use tensorite_base::{
    Backend, BinaryOp, Binding, DType, DeviceKind, ErrorKind, ExtraFunction, Op, Program, Result, StorageKind,
    StreamOptions, TensorType,
};
use tensorite_plugin::Plugin;

/// The example with some of its text replaced.
fn variant(edits: &[(&str, &str)]) -> Result<Plugin> {
    let source = edits.iter().fold(EXAMPLE.to_owned(), |source, (old, new)| {
        assert!(source.contains(old), "the example has no {old:?}");
        source.replacen(old, new, 1)
    });
    load(&compile(tempfile::tempdir().unwrap().path(), "example.so", &source, &["-Wno-unused"]))
}

/// Squares a loaded weight in place, by way of a temporary.
fn squares() -> Program {
    let (mut program, ty) = (Program::new(), TensorType::new(DType::F32, &[1]).unwrap());
    let [x, square] = [StorageKind::External, StorageKind::Temporary].map(|kind| program.add_tensor(kind, ty).unwrap());
    program.push(Op::Binary(BinaryOp::Mul), &[x, x], square).unwrap();
    program.push(Op::Copy, &[square], x).unwrap();
    program
}

fn assert_computes(plugin: &Plugin) {
    let (device, program) = (plugin.devices().unwrap().remove(0), squares());
    let (buffer, mut stream) = (device.allocate(4).unwrap(), device.open_stream(&StreamOptions::default()).unwrap());
    buffer.load_weight(0, program.instructions()[0].output.ty(), &&3f32.to_ne_bytes()[..]).unwrap();
    let plan = stream.compile(&program).unwrap();
    stream.run(&*plan, &[buffer.clone().into()]).and(stream.synchronize()).unwrap();
    let mut result = [0; 4];
    buffer.read(0, &mut result).unwrap();
    assert_eq!(f32::from_ne_bytes(result), 9.0);
}

#[test]
fn the_example_conforms_on_the_ops_that_its_extra_function_lists() {
    assert!(EXAMPLE.lines().count() < 300 && EXAMPLE.lines().all(|line| line.len() <= 120));
    let folder = tempfile::tempdir().unwrap();
    let plugin = load(&compile(folder.path(), "example.so", EXAMPLE, &["-O1", "-fvisibility=hidden"])).unwrap();
    assert_eq!(plugin.guid().to_string(), "3d8a61f2-5c07-4b9e-a413-d67b20c98e55");
    assert!(plugin.function("absent").is_none() && plugin.function("example_ops\0").is_none());
    // SAFETY: the back end with this GUID gives the function this type, and its string is static.
    let listed = unsafe {
        let ops = plugin.function("example_ops").unwrap();
        CStr::from_ptr(std::mem::transmute::<ExtraFunction, extern "C" fn() -> *const c_char>(ops)())
    };

    let device = plugin.devices().unwrap().remove(0);
    assert_eq!(device.info().capabilities, [("types".into(), "f32".into())]);
    let (passed, declined) = conform(&*device);
    for op in listed.to_str().unwrap().split(' ').chain(["buffer", "stream"]) {
        assert!(passed.contains(&op), "no case of {op} ran");
    }
    for reason in ["the example has no kernel for this op", "the example computes only in f32"] {
        assert!(declined.iter().any(|given| given == reason), "nothing was refused with {reason:?}");
    }
}

#[test]
fn the_example_shares_its_working_memory_and_an_estimate_reserves_none() {
    // This one has a single allocation of working memory to give.
    let once = "static int left = 1; tsb_stream larger = {left-- > 0 ? zeros((*plan)->memory, 1) : NULL,";
    let plugin = variant(&[("tsb_stream larger = {zeros((*plan)->memory, 1),", once)]).unwrap();
    let device = plugin.devices().unwrap().remove(0);
    let (mut stream, mut large) = (device.open_stream(&StreamOptions::default()).unwrap(), squares());
    large.add_tensor(StorageKind::Temporary, TensorType::new(DType::F32, &[1000]).unwrap()).unwrap();
    assert_eq!(stream.estimate(&large).unwrap().memory, 4004);
    let plans = [(); 2].map(|()| stream.compile(&squares()).unwrap());
    assert_eq!(stream.compile(&large).err().unwrap().kind(), ErrorKind::OutOfMemory);

    let (buffer, mut result) = (device.allocate(4).unwrap(), [0; 4]);
    buffer.write(0, &3f32.to_ne_bytes()).unwrap();
    plans.iter().try_for_each(|plan| stream.run(&**plan, &[buffer.clone().into()])).unwrap();
    buffer.read(0, &mut result).unwrap();
    assert_eq!(f32::from_ne_bytes(result), 81.0);
}

#[test]
fn a_table_that_ends_after_the_required_functions_gets_the_defaults() {
    let plugin = variant(&[(".size = sizeof table", ".size = offsetof(tsb_table, close)")]).unwrap();
    assert_computes(&plugin);
    assert!(plugin.function("example_ops").is_none(), "it lies past the table's size");
    let (device, mut options) = (plugin.devices().unwrap().remove(0), StreamOptions::default());
    options.profile = true;
    let mut stream = device.open_stream(&options).unwrap();
    stream.set_interrupt(Some(Box::new(|| true)));
    let info = stream.estimate(&squares()).unwrap();
    assert_eq!((info.steps.len(), info.memory), (2, 4));
    assert_eq!((device.memory(), stream.threads(), stream.step_times()), (None, 1, &[][..]));
    assert_eq!(stream.measure_limits().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn longer_structs_and_unknown_numbers_from_a_newer_plugin_are_understood() {
    let longer = "static struct { tsb_table known; char more[64]; } longer;
        memset(&longer, 0xff, sizeof longer);
        longer.known = table;
        longer.known.size = sizeof longer;
        return &longer.known;";
    let longer_info = "struct { tsb_device_info known; char more[64]; } longer = {info, \"unknown\"};
        longer.known.size = sizeof longer;
        if (TSB_HAS(tsb_reply, reply, limits)) reply->device(reply, &longer.known);";
    let plugin = variant(&[
        ("return &table;", longer),
        ("reply->device(reply, &info);", longer_info),
        ("TSB_DEVICE_SOFTWARE", "77"),
        ("TSB_OUT_OF_MEMORY, \"there is", "-99, \"there is"),
    ]);
    let plugin = plugin.unwrap();
    assert_computes(&plugin);
    let device = plugin.devices().unwrap().remove(0);
    assert_eq!(device.info().kind, DeviceKind::Software);
    let error = device.allocate(usize::MAX).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Internal);
    assert_eq!(error.to_string(), "there is no memory for a buffer of this size (unknown status -99)");
}

#[test]
fn a_shorter_description_loses_only_its_last_fields() {
    let shorter = "tsb_device_info shorter = info;
        shorter.size = offsetof(tsb_device_info, capabilities);
        reply->device(reply, &shorter);";
    let device = variant(&[("reply->device(reply, &info);", shorter)]).unwrap().devices().unwrap().remove(0);
    assert_eq!((device.info().description.as_str(), device.info().capabilities.len()), ("plain loops in C", 0));
}

#[test]
fn a_table_that_cannot_be_used_is_refused() {
    for (old, new, reason) in [
        ("= TSB_ABI_VERSION", "= 2", "the plug-in has version 2 of the ABI, and this release needs 1"),
        ("return &table;", "return NULL;", "the plug-in has no table for version 1 of the ABI"),
        (".run = run", ".run = NULL", "the plug-in lacks the required function `run`"),
        ("sizeof table", "offsetof(tsb_table, close) - 1", "the plug-in lacks the required function `free_plan`"),
        ("reply->backend(reply, &info);", "", "the plug-in opened no back end"),
        ("reply->backend(reply, &info);", "return TSB_IO;", "the plug-in failed, and gave no reason"),
    ] {
        assert_eq!(variant(&[(old, new)]).unwrap_err().to_string(), reason);
    }
}

#[test]
fn a_plugin_that_cannot_run_here_loads_and_says_why() {
    let refusal = "return fail(reply, TSB_UNSUPPORTED, \"no driver\");";
    let plugin = variant(&[(".score = 1", ".score = 0"), ("reply->device(reply, &info);", refusal)]).unwrap();
    assert_eq!((plugin.score(), plugin.devices().err().unwrap().to_string()), (0, "no driver".into()));
}

/// The example checks none of this, and all its devices have the same handle.
#[test]
fn the_host_refuses_what_would_crash_a_plugin() {
    let (plugin, program, options) = (variant(&[]).unwrap(), squares(), StreamOptions::default());
    let [own, other] = [(); 2].map(|()| plugin.devices().unwrap().remove(0));
    let linked = tensorite_reference::ReferenceBackend::new().devices().unwrap().remove(0);
    let mut stream = own.open_stream(&options).unwrap();
    let (plan, bound) = (stream.compile(&program).unwrap(), Binding::from(own.allocate(4).unwrap()));
    for device in [&own, &other, &linked] {
        let foreign = device.open_stream(&options).unwrap().compile(&program).unwrap();
        let error = stream.run(&*foreign, std::slice::from_ref(&bound)).unwrap_err();
        assert_eq!(error.to_string(), "the plan is another stream's");
    }
    for device in [&other, &linked] {
        let error = stream.run(&*plan, &[device.allocate(4).unwrap().into()]).unwrap_err();
        assert_eq!(error.to_string(), "storage %0 is bound to another device's buffer");
    }
    for bindings in [vec![], vec![Binding { offset: 16, ..bound.clone() }], vec![bound.clone(), bound.clone()]] {
        assert_eq!(stream.run(&*plan, &bindings).unwrap_err().kind(), ErrorKind::Invalid);
    }
    let mut malformed = [(); 2].map(|()| program.instructions()[0].clone());
    malformed[0].inputs.extend_from_within(..);
    malformed[1].output.strides = [].into();
    for instruction in malformed {
        assert_eq!(own.supports(&instruction).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
