//! Which layers see only a sliding window of the sequence, and which keep a state in place of keys.

use super::Folder;
use tensorite_base::Result;

const TYPES: &str = "layer_types";

impl Folder<'_> {
    /// For each layer, whether `layer_types` gives it one of these types, and not plain attention.
    pub(crate) fn layer_types(&self, types: &[&str]) -> Result<Option<Vec<bool>>> {
        let Some(listed) = self.json.optional::<Vec<&str>>(TYPES)? else { return Ok(None) };
        if listed.len() != self.layers as usize {
            return Err(self.json.fault(TYPES, format_args!("names {} layers of {}", listed.len(), self.layers)));
        }
        let flag = |name| match name {
            "full_attention" | "attention" => Ok(false),
            _ if types.contains(&name) => Ok(true),
            _ => Err(self.json.unsupported(TYPES, &format!("the types are full_attention and {}", types[0]))),
        };
        listed.into_iter().map(flag).collect::<Result<_>>().map(Some)
    }

    /// Marks the layers that are recurrent, as GGUF does for most hybrids: they have no key heads.
    pub(crate) fn without_attention(&mut self, is_recurrent: Vec<bool>) -> Result<()> {
        let key = "attention.head_count_kv";
        let heads: u32 = self.keys.require(key)?;
        self.set(key, Vec::from_iter(is_recurrent.into_iter().map(|it| if it { 0 } else { heads })));
        Ok(())
    }

    /// The layers with a window: those that `layer_types` names, or else those that `by_default` chooses.
    pub(crate) fn sliding_layers(&self, by_default: impl Fn(u32) -> bool) -> Result<Vec<bool>> {
        Ok(self.layer_types(&["sliding_attention"])?.unwrap_or_else(|| (0..self.layers).map(by_default).collect()))
    }

    /// Gives these layers the window, unless that is `null`. `usual` says if llama.cpp takes a layer for one of them
    /// when no key lists them.
    pub(crate) fn window(&mut self, slides: Vec<bool>, usual: impl Fn(u32) -> bool) -> Result<()> {
        if !slides.contains(&true) || !self.json.is_on("sliding_window") {
            return Ok(());
        }
        if self.json.switch("is_causal") == Some(false) {
            // Without a window, a `null` here leaves attention causal.
            let problem = "Transformers then lets a sliding window see later tokens too";
            return Err(self.json.unsupported("is_causal", problem));
        }
        self.copy_sizes(&[("attention.sliding_window", "sliding_window")])?;
        if !slides.iter().copied().eq((0..self.layers).map(usual)) {
            self.set("attention.sliding_window_pattern", slides);
        }
        Ok(())
    }
}
