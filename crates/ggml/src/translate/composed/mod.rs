//! The ops of ggml that are written as small graphs, on the API that users have. Every source has four axes,
//! outermost first, and a result needs only the right values in the right order.

pub(super) mod attention;
mod gradients;
mod images;
mod mixing;
mod recurrences;
mod rows;
mod values;

use super::{ROW, builder::Builder, node::Node};
use crate::{codes::op, graph::Tensor};
use std::{cell::RefCell, sync::Arc};
use tensorite_base::{Error, Op, Result, TensorType, View, ensure};
use tensorite_graph::{Graph, Target, Value};

pub(super) type Recipe = for<'g> fn(&Sources<'g>) -> Result<Value<'g>>;

pub(super) fn recipe(tensor: &Tensor) -> Option<Recipe> {
    Some(match tensor.op {
        op::UNARY => values::unary,
        op::GLU => values::gated,
        op::SQR => |s| s.get(0)?.sqr(),
        op::SQRT => |s| s.get(0)?.sqrt(),
        op::LOG => |s| s.get(0)?.log(),
        op::SIN => |s| s.get(0)?.sin(),
        op::COS => |s| s.get(0)?.cos(),
        op::SCALE => |s| s.get(0)?.affine(s.node.float(0), s.node.float(1)),
        op::CLAMP => |s| s.get(0)?.clamp(s.node.float(0), s.node.float(1)),
        op::LEAKY_RELU => |s| s.get(0)?.leaky_relu(s.node.float(0)),
        op::ADD_ID => values::add_rows,
        op::ARANGE => values::arange,
        op::TIMESTEP_EMBEDDING => values::timestep_embedding,

        op::MEAN => |s| s.get(0)?.mean(ROW),
        op::CUMSUM => |s| s.get(0)?.cumsum(ROW),
        op::NORM => |s| s.get(0)?.layer_norm(s.node.float(0)),
        op::L2_NORM => rows::l2_norm,
        op::GROUP_NORM => rows::group_norm,
        op::ARGMAX => |s| s.get(0)?.argmax(),
        op::ARGSORT => |s| s.get(0)?.argsort(s.node.integer(0) != 0),
        op::COUNT_EQUAL => rows::count_equal,
        op::TRI => rows::triangle,
        op::DIAG => rows::diagonal,
        op::SOLVE_TRI => rows::solve_triangle,

        op::SOFT_MAX => attention::softmax,
        op::LIGHTNING_INDEXER => attention::indexer,

        op::IM2COL => images::columns,
        op::IM2COL_3D => images::columns_3d,
        op::COL2IM_1D => images::from_columns,
        op::CONV_2D | op::CONV_2D_DW => images::convolution,
        op::CONV_3D => images::convolution_3d,
        op::CONV_TRANSPOSE_1D => images::transposed_1d,
        op::CONV_TRANSPOSE_2D => images::transposed_2d,
        op::POOL_1D | op::POOL_2D => images::pool,
        op::UPSCALE => images::resize,
        op::PAD => images::pad,
        op::PAD_REFLECT_1D => images::reflect,
        op::ROLL => images::roll,

        op::GATED_LINEAR_ATTN => recurrences::gated_attention,
        op::RWKV_WKV6 => recurrences::rwkv6,
        op::RWKV_WKV7 => recurrences::rwkv7,
        op::DSV4_HC_COMB => mixing::weights,
        op::DSV4_HC_PRE => mixing::merge,
        op::DSV4_HC_POST => mixing::spread,

        op::OUT_PROD => gradients::outer_product,
        op::REPEAT_BACK => gradients::repeat,
        op::GET_ROWS_BACK => gradients::get_rows,
        op::SILU_BACK => gradients::silu,
        op::SIGMOID_BACK => gradients::sigmoid,
        op::RMS_NORM_BACK => gradients::rms_norm,
        op::SOFT_MAX_BACK => gradients::softmax,
        op::CROSS_ENTROPY_LOSS => gradients::loss,
        op::CROSS_ENTROPY_LOSS_BACK => gradients::loss_gradient,
        _ => return None,
    })
}

/// A node's sources, as the inputs of a graph.
pub(super) struct Sources<'g> {
    graph: &'g Graph,
    node: &'g Node<'g>,
    /// One for each port so far.
    views: RefCell<Vec<View>>,
}

impl<'g> Sources<'g> {
    pub(super) fn get(&self, index: usize) -> Result<Value<'g>> {
        self.input(self.node.source(index)?)
    }

    pub(super) fn optional(&self, index: usize) -> Result<Option<Value<'g>>> {
        self.node.optional_source(index)?.map(|view| self.input(view)).transpose()
    }

    /// The first few.
    fn first<const N: usize>(&self) -> Result<[Value<'g>; N]> {
        array_of(|index| self.get(index))
    }

    /// Parameters that follow each other.
    pub(super) fn sizes<const N: usize>(&self, first: usize) -> Result<[usize; N]> {
        array_of(|index| self.node.size(first + index))
    }

    fn input(&self, view: View) -> Result<Value<'g>> {
        let mut views = self.views.borrow_mut();
        views.push(view);
        self.graph.input(&views.len().to_string(), view.dtype, &view.shape)
    }
}

fn array_of<T, const N: usize>(item: impl Fn(usize) -> Result<T>) -> Result<[T; N]> {
    let items = (0..N).map(item).collect::<Result<Vec<_>>>()?;
    items.try_into().map_err(|_| Error::invalid("an array is short of items"))
}

/// The lengths of a source, or of what was made of it.
fn lengths(x: Value) -> [usize; 4] {
    let shape = x.shape();
    std::array::from_fn(|axis| shape[axis])
}

/// `x` repeated to fill a shape, as ggml repeats: whole, and along an axis of any length.
fn repeated<'g>(x: Value<'g>, shape: &[usize]) -> Result<Value<'g>> {
    let tile = |x: Value<'g>, axis: usize| match x.shape()[axis] {
        0 | 1 => Ok(x),
        len => x.tile(axis, shape[axis] / len),
    };
    (0..shape.len()).try_fold(x, tile)?.broadcast(shape)
}

pub(super) fn translate(builder: &mut Builder, node: &Node, recipe: Recipe) -> Result<()> {
    let (graph, output) = (Graph::new(), node.output);
    let sources = Sources { graph: &graph, node, views: RefCell::default() };
    let result = recipe(&sources)?;
    ensure!(result.shape().elements() == output.shape.elements(), "{} does not fill {output}", result.ty());
    graph.output("result", result.cast(output.dtype)?.reshape(&output.shape)?)?;

    // A graph may write its output in parts, while it still reads its inputs. An op that ggml runs in place moves no
    // value, so that is harmless there.
    let mut ports = sources.views.into_inner();
    let is_direct = output.is_contiguous() && ports.iter().all(|source| *source == output || !source.overlaps(&output));
    let target = if is_direct { output } else { builder.temporary(output.ty())? };
    ports.push(target);
    graph.lower_into(&mut Middle { builder, ports })?;
    builder.copy(target, output)
}

/// A value that is made from a node's sources, in a new temporary.
pub(super) fn value(
    builder: &mut Builder,
    node: &Node,
    recipe: impl for<'g> Fn(&Sources<'g>) -> Result<Value<'g>>,
) -> Result<View> {
    let graph = Graph::new();
    let sources = Sources { graph: &graph, node, views: RefCell::default() };
    let result = recipe(&sources)?;
    graph.output("result", result)?;
    let (mut ports, target) = (sources.views.into_inner(), builder.temporary(result.ty())?);
    ports.push(target);
    graph.lower_into(&mut Middle { builder, ports }).map(|()| target)
}

/// The program that is being built, and where a small graph's ports lie in it.
struct Middle<'a> {
    builder: &'a mut Builder,
    ports: Vec<View>,
}

impl Target for Middle<'_> {
    fn port(&mut self, index: usize) -> Result<View> {
        Ok(self.ports[index])
    }

    fn constant(&mut self, ty: TensorType, bytes: &Arc<[u8]>) -> Result<View> {
        self.builder.known(ty, bytes)
    }

    fn temporary(&mut self, ty: TensorType) -> Result<View> {
        self.builder.temporary(ty)
    }

    fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<()> {
        self.builder.emit(op, inputs, output)
    }
}
