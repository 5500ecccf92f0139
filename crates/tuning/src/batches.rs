//! The order in which documents are learnt. It depends on nothing but them and the options, so a run can resume.

use crate::documents::Document;
use fastrand::Rng;
use std::mem;
use tensorite_models::Example;

/// Documents, and how they are cut and packed.
pub(crate) struct Batches {
    pub(crate) documents: Vec<Document>,
    /// The token that begins each window of a text, if the model expects one.
    pub(crate) start: Option<u32>,
    /// The most tokens in a window.
    pub(crate) window: usize,
    /// The most tokens in a batch. No example has more.
    pub(crate) size: usize,
    /// Without one, each pass keeps the file's order and cuts at the same places.
    pub(crate) seed: Option<u64>,
}

impl Batches {
    /// The tokens that one pass reads.
    pub(crate) fn inputs(&self) -> usize {
        self.documents.iter().map(Document::inputs).sum()
    }

    /// Takes out about this many tokens: whole documents, or the end of a text. Some are always left.
    pub(crate) fn hold_out(&mut self, mut wanted: usize) -> Self {
        if let Some(seed) = self.seed {
            Rng::with_seed(seed).shuffle(&mut self.documents);
        }
        let mut held = Vec::new();
        while wanted > 0 {
            let document = match &mut self.documents[..] {
                [.., Document::Text(tokens)] if tokens.len() > wanted + 1 => {
                    let kept = tokens.len() - wanted;
                    let first = self.start.unwrap_or(tokens[kept - 1]);
                    Document::Text([first].into_iter().chain(tokens.drain(kept..)).collect())
                }
                [_, _, ..] => self.documents.pop().expect("there are two"),
                _ => break,
            };
            wanted = wanted.saturating_sub(document.inputs());
            held.push(document);
        }
        Self { documents: held, seed: None, ..*self }
    }

    /// One pass over the documents, in which each token that counts is predicted once.
    pub(crate) fn pass(&self, number: usize) -> Vec<Vec<Example>> {
        let mut random = self.seed.map(|seed| Rng::with_seed(Rng::with_seed(seed).u64(..) ^ number as u64).fork());
        let mut examples = Vec::new();
        for document in &self.documents {
            match document {
                Document::Chat(own) => examples.extend_from_slice(own),
                Document::Text(tokens) => examples.extend(self.windows(tokens, random.as_mut())),
            }
        }
        if let Some(random) = &mut random {
            random.shuffle(&mut examples);
        }

        let (mut batches, mut batch, mut room) = (Vec::new(), Vec::new(), self.size);
        for example in examples {
            let len = example.inputs().len();
            if len > room {
                batches.push(mem::take(&mut batch));
                room = self.size;
            }
            room -= len;
            batch.push(example);
        }
        batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
        batches
    }

    /// The first window's length is random, so that a passage is not always learnt after the same words, at the same
    /// position.
    fn windows(&self, tokens: &[u32], random: Option<&mut Rng>) -> Vec<Example> {
        let first = random.map_or(self.window, |random| random.u64(1..=self.window as u64) as usize);
        let (head, rest) = tokens[1..].split_at(first.min(tokens.len() - 1));
        let mut before = tokens[0];
        let window = |targets: &[u32]| {
            let before = mem::replace(&mut before, targets[targets.len() - 1]);
            let tokens = [&[self.start.unwrap_or(before)], targets].concat();
            Example::new(tokens, Some(1..targets.len() + 1)).expect("no window is empty")
        };
        [head].into_iter().chain(rest.chunks(self.window)).map(window).collect()
    }

    /// Pass after pass, without end.
    pub(crate) fn all(&self) -> impl Iterator<Item = Vec<Example>> {
        (0..).flat_map(|number| self.pass(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(batches: &[Vec<Example>]) -> Vec<u32> {
        let mut all = Vec::from_iter(batches.iter().flatten().flat_map(Example::targets).flatten());
        all.sort_unstable();
        all
    }

    #[test]
    fn each_token_is_learnt_once_in_a_pass_or_is_held_out() {
        for (start, seed, wanted) in [(None, None, 0), (Some(0), Some(1), 7), (None, Some(2), 45), (None, Some(3), 999)]
        {
            let text = |tokens: std::ops::Range<u32>| Document::Text([0].into_iter().chain(tokens).collect());
            let documents = vec![text(1..40), text(40..41), text(41..100)];
            let mut batches = Batches { documents, start, window: 8, size: 12, seed };
            let held = targets(&batches.hold_out(wanted).pass(0));
            assert!(held.len() == wanted || wanted > 99 && !held.is_empty());
            for pass in (0..4).map(|number| batches.pass(number)) {
                assert_eq!(targets(&pass), Vec::from_iter((1..100).filter(|token| !held.contains(token))));
                for batch in pass {
                    assert!((1..=12).contains(&batch.iter().map(|it| it.inputs().len()).sum::<usize>()));
                    assert!(
                        batch.iter().all(|it| it.inputs().len() <= 8 && start.is_none_or(|id| it.inputs()[0] == id))
                    );
                }
            }
            assert_eq!(batches.pass(1), batches.pass(1));
            assert!(wanted > 99 || (batches.pass(0) == batches.pass(1)) == seed.is_none());
        }
    }
}
