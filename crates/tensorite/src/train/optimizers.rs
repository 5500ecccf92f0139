//! Every result is written to a state, so the planner makes a parameter's update one sweep, with no temporary.

use crate::{DType, Result, State, Value, ensure};

/// A longer gradient is summed by rows first, since one sum is the work of one thread or block.
const LONGEST_SUM: usize = 1 << 16;

/// The gradients scaled so that their joint Euclidean norm is at most `most`, and that norm as it was, as a scalar.
pub fn clip_by_norm<'g>(gradients: &[Value<'g>], most: f32) -> Result<(Vec<Value<'g>>, Value<'g>)> {
    ensure!(most > 0.0, "clip_by_norm: the greatest norm must be positive, and is {most}");
    ensure!(!gradients.is_empty(), "clip_by_norm: there are no gradients");
    let square = |gradient: &Value<'g>| {
        let mut squares = gradient.sqr()?;
        if squares.shape().elements() > LONGEST_SUM && squares.rank() > 1 {
            squares = squares.sum(squares.rank() - 1)?;
        }
        squares.reshape(&[squares.shape().elements()])?.sum(0)
    };
    let squares = gradients.iter().map(square).collect::<Result<Vec<_>>>()?;
    let norm = squares[0].concat(0, &squares[1..])?.sum(0)?.sqrt()?.squeeze(0)?;
    let factor = (most / norm)?.minimum(norm.graph().full(&[], 1.0)?)?;
    Ok((gradients.iter().map(|&gradient| gradient * factor).collect::<Result<_>>()?, norm))
}

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019). The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// How much of the mean gradient each step keeps: 0.9.
    pub beta1: f32,
    /// How much of the mean square: 0.999.
    pub beta2: f32,
    /// Added to the root of the mean square: 10⁻⁸.
    pub eps: f32,
    /// Each step takes this share of a parameter off it, times the rate: 0.01.
    pub weight_decay: f32,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.01 }
    }
}

impl AdamW {
    /// Adds one step for each parameter, given with its gradient and its two moments, which start as zeros.
    ///
    /// All are `f32`. `rate` and `step` are scalars, and the first step is 1.
    pub fn step<'g>(
        &self,
        parameters: &[(State<'g>, Value<'g>, [State<'g>; 2])],
        rate: Value<'g>,
        step: Value<'g>,
    ) -> Result<()> {
        let Self { beta1, beta2, eps, weight_decay } = *self;
        let is_valid = [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)) && eps > 0.0 && weight_decay >= 0.0;
        ensure!(is_valid, "{self:?} needs betas from 0 to below 1, a positive eps and no negative decay");
        check("AdamW", &[rate, step], parameters.iter().map(|(own, gradient, moments)| (own, gradient, &moments[..])))?;
        let graph = rate.graph();
        // 1 - βᵗ: how much weight the steps so far have in a moment.
        let filled = |beta: f32| (step * beta.ln().max(f32::MIN))?.expm1()?.neg();
        let (stride, root) = ((rate.neg()? / filled(beta1)?)?, filled(beta2)?.sqrt()?);
        let kept = rate.affine(-weight_decay, 1.0)?;
        for &(parameter, gradient, [mean, square]) in parameters {
            mean.mul(graph.full(&[], beta1)?)?;
            mean.add((gradient * (1.0 - beta1))?)?;
            square.mul(graph.full(&[], beta2)?)?;
            square.add((gradient.sqr()? * (1.0 - beta2))?)?;
            let change = ((mean.read()? / ((square.read()?.sqrt()? / root)? + eps))? * stride)?;
            if weight_decay != 0.0 {
                parameter.mul(kept)?;
            }
            parameter.add(change)?;
        }
        Ok(())
    }
}

/// Stochastic gradient descent. By default it has no momentum and no decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sgd {
    /// How much of the velocity each step keeps.
    pub momentum: f32,
    /// Each step adds this share of a parameter to its gradient, as PyTorch's does.
    pub weight_decay: f32,
}

impl Sgd {
    /// Adds one step for each parameter, given with its gradient and, if there is momentum, a velocity that starts as
    /// zeros. All are `f32`, and `rate` is a scalar.
    pub fn step<'g>(&self, parameters: &[(State<'g>, Value<'g>, Option<State<'g>>)], rate: Value<'g>) -> Result<()> {
        let Self { momentum, weight_decay } = *self;
        let is_valid = (0.0..1.0).contains(&momentum) && weight_decay >= 0.0;
        ensure!(is_valid, "{self:?} needs a momentum from 0 to below 1, and no negative decay");
        let has_velocities = momentum == 0.0 || parameters.iter().all(|(_, _, velocity)| velocity.is_some());
        ensure!(has_velocities, "Sgd: momentum needs a velocity for each parameter");
        check("Sgd", &[rate], parameters.iter().map(|(own, gradient, velocity)| (own, gradient, velocity.as_slice())))?;
        let stride = rate.neg()?;
        for &(parameter, mut direction, velocity) in parameters {
            if weight_decay != 0.0 {
                direction = ((parameter.read()? * weight_decay)? + direction)?;
            }
            if let Some(velocity) = velocity {
                velocity.mul(rate.graph().full(&[], momentum)?)?;
                velocity.add(direction)?;
                direction = velocity.read()?;
            }
            parameter.add((direction * stride)?)?;
        }
        Ok(())
    }
}

/// Comes before any write, so that a refused step leaves the graph as it was.
fn check<'a, 'g: 'a>(
    name: &str,
    scalars: &[Value<'g>],
    parameters: impl Iterator<Item = (&'a State<'g>, &'a Value<'g>, &'a [State<'g>])>,
) -> Result<()> {
    for scalar in scalars {
        let is_scalar = scalar.rank() == 0 && scalar.dtype() == DType::F32;
        ensure!(is_scalar, "{name}: a rate or a step's number must be f32 [], and is {}", scalar.ty());
    }
    for (parameter, gradient, others) in parameters {
        let ty = parameter.ty();
        ensure!(ty.dtype == DType::F32, "{name}: {parameter:?} must be f32, as narrower types lose small updates");
        ensure!(gradient.ty() == ty, "{name}: the gradient of {parameter:?} is {}", gradient.ty());
        for other in others {
            ensure!(other.ty() == ty, "{name}: {other:?} does not fit {parameter:?}");
        }
    }
    Ok(())
}
