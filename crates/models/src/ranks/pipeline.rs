//! A runner over several ranks.
//!
//! Rank 0 sends each request to all the others. Activations then go from rank 1 up to the highest, and on to rank 0. A
//! long input is cut into pieces, so that each rank works on one while the next works on the one before. A rank that
//! fails sends its error in place of each piece that is left, so all stay in step and rank 0's caller gets it.

use super::{Ranks, Transport};
use crate::runner::{Room, Runner, Sizes, step::Shape, step::Step};
use crate::{Model, cache::Capacity};
use std::{borrow::Cow, collections::HashMap, iter, ops::Range, thread};
use tensorite::{DType, Error, ErrorKind, Result, StreamOptions};

/// With this many pieces for each rank, all work for four fifths of the time or more.
const PIECES_PER_RANK: usize = 4;
/// Each piece reads all the weights, so smaller ones would be bound by memory.
const SMALLEST_PIECE: usize = 64;

/// The kinds of error that keep their kind on the way. Their places here, from 1, end a message; 0 ends a result.
const KINDS: [ErrorKind; 5] =
    [ErrorKind::Internal, ErrorKind::Invalid, ErrorKind::Unsupported, ErrorKind::OutOfMemory, ErrorKind::DeviceLost];

pub(super) enum Request<'a> {
    Open { context: u32, sizes: Sizes },
    Run { context: u32, steps: Cow<'a, [Step]> },
    Grow { context: u32, capacity: Capacity, held: usize },
    Rooms { context: u32, largest: Shape },
    Close { context: u32 },
    Stop,
}

impl Request<'_> {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        // Only a batch can be larger, and no step has that many tokens.
        let word = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let cache = |capacity: Capacity| [&[capacity.dtype.id()], &capacity.sizes().map(word)[..]].concat();
        let with = |mut words: Vec<u32>, steps: &[Step]| {
            steps.iter().for_each(|step| step.encode(&mut words));
            words
        };
        let words = match *self {
            Self::Open { context, sizes: Sizes { capacity, batch, plans, .. } } => {
                [vec![0, context, word(batch), word(plans)], cache(capacity)].concat()
            }
            Self::Run { context, ref steps } => with(vec![1, context], steps),
            Self::Close { context } => vec![2, context],
            Self::Stop => vec![3],
            Self::Grow { context, capacity, held } => [vec![4, context, word(held)], cache(capacity)].concat(),
            Self::Rooms { context, largest } => with(vec![5, context], &[Step { shape: largest, inputs: Vec::new() }]),
        };
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let cache = |words: &[u32]| {
            let [dtype, sizes @ ..] = <[u32; 4]>::try_from(words).ok()?;
            Some(Capacity::new(DType::from_id(dtype)?, sizes.map(|size| size as usize)))
        };
        Some(match words[..] {
            [0, context, batch, plans, ref rest @ ..] => Self::Open {
                context,
                sizes: Sizes { capacity: cache(rest)?, batch: batch as usize, plans: plans as usize, drafts: false },
            },
            [1, context, ref rest @ ..] => {
                let mut rest = rest;
                let steps = iter::from_fn(|| (!rest.is_empty()).then(|| Step::decode(&mut rest)));
                Self::Run { context, steps: steps.collect::<Option<_>>()? }
            }
            [2, context] => Self::Close { context },
            [3] => Self::Stop,
            [4, context, held, ref rest @ ..] => Self::Grow { context, capacity: cache(rest)?, held: held as usize },
            [5, context, ref rest @ ..] => Self::Rooms { context, largest: Step::decode(&mut &*rest)?.shape },
            _ => return None,
        })
    }
}

fn send(transport: &mut dyn Transport, to: usize, result: Result<&[f32], &Error>) -> Result<()> {
    let message: Vec<_> = match result {
        Ok(values) => values.iter().flat_map(|value| value.to_le_bytes()).chain([0]).collect(),
        Err(error) => {
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            error.to_string().bytes().chain([kind as u8 + 1]).collect()
        }
    };
    transport.send(to, &message)
}

/// The outer error is the transport's, and the inner one the sender's.
fn receive(transport: &mut dyn Transport, from: usize) -> Result<Result<Vec<f32>>> {
    Ok(match transport.receive(from)?.split_last() {
        Some((0, bytes)) => Ok(bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()),
        Some((&kind, text)) if usize::from(kind) <= KINDS.len() => {
            Err(Error::new(KINDS[usize::from(kind) - 1], String::from_utf8_lossy(text)))
        }
        _ => return Err(out_of_step(from)),
    })
}

fn out_of_step(rank: usize) -> Error {
    Error::malformed(format!("rank {rank} sent a message that makes no sense here: do all ranks run the same program?"))
}

pub(crate) fn pieces(count: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(piece).map(move |start| start..count.min(start.saturating_add(piece)))
}

/// The other ranks' parts of one of rank 0's runners.
pub(crate) struct Upstream {
    ranks: Ranks,
    context: u32,
}

impl Upstream {
    pub(crate) fn open(ranks: &Ranks, sizes: Sizes) -> Result<Self> {
        let upstream = Self { ranks: ranks.clone(), context: ranks.next_context() };
        upstream.ask_each(&Request::Open { context: upstream.context, sizes }).map(|_| upstream)
    }

    /// If only some fail, the others keep their larger caches, which does no harm.
    pub(crate) fn grow(&self, capacity: Capacity, held: usize) -> Result<()> {
        self.ask_each(&Request::Grow { context: self.context, capacity, held }).map(drop)
    }

    pub(crate) fn rooms(&self, largest: Shape) -> Result<Vec<Room>> {
        let values = self.ask_each(&Request::Rooms { context: self.context, largest })?;
        Ok(values.as_chunks::<4>().0.iter().map(|&[bytes, costs @ ..]| Room { bytes, costs }).collect())
    }

    /// For a request that each rank answers for itself. Gives all their values, or the first error.
    fn ask_each(&self, request: &Request) -> Result<Vec<f32>> {
        let mut answers = Vec::new();
        self.ask(request, |transport| {
            (1..self.ranks.count()).try_for_each(|rank| receive(transport, rank).map(|answer| answers.push(answer)))
        })?;
        Ok(answers.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// The length of the pieces that keep all ranks busy with so many tokens.
    pub(crate) fn piece(&self, tokens: usize) -> usize {
        // Powers of two keep the sizes few, and so the plans.
        1 << (tokens / (PIECES_PER_RANK * self.ranks.count())).max(SMALLEST_PIECE).ilog2()
    }

    /// Has the others compute their layers, and gives `finish` each step's activations as they arrive.
    pub(crate) fn run(&self, steps: &[Step], mut finish: impl FnMut(&Step, &[f32]) -> Result<()>) -> Result<()> {
        self.ask(&Request::Run { context: self.context, steps: steps.into() }, |transport| {
            let mut outcome = Ok(());
            for step in steps {
                let hidden = receive(transport, self.ranks.count() - 1)?;
                outcome = outcome.and_then(|()| finish(step, &hidden?));
            }
            outcome
        })
    }

    fn ask(&self, request: &Request, listen: impl FnOnce(&mut dyn Transport) -> Result<()>) -> Result<()> {
        let (message, mut transport) = (request.to_bytes(), self.ranks.transport());
        (1..self.ranks.count()).try_for_each(|rank| transport.send(rank, &message))?;
        listen(&mut **transport)
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        // A panic may have cut an exchange short. The others would then be sending too, and nobody receiving.
        if thread::panicking() {
            return;
        }
        if let Err(error) = self.ask(&Request::Close { context: self.context }, |_| Ok(())) {
            tracing::debug!("the other ranks keep a context: {error}");
        }
    }
}

impl Model {
    /// On a rank other than 0, computes its layers for rank 0's contexts until it is [dismissed](Ranks::dismiss).
    ///
    /// What goes wrong in a context is reported on rank 0. This fails only if the transport does.
    pub fn serve(&self, stream: &StreamOptions) -> Result<()> {
        let ranks = self.layout.ranks.as_ref().filter(|ranks| ranks.own() > 0);
        let ranks = ranks.ok_or_else(|| Error::invalid("only a model that was placed on a rank above 0 serves"))?;
        let (own, transport, mut contexts) = (ranks.own(), &mut **ranks.transport(), HashMap::new());
        let blame = |error: Error| error.context(format_args!("rank {own}"));
        loop {
            match Request::from_bytes(&transport.receive(0)?).ok_or_else(|| out_of_step(0))? {
                Request::Open { context, sizes } => {
                    let opened = Runner::of_own_layers(self, sizes, stream).map(|new| contexts.insert(context, new));
                    send(transport, 0, opened.map_err(blame).as_ref().map(|_| &[][..]))?;
                }
                Request::Run { context, steps } => {
                    let (runner, mut failure) = (contexts.get_mut(&context).ok_or_else(|| out_of_step(0))?, None);
                    for step in steps.iter() {
                        let hidden = if own > 1 { receive(transport, own - 1)? } else { Ok(Vec::new()) };
                        let hidden = failure.take().map_or(hidden, Err);
                        let result = hidden.and_then(|hidden| runner.pass_on(step, &hidden).map_err(blame));
                        send(transport, (own + 1) % ranks.count(), result.as_deref())?;
                        failure = result.err();
                    }
                }
                Request::Grow { context, capacity, held } => {
                    let grown = contexts.get_mut(&context).ok_or_else(|| out_of_step(0))?.grow(capacity, held);
                    send(transport, 0, grown.map_err(blame).as_ref().map(|()| &[][..]))?;
                }
                Request::Rooms { context, largest } => {
                    let rooms = contexts.get_mut(&context).ok_or_else(|| out_of_step(0))?.rooms(largest);
                    let values = |room: Room| [room.bytes].into_iter().chain(room.costs);
                    let values = rooms.map(|rooms| Vec::from_iter(rooms.into_iter().flat_map(values)));
                    send(transport, 0, values.map_err(blame).as_deref())?;
                }
                Request::Close { context } => drop(contexts.remove(&context)),
                Request::Stop => return Ok(()),
            }
        }
    }
}
