//! Greedy decoding.
//!
//! A recording that fits one window is decoded as plain text. In a longer one the model also puts a timestamp before
//! and after each phrase, and the next window starts where the last whole phrase ended, so no word is cut in two.

use crate::mel::{self, HOP};
use crate::model::{FRAMES_PER_POSITION, Model};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::{collections::BTreeMap, ops::Range};

/// `generation_config.json`. Tokens are in this order: text, the end of text, controls, and timestamps.
#[derive(Deserialize)]
pub(crate) struct Rules {
    pub(crate) eos_token_id: usize,
    decoder_start_token_id: usize,
    no_timestamps_token_id: usize,
    max_initial_timestamp_index: Option<usize>,
    suppress_tokens: Option<Vec<usize>>,
    begin_suppress_tokens: Option<Vec<usize>>,
    /// Empty for a model that knows only English.
    #[serde(default)]
    lang_to_id: BTreeMap<String, usize>,
    #[serde(default)]
    task_to_id: BTreeMap<String, usize>,
}

/// The tokens that tell a multilingual model what to do.
pub(crate) struct Task {
    /// Detected if it is not given.
    language: Option<usize>,
    action: usize,
}

impl Rules {
    /// Checks the rules against a model with this many tokens, and what is asked against the rules.
    pub(crate) fn task(&self, tokens: usize, language: Option<&str>, translate: bool) -> Result<Option<Task>> {
        let mut controls = self.lang_to_id.values().chain([&self.eos_token_id, &self.no_timestamps_token_id]);
        ensure!(controls.all(|&id| id < tokens), "generation_config.json names tokens past the model's {tokens}");
        if self.lang_to_id.is_empty() {
            ensure!(language.is_none_or(|code| code == "en") && !translate, "this model knows only English");
            return Ok(None);
        }
        let find = |code: &str| {
            self.lang_to_id.get(&format!("<|{}|>", code.to_lowercase())).copied().with_context(|| {
                let known: Vec<_> = self.lang_to_id.keys().map(|name| name.trim_matches(['<', '|', '>'])).collect();
                format!("unknown language {code:?}; the model knows {}", known.join(", "))
            })
        };
        let action = if translate { "translate" } else { "transcribe" };
        let action = *self.task_to_id.get(action).with_context(|| format!("this model cannot {action}"))?;
        Ok(Some(Task { language: language.map(find).transpose()?, action }))
    }

    fn first_timestamp(&self) -> usize {
        self.no_timestamps_token_id + 1
    }

    /// The best token that may follow those that were chosen in this window.
    fn choose(&self, mut logits: Vec<f32>, chosen: &[usize], timestamps: bool) -> usize {
        let at_start = self.begin_suppress_tokens.iter().filter(|_| chosen.is_empty());
        for &token in self.suppress_tokens.iter().chain(at_start).flatten() {
            forbid(&mut logits, token..token.saturating_add(1));
        }
        if timestamps {
            self.keep_phrases(&mut logits, chosen);
        }
        best(&logits, 0..logits.len())
    }

    /// Allows only what continues a list of phrases, each of which is a timestamp, text and a later timestamp.
    fn keep_phrases(&self, logits: &mut [f32], chosen: &[usize]) {
        let (first, end) = (self.first_timestamp(), logits.len());
        let stamps: Vec<_> = chosen.iter().copied().filter(|&token| token >= first).collect();
        forbid(logits, self.no_timestamps_token_id..first);
        match stamps.last() {
            None => {
                forbid(logits, 0..first);
                let allowed = self.max_initial_timestamp_index.map_or(end, |index| index.min(end) + 1);
                forbid(logits, first + allowed..end);
            }
            // Between phrases: the next may start where this one ended.
            Some(&ended) if stamps.len().is_multiple_of(2) => {
                forbid(logits, 0..self.eos_token_id);
                forbid(logits, first..ended);
            }
            Some(started) if chosen.last() == Some(started) => forbid(logits, first..end),
            Some(&started) => forbid(logits, first..started + 1),
        }
        // A pause spreads its probability over many timestamps, so they count together against the best other token.
        let rival = logits[best(logits, 0..first)];
        if logits[first..].iter().map(|logit| (logit - rival).exp()).sum::<f32>() > 1.0 {
            forbid(logits, 0..first);
        }
    }

    /// If the window ended within a phrase: how many tokens come before that phrase's text, and their length in frames.
    fn cut(&self, tokens: &[usize]) -> Option<(usize, usize)> {
        let first = self.first_timestamp();
        if matches!(tokens, [.., text, stamp] if *text < first && *stamp >= first) {
            return None;
        }
        let ended = tokens.windows(2).rposition(|pair| pair.iter().all(|&token| token >= first))?;
        Some((ended + 2, (tokens[ended] - first) * FRAMES_PER_POSITION))
    }
}

fn forbid(logits: &mut [f32], tokens: Range<usize>) {
    let end = tokens.end.min(logits.len());
    logits[tokens.start.min(end)..end].fill(f32::NEG_INFINITY);
}

fn best(logits: &[f32], tokens: impl IntoIterator<Item = usize>) -> usize {
    tokens.into_iter().reduce(|best, token| if logits[token] > logits[best] { token } else { best }).unwrap_or(0)
}

/// Hands each window's tokens to `emit`.
pub(crate) fn transcribe(
    model: &mut Model,
    rules: &Rules,
    mut task: Option<Task>,
    mut samples: Vec<f32>,
    mut emit: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    let (window, bands) = (model.config.window(), model.config.num_mel_bins);
    let long = samples.len() / HOP > window;
    if !long && !samples.is_empty() {
        samples.resize(window * HOP, 0.0);
    }
    let spectrogram = mel::spectrogram(&samples, bands)?;
    let mut rest = &spectrogram[..];
    while !rest.is_empty() {
        model.listen(rest)?;
        let tokens = decode(model, rules, task.as_mut(), long)?;
        let (kept, frames) = rules.cut(&tokens).filter(|_| long).unwrap_or((tokens.len(), window));
        emit(&tokens[..kept])?;
        rest = rest.get(frames * bands..).unwrap_or_default();
    }
    Ok(())
}

/// The tokens of the window that the model has listened to, without the prompt and the end of text.
fn decode(model: &mut Model, rules: &Rules, task: Option<&mut Task>, timestamps: bool) -> Result<Vec<usize>> {
    let mut logits = model.next(rules.decoder_start_token_id, 0)?;
    let mut prompt = Vec::new();
    if let Some(Task { language, action }) = task {
        prompt.extend([*language.get_or_insert_with(|| best(&logits, rules.lang_to_id.values().copied())), *action]);
    }
    prompt.extend((!timestamps).then_some(rules.no_timestamps_token_id));
    for (position, &token) in (1..).zip(&prompt) {
        logits = model.next(token, position)?;
    }
    let mut chosen = Vec::new();
    for position in prompt.len() + 1..model.config.max_target_positions {
        let token = rules.choose(logits, &chosen, timestamps);
        if token == rules.eos_token_id {
            return Ok(chosen);
        }
        chosen.push(token);
        logits = model.next(token, position)?;
    }
    eprintln!("warning: the model stopped at its limit of {} tokens for one window", chosen.len());
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Text is 0 and 1, the end is 2, and timestamps are 5 to 8.
    fn rules() -> Rules {
        let rules = r#"{"eos_token_id": 2, "decoder_start_token_id": 3, "no_timestamps_token_id": 4,
            "max_initial_timestamp_index": 1, "suppress_tokens": [3], "begin_suppress_tokens": [1]}"#;
        serde_json::from_str(rules).unwrap()
    }

    #[test]
    fn only_tokens_that_continue_the_phrases_are_chosen() {
        let text_leads = [7.0, 8.0, 0.0, 9.0, 0.0, 1.0, 2.0, 3.0, 1.0];
        let stamps_lead_together = [0.0, 1.5, 0.0, 0.0, 0.0, 9.0, 1.2, 1.0, 1.0];
        let cases: [(_, &[usize], _, _); 7] = [
            (text_leads, &[], false, 0),
            (text_leads, &[0], false, 1),
            (text_leads, &[], true, 6),
            (text_leads, &[5, 0], true, 1),
            (text_leads, &[5, 0, 8], true, 8),
            (stamps_lead_together, &[5], true, 1),
            (stamps_lead_together, &[5, 0], true, 6),
        ];
        for (logits, chosen, timestamps, expected) in cases {
            assert_eq!(rules().choose(logits.to_vec(), chosen, timestamps), expected, "after {chosen:?}");
        }
    }

    #[test]
    fn an_unfinished_phrase_is_left_to_the_next_window() {
        assert_eq!(rules().cut(&[5, 0, 7, 8, 1, 1]), Some((4, 4)));
        assert_eq!(rules().cut(&[5, 0, 7, 7, 1, 8]), None);
        assert_eq!(rules().cut(&[5, 0, 1]), None);
    }
}
