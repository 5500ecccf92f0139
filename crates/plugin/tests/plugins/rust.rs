//! A back end in Rust, in a library with its own copy of the standard library and of Tensorite.

use crate::{conform, load};
use std::env::{self, consts};
use std::sync::{Arc, Mutex};
use std::{fmt::Debug, process::Command};
use tensorite_base::{Backend, DType, Op, Program, StorageKind, StreamOptions, TensorType, UnaryOp};
use tensorite_plugin::Plugin;
use tensorite_reference::ReferenceBackend;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

fn plugin() -> Plugin {
    let name = format!("../examples/{}rust_plugin{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    load(&env::current_exe().unwrap().parent().unwrap().join(name)).expect("`cargo test` with no filter builds it")
}

#[test]
fn it_conforms_and_keeps_its_identity() {
    let (loaded, linked) = (plugin(), ReferenceBackend::new());
    assert_eq!((loaded.guid(), loaded.name(), loaded.score()), (linked.guid(), linked.name(), linked.score()));
    let device = loaded.devices().unwrap().remove(0);
    assert_eq!(device.info(), linked.devices().unwrap()[0].info());
    // The suite includes two streams on two threads.
    let (passed, declined) = conform(&*device);
    assert!(passed.len() > 100 && declined.is_empty(), "{declined:?}");
}

#[test]
fn it_gives_the_same_plan_and_bits_as_when_linked() {
    let (mut program, ty) = (Program::new(), TensorType::new(DType::F32, &[32, 32]).unwrap());
    let [x, y] = [StorageKind::External, StorageKind::Temporary].map(|kind| program.add_tensor(kind, ty).unwrap());
    program.push(Op::MatMul, &[x, x], y).unwrap();
    program.push(Op::Unary(UnaryOp::Affine { scale: 0.1, bias: -1e-3 }), &[y], y).unwrap();
    program.push(Op::RmsNorm { eps: 1e-5 }, &[y], x).unwrap();
    let input: Vec<_> = (0..1024).flat_map(|i| (i as f32).sin().to_ne_bytes()).collect();
    let compute = |backend: &dyn Backend| {
        let (device, mut bytes) = (backend.devices().unwrap().remove(0), input.clone());
        let (buffer, mut stream) = (device.allocate(4096).unwrap(), device.open_stream(&Default::default()).unwrap());
        buffer.load_weight(0, ty, &input.as_slice()).unwrap();
        let plan = stream.compile(&program).unwrap();
        stream.run(&*plan, &[buffer.clone().into()]).and(stream.synchronize()).unwrap();
        buffer.read(0, &mut bytes).unwrap();
        (plan.info().clone(), bytes)
    };
    let loaded = compute(&plugin());
    assert!(loaded == compute(&ReferenceBackend::new()) && loaded.1 != input);
}

#[test]
fn a_process_exits_cleanly_while_a_thread_uses_a_device() {
    if env::var_os("EXIT_WHILE_OPEN").is_some() {
        let device = plugin().devices().unwrap().remove(0);
        let _stream = device.open_stream(&StreamOptions::default()).unwrap();
        std::thread::spawn(move || while device.allocate(64).is_ok() {});
        std::process::exit(7);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.arg("a_process_exits_cleanly").env("EXIT_WHILE_OPEN", "1").output().unwrap();
    assert_eq!(output.status.code(), Some(7), "{output:?}");
}

/// Keeps the events up to the debug level.
struct Recorder(Arc<Mutex<Vec<(Level, String)>>>);

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event) {
        let level = *event.metadata().level();
        event.record(&mut |_: &Field, value: &dyn Debug| self.0.lock().unwrap().push((level, format!("{value:?}"))));
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// In a process of its own, since `tracing` remembers the answers that other tests' threads gave.
#[test]
fn its_events_reach_the_subscriber_of_the_host() {
    if env::var_os("RECORD_EVENTS").is_some() {
        let events = Arc::default();
        tracing::subscriber::with_default(Recorder(Arc::clone(&events)), plugin);
        assert_eq!(*events.lock().unwrap(), [(Level::INFO, "rust_plugin: opening answer=42".into())]);
        std::process::exit(7);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.arg("its_events_reach").env("RECORD_EVENTS", "1").output().unwrap();
    assert_eq!(output.status.code(), Some(7), "{output:?}");
}
