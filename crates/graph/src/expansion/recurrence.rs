//! Recurrences from gathers and arithmetic. Which tokens form a sequence is data, so every choice is too.

use crate::ops::MAX_ROUNDS;
use crate::{Padding, Value};
use tensorite_base::{DType, Gives, Recurrence, Result, ensure};

/// With several sequences, so many tokens' states are kept before those that end a sequence are picked out.
const KEPT_STATES: usize = 16;

/// Where the sequences lie among the tokens, as whole numbers in `f32`.
struct Spans<'g> {
    starts: Value<'g>,
    /// Just past each one's last token.
    ends: Value<'g>,
    /// For each token, its sequence, and how many tokens of that come before it.
    owners: Value<'g>,
    offsets: Value<'g>,
}

impl<'g> Spans<'g> {
    fn new(starts: Value<'g>, tokens: usize) -> Result<Self> {
        let places = starts.graph.arange(tokens)?;
        let ends = starts.slice(0, 1..)?.pad(0, 0, 1, Padding::Value(tokens as f32))?;
        let owners = ((places + 1.0)?.unsqueeze(1)? - starts.slice(0, 1..)?)?.is_positive()?.sum(1)?.squeeze(1)?;
        let offsets = (places - starts.unsqueeze(1)?.rows_at(owners)?.squeeze(1)?)?;
        Ok(Self { starts, ends, owners, offsets })
    }
}

pub(super) fn expand<'g>(op: Recurrence, gives: Gives, inputs: &[Value<'g>]) -> Result<Value<'g>> {
    let (own, &[states, starts, from, to]) = inputs.split_last_chunk().expect("the op has checked its inputs");
    let (graph, tokens, count, slots) = (states.graph, own[0].len(0)?, starts.len(0)?, states.len(0)?);
    if count == 0 {
        return Ok(if gives == Gives::States {
            states
        } else {
            own[if op == Recurrence::Convolution { 0 } else { 3 }]
        });
    }
    let (from, to) = (from.cast(DType::F32)?, to.cast(DType::F32)?);
    let (spans, indices) = (Spans::new(starts.cast(DType::F32)?, tokens)?, graph.arange(count)?);

    // Starts out of order and slots that do not exist must fail the run, so they push an id out of range.
    let misplaced = ((spans.starts - spans.ends)?.relu()? + spans.starts.slice(0, ..1)?.abs())?;
    let faults = ((misplaced + (to + 1.0)?.neg()?.relu())? + (to + (1.0 - slots as f32))?.relu())?;
    let is_fresh = (from + 1.0)?.is_zero()?;
    let sources = ((from + is_fresh)? + faults * (slots + 1) as f32)?;
    let stored = if slots == 0 { states.pad(0, 0, 1, Padding::ZEROS)? } else { states }.rows_at(sources)?;
    let first = stored.pad(0, 1, 0, Padding::ZEROS)?.rows_at(((1.0 - is_fresh)? * (indices + 1.0))?)?;

    let (results, last) = match op {
        Recurrence::Convolution => convolution(own[0], own[1], first, &spans)?,
        Recurrence::Linear { scale } | Recurrence::Delta { scale } => {
            let (results, last) = matrices(matches!(op, Recurrence::Delta { .. }), own, first, &spans)?;
            ((results * scale)?, last)
        }
        _ => return Err(tensorite_base::Error::unsupported(format!("{op:?} has no expansion"))),
    };
    if gives == Gives::Results {
        return Ok(results);
    }
    let places = graph.arange(slots)?;
    let is_named = (places.unsqueeze(1)? - to)?.is_zero()?;
    let writers = (is_named * indices)?.sum(1)?.squeeze(1)?.clamp(0.0, (count - 1) as f32)?;
    let rows = is_named.sum(1)?.squeeze(1)?.is_positive()?.choose((writers + slots as f32)?, places)?;
    states.concat(0, &[last])?.rows_at(rows)
}

/// Each token's results and each sequence's last state. All tokens are computed at once.
fn convolution<'g>(
    x: Value<'g>,
    weights: Value<'g>,
    first: Value<'g>,
    spans: &Spans<'g>,
) -> Result<(Value<'g>, Value<'g>)> {
    let (graph, count, channels, tail) = (x.graph, first.len(0)?, first.len(1)?, first.len(2)?);
    let history = first.transpose(1, 2)?.reshape(&[count * tail, channels])?.concat(0, &[x])?;
    // For each of some places among the tokens, `len` rows from the oldest that a state would hold there.
    let windows = |places: Value<'g>, owners: Value<'g>, offsets: Value<'g>, len: usize| {
        let (taps, windows) = (graph.arange(len)?, places.len(0)?);
        let within = (offsets.unsqueeze(1)? + taps)?;
        let of_tokens = ((places + (count * tail) as f32)?.unsqueeze(1)? + (taps - tail as f32))?;
        let of_states = ((owners * tail as f32)?.unsqueeze(1)? + within)?;
        let rows = (tail as f32 - within)?.is_positive()?.choose(of_states, of_tokens)?;
        history.rows_at(rows.reshape(&[windows * len])?)?.reshape(&[windows, len, channels])
    };
    let seen = windows(graph.arange(x.len(0)?)?, spans.owners, spans.offsets, tail + 1)?;
    let last = windows(spans.ends, graph.arange(count)?, (spans.ends - spans.starts)?, tail)?;
    Ok(((seen * weights.transpose(0, 1)?)?.sum(1)?.squeeze(1)?, last.transpose(1, 2)?))
}

/// Likewise, token by token. The heads are one axis here.
fn matrices<'g>(
    is_delta: bool,
    own: &[Value<'g>],
    first: Value<'g>,
    spans: &Spans<'g>,
) -> Result<(Value<'g>, Value<'g>)> {
    let (shape, tokens, count) = (first.shape(), own[0].len(0)?, first.len(0)?);
    ensure!(tokens <= MAX_ROUNDS, "a recurrence is unrolled for at most {MAX_ROUNDS} tokens, and has {tokens}");
    let (axis, indices) = (shape.len() - 2, first.graph.arange(count)?);
    let heads = shape[1..axis].iter().product();
    let flat = |x: Value<'g>| x.regroup(1..axis, &[heads]);
    let (queries, keys, decays) = (flat(own[0])?, flat(own[1])?, flat(own[2].exp()?)?);
    let (values, rates, first) = (flat(own[3])?, flat(own[4])?.unsqueeze(2)?, flat(first)?);
    let values = if is_delta { values } else { (values * rates)? };
    let (owners, is_first) = (spans.owners.cast(DType::I32)?, spans.offsets.is_zero()?.cast(DType::I32)?);

    let (mut state, mut last, mut results, mut kept) = (first.slice(0, ..1)?, first, Vec::new(), Vec::new());
    for token in 0..tokens {
        let at = |x: Value<'g>| x.slice(0, token..=token);
        if count > 1 {
            state = state.concat(0, &[first.get_rows(at(owners)?)?])?.get_rows(at(is_first)?)?;
        }
        state = state.remember(at(keys)?, at(values)?, at(decays)?, is_delta.then_some(at(rates)?))?;
        results.push(state.recall(at(queries)?)?);
        kept.push(state);
        if count == 1 {
            last = state;
        } else if kept.len() == KEPT_STATES || token + 1 == tokens {
            // Counted from 1, where each sequence's last token is among those kept.
            let place = (spans.ends - (token + 1 - kept.len()) as f32)?;
            let is_here = (place.is_positive()? * ((kept.len() + 1) as f32 - place)?.is_positive())?;
            let is_here = (is_here * (spans.ends - spans.starts)?.is_positive())?;
            last = last.concat(0, &kept)?.rows_at(is_here.choose((place + (count - 1) as f32)?, indices)?)?;
            kept.clear();
        }
    }
    let results = results.split_first().map_or(Ok(values), |(head, rest)| head.concat(0, rest))?;
    Ok((results.reshape(&own[3].shape())?, last.reshape(&shape)?))
}
