//! One run of a model's layers. Its [`Shape`] chooses the graph, and all else is data.

use crate::Logits;
use tensorite_families::Architecture;

/// This plus a row stands for the token that the device is drawing from that row of the step before.
pub const PENDING: u32 = 1 << 31;

pub(crate) const TOKENS: &str = "tokens";
pub(crate) const POSITIONS: &str = "positions";
/// The tokens whose logits are wanted, if they are [listed](Rows::Listed).
pub(crate) const ROWS: &str = "rows";
/// For each token, those before it that its n-grams reach, oldest first, or -1. Only the host reads it.
pub(crate) const HISTORY: &str = "history";
/// Each token's first and last key, the slot for its own, the page table, and the ranges of [lone](Shape::lone) tokens:
/// in layers without a window, and with one.
pub(crate) const KEYS: [&str; 4] = ["ranges", "slots", "pages", "lone_ranges"];
pub(crate) const WINDOW_KEYS: [&str; 4] = ["window_ranges", "window_slots", "window_pages", "window_lone_ranges"];
/// Each sequence's first token, and the slots in which its recurrent layers start and end.
pub(crate) const STATES: [&str; 3] = ["state_starts", "state_from", "state_to"];

/// In the order that numbers them for other ranks.
const INPUTS: [&[&str]; 4] = [&[TOKENS, POSITIONS, ROWS, HISTORY], &KEYS, &WINDOW_KEYS, &STATES];

/// The tokens whose logits a graph gives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rows {
    None,
    Last,
    All,
    /// So many, which are fewer than all.
    Listed(usize),
}

/// How attention finds a token's keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    /// They fill the slots up to its position.
    Causal,
    /// They are a range of those.
    Ranges,
    /// They are a range of the keys in a table of so many pages.
    Paged { page: usize, pages: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Shape {
    pub(crate) tokens: usize,
    pub(crate) rows: Rows,
    pub(crate) keys: Keys,
    /// `None` if no window is shorter than the sequences.
    pub(crate) window_keys: Option<Keys>,
    /// How many the recurrent layers see.
    pub(crate) sequences: usize,
    /// A token that is its sequence's only one shares no key with its neighbours, and attends as a batch of its own.
    pub(crate) lone: Lone,
    pub(crate) pass: Pass,
    /// Whether its sequences have LongRoPE's second table.
    pub(crate) is_long: bool,
}

/// Which layers a step runs. Ranks have only plain ones.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    Plain,
    /// Likewise, but it also gives every token's hidden state, for the draft layer to follow.
    Followed,
    /// That layer alone.
    Draft,
}

/// Where a step has such tokens.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lone {
    None,
    All,
    /// Among the first so many. A token has its range in one of the two inputs, and an empty one in the other.
    Among(usize),
}

impl Shape {
    /// For one sequence whose slots are its positions.
    pub(crate) fn in_order(tokens: usize, logits: Logits, window_keys: Option<Keys>) -> Self {
        let rows = match logits {
            Logits::None => Rows::None,
            Logits::All if tokens > 1 => Rows::All,
            _ => Rows::Last,
        };
        Self {
            tokens,
            rows,
            keys: Keys::Causal,
            window_keys,
            sequences: 1,
            lone: Lone::None,
            pass: Pass::Plain,
            is_long: false,
        }
    }

    pub(crate) fn row_count(&self) -> usize {
        match self.rows {
            Rows::None => 0,
            Rows::Last => 1,
            Rows::All => self.tokens,
            Rows::Listed(count) => count,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) shape: Shape,
    /// The graph's inputs. A page table may be shorter than the shape's, since no query sees the rest.
    pub(crate) inputs: Vec<(&'static str, Vec<i32>)>,
}

impl Step {
    pub(crate) fn input(&mut self, name: &'static str) -> &mut Vec<i32> {
        let index = self.inputs.iter().position(|(own, _)| *own == name).unwrap_or_else(|| {
            self.inputs.push((name, Vec::new()));
            self.inputs.len() - 1
        });
        &mut self.inputs[index].1
    }

    pub(crate) fn get(&self, name: &str) -> &[i32] {
        self.inputs.iter().find(|(own, _)| *own == name).map_or(&[], |(_, values)| values)
    }

    /// Adds tokens that follow `past` in their sequence. Ids and positions fit, as a model's sizes do.
    pub(crate) fn push(&mut self, model: &Architecture, past: &[u32], tokens: &[u32]) {
        self.input(TOKENS).extend(tokens.iter().map(|&id| id as i32));
        self.input(POSITIONS).extend((past.len()..past.len() + tokens.len()).map(|position| position as i32));
        if let Some(ngrams) = &model.ngrams {
            let id = |at: usize| *past.get(at).unwrap_or_else(|| &tokens[at - past.len()]) as i32;
            let before = |at: usize| (1..ngrams.longest()).rev().map(move |back| at.checked_sub(back).map_or(-1, id));
            self.input(HISTORY).extend((past.len()..past.len() + tokens.len()).flat_map(before));
        }
    }

    /// Appends it to a message for another rank.
    pub(crate) fn encode(&self, words: &mut Vec<u32>) {
        let Shape { tokens, rows, keys, window_keys, sequences, lone, is_long, .. } = self.shape;
        let rows = [Rows::None, Rows::Last, Rows::All].iter().position(|&own| own == rows).unwrap_or(3);
        let keys = [Some(keys), window_keys].map(|keys| match keys {
            None => [0, 0],
            Some(Keys::Causal) => [0, 1],
            Some(Keys::Ranges) => [0, 2],
            Some(Keys::Paged { page, pages }) => [page, pages],
        });
        let lone = match lone {
            Lone::None => 0,
            Lone::All => 1,
            Lone::Among(count) => 2 + count,
        };
        let head = [tokens, rows, self.shape.row_count(), sequences, self.inputs.len(), lone, is_long.into()];
        words.extend(head.iter().chain(keys.as_flattened()).map(|&word| word as u32));
        for (name, values) in &self.inputs {
            let number = INPUTS.concat().iter().position(|own| own == name).expect("all inputs are listed");
            words.extend([number as u32, values.len() as u32]);
            words.extend(values.iter().map(|&value| value as u32));
        }
    }

    /// Takes one from the start of a message.
    pub(crate) fn decode(words: &mut &[u32]) -> Option<Self> {
        let head = <[u32; 11]>::try_from(words.split_off(..11)?).ok()?.map(|word| word as usize);
        let [tokens, rows, row_count, sequences, count, lone, is_long, ..] = head;
        let lone = [Lone::None, Lone::All].get(lone).copied().unwrap_or_else(|| Lone::Among(lone - 2));
        let [keys, window_keys] = [7, 9].map(|at| match head[at..at + 2] {
            [0, 1] => Some(Keys::Causal),
            [0, 2] => Some(Keys::Ranges),
            [page @ (1..), pages] => Some(Keys::Paged { page, pages }),
            _ => None,
        });
        let rows = *[Rows::None, Rows::Last, Rows::All, Rows::Listed(row_count)].get(rows)?;
        let inputs = (0..count).map(|_| {
            let (number, len) = (*words.split_off_first()? as usize, *words.split_off_first()? as usize);
            Some((*INPUTS.concat().get(number)?, words.split_off(..len)?.iter().map(|&word| word as i32).collect()))
        });
        let inputs = inputs.collect::<Option<_>>()?;
        Some(Self {
            shape: Shape {
                tokens,
                rows,
                keys: keys?,
                window_keys,
                sequences,
                lone,
                pass: Pass::Plain,
                is_long: is_long != 0,
            },
            inputs,
        })
    }
}
