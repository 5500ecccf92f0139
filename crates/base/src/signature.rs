//! The operands that each op accepts, and the result that it gives.

use crate::{
    Attention, AttentionInputs, DType, Dims, Error, Gives, Mask, Op, Recurrence, Result, Rope, RopeLayout, TensorType,
    ensure, sampling::Draw,
};

impl Op {
    /// Checks the inputs, and gives the output's shape and its usual type.
    pub fn infer(&self, inputs: &[TensorType]) -> Result<TensorType> {
        self.infer_unnamed(inputs).map_err(|error| error.context(self.name()))
    }

    /// Whether the output may have type `dtype`, where [`infer`](Self::infer) gave `usual`.
    pub(crate) fn can_produce(&self, usual: DType, dtype: DType) -> bool {
        match self {
            Self::Copy => !(usual.is_integer() && dtype.is_quantized() || usual.is_quantized() && dtype.is_integer()),
            _ => dtype == usual || dtype.is_float() && usual.is_float(),
        }
    }

    fn infer_unnamed(&self, inputs: &[TensorType]) -> Result<TensorType> {
        let shape = match (self, inputs) {
            (Self::Copy, [x]) => return Ok(*x),
            (Self::Unary(_) | Self::RmsNorm { .. } | Self::Softmax, [x]) => floats(x)?,
            (Self::Binary(_), [a, b]) => {
                ensure!(floats(a)? == floats(b)?, "shapes differ: {} and {}", a.shape, b.shape);
                a.shape
            }
            (&Self::Reduce { axis, .. }, [x]) => {
                let mut shape = floats(x)?;
                ensure!(axis < shape.len(), "{shape} has no axis {axis}");
                shape[axis] = 1;
                shape
            }
            (&Self::TopK { k }, [x]) => {
                let (outer, [n]) = split(&floats(x)?)?;
                ensure!(k <= n, "cannot take {k} values from rows of {n}");
                ensure!(i32::try_from(n).is_ok(), "rows of {n} values are too long for i32 indices");
                return TensorType::new(DType::I32, &[&outer[..], &[k]].concat());
            }
            (Self::MatMul, [x, w]) => matmul(floats(x)?, weights(w)?)?,
            (Self::ExpertMatMul, [x, w, ids]) => match (&floats(x)?[..], &weights(w)?[..], &integers(ids)?[..]) {
                (&[t, u, k], &[_, n, inner], ids) if k == inner && ids == [t, u] => [t, u, n].into(),
                (x, w, ids) => {
                    let wanted = "[t, u, k], [experts, n, k] and [t, u]";
                    return Err(Error::invalid(format!("needs {wanted}, and got {x:?}, {w:?} and {ids:?}")));
                }
            },
            (Self::GetRows, [table, ids]) => selected_rows(weights(table)?, integers(ids)?)?,
            (Self::SetRows, [values, ids, table]) => {
                let rows = selected_rows(weights(table)?, integers(ids)?)?;
                ensure!(floats(values)? == rows, "the values are {}, and the ids select {rows}", values.shape);
                return Ok(*table);
            }
            (Self::Rope(rope), [x, positions, factors @ ..]) if factors.len() < 2 => {
                rope.infer(floats(x)?, integers(positions)?, factors.first())?
            }
            (Self::Attention(attention), _) => attention.infer(attention.inputs(inputs)?)?,
            (Self::Recurrence(recurrence, gives), [own @ .., states, starts, from, to]) => {
                let (results, state) = recurrence.infer(own)?;
                let fits = states.dtype == DType::F32 && states.shape.get(1..) == Some(&state[..]);
                ensure!(fits, "the states must be f32 slots of {state}, and are {states}");
                let (starts, from, to) = (integers(starts)?, integers(from)?, integers(to)?);
                let fits = starts.len() == 1 && starts == from && starts == to;
                ensure!(fits, "needs a start and two slots for each sequence, and got {starts}, {from} and {to}");
                ensure!(starts[0] > 0 || results[0] == 0, "{} tokens are in no sequence", results[0]);
                if *gives == Gives::States { states.shape } else { results }
            }
            (Self::Sample, [logits, draws, masks]) => {
                let (_, [rows, n]) = split(&logits.shape)?;
                ensure!(i32::try_from(n).is_ok_and(|n| n > 0), "cannot draw an i32 index from rows of {n} logits");
                let wanted = [(DType::F32, n), (DType::I32, Draw::WORDS), (DType::I32, n.div_ceil(32))];
                for (found, (dtype, len)) in [logits, draws, masks].into_iter().zip(wanted) {
                    ensure!(
                        found.dtype == dtype && found.shape[..] == [rows, len],
                        "needs {dtype} [{rows}, {len}], and got {found}"
                    );
                }
                return TensorType::new(DType::I32, &[rows]);
            }
            (Self::Custom(_), _) => return Err(Error::invalid("only its function knows its result")),
            _ => return Err(Error::invalid(format!("{} is the wrong number of inputs", inputs.len()))),
        };
        TensorType::new(DType::F32, &shape)
    }
}

fn floats(ty: &TensorType) -> Result<Dims> {
    ensure!(ty.dtype.is_float(), "needs f32, f16 or bf16, and got {ty}");
    Ok(ty.shape)
}

fn weights(ty: &TensorType) -> Result<Dims> {
    ensure!(!ty.dtype.is_integer(), "needs a float or quantized type, and got {ty}");
    Ok(ty.shape)
}

fn integers(ty: &TensorType) -> Result<Dims> {
    ensure!(ty.dtype.is_integer(), "needs i32 or i64, and got {ty}");
    Ok(ty.shape)
}

/// The outer lengths, and the `N` innermost.
fn split<const N: usize>(shape: &Dims) -> Result<(Dims, [usize; N])> {
    let (outer, inner) =
        shape.split_last_chunk().ok_or_else(|| Error::invalid(format!("needs at least {N} axes, and got {shape}")))?;
    Ok((Dims::new(outer)?, *inner))
}

fn matmul(x: Dims, w: Dims) -> Result<Dims> {
    let ((x_outer, [m, k]), (w_outer, [n, inner])) = (split(&x)?, split(&w)?);
    ensure!(k == inner, "inner sizes differ: {x} x {w}");
    let repeats = x.len() == w.len() && x_outer.iter().zip(w_outer.iter()).all(|(x, &w)| x.is_multiple_of(w));
    ensure!(repeats, "each outer length of the weights must divide the input's: {x} x {w}");
    Dims::new(&[&x_outer[..], &[m, n]].concat())
}

fn selected_rows(table: Dims, ids: Dims) -> Result<Dims> {
    let (batch, [n]) = split(&ids)?;
    ensure!(table.len() > ids.len() && table.starts_with(&batch), "ids {ids} do not fit a table {table}");
    let mut shape = table;
    shape[batch.len()] = n;
    Ok(shape)
}

impl Rope {
    fn infer(&self, x: Dims, positions: Dims, factors: Option<&TensorType>) -> Result<Dims> {
        let (_, [tokens, _, head]) = split(&x)?;
        let dims = self.dims;
        ensure!(dims.is_multiple_of(2) && dims <= head, "cannot rotate {dims} values of a head of {head}");
        ensure!(self.base > 0.0, "the base must be positive, and is {}", self.base);
        if self.layout == RopeLayout::Sectioned {
            let wanted = Dims::from([tokens, dims / 2]);
            ensure!(positions == wanted, "{x} needs a position for each pair, {wanted}, and got {positions}");
        } else {
            ensure!(positions[..] == [tokens], "{x} needs {tokens} positions, and got {positions}");
        }
        if let Some(factors) = factors {
            let wanted = TensorType::new(DType::F32, &[dims / 2])?;
            ensure!(*factors == wanted, "the factors must be {wanted}, and are {factors}");
        }
        Ok(x)
    }
}

impl Attention {
    fn infer(&self, inputs: AttentionInputs<&TensorType>) -> Result<Dims> {
        let (q, k, v) = (floats(inputs.queries)?, weights(inputs.keys)?, weights(inputs.values)?);
        let (outer, [tokens, heads, head]) = split(&q)?;
        let (k_outer, [mut keys, kv_heads, k_head]) = split(&k)?;
        let (v_outer, [values, v_heads, v_head]) = split(&v)?;
        let fits = outer == k_outer && outer == v_outer && head == k_head && (keys, kv_heads) == (values, v_heads);
        ensure!(fits, "queries {q}, keys {k} and values {v} do not fit");
        ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} key heads");
        let with = |inner: &[usize]| Dims::new(&[&outer[..], inner].concat());
        let cap = self.soft_cap;
        ensure!(cap >= 0.0 && cap.is_finite(), "the soft cap must be positive, or 0 for none, and is {cap}");
        if let Some(sinks) = inputs.sinks {
            ensure!(floats(sinks)?[..] == [heads], "{heads} heads need a sink each, and got {}", sinks.shape);
        }
        if let Some(pages) = inputs.pages {
            let ((pages_outer, [count]), len) = (split(&integers(pages)?)?, self.page_len);
            ensure!(keys.is_multiple_of(len), "a cache of {keys} keys is not whole pages of {len}");
            ensure!(pages_outer == outer, "the pages {} do not fit queries {q}", pages.shape);
            keys = count.checked_mul(len).ok_or_else(|| Error::invalid(format!("{count} pages are too many")))?;
        }
        if let Some(mask) = inputs.mask {
            let (found, wanted) = match self.mask {
                Mask::Additive => (floats(mask)?, with(&[tokens, heads, keys])?),
                Mask::Ranges => (integers(mask)?, with(&[tokens, 2])?),
                Mask::Causal | Mask::None => (integers(mask)?, with(&[tokens])?),
            };
            ensure!(found == wanted, "the mask must be {wanted}, and is {found}");
        }
        with(&[tokens, heads, v_head])
    }
}

impl Recurrence {
    /// The shapes of the results, and of one state.
    fn infer(&self, inputs: &[TensorType]) -> Result<(Dims, Dims)> {
        let shapes = inputs.iter().map(floats).collect::<Result<Vec<_>>>()?;
        match (self, &shapes[..]) {
            (Self::Linear { .. } | Self::Delta { .. }, &[q, k, decays, v, rates]) => {
                let ((heads, [d]), (v_heads, [e])) = (split(&q)?, split(&v)?);
                let fits = !heads.is_empty() && q == k && q == decays && heads == v_heads && heads == rates;
                ensure!(fits, "queries {q}, keys {k}, decays {decays}, values {v} and rates {rates} do not fit");
                Ok((v, Dims::new(&[&heads[1..], &[e, d]].concat())?))
            }
            (Self::Convolution, &[x, w]) => match (&x[..], &w[..]) {
                (&[_, channels], &[own, width]) if own == channels && width > 0 => {
                    Ok((x, [channels, width - 1].into()))
                }
                _ => Err(Error::invalid(format!("needs [t, channels] and [channels, width], and got {x} and {w}"))),
            },
            _ => Err(Error::invalid(format!("{} is the wrong number of inputs", inputs.len() + 4))),
        }
    }
}
