//! A context over several ranks.
//!
//! Rank 0 sends each request to all the others. Activations then go from rank 1 up to the highest, and on to rank 0. A
//! long input is cut into pieces, so that each rank works on one while the next works on the one before. A rank that
//! fails sends its error in place of each piece that is left, so all stay in step and rank 0's caller gets it.

use super::{Ranks, Transport};
use crate::context::Input;
use crate::{Context, ContextOptions, Model};
use std::{collections::HashMap, ops::Range, thread};
use tensorite::{DType, Error, ErrorKind, Result, StreamOptions};

/// With this many pieces for each rank, all work for four fifths of the time or more.
const PIECES_PER_RANK: usize = 4;
/// Each piece reads all the weights, so smaller ones would be bound by memory.
const SMALLEST_PIECE: usize = 64;

/// The kinds of error that keep their kind on the way. Their places here, from 1, end a message; 0 ends a result.
const KINDS: [ErrorKind; 5] =
    [ErrorKind::Internal, ErrorKind::Invalid, ErrorKind::Unsupported, ErrorKind::OutOfMemory, ErrorKind::DeviceLost];

pub(super) enum Request {
    Open { context: u64, options: ContextOptions },
    Feed { context: u64, position: usize, piece: usize, tokens: Vec<u32> },
    Grow { context: u64, length: usize, held: usize },
    Close { context: u64 },
    Stop,
}

impl Request {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let words = match *self {
            Self::Open { context, options: ContextOptions { length, batch, cache, .. } } => {
                vec![0, context, length as u64, batch as u64, cache.id().into()]
            }
            Self::Feed { context, position, piece, ref tokens } => [1, context, position as u64, piece as u64]
                .into_iter()
                .chain(tokens.iter().map(|&id| id.into()))
                .collect(),
            Self::Close { context } => vec![2, context],
            Self::Stop => vec![3],
            Self::Grow { context, length, held } => vec![4, context, length as u64, held as u64],
        };
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn from_bytes(bytes: &[u8], stream: &StreamOptions) -> Option<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        Some(match words[..] {
            [0, context, length, batch, cache] => {
                let (length, batch, cache) = (length as usize, batch as usize, DType::from_id(cache as u32)?);
                Self::Open { context, options: ContextOptions { length, batch, cache, stream: stream.clone() } }
            }
            [1, context, position, piece @ 1..=u64::MAX, ref tokens @ ..] => {
                let tokens = tokens.iter().map(|&id| id as u32).collect();
                Self::Feed { context, position: position as usize, piece: piece as usize, tokens }
            }
            [2, context] => Self::Close { context },
            [3] => Self::Stop,
            [4, context, length, held] => Self::Grow { context, length: length as usize, held: held as usize },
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

/// The other ranks' parts of one of rank 0's contexts.
pub(crate) struct Upstream {
    ranks: Ranks,
    context: u64,
    batch: usize,
}

impl Upstream {
    pub(crate) fn open(ranks: &Ranks, options: &ContextOptions) -> Result<Self> {
        let upstream = Self { ranks: ranks.clone(), context: ranks.next_context(), batch: options.batch };
        upstream.ask_each(&Request::Open { context: upstream.context, options: options.clone() }).map(|()| upstream)
    }

    /// If only some fail, the others keep their larger caches, which does no harm.
    pub(crate) fn grow(&self, length: usize, held: usize) -> Result<()> {
        self.ask_each(&Request::Grow { context: self.context, length, held })
    }

    /// For a request that each rank answers with nothing, or with an error.
    fn ask_each(&self, request: &Request) -> Result<()> {
        let mut answers = Vec::new();
        self.ask(request, |transport| {
            (1..self.ranks.count()).try_for_each(|rank| receive(transport, rank).map(|answer| answers.push(answer)))
        })?;
        answers.into_iter().try_for_each(|answer| answer.map(drop))
    }

    /// Has the others compute their layers, and gives `finish` each piece's range and activations as they arrive.
    pub(crate) fn feed(
        &self,
        tokens: &[u32],
        position: usize,
        mut finish: impl FnMut(Range<usize>, &[f32]) -> Result<()>,
    ) -> Result<()> {
        // Powers of two keep the sizes few, and so the plans.
        let piece = (tokens.len() / (PIECES_PER_RANK * self.ranks.count())).max(SMALLEST_PIECE);
        let piece = self.batch.min(1 << piece.ilog2());
        self.ask(&Request::Feed { context: self.context, position, piece, tokens: tokens.to_vec() }, |transport| {
            let mut outcome = Ok(());
            for range in pieces(tokens.len(), piece) {
                let hidden = receive(transport, self.ranks.count() - 1)?;
                outcome = outcome.and_then(|()| finish(range, &hidden?));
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
            match Request::from_bytes(&transport.receive(0)?, stream).ok_or_else(|| out_of_step(0))? {
                Request::Open { context, options } => {
                    let opened = Context::of_own_layers(self, &options).map(|new| contexts.insert(context, new));
                    send(transport, 0, opened.map_err(blame).as_ref().map(|_| &[][..]))?;
                }
                Request::Feed { context, position, piece, tokens } => {
                    let (context, mut failure) = (contexts.get_mut(&context).ok_or_else(|| out_of_step(0))?, None);
                    for range in pieces(tokens.len(), piece) {
                        let hidden = if own > 1 { receive(transport, own - 1)? } else { Ok(Vec::new()) };
                        let result = failure.take().map_or(hidden, Err).and_then(|hidden| {
                            let input =
                                if own > 1 { Input::Hidden(&hidden) } else { Input::Tokens(&tokens[range.clone()]) };
                            context.pass_on(input, position + range.start).map_err(blame)
                        });
                        send(transport, (own + 1) % ranks.count(), result.as_ref().copied())?;
                        failure = result.err();
                    }
                }
                Request::Grow { context, length, held } => {
                    let grown = contexts.get_mut(&context).ok_or_else(|| out_of_step(0))?.grow_own_layers(length, held);
                    send(transport, 0, grown.map_err(blame).as_ref().map(|()| &[][..]))?;
                }
                Request::Close { context } => drop(contexts.remove(&context)),
                Request::Stop => return Ok(()),
            }
        }
    }
}
