//! The ops of `tensorite.Array`, which are those of [`Lazy`] with NumPy's names and defaults.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "pyo3 writes such code for operators, and within our macros it counts as ours"
)]

use crate::array::{Array, arrays, lazies};
use crate::errors::{Result, require};
use crate::values::{Numbers, Operand, spread};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tensorite::{Attention, Axes, Error, Lazy, Mask, Padding, Rope, RopeLayout, Window};

/// Methods with no arguments.
macro_rules! functions {
    ($($name:ident)+) => {
        #[pymethods]
        impl Array {
            $(fn $name(&self) -> Result<Self> {
                self.map(Lazy::$name)
            })+
        }
    };
}

functions! {
    abs sign sqrt exp expm1 log log1p sin cos tanh floor ceil trunc round sigmoid relu silu elu gelu gelu_erf gelu_quick
    softplus hard_sigmoid hard_swish detach
}

/// Methods of this array `a` and another operand `b`.
macro_rules! pairs {
    (|$a:ident, $b:ident| $($name:ident: $result:expr;)+) => {
        #[pymethods]
        impl Array {
            $(fn $name(&self, other: Operand) -> Result<Self> {
                self.map(|$a| {
                    let $b = &other.beside($a)?;
                    $result
                })
            })+
        }
    };
}

pairs! {
    |a, b|
    __add__: a + b;
    __radd__: b + a;
    __sub__: a - b;
    __rsub__: b - a;
    __mul__: a * b;
    __rmul__: b * a;
    __truediv__: a / b;
    __rtruediv__: b / a;
    __floordiv__: a.floor_div(b);
    __rfloordiv__: b.floor_div(a);
    __mod__: a.remainder(b);
    __rmod__: b.remainder(a);
    __matmul__: a.matmul(b);
    __rmatmul__: b.matmul(a);
    __lt__: a.less(b);
    __le__: a.less_equal(b);
    __gt__: b.less(a);
    __ge__: b.less_equal(a);
    __eq__: a.equal(b);
    __ne__: 1.0 - a.equal(b)?;
    __and__: truth(a)?.minimum(&truth(b)?);
    __rand__: truth(a)?.minimum(&truth(b)?);
    __or__: truth(a)?.maximum(&truth(b)?);
    __ror__: truth(a)?.maximum(&truth(b)?);
    maximum: a.maximum(b);
    minimum: a.minimum(b);
}

/// What comparisons give stands for booleans. On integers these operators would mean bits.
fn truth(x: &Lazy) -> tensorite::Result<Lazy> {
    tensorite::ensure!(!x.dtype().is_integer(), "&, | and ~ take the results of comparisons, and got {}", x.ty());
    x.sign()?.abs()
}

macro_rules! assignments {
    ($($name:ident: $op:ident)+) => {
        #[pymethods]
        impl Array {
            $(fn $name(&self, other: Operand) -> Result<()> {
                let old = self.lazy();
                self.assign(&old, old.$op(&other.beside(&old)?)?)
            })+
        }
    };
}

assignments!(__iadd__: add __isub__: sub __imul__: mul __itruediv__: div);

macro_rules! reductions {
    ($($name:ident)+) => {
        #[pymethods]
        impl Array {
            $(#[pyo3(signature = (axis = None, *, keepdims = false, **unset))]
            fn $name(&self, axis: Option<Numbers<isize>>, keepdims: bool, unset: Option<&Bound<'_, PyDict>>) -> Result<Self> {
                let axes = axes(axis, keepdims, unset)?;
                self.map(|x| x.$name(axes))
            })+
        }
    };
}

reductions!(sum mean var max min argmax argmin);

/// NumPy's functions pass on `out=None` and the like.
fn axes(axis: Option<Numbers<isize>>, keepdims: bool, unset: Option<&Bound<'_, PyDict>>) -> Result<Axes> {
    for (name, value) in unset.into_iter().flatten() {
        let is_default = ["out", "dtype"].iter().any(|own| name.to_string() == *own) && value.is_none();
        require!(
            is_default || name.to_string() == "ddof" && value.eq(0)?,
            "the argument {name}={value} is not supported"
        );
    }
    let axes = axis.map_or(Axes::from(..), |axes| axes.0.into());
    Ok(if keepdims { Axes::kept(axes) } else { axes })
}

fn window(stride: Option<Numbers<usize>>, padding: Option<Numbers<usize>>, dilation: Option<Numbers<usize>>) -> Window {
    let [stride, padding, dilation] =
        [stride, padding, dilation].map(|given| given.map_or(Vec::new(), |given| given.0));
    Window::new().stride(&stride).padding(&padding).dilation(&dilation)
}

/// A layer's weight and bias, if it has them.
fn scaled(x: Lazy, weight: Option<Operand>, bias: Option<Operand>) -> tensorite::Result<Lazy> {
    let x = weight.map_or(Ok(x.clone()), |weight| &x * weight.beside(&x))?;
    bias.map_or(Ok(x.clone()), |bias| &x + bias.beside(&x))
}

impl Array {
    /// As NumPy's operators that work in place, it keeps the shape and the type.
    fn assign(&self, old: &Lazy, new: Lazy) -> Result<()> {
        let fits = new.shape() == old.shape() && !old.dtype().is_quantized();
        require!(
            fits && (old.dtype().is_float() || new.dtype().is_integer()),
            "cannot store {} in {}",
            new.ty(),
            old.ty()
        );
        self.replace(new.cast(old.dtype())?);
        Ok(())
    }

    fn pool(
        &self,
        kernel: Numbers<usize>,
        stride: Option<Numbers<usize>>,
        padding: Option<Numbers<usize>>,
    ) -> (Vec<usize>, Window) {
        let kernel = if let [len] = kernel.0[..] { vec![len; self.lazy().rank().saturating_sub(2)] } else { kernel.0 };
        (kernel.clone(), window(stride.or(Some(Numbers(kernel))), padding, None))
    }
}

#[pymethods]
impl Array {
    fn __neg__(&self) -> Result<Self> {
        self.map(Lazy::neg)
    }

    fn __pos__(&self) -> Self {
        self.lazy().into()
    }

    fn __abs__(&self) -> Result<Self> {
        self.map(Lazy::abs)
    }

    fn __invert__(&self) -> Result<Self> {
        self.map(|x| 1.0 - truth(x)?)
    }

    fn __pow__(&self, power: Operand, modulus: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        require!(modulus.is_none(), "pow takes no modulus");
        self.map(|x| match power {
            Operand::Integer(power) => x.powf(power as f32),
            Operand::Float(power) => x.cast(tensorite::DType::F32)?.powf(power),
            powers => x.pow(&powers.beside(x)?),
        })
    }

    fn __rpow__(&self, base: Operand, modulus: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        require!(modulus.is_none(), "pow takes no modulus");
        self.map(|x| base.beside(x)?.pow(x))
    }

    #[pyo3(signature = (min = None, max = None))]
    fn clip(&self, min: Option<Operand>, max: Option<Operand>) -> Result<Self> {
        self.map(|x| {
            let raised = min.map_or(Ok(x.clone()), |min| x.maximum(&min.beside(x)?))?;
            max.map_or(Ok(raised.clone()), |max| raised.minimum(&max.beside(x)?))
        })
    }

    fn select(&self, yes: Operand, no: Operand) -> Result<Self> {
        self.map(|x| x.select(&yes.on(x.evaluator())?, &no.on(x.evaluator())?))
    }

    #[pyo3(signature = (slope = 0.01))]
    fn leaky_relu(&self, slope: f32) -> Result<Self> {
        self.map(|x| x.leaky_relu(slope))
    }

    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> Result<Self> {
        Ok(self.lazy().reshape(&spread(shape)?)?.into())
    }

    fn flatten(&self) -> Result<Self> {
        self.map(|x| x.reshape(&[-1]))
    }

    #[pyo3(signature = (*axes))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>) -> Result<Self> {
        if axes.iter().all(|axis| axis.is_none()) {
            self.reversed()
        } else {
            Ok(self.lazy().permute(&spread(axes)?)?.into())
        }
    }

    #[getter(T)]
    fn reversed(&self) -> Result<Self> {
        self.map(|x| x.permute(&Vec::from_iter((0..x.rank().cast_signed()).rev())))
    }

    #[getter(mT)]
    fn matrices_transposed(&self) -> Result<Self> {
        self.swapaxes(-1, -2)
    }

    fn swapaxes(&self, axis1: isize, axis2: isize) -> Result<Self> {
        self.map(|x| x.transpose(axis1, axis2))
    }

    #[pyo3(signature = (axis = None))]
    fn squeeze(&self, axis: Option<isize>) -> Result<Self> {
        let longer = |x: &Lazy| Vec::from_iter(x.shape().iter().filter(|&&len| len != 1).map(|len| len.cast_signed()));
        self.map(|x| axis.map_or_else(|| x.reshape(&longer(x)), |axis| x.squeeze(axis)))
    }

    fn unsqueeze(&self, axis: isize) -> Result<Self> {
        self.map(|x| x.unsqueeze(axis))
    }

    fn broadcast_to(&self, shape: Numbers<usize>) -> Result<Self> {
        self.map(|x| x.broadcast(&shape.0))
    }

    #[pyo3(signature = (parts, axis = 0))]
    fn split(&self, parts: &Bound<'_, PyAny>, axis: isize) -> Result<Vec<Self>> {
        let x = self.lazy();
        Ok(arrays(if parts.len().is_ok() {
            x.split_at(axis, &parts.extract::<Vec<_>>()?)
        } else {
            x.split(axis, parts.extract()?)
        }?))
    }

    fn flip(&self, axis: isize) -> Result<Self> {
        self.map(|x| x.flip(axis))
    }

    fn roll(&self, shift: isize, axis: isize) -> Result<Self> {
        self.map(|x| x.roll(axis, shift))
    }

    #[pyo3(signature = (before, after, axis, mode = "constant", value = 0.0))]
    fn pad(&self, before: usize, after: usize, axis: isize, mode: &str, value: f32) -> Result<Self> {
        let padding = match mode {
            "constant" => Padding::Value(value),
            "reflect" => Padding::Reflect,
            "wrap" => Padding::Circular,
            "edge" => Padding::Edge,
            _ => {
                return Err(Error::invalid(format!("the mode is constant, reflect, wrap or edge, not {mode:?}")).into());
            }
        };
        self.map(|x| x.pad(axis, before, after, padding))
    }

    #[pyo3(signature = (k = 0))]
    fn tril(&self, k: isize) -> Result<Self> {
        self.map(|x| x.tril(k))
    }

    #[pyo3(signature = (k = 0))]
    fn triu(&self, k: isize) -> Result<Self> {
        self.map(|x| x.triu(k))
    }

    #[pyo3(signature = (axis = None, *, keepdims = false, **unset))]
    fn std(&self, axis: Option<Numbers<isize>>, keepdims: bool, unset: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        self.var(axis, keepdims, unset)?.sqrt()
    }

    #[pyo3(signature = (axis = None, *, keepdims = false, **unset))]
    fn all(&self, axis: Option<Numbers<isize>>, keepdims: bool, unset: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let axes = axes(axis, keepdims, unset)?;
        self.map(|x| 1.0 - x.equal(&x.evaluator().scalar(0)?)?.sum(axes)?.sign()?)
    }

    #[pyo3(signature = (axis = None, *, keepdims = false, **unset))]
    fn any(&self, axis: Option<Numbers<isize>>, keepdims: bool, unset: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let axes = axes(axis, keepdims, unset)?;
        self.map(|x| (1.0 - x.equal(&x.evaluator().scalar(0)?)?)?.sum(axes)?.sign())
    }

    #[pyo3(signature = (axis = None))]
    fn cumsum(&self, axis: Option<isize>) -> Result<Self> {
        self.map(|x| axis.map_or_else(|| x.reshape(&[-1])?.cumsum(0), |axis| x.cumsum(axis)))
    }

    #[pyo3(signature = (axis = -1), text_signature = "($self, axis=-1)")]
    fn softmax(&self, axis: isize) -> Result<Self> {
        self.map(|x| x.softmax(axis))
    }

    #[pyo3(signature = (axis = -1), text_signature = "($self, axis=-1)")]
    fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.map(|x| x.log_softmax(axis))
    }

    #[pyo3(signature = (k, axis = -1), text_signature = "($self, k, axis=-1)")]
    fn top_k(&self, k: usize, axis: isize) -> Result<Self> {
        self.map(|x| x.top_k(axis, k))
    }

    #[pyo3(signature = (axis = -1, *, descending = false), text_signature = "($self, axis=-1, *, descending=False)")]
    fn argsort(&self, axis: isize, descending: bool) -> Result<Self> {
        self.map(|x| x.argsort(axis, descending))
    }

    #[pyo3(signature = (axis = -1, *, descending = false), text_signature = "($self, axis=-1, *, descending=False)")]
    fn sorted(&self, axis: isize, descending: bool) -> Result<Self> {
        self.map(|x| x.sort(axis, descending))
    }

    #[pyo3(signature = (weight, bias = None))]
    fn linear(&self, weight: Operand, bias: Option<Operand>) -> Result<Self> {
        self.map(|x| scaled(x.linear(&weight.beside(x)?)?, None, bias))
    }

    #[pyo3(signature = (weight = None, bias = None, eps = 1e-5))]
    fn layer_norm(&self, weight: Option<Operand>, bias: Option<Operand>, eps: f32) -> Result<Self> {
        self.map(|x| scaled(x.layer_norm(eps)?, weight, bias))
    }

    #[pyo3(signature = (weight = None, eps = 1e-6))]
    fn rms_norm(&self, weight: Option<Operand>, eps: f32) -> Result<Self> {
        self.map(|x| scaled(x.rms_norm(eps)?, weight, None))
    }

    #[pyo3(signature = (groups, weight = None, bias = None, eps = 1e-5))]
    fn group_norm(&self, groups: usize, weight: Option<Operand>, bias: Option<Operand>, eps: f32) -> Result<Self> {
        self.map(|x| scaled(x.group_norm(groups, eps)?, weight, bias))
    }

    #[pyo3(signature = (positions, *, base = 10_000.0, interleaved = false, dims = None))]
    fn rope(&self, positions: Operand, base: f32, interleaved: bool, dims: Option<usize>) -> Result<Self> {
        let layout = if interleaved { RopeLayout::Interleaved } else { RopeLayout::Halves };
        self.map(|x| {
            x.rope(Rope::new(layout, dims.unwrap_or(x.shape().row_len()), base), &positions.on(x.evaluator())?, None)
        })
    }

    fn cross_entropy(&self, targets: Operand) -> Result<Self> {
        self.map(|x| x.cross_entropy(&targets.on(x.evaluator())?))
    }

    #[pyo3(signature = (weight, bias = None, *, stride = None, padding = None, dilation = None))]
    fn conv(
        &self,
        weight: Operand,
        bias: Option<Operand>,
        stride: Option<Numbers<usize>>,
        padding: Option<Numbers<usize>>,
        dilation: Option<Numbers<usize>>,
    ) -> Result<Self> {
        self.map(|x| scaled(x.conv(&weight.beside(x)?, &window(stride, padding, dilation))?, None, bias))
    }

    #[pyo3(signature = (kernel, *, stride = None, padding = None))]
    fn max_pool(
        &self,
        kernel: Numbers<usize>,
        stride: Option<Numbers<usize>>,
        padding: Option<Numbers<usize>>,
    ) -> Result<Self> {
        let (kernel, window) = self.pool(kernel, stride, padding);
        self.map(|x| x.max_pool(&kernel, &window))
    }

    #[pyo3(signature = (kernel, *, stride = None, padding = None))]
    fn avg_pool(
        &self,
        kernel: Numbers<usize>,
        stride: Option<Numbers<usize>>,
        padding: Option<Numbers<usize>>,
    ) -> Result<Self> {
        let (kernel, window) = self.pool(kernel, stride, padding);
        self.map(|x| x.avg_pool(&kernel, &window))
    }
}

#[pyfunction]
#[pyo3(signature = (queries, keys, values, *, positions = None, mask = None, scale = None))]
pub(crate) fn attention(
    queries: &Array,
    keys: &Array,
    values: &Array,
    positions: Option<Operand>,
    mask: Option<Operand>,
    scale: Option<f32>,
) -> Result<Array> {
    require!(positions.is_none() || mask.is_none(), "attention: give positions or a mask, not both");
    let (queries, keys) = (queries.lazy(), keys.lazy());
    let (shape, key_shape) = (queries.shape(), keys.shape());
    require!(
        shape.len().min(key_shape.len()) >= 3,
        "attention: needs [.., positions, heads, size], and got {shape} and {key_shape}"
    );
    let (kind, operand) = match (positions, mask) {
        (Some(positions), _) => {
            (Mask::Causal, Some(positions.on(queries.evaluator())?.broadcast(&shape[..shape.len() - 2])?))
        }
        (_, Some(mask)) => {
            let scores = [&shape[..shape.len() - 1], &[key_shape[key_shape.len() - 3]]].concat();
            (Mask::Additive, Some(mask.beside(&queries)?.broadcast(&scores)?))
        }
        _ => (Mask::None, None),
    };
    let attention = Attention::new(scale.unwrap_or((shape.row_len() as f32).sqrt().recip()), kind);
    Ok(queries.attention(attention, &keys, &values.lazy(), operand.as_ref())?.into())
}

#[pyfunction]
pub(crate) fn concatenate(parts: Vec<Bound<'_, Array>>, axis: isize) -> Result<Array> {
    require!(!parts.is_empty(), "concatenate: there are no arrays");
    parts[0].get().map(|first| first.concat(axis, &lazies(&parts[1..])))
}

#[pyfunction]
pub(crate) fn stack(parts: Vec<Bound<'_, Array>>, axis: isize) -> Result<Array> {
    require!(!parts.is_empty(), "stack: there are no arrays");
    parts[0].get().map(|first| first.stack(axis, &lazies(&parts[1..])))
}
