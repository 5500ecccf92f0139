//! The blocks that work on each token alone. `normed` gives their input anew for each step that reads it.

use super::{Scope, products::ROUTER, scaled};
use tensorite::{DType, Result, Value};
use tensorite_families::blocks::{Activation, FeedForward, Mixture, Scoring};

/// gpt-oss's constants.
const SLOPE: f32 = 1.702;
const LIMIT: f32 = 7.0;

/// Keeps a sum of shares that all underflow from dividing by zero.
const LEAST_SUM: f32 = 1e-20;

impl<'g> Scope<'_, 'g> {
    pub(super) fn feed_forward(
        &self,
        normed: impl Fn() -> Result<Value<'g>>,
        block: &FeedForward,
    ) -> Result<Value<'g>> {
        let suffix = block.suffix;
        let weight =
            block.has_weight.then(|| self.linear(normed()?, &format!("{ROUTER}{suffix}"))?.sigmoid()).transpose()?;
        let module = |part: &str| {
            if block.is_joined && part == "up" { "ffn_up_half".into() } else { format!("ffn_{part}{suffix}") }
        };
        let result = network(normed()?, block.activation, |x, part| self.linear(x, &module(part)))?;
        weight.map_or(Ok(result), |weight| result * weight)
    }

    /// Each token's likeliest experts, summed by their shares. `x` is the hidden state before any norm.
    pub(super) fn mixture(
        &self,
        x: Value<'g>,
        normed: impl Fn() -> Result<Value<'g>>,
        block: &Mixture,
    ) -> Result<Value<'g>> {
        let (tokens, width) = (x.shape()[0], self.decoder.model.width);
        // A norm of its own can fuse with the router, and a GPU computes the experts' at the same time.
        let for_experts = normed()?;
        let products = if block.has_router_norm {
            // The factor comes last, so that nothing lies between the norm, its gain and the product.
            let input = x.rms_norm(self.decoder.model.norm_eps)?.mul(self.required(&format!("{ROUTER}.scale")))?;
            (self.linear(input, ROUTER)? * (width as f32).sqrt().recip())?
        } else {
            self.linear(normed()?, ROUTER)?
        };
        let (chosen, shares) = self.route(products, block)?;
        let projected = |x, module| if block.latent.is_some() { self.linear(x, module) } else { Ok(x) };
        let width = block.latent.unwrap_or(width);
        let x = projected(for_experts, "ffn_latent_down")?
            .reshape(&[tokens, 1, width])?
            .broadcast(&[tokens, block.used, width])?;
        let expert = |x, part: &str| self.decoder.experts(x, &self.named(&format!("ffn_{part}_exps")), chosen);
        let answers = network(x, block.activation, expert)?;
        projected(answers.mul(shares.unsqueeze(2)?)?.sum(1)?.reshape(&[tokens, width])?, "ffn_latent_up")
    }

    /// The experts that each token uses and their shares, both `[tokens, used]`.
    fn route(&self, products: Value<'g>, block: &Mixture) -> Result<(Value<'g>, Value<'g>)> {
        let bias = self.parameter("exp_probs_b.bias");
        let scores = || if block.scoring == Scoring::Softmax { products.softmax() } else { products.sigmoid() };
        if block.scoring == Scoring::Softmax && bias.is_none() && block.groups.is_none() {
            // A softmax keeps the order, and the chosen probabilities over their sum are the softmax of those products.
            let chosen = products.top_k(block.used)?;
            let shares = if block.normalize { pick(products, chosen)?.softmax() } else { pick(scores()?, chosen) };
            return Ok((chosen, scaled(shares?, block.scale)?));
        }
        // The bias that balances the experts' load sways the choice, but not the shares.
        let scores = scores()?;
        let merits = bias.map_or(Ok(scores), |bias| scores + bias)?;
        let chosen = block.groups.map_or(Ok(merits), |groups| in_best_groups(merits, groups))?.top_k(block.used)?;
        let mut shares = pick(scores, chosen)?;
        if block.normalize {
            // Each share sums its row again, which is less work than a step. The division then fuses with that.
            let (tokens, used) = (shares.shape()[0], block.used);
            let sums = shares.unsqueeze(1)?.broadcast(&[tokens, used, used])?.sum(2)?.squeeze(2)?;
            shares = (shares / (sums + LEAST_SUM))?;
        }
        Ok((chosen, scaled(shares, block.scale)?))
    }

    pub(super) fn layer_embedding(&self, x: Value<'g>) -> Result<Value<'g>> {
        let (all, size) = (self.decoder.layer_inputs.expect("the model has them"), self.decoder.model.layer_embedding);
        let all = if x.shape()[0] < all.shape()[0] { self.decoder.wanted(all)? } else { all };
        let own = all.slice(1, self.layer * size..(self.layer + 1) * size)?;
        self.linear(self.linear(x, "inp_gate")?.gelu()?.mul(own)?, "proj")
    }
}

/// A network, given a way to multiply by the matrices `gate`, `up` and `down`.
fn network<'g>(
    x: Value<'g>,
    activation: Activation,
    product: impl Fn(Value<'g>, &str) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let (gate, up) = (|| product(x, "gate"), || product(x, "up"));
    let inner = match activation {
        Activation::Silu => gate()?.silu()?.mul(up()?),
        Activation::Gelu => gate()?.gelu()?.mul(up()?),
        Activation::PlainGelu => up()?.gelu(),
        Activation::SquaredRelu => up()?.relu()?.sqr(),
        // `x · sigmoid(a x)` is `silu(a x) / a`, which needs each value once and so fuses with its product.
        Activation::ClampedSilu => {
            let gate = (gate()?.clamp(f32::NEG_INFINITY, LIMIT)? * SLOPE)?.silu()?;
            gate.mul(up()?.clamp(-LIMIT, LIMIT)?.affine(SLOPE.recip(), SLOPE.recip())?)
        }
    };
    product(inner?, "down")
}

/// The values of each innermost row that its ids name.
pub(super) fn pick<'g>(rows: Value<'g>, ids: Value<'g>) -> Result<Value<'g>> {
    rows.unsqueeze(rows.rank())?.get_rows(ids)?.squeeze(rows.rank())
}

/// `-inf` for the experts outside the `kept` groups whose two best have the greatest sum.
fn in_best_groups(merits: Value<'_>, (groups, kept): (usize, usize)) -> Result<Value<'_>> {
    let (graph, shape) = (merits.graph(), merits.shape());
    let grouped = merits.reshape(&[shape[0], groups, shape[1] / groups])?;
    let best = pick(grouped, grouped.top_k(2)?)?.sum(2)?.squeeze(2)?.top_k(kept)?;
    let is_kept = best.cast(DType::F32)?.unsqueeze(1)?.equal(graph.arange(groups)?.unsqueeze(1)?)?.sum(2)?;
    (grouped + is_kept.log()?)?.reshape(&shape)
}
