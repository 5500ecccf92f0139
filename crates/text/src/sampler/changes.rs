//! A sampler's bias, bans and penalties as a short list, for a device to apply before it draws.

use super::{Sampler, SamplerOptions};

/// What happens to one token's logit, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    /// Whose it is.
    pub token: u32,
    /// Is added. It is finite.
    pub bias: f32,
    /// Divides a positive logit, and multiplies a negative one.
    pub factor: f32,
    /// Is added. Minus infinity bans the token.
    pub last: f32,
}

/// One position's changes, with each token once. Keep it for the next, since its index is as long as the vocabulary.
pub struct Changes {
    list: Vec<Change>,
    /// Where each token is in the list, if it is there.
    places: Vec<u32>,
}

impl Changes {
    /// For so many tokens. It passes over any others.
    pub fn new(vocabulary: usize) -> Self {
        Self { list: Vec::new(), places: vec![0; vocabulary] }
    }

    /// Those that [`Sampler::sample_at`] makes after this history.
    pub fn after(&mut self, sampler: &Sampler, history: &[u32], prompt: usize) -> &[Change] {
        let options @ &SamplerOptions { repeat_penalty, presence_penalty, frequency_penalty, .. } = &sampler.options;
        self.list.clear();
        if sampler.penalty_place().is_some() {
            // These come first, so a token that is new to the list is new to the reply.
            for &token in options.counted(&history[prompt..]) {
                self.edit(token, |own, is_new| {
                    own.last -= frequency_penalty + if is_new { presence_penalty } else { 0.0 }
                });
            }
            options.recent(history).iter().for_each(|&token| self.edit(token, |own, _| own.factor = repeat_penalty));
        }
        let bans = options.banned.iter().map(|&token| (token, f32::NEG_INFINITY));
        for (token, bias) in options.logit_bias.iter().copied().chain(bans) {
            self.edit(token, |own, _| if bias.is_finite() { own.bias += bias } else { own.last = bias });
        }
        // Huge values may have added up to infinity.
        self.list.iter_mut().for_each(|own| own.bias = own.bias.clamp(f32::MIN, f32::MAX));
        &self.list
    }

    fn edit(&mut self, token: u32, rule: impl FnOnce(&mut Change, bool)) {
        let Some(place) = self.places.get_mut(token as usize) else { return };
        let is_new = self.list.get(*place as usize).is_none_or(|own| own.token != token);
        if is_new {
            *place = self.list.len() as u32;
            self.list.push(Change { token, bias: 0.0, factor: 1.0, last: 0.0 });
        }
        rule(&mut self.list[*place as usize], is_new);
    }
}
