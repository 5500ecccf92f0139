//! Tables in which each lane looks up two entries at a time.

use super::{LANES, Simd};
use bytemuck::cast;

/// The most entries. Every table has room for so many, so that no look-up needs a check.
const MOST: usize = 2048;

/// Two indices for each lane, all below [`MOST`]. They wait in memory, where a load costs less than an extraction.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Pairs([[u16; 2]; LANES]);

impl Pairs {
    pub(crate) const ZEROS: Self = Self([[0; 2]; LANES]);

    /// From each lane's two words.
    #[inline(always)]
    pub(crate) fn new<S: Simd>(s: S, words: S::Int) -> Self {
        Self(cast(s.store_int(s.and(words, s.splat_int((MOST as i32 - 1) * 0x0001_0001)))))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn words<S: Simd>(&self, s: S) -> S::Int {
        s.load_int(&cast(self.0))
    }
}

/// `N` entries of 32 bits, of which only every other field of `FIELD` bits is used. `N` is a multiple of 256.
pub(crate) struct Table<const N: usize, const FIELD: usize> {
    entries: [u32; MOST],
    /// Each entry with its upper half in the gaps of its lower, for a set that can permute words.
    #[cfg(target_arch = "x86_64")]
    pub(super) folded: [u16; N],
}

impl<const N: usize, const FIELD: usize> Table<N, FIELD> {
    /// The bits that half of an entry may have.
    const USED: i32 = 0xffff / ((1 << FIELD) + 1);

    pub(crate) const fn new(entries: [u32; N]) -> Self {
        assert!(N.is_multiple_of(256) && N <= MOST);
        let (mut padded, mut folded, mut index) = ([0; MOST], [0; N], 0);
        while index < N {
            assert!(entries[index] as i32 & !(Self::USED * 0x0001_0001) == 0);
            padded[index] = entries[index];
            folded[index] = (entries[index] | entries[index] >> (16 - FIELD)) as u16;
            index += 1;
        }
        Self {
            entries: padded,
            #[cfg(target_arch = "x86_64")]
            folded,
        }
    }

    /// The entries of each lane's two folded words.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn unfold<S: Simd>(s: S, words: S::Int) -> [S::Int; 2] {
        let [lower, upper] = [s.splat_int(Self::USED), s.splat_int(Self::USED << 16)];
        [
            s.or(s.and(words, lower), s.and(s.shift_left(words, 16 - FIELD), upper)),
            s.or(s.and(s.shift_right(words, 16), lower), s.and(s.shift_right(words, FIELD), upper)),
        ]
    }

    /// Loads each entry straight into its lane. Gathering instructions are no faster, and with some microcode far slower.
    #[inline(always)]
    pub(super) fn one_by_one<S: Simd>(&self, s: S, pairs: &Pairs, which: usize) -> S::Int {
        let mut found = [0; LANES];
        for lane in 0..LANES {
            // SAFETY: every index is below `MOST`.
            found[lane] = *unsafe { self.entries.get_unchecked(usize::from(pairs.0[lane][which])) };
        }
        s.pin(s.load_int(&cast(found)))
    }
}
