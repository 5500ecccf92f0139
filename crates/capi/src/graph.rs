//! `tensorite_graph`, with the values and states that it lends.

use crate::arguments::{Items, Out, Text, required};
use crate::status::{Status, create, free, give, status};
use crate::tensor::{contents, values};
use crate::types::Type;
use crate::value::{Operand, ValueHandle, ValueOut};
use bumpalo::Bump;
use tensorite::{DType, Error, Graph, Result, State, Value};

#[derive(Default)]
pub(crate) struct GraphHandle {
    pub(crate) graph: Graph,
    /// Holds what is lent, at addresses that last as long as the graph.
    arena: Bump,
}

/// A state, and where to keep the values that are made from it.
pub(crate) struct LentState<'g> {
    pub(crate) state: State<'g>,
    pub(crate) owner: &'g GraphHandle,
}

pub(crate) type StateHandle<'g> = Option<&'g LentState<'g>>;

impl GraphHandle {
    pub(crate) fn lend<'g>(&'g self, value: Value<'g>) -> &'g Operand<'g> {
        self.arena.alloc(Operand::InGraph(value, self))
    }
}

/// The value of a graph behind the argument of this name.
pub(crate) fn operand<'g>(handle: ValueHandle<'g>, name: &str) -> Result<Value<'g>> {
    required(handle, name)?.in_graph()
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_new(out: Out<Box<GraphHandle>>) -> Status {
    create(out, "graph", || Ok(GraphHandle::default()))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_free(handle: Option<Box<GraphHandle>>) {
    free(handle);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_input<'g>(
    handle: Option<&'g GraphHandle>,
    name: Option<Text>,
    ty: Option<&Type>,
    out: ValueOut<'_, 'g>,
) -> Status {
    give(out, "value", || {
        let (handle, ty) = (required(handle, "graph")?, required(ty, "type")?.get()?);
        Ok(handle.lend(handle.graph.input(required(name, "name")?.str()?, ty.dtype, &ty.shape)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_state<'g>(
    handle: Option<&'g GraphHandle>,
    name: Option<Text>,
    ty: Option<&Type>,
    out: Out<&'g LentState<'g>>,
) -> Status {
    give(out, "state", || {
        let (handle, ty) = (required(handle, "graph")?, required(ty, "type")?.get()?);
        let state = handle.graph.state(required(name, "name")?.str()?, ty.dtype, &ty.shape)?;
        Ok(&*handle.arena.alloc(LentState { state, owner: handle }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_output(handle: Option<&GraphHandle>, name: Option<Text>, value: ValueHandle) -> Status {
    status(|| required(handle, "graph")?.graph.output(required(name, "name")?.str()?, operand(value, "value")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_graph_constant<'g>(
    handle: Option<&'g GraphHandle>,
    ty: Option<&Type>,
    data: Items<u8>,
    bytes: usize,
    out: ValueOut<'_, 'g>,
) -> Status {
    give(out, "value", || {
        let (handle, ty) = (required(handle, "graph")?, required(ty, "type")?.get()?);
        let data = contents(ty, data, bytes)?;
        Ok(handle.lend(match ty.dtype {
            DType::F32 => handle.graph.constant(&ty.shape, &values(data))?,
            DType::I32 => handle.graph.indices(&ty.shape, &values(data))?,
            other => return Err(Error::unsupported(format!("a constant is f32 or i32, not {other}: use an input"))),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_value_type(value: ValueHandle, ty: Out<Type>) -> Status {
    give(ty, "type", || Ok(required(value, "value")?.ty().into()))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_state_read<'g>(state: StateHandle<'g>, out: ValueOut<'_, 'g>) -> Status {
    give(out, "value", || {
        let state = required(state, "state")?;
        Ok(state.owner.lend(state.state.read()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_state_assign<'g>(state: StateHandle<'g>, value: ValueHandle<'g>) -> Status {
    status(|| required(state, "state")?.state.assign(operand(value, "value")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_state_set_rows<'g>(
    state: StateHandle<'g>,
    rows: ValueHandle<'g>,
    ids: ValueHandle<'g>,
) -> Status {
    status(|| required(state, "state")?.state.set_rows(operand(rows, "rows")?, operand(ids, "ids")?))
}
