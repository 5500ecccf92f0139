//! `tensorite_session` and `tensorite_executable`.

use crate::arguments::{Items, Out, Text, Versioned, required};
use crate::device::{DeviceHandle, devices};
use crate::graph::GraphHandle;
use crate::status::{Status, create, free, status};
use std::num::NonZeroUsize;
use tensorite::{Executable, Result, Session, StreamOptions, Tensor};

/// `tensorite_session_options`.
#[repr(C)]
pub(crate) struct SessionOptions {
    size: usize,
    threads: usize,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_new(
    handles: Items<Option<&DeviceHandle>>,
    count: usize,
    options: Option<Versioned<SessionOptions>>,
    out: Out<Box<Session>>,
) -> Status {
    create(out, "session", || session(handles, count, options))
}

pub(crate) fn session(
    handles: Items<Option<&DeviceHandle>>,
    count: usize,
    options: Option<Versioned<SessionOptions>>,
) -> Result<Session> {
    let mut stream = StreamOptions::default();
    if let Some(options) = options {
        stream.threads = NonZeroUsize::new(options.get("options")?.threads);
    }
    Session::with_devices(&devices(handles, count)?, &stream)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_free(session: Option<Box<Session>>) {
    free(session);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_compile(
    session: Option<&mut Session>,
    graph: Option<&GraphHandle>,
    out: Out<Box<Executable>>,
) -> Status {
    create(out, "executable", || required(session, "session")?.compile(&required(graph, "graph")?.graph))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_run(session: Option<&mut Session>, executable: Option<&mut Executable>) -> Status {
    status(|| required(session, "session")?.run(required(executable, "executable")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_synchronize(session: Option<&mut Session>) -> Status {
    status(|| required(session, "session")?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_executable_free(executable: Option<Box<Executable>>) {
    free(executable);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_executable_bind(
    executable: Option<&mut Executable>,
    name: Option<Text>,
    tensor: Option<&Tensor>,
) -> Status {
    status(|| required(executable, "executable")?.bind(required(name, "name")?.str()?, required(tensor, "tensor")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_executable_output(
    executable: Option<&Executable>,
    name: Option<Text>,
    out: Out<Box<Tensor>>,
) -> Status {
    create(out, "tensor", || required(executable, "executable")?.output(required(name, "name")?.str()?).cloned())
}
