//! Two texts as one sequence, as a cross-encoder reads a query and a document.

use super::{Tokenizer, pipeline::Frame};
use tensorite_base::{Error, Result, ensure};

/// Two texts as a cross-encoder reads them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pair {
    /// The tokens of both, among those that the model expects around and between them.
    pub tokens: Vec<u32>,
    /// Each token's type. For BERT that is 0 in the first text and 1 in the second.
    pub types: Vec<u32>,
    /// How many tokens were cut from the end of each text.
    pub dropped: [usize; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Mark(u32),
    First,
    Second,
}

impl Slot {
    pub(super) fn mark(self) -> Option<u32> {
        if let Self::Mark(id) = self { Some(id) } else { None }
    }
}

/// The layout of a pair: its slots, each with the type of its tokens.
#[derive(PartialEq)]
pub(super) struct PairFrame(Vec<(Slot, u32)>);

impl PairFrame {
    pub(super) fn new(slots: Vec<(Slot, u32)>) -> Result<Self> {
        let has_once = |text| slots.iter().filter(|slot| slot.0 == text).count() == 1;
        if !(has_once(Slot::First) && has_once(Slot::Second)) {
            return Err(Error::unsupported("the post_processor's template for a pair must have $A once and $B once"));
        }
        Ok(Self(slots))
    }

    pub(super) fn bert(start: u32, end: u32) -> Self {
        let (start, end) = (Slot::Mark(start), Slot::Mark(end));
        Self(vec![(start, 0), (Slot::First, 0), (end, 0), (Slot::Second, 1), (end, 1)])
    }

    /// RoBERTa's: the first text as it stands alone, a separator, and the second with its end.
    pub(super) fn untyped(Frame { before, after }: &Frame, separator: Option<u32>) -> Self {
        let marks = |ids: &[u32]| Vec::from_iter(ids.iter().copied().map(Slot::Mark));
        let (first, second) = (vec![Slot::First], vec![Slot::Second]);
        let slots = [marks(before), first, marks(after), marks(separator.as_slice()), second, marks(after)];
        Self(slots.into_iter().flatten().map(|slot| (slot, 0)).collect())
    }

    /// How many marks part the texts.
    pub(super) fn marks_between(&self) -> usize {
        self.0.split(|slot| slot.0.mark().is_none()).nth(1).map_or(0, <[_]>::len)
    }
}

impl Tokenizer {
    /// Two plain texts in one sequence of at most `limit` tokens, such as `[CLS] query [SEP] document [SEP]`.
    ///
    /// The longer text loses its end first, as in Transformers. So a text is cut only if it has over half of the room.
    pub fn encode_pair(&self, first: &str, second: &str, limit: usize) -> Result<Pair> {
        let PairFrame(slots) = self.pair_frame.as_ref().map_err(Error::clone)?;
        let marks = slots.len() - 2;
        ensure!(
            limit >= slots.len(),
            "a limit of {limit} tokens leaves no room for two texts beside the {marks} that mark them"
        );
        let (mut texts, room) = ([self.encode(first)?, self.encode(second)?], limit - marks);
        let lengths = texts.each_ref().map(Vec::len);
        let shorter = usize::from(lengths[1] < lengths[0]);
        texts[shorter].truncate(room / 2);
        texts[1 - shorter].truncate(room - lengths[shorter].min(room / 2));

        let dropped = [0, 1].map(|text| lengths[text] - texts[text].len());
        let mut pair = Pair { tokens: Vec::new(), types: Vec::new(), dropped };
        for &(slot, kind) in slots {
            match slot {
                Slot::Mark(id) => pair.tokens.push(id),
                Slot::First => pair.tokens.extend(&texts[0]),
                Slot::Second => pair.tokens.extend(&texts[1]),
            }
            pair.types.resize(pair.tokens.len(), kind);
        }
        Ok(pair)
    }
}
