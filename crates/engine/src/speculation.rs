//! Guesses at a reply's next tokens, which one step then checks together.
//!
//! Each position is still sampled from the model's own logits, and a guess only stands while it equals that sample. So
//! guesses never change the output. How far to guess follows from how earlier ones fared, and never from a clock, so a
//! seeded run takes the same steps every time.

use std::collections::HashMap;

/// The lengths of the n-grams that are looked up, longest first.
const NGRAMS: [usize; 3] = [6, 3, 2];
/// Only this much of a prompt's end is indexed, which bounds the time that a step can spend on it.
const LOOK_BACK: usize = 16_384;
/// Each length of draft is another plan, so there are few.
const LENGTHS: [usize; 4] = [1, 3, 7, LONGEST_DRAFT];
pub(crate) const LONGEST_DRAFT: usize = 15;
/// The weight of what was seen before the latest guess.
const MEMORY: f32 = 0.9;
/// A draft must promise this gain, which pays for estimates that are too good.
const MARGIN: f32 = 1.1;

/// After a draft of several tokens, another is expected within so many.
const LULL: usize = 16;

/// A further rejection makes a recurrent state read its backlog once more. That may cost this much of a step.
const BACKLOG: f32 = 0.3;

/// What a step costs, in steps of one token.
#[derive(Clone, Copy)]
pub(crate) struct Costs {
    /// Each further token that is checked.
    pub(crate) token: f32,
    /// What follows a rejection: a recurrent state must read the accepted tokens again.
    pub(crate) rejection: f32,
}

impl Costs {
    /// Whether a draft may join a step that has so many tokens to read first.
    pub(crate) fn allow_draft(self, unread: usize) -> bool {
        (unread - 1) as f32 * self.token <= BACKLOG
    }

    /// One sequence's part of work that costs `alone`, when so many do it in one batch.
    pub(crate) fn shared(self, alone: f32, sequences: usize) -> f32 {
        alone * (1.0 + self.token * (sequences as f32 - 1.0)) / sequences as f32
    }
}

/// How often guesses of one kind were right of late.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    right: f32,
    all: f32,
}

impl Record {
    pub(crate) const fn new(chance: f32) -> Self {
        Self { right: 2.0 * chance, all: 2.0 }
    }

    /// As after a long run with this share of right guesses.
    pub(crate) const fn settled(chance: f32) -> Self {
        Self { right: chance / (1.0 - MEMORY), all: 1.0 / (1.0 - MEMORY) }
    }

    /// What two more right guesses would make it.
    pub(crate) fn after_success(mut self) -> Self {
        (0..2).for_each(|_| self.note(true));
        self
    }

    pub(crate) fn note(&mut self, is_right: bool) {
        (self.right, self.all) = (self.right * MEMORY + f32::from(is_right), self.all * MEMORY + 1.0);
    }

    /// The length of draft that gives the most tokens for their cost, if each guess costs `guess` to make, and
    /// `sequences` share the step.
    pub(crate) fn best_length(self, costs: Costs, guess: f32, sequences: usize) -> usize {
        // No run of successes is taken for certainty.
        let (chance, share) = (self.right / (self.all + 0.3), costs.shared(1.0, sequences));
        let gain = |len: usize| {
            let tokens: f32 = (0..=len).map(|right| chance.powi(right as i32)).sum();
            let again = (1.0 - chance.powi(len as i32)) * costs.rejection * costs.token * tokens;
            tokens * share / (share + len as f32 * (costs.token + guess) + again)
        };
        LENGTHS.into_iter().filter(|&len| gain(len) >= MARGIN).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0)
    }
}

/// Guesses that a sequence goes on as it did after the last time that it ended this way (Saxena's prompt lookup).
pub(crate) struct Lookup {
    /// Where the latest n-gram with each digest ends.
    ends: HashMap<u64, usize>,
    /// The length of the sequence that it has seen.
    seen: usize,
    /// Where the guess at the next token lies, and the kind of n-gram that found it.
    source: Option<(usize, usize)>,
    records: [Record; NGRAMS.len()],
    /// The length up to which a draft is expected.
    expected: usize,
}

impl Lookup {
    pub(crate) fn new() -> Self {
        Self { ends: HashMap::new(), seen: 0, source: None, records: [0.7, 0.3, 0.15].map(Record::new), expected: 0 }
    }

    /// Takes in the new tokens. Those of the reply are also compared with its guesses, drafted or not, which is free.
    fn follow(&mut self, tokens: &[u32], prompt: usize) {
        for len in (self.seen + 1).max(tokens.len().saturating_sub(LOOK_BACK))..=tokens.len() {
            let last = self.source.take().filter(|_| len > prompt);
            last.inspect(|&(at, kind)| self.records[kind].note(tokens[at] == tokens[len - 1]));
            // A source that was right is kept, since a later match may be a shorter one's.
            let going_on = last.map(|(at, _)| at + 1);
            for (kind, n) in NGRAMS.into_iter().enumerate().filter(|&(_, n)| n <= len) {
                let ngram = &tokens[len - n..len];
                let digest =
                    ngram.iter().fold(n as u64, |sum, &id| (sum ^ u64::from(id)).wrapping_mul(0x9E37_79B9_7F4A_7C15));
                let mut ends = going_on.into_iter().chain(self.ends.insert(digest, len));
                self.source = self.source.or(ends.find(|&end| tokens[..end].ends_with(ngram)).map(|end| (end, kind)));
            }
        }
        self.seen = tokens.len();
    }

    /// The length of the guess that is worth checking after these tokens, which extend those of the last call.
    pub(crate) fn length(&mut self, tokens: &[u32], prompt: usize, costs: Costs, sequences: usize) -> usize {
        self.follow(tokens, prompt);
        self.source.map_or(0, |(_, kind)| self.records[kind].best_length(costs, 0.0, sequences))
    }

    /// That guess.
    pub(crate) fn draft(&mut self, tokens: &[u32], prompt: usize, costs: Costs, sequences: usize) -> Vec<u32> {
        let len = self.length(tokens, prompt, costs, sequences);
        if len > 1 {
            self.expected = tokens.len() + len + LULL;
        }
        self.source.iter().flat_map(|&(at, _)| tokens[at..].iter().copied().cycle().take(len)).collect()
    }

    /// Whether there may well be one after one more token.
    pub(crate) fn expects_draft(&mut self, tokens: &[u32], prompt: usize, costs: Costs, sequences: usize) -> bool {
        tokens.len() < self.expected || self.length(tokens, prompt, costs, sequences) > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: Costs = Costs { token: 0.1, rejection: 0.0 };

    /// The steps that a reply takes, and the tokens that they compute.
    fn work(prompt: &[u32], reply: &[u32], sequences: usize) -> [usize; 2] {
        let (all, mut lookup, mut len, mut work) = ([prompt, reply].concat(), Lookup::new(), prompt.len(), [0, 0]);
        while len < all.len() {
            let draft = lookup.draft(&all[..len], prompt.len(), COSTS, sequences);
            len += 1 + draft.iter().zip(&all[len..]).take_while(|(a, b)| a == b).count();
            work = [work[0] + 1, work[1] + 1 + draft.len()];
        }
        work
    }

    #[test]
    fn a_copy_takes_few_steps_unless_the_batch_is_large() {
        let random = &mut fastrand::Rng::with_seed(0);
        let text = Vec::from_iter((0..400).map(|_| random.u32(..1000)));
        let edited = Vec::from_iter(text.iter().map(|&id| if id % 50 == 0 { 1001 } else { id }));
        assert!(work(&text, &edited, 1)[0] < 100);
        assert_eq!(work(&text, &edited, 128), [400, 400]);
    }

    #[test]
    fn guesses_that_fail_are_soon_given_up() {
        // With so few tokens there is always a match, and it means nothing.
        let random = &mut fastrand::Rng::with_seed(0);
        let text = Vec::from_iter((0..2000).map(|_| random.u32(..12)));
        let [steps, tokens] = work(&text[..1000], &text[1000..], 1);
        assert!(steps as f32 + COSTS.token * (tokens - steps) as f32 <= 1010.0, "{steps} {tokens}");
    }
}
