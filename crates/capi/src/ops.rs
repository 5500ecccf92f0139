//! The ops. Each takes the values of a graph, or lazy arrays.

use crate::arguments::{Items, Versioned, choice, required};
use crate::graph::{StateHandle, operand};
use crate::status::{Status, give, status};
use crate::types::dtype;
use crate::value::{ValueHandle, ValueOut, compute};
use tensorite::{
    Attention, Mask, Padding, Recurrence, Resize, Result, Rope, RopeLayout, Sequences, Value, Window, ensure,
};

/// The body of an op, given its operands with their arguments' names, and those that may be null.
fn apply_with<'g, const N: usize, const M: usize>(
    named: [(ValueHandle<'g>, &str); N],
    optional: [ValueHandle<'g>; M],
    y: ValueOut<'_, 'g>,
    op: impl for<'v> FnOnce([Value<'v>; N], [Option<Value<'v>>; M]) -> Result<Value<'v>>,
) -> Status {
    give(y, "y", || {
        let named = named.into_iter().map(|(handle, name)| required(handle, name));
        let operands = named.chain(optional.into_iter().flatten().map(Ok)).collect::<Result<Vec<_>>>()?;
        let results = compute(&operands, |values| {
            let mut given = values[N..].iter().copied();
            let optional = optional.map(|handle| handle.and_then(|_| given.next()));
            Ok(vec![op(std::array::from_fn(|index| values[index]), optional)?])
        });
        Ok(results?[0])
    })
}

fn apply_to<'g, const N: usize>(
    named: [(ValueHandle<'g>, &str); N],
    y: ValueOut<'_, 'g>,
    op: impl for<'v> FnOnce([Value<'v>; N]) -> Result<Value<'v>>,
) -> Status {
    apply_with(named, [], y, |values, []| op(values))
}

fn apply<'g>(
    x: ValueHandle<'g>,
    name: &str,
    y: ValueOut<'_, 'g>,
    op: impl for<'v> FnOnce(Value<'v>) -> Result<Value<'v>>,
) -> Status {
    apply_to([(x, name)], y, |[x]| op(x))
}

/// The method that a number stands for, among those that are listed in the header's order.
macro_rules! method {
    ($number:expr, $what:literal: $($method:ident)*) => {{
        let methods = [$(Value::$method),*];
        choice(&methods, $number, $what)?
    }};
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_unary<'g>(op: i32, x: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| {
        method!(op, "unary op":
            neg abs sign step sqr sqrt exp expm1 log log1p sin cos floor ceil trunc round tanh sigmoid hard_sigmoid
            relu elu silu hard_swish softplus gelu gelu_erf gelu_quick softmax log_softmax argmax
        )(x)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_binary<'g>(op: i32, a: ValueHandle<'g>, b: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply_to([(a, "a"), (b, "b")], y, |[a, b]| {
        method!(op, "binary op": add sub mul div maximum minimum less greater equal)(a, b)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_select<'g>(
    condition: ValueHandle<'g>,
    a: ValueHandle<'g>,
    b: ValueHandle<'g>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_to([(condition, "condition"), (a, "a"), (b, "b")], y, |[condition, a, b]| condition.select(a, b))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_affine<'g>(x: ValueHandle<'g>, scale: f32, bias: f32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.affine(scale, bias))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_clamp<'g>(x: ValueHandle<'g>, min: f32, max: f32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.clamp(min, max))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_leaky_relu<'g>(x: ValueHandle<'g>, slope: f32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.leaky_relu(slope))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_cast<'g>(x: ValueHandle<'g>, id: i32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.cast(dtype(id)?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_reduce<'g>(op: i32, x: ValueHandle<'g>, axis: usize, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| method!(op, "reduction": sum mean max min cumsum)(x, axis))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_norm<'g>(op: i32, x: ValueHandle<'g>, eps: f32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| method!(op, "norm": layer_norm rms_norm l2_norm)(x, eps))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_group_norm<'g>(x: ValueHandle<'g>, groups: usize, eps: f32, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.group_norm(groups, eps))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_top_k<'g>(x: ValueHandle<'g>, k: usize, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.top_k(k))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_argsort<'g>(x: ValueHandle<'g>, descending: bool, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.argsort(descending))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_matmul<'g>(a: ValueHandle<'g>, b: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply_to([(a, "a"), (b, "b")], y, |[a, b]| a.matmul(b))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_linear<'g>(x: ValueHandle<'g>, weights: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply_to([(x, "x"), (weights, "weights")], y, |[x, weights]| x.linear(weights))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_expert_matmul<'g>(
    x: ValueHandle<'g>,
    experts: ValueHandle<'g>,
    ids: ValueHandle<'g>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_to([(x, "x"), (experts, "experts"), (ids, "ids")], y, |[x, experts, ids]| x.expert_matmul(experts, ids))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_get_rows<'g>(table: ValueHandle<'g>, ids: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply_to([(table, "table"), (ids, "ids")], y, |[table, ids]| table.get_rows(ids))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_with_rows<'g>(
    table: ValueHandle<'g>,
    rows: ValueHandle<'g>,
    ids: ValueHandle<'g>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_to([(table, "table"), (rows, "rows"), (ids, "ids")], y, |[table, rows, ids]| table.with_rows(rows, ids))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_take<'g>(x: ValueHandle<'g>, axis: usize, ids: ValueHandle<'g>, y: ValueOut<'_, 'g>) -> Status {
    apply_to([(x, "x"), (ids, "ids")], y, |[x, ids]| x.take(axis, ids))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_triangle<'g>(op: i32, x: ValueHandle<'g>, diagonal: isize, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| method!(op, "triangle": tril triu)(x, diagonal))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_reshape<'g>(
    x: ValueHandle<'g>,
    shape: Items<usize>,
    rank: usize,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply(x, "x", y, |x| x.reshape(shape.axes(rank, "shape")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_broadcast<'g>(
    x: ValueHandle<'g>,
    shape: Items<usize>,
    rank: usize,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply(x, "x", y, |x| x.broadcast(shape.axes(rank, "shape")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_permute<'g>(
    x: ValueHandle<'g>,
    axes: Items<usize>,
    rank: usize,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply(x, "x", y, |x| x.permute(axes.axes(rank, "axes")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_slice<'g>(
    x: ValueHandle<'g>,
    axis: usize,
    start: usize,
    end: usize,
    step: usize,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply(x, "x", y, |x| x.slice(axis, start..end)?.step_by(axis, step))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_flip<'g>(x: ValueHandle<'g>, axis: usize, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.flip(axis))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_roll<'g>(x: ValueHandle<'g>, axis: usize, shift: isize, y: ValueOut<'_, 'g>) -> Status {
    apply(x, "x", y, |x| x.roll(axis, shift))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_concat<'g>(
    parts: Items<ValueHandle<'g>>,
    count: usize,
    axis: usize,
    y: ValueOut<'_, 'g>,
) -> Status {
    give(y, "y", || {
        let parts = parts.handles(count, "parts")?;
        ensure!(!parts.is_empty(), "concat: there are no parts");
        Ok(compute(&parts, |parts| Ok(vec![parts[0].concat(axis, &parts[1..])?]))?[0])
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_pad<'g>(
    x: ValueHandle<'g>,
    axis: usize,
    before: usize,
    after: usize,
    mode: i32,
    fill: f32,
    y: ValueOut<'_, 'g>,
) -> Status {
    let modes = [Padding::Value(fill), Padding::Reflect, Padding::Circular, Padding::Edge];
    apply(x, "x", y, |x| x.pad(axis, before, after, choice(&modes, mode, "kind of padding")?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_resize<'g>(
    x: ValueHandle<'g>,
    axis: usize,
    length: usize,
    mode: i32,
    y: ValueOut<'_, 'g>,
) -> Status {
    use Resize::*;
    let modes = [Nearest, Linear, LinearAligned, LinearAntialiased, Cubic, CubicAligned];
    apply(x, "x", y, |x| x.resize(axis, length, choice(&modes, mode, "kind of resizing")?))
}

/// `tensorite_window_options`.
#[repr(C)]
struct WindowOptions {
    size: usize,
    stride: [usize; 3],
    padding: [usize; 3],
    dilation: [usize; 3],
}

/// The window for the space axes of `x`. If it has too few or too many, the op says so.
fn window(x: Value, options: Option<Versioned<WindowOptions>>) -> Result<Window> {
    let Some(options) = options else { return Ok(Window::new()) };
    let (WindowOptions { stride, padding, dilation, .. }, axes) =
        (options.get("options")?, x.shape().len().clamp(3, 5) - 2);
    Ok(Window::new().stride(&stride[..axes]).padding(&padding[..axes]).dilation(&dilation[..axes]))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_conv<'g>(
    op: i32,
    x: ValueHandle<'g>,
    weights: ValueHandle<'g>,
    options: Option<Versioned<WindowOptions>>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_to([(x, "x"), (weights, "weights")], y, |[x, weights]| {
        method!(op, "convolution": conv conv_transpose)(x, weights, &window(x, options)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_pool<'g>(
    op: i32,
    x: ValueHandle<'g>,
    kernel: Items<usize>,
    count: usize,
    options: Option<Versioned<WindowOptions>>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply(x, "x", y, |x| {
        method!(op, "kind of pooling": max_pool avg_pool)(x, kernel.axes(count, "kernel")?, &window(x, options)?)
    })
}

fn rope_layout(number: i32) -> Result<RopeLayout> {
    choice(&[RopeLayout::Interleaved, RopeLayout::Halves, RopeLayout::Sectioned], number, "rope layout")
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_rotate<'g>(
    x: ValueHandle<'g>,
    layout: i32,
    angles: ValueHandle<'g>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_to([(x, "x"), (angles, "angles")], y, |[x, angles]| x.rotate(rope_layout(layout)?, angles))
}

/// `tensorite_rope_options`.
#[repr(C)]
struct RopeOptions {
    size: usize,
    dims: usize,
    layout: i32,
    base: f32,
    scale: f32,
    magnitude: f32,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_rope<'g>(
    x: ValueHandle<'g>,
    positions: ValueHandle<'g>,
    factors: ValueHandle<'g>,
    options: Option<Versioned<RopeOptions>>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_with([(x, "x"), (positions, "positions")], [factors], y, |[x, positions], [factors]| {
        let mut rope = Rope::new(RopeLayout::Interleaved, x.shape().last().copied().unwrap_or(0), 10_000.0);
        if let Some(options) = options {
            let &RopeOptions { dims, layout, base, scale, magnitude, .. } = options.get("options")?;
            rope.layout = rope_layout(layout)?;
            rope.dims = if dims == 0 { rope.dims } else { dims };
            (rope.base, rope.scale, rope.magnitude) = (base, scale, magnitude);
        }
        x.rope(rope, positions, factors)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_attention<'g>(
    queries: ValueHandle<'g>,
    keys: ValueHandle<'g>,
    values: ValueHandle<'g>,
    mask: ValueHandle<'g>,
    scale: f32,
    y: ValueOut<'_, 'g>,
) -> Status {
    tensorite_attention_with(queries, keys, values, mask, None, None, scale, None, y)
}

/// `tensorite_attention_options`.
#[repr(C)]
struct AttentionOptions {
    size: usize,
    page_length: usize,
    soft_cap: f32,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_attention_with<'g>(
    queries: ValueHandle<'g>,
    keys: ValueHandle<'g>,
    values: ValueHandle<'g>,
    mask: ValueHandle<'g>,
    sinks: ValueHandle<'g>,
    pages: ValueHandle<'g>,
    scale: f32,
    options: Option<Versioned<AttentionOptions>>,
    y: ValueOut<'_, 'g>,
) -> Status {
    apply_with(
        [(queries, "queries"), (keys, "keys"), (values, "values")],
        [mask, sinks, pages],
        y,
        |[queries, keys, values], [mask, sinks, pages]| {
            let kind = match mask {
                None => Mask::None,
                Some(mask) if !mask.dtype().is_integer() => Mask::Additive,
                Some(mask) if mask.rank() + 1 == queries.rank() => Mask::Ranges,
                Some(_) => Mask::Causal,
            };
            let mut attention = Attention::new(scale, kind);
            if let Some(options) = options {
                let options = options.get("options")?;
                (attention.page_len, attention.soft_cap) = (options.page_length, options.soft_cap);
            }
            queries.attention_with(attention, keys, values, mask, sinks, pages)
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_recurrence<'g>(
    op: i32,
    states: StateHandle<'g>,
    inputs: Items<ValueHandle<'g>>,
    count: usize,
    starts: ValueHandle<'g>,
    from: ValueHandle<'g>,
    to: ValueHandle<'g>,
    scale: f32,
    y: ValueOut<'_, 'g>,
) -> Status {
    give(y, "y", || {
        let (states, inputs) = (required(states, "states")?, inputs.handles(count, "inputs")?);
        let all = [Recurrence::Linear { scale }, Recurrence::Delta { scale }, Recurrence::Convolution];
        let sequences = Sequences::new(operand(starts, "starts")?, operand(from, "from")?, operand(to, "to")?);
        let inputs = inputs.iter().map(|input| input.in_graph()).collect::<Result<Vec<_>>>()?;
        Ok(states.owner.lend(states.state.recurrence(choice(&all, op, "recurrence")?, &inputs, sequences)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_linear_attention<'g>(
    first: ValueHandle<'g>,
    queries: ValueHandle<'g>,
    keys: ValueHandle<'g>,
    values: ValueHandle<'g>,
    decays: ValueHandle<'g>,
    rates: ValueHandle<'g>,
    y: ValueOut<'_, 'g>,
    last: ValueOut<'_, 'g>,
) -> Status {
    status(|| {
        let named = [(first, "first"), (queries, "queries"), (keys, "keys"), (values, "values"), (decays, "decays")];
        let operands = named.into_iter().map(|(handle, name)| required(handle, name)).chain(rates.map(Ok));
        let (operands, y, last) = (operands.collect::<Result<Vec<_>>>()?, required(y, "y")?, required(last, "last")?);
        let both = compute(&operands, |x| {
            let (results, state) = match x.get(5) {
                Some(&rates) => x[0].delta_attention(x[1], x[2], x[3], x[4], rates)?,
                None => x[0].linear_attention(x[1], x[2], x[3], x[4])?,
            };
            Ok(vec![results, state])
        })?;
        y.write(both[0]);
        last.write(both[1]);
        Ok(())
    })
}
