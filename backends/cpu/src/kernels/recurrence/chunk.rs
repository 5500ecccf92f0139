//! The arithmetic of a few tokens on a head's matrix `S`, with one update of `S` for all of them.
//!
//! Token `t` adds `changeₜ ⊗ keyₜ`. So what a later token reads from the state is what it would read from the
//! chunk's first `S`, plus the earlier changes, each times the overlap of their keys with its own key or query
//! (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"). Decays are only ever multiplied, never divided out, so one
//! that underflows is harmless, and each column may have its own.

use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, math, prefetch};

/// Tokens in a chunk: with AVX2, their sums take twelve of the sixteen registers.
pub(super) const TOKENS: usize = 6;

/// A number for each token, and each of a strip's 16 rows.
pub(super) type ByToken = [Floats; TOKENS];

/// How a strip of 16 rows of `S` lies in scratch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// As in memory, which suits a few tokens.
    ByRows,
    /// With a row in each lane, so that no sum is horizontal.
    ByColumns,
}

/// Vectors are padded with zeros, and stored so that all tokens' parts for the same 16 columns are neighbours.
pub(super) struct Chunk<'a> {
    pub len: usize,
    is_delta: bool,
    /// The product of all tokens' decays.
    decay: &'a mut [Floats],
    /// Times the decays up to their own token: what they read the first `S` with.
    keys: &'a mut [ByToken],
    queries: &'a mut [ByToken],
    /// Times the decays after their own token: what is left of them in the last `S`.
    written_keys: &'a mut [ByToken],
    /// Each token's key and query, times the written keys as they were at that token.
    key_overlaps: [[f32; TOKENS]; TOKENS],
    query_overlaps: [[f32; TOKENS]; TOKENS],
    rates: [f32; TOKENS],
}

impl<'a> Chunk<'a> {
    pub(super) fn bytes(vectors: usize) -> usize {
        Scratch::size::<Floats>(vectors) + 3 * Scratch::size::<ByToken>(vectors)
    }

    pub(super) fn new(scratch: &mut Scratch<'a>, vectors: usize, is_delta: bool) -> Self {
        let [keys, queries, written_keys] = [(); 3].map(|()| scratch.take(vectors));
        let (decay, (key_overlaps, query_overlaps, rates)) = (scratch.take(vectors), Default::default());
        Self { len: 0, is_delta, decay, keys, queries, written_keys, key_overlaps, query_overlaps, rates }
    }

    /// Starts a chunk of so many tokens.
    pub(super) fn clear(&mut self, tokens: usize) {
        self.len = 0;
        self.decay.fill([1.0; LANES]);
        if tokens < TOKENS {
            self.written_keys.fill(ByToken::default());
        }
    }

    /// Adds a token.
    #[inline(always)]
    pub(super) fn push<S: Simd>(&mut self, s: S, [query, key, decay]: [&[Floats]; 3], rate: f32) {
        let (token, vectors) = (self.len, self.decay.len());
        for vector in 0..vectors {
            let so_far = s.mul(s.load(&self.decay[vector]), s.load(&decay[vector]));
            self.decay[vector] = s.store(so_far);
            self.keys[vector][token] = s.store(s.mul(so_far, s.load(&key[vector])));
            self.queries[vector][token] = s.store(s.mul(so_far, s.load(&query[vector])));
            self.written_keys[vector][token] = key[vector];
        }
        for earlier in 0..=token {
            let (mut with_key, mut with_query) = (s.zero(), s.zero());
            for vector in 0..vectors {
                let mut written = s.load(&self.written_keys[vector][earlier]);
                if earlier < token {
                    written = s.mul(written, s.load(&decay[vector]));
                    self.written_keys[vector][earlier] = s.store(written);
                }
                with_key = s.mul_add(written, s.load(&key[vector]), with_key);
                with_query = s.mul_add(written, s.load(&query[vector]), with_query);
            }
            [self.key_overlaps[token][earlier], self.query_overlaps[token][earlier], _, _] =
                s.sum_each([with_key, with_query, with_key, with_query]);
        }
        (self.rates[token], self.len) = (rate, token + 1);
    }

    /// Takes a strip with so many rows through the chunk, and replaces the tokens' values by their results.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&self, s: S, order: Order, rows: usize, strip: &mut [Floats], values: &mut ByToken) {
        let (mut read, mut changes) = ([ByToken::default(); 2], ByToken::default());
        for (vectors, read) in [&*self.queries, &*self.keys].into_iter().zip(&mut read).take(1 + self.is_delta as usize)
        {
            match order {
                Order::ByRows => read_rows(s, strip, rows, vectors, &mut read[..self.len]),
                Order::ByColumns => read_columns(s, strip, vectors, read),
            }
        }
        for token in 0..self.len {
            let mut change = s.load(&values[token]);
            if self.is_delta {
                change = s.sub(change, combine(s, &read[1][token], &changes[..token], &self.key_overlaps[token]));
            }
            changes[token] = s.store(s.mul(change, s.splat(self.rates[token])));
            values[token] = s.store(combine(s, &read[0][token], &changes[..=token], &self.query_overlaps[token]));
        }
        match order {
            Order::ByRows => self.write_rows(s, strip, rows, &changes),
            Order::ByColumns => self.write_columns(s, strip, &changes),
        }
    }

    /// It asks for the second half of the strip that follows.
    #[inline(always)]
    fn write_rows<S: Simd>(&self, s: S, strip: &mut [Floats], rows: usize, changes: &ByToken) {
        let (vectors, next) = (self.decay.len(), strip.as_ptr_range().end.cast::<u8>());
        for row in 0..rows {
            (0..vectors.div_ceil(2))
                .for_each(|line| prefetch(next.wrapping_add(32 * (LANES + row) * vectors + 64 * line)));
            let own = &mut strip[row * vectors..][..vectors];
            let change = s.splat(changes[0][row]);
            for ((state, decay), keys) in own.iter_mut().zip(&*self.decay).zip(&*self.written_keys) {
                *state = s.store(s.mul_add(change, s.load(&keys[0]), s.mul(s.load(state), s.load(decay))));
            }
            for token in 1..self.len.min(TOKENS) {
                let change = s.splat(changes[token][row]);
                for (state, keys) in own.iter_mut().zip(&*self.written_keys) {
                    *state = s.store(s.mul_add(change, s.load(&keys[token]), s.load(state)));
                }
            }
        }
    }

    #[inline(always)]
    fn write_columns<S: Simd>(&self, s: S, strip: &mut [Floats], changes: &ByToken) {
        let changes = array!(token < TOKENS => s.load(&changes[token]));
        let groups = strip.as_chunks_mut::<LANES>().0.iter_mut();
        for ((columns, decay), keys) in groups.zip(&*self.decay).zip(&*self.written_keys) {
            for column in 0..LANES {
                let mut state = s.mul(s.load(&columns[column]), s.splat(decay[column]));
                for token in 0..TOKENS {
                    state = s.mul_add(changes[token], s.splat(keys[token][column]), state);
                }
                columns[column] = s.store(s.pin_float(state));
            }
        }
    }
}

/// `start`, plus each vector times its factor.
#[inline(always)]
fn combine<S: Simd>(s: S, start: &Floats, vectors: &[Floats], factors: &[f32]) -> S::Float {
    let mut sum = s.load(start);
    for (vector, &factor) in vectors.iter().zip(factors) {
        sum = s.mul_add(s.load(vector), s.splat(factor), sum);
    }
    sum
}

/// The product of each row with each token's vector. It asks for the first half of the strip that follows.
#[inline(always)]
fn read_rows<S: Simd>(s: S, strip: &[Floats], rows: usize, vectors: &[ByToken], products: &mut [Floats]) {
    let next = strip.as_ptr_range().end.cast::<u8>();
    for (token, products) in products.iter_mut().enumerate().take(TOKENS) {
        for (group, products) in products.as_chunks_mut::<4>().0.iter_mut().enumerate().take(rows.div_ceil(4)) {
            let own = array!(row < 4 => &strip[(4 * group + row).min(rows - 1) * vectors.len()..][..vectors.len()]);
            let mut sums = [s.zero(); 4];
            for (index, vector) in vectors.iter().enumerate() {
                (0..2).for_each(|line| prefetch(next.wrapping_add(64 * (2 * (group * vectors.len() + index) + line))));
                for row in 0..4 {
                    sums[row] = s.mul_add(s.load(&own[row][index]), s.load(&vector[token]), sums[row]);
                }
            }
            *products = s.sum_each(sums);
        }
    }
}

#[inline(always)]
fn read_columns<S: Simd>(s: S, strip: &[Floats], vectors: &[ByToken], products: &mut ByToken) {
    let mut sums = [s.zero(); TOKENS];
    for (columns, vectors) in strip.as_chunks::<LANES>().0.iter().zip(vectors) {
        for column in 0..LANES {
            let state = s.load(&columns[column]);
            for token in 0..TOKENS {
                sums[token] = s.pin_float(s.mul_add(state, s.splat(vectors[token][column]), sums[token]));
            }
        }
    }
    *products = array!(token < TOKENS => s.store(sums[token]));
}

/// Turns log-decays into decays. If `is_shared`, the first stands for all.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(s: S, decays: &mut [Floats], is_shared: bool) {
    if let Some(first) = decays.first().filter(|_| is_shared) {
        return decays.fill(s.store(math::exp(s, s.splat(first[0]))));
    }
    for decay in decays {
        *decay = s.store(math::exp(s, s.load(decay)));
    }
}
