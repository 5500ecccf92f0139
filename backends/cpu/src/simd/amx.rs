//! Intel AMX: eight registers of 16 rows, and an instruction that multiplies two of them into a third.
//!
//! It wants its second operand with a row of weights in each lane, four bytes deep, which is what a panel is.

use super::{Avx512, Bytes, LANES};
use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

/// Tokens in one product: two registers' rows.
pub(crate) const TOKENS: usize = 2 * LANES;

/// For each token, its sums with two panels.
pub(crate) type Products = [[Bytes; 2]; TOKENS];

/// Proof of AMX for bytes and for `bf16`, and of the operating system's permission.
#[derive(Clone, Copy)]
pub(crate) struct Amx {
    pub simd: Avx512,
    _proof: (),
}

impl Amx {
    pub(crate) fn detect(simd: Avx512) -> Option<Self> {
        const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        let found = __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8;
        (found && crate::system::permit_tiles()).then_some(Self { simd, _proof: () })
    }

    /// Shapes this thread's registers to multiply `GROUPS` groups of four bytes at a time.
    pub(crate) fn tiles<const GROUPS: usize>(self) -> Tiles<GROUPS> {
        const { assert!(0 < GROUPS && GROUPS <= LANES) };
        // Registers 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
        let (mut config, sums) = ([0u8; 64], (LANES, 4 * LANES));
        let shapes = [[sums; 2], [sums; 2], [(LANES, 4 * GROUPS); 2], [(GROUPS, 4 * LANES); 2]];
        config[0] = 1;
        for (register, &(rows, bytes)) in shapes.as_flattened().iter().enumerate() {
            (config[16 + 2 * register], config[48 + register]) = (bytes as u8, rows as u8);
        }
        // SAFETY: the token proves the instruction, and palette 1 allows these shapes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        Tiles(PhantomData)
    }
}

/// A thread's registers, in shape. A thread has one of these at a time.
pub(crate) struct Tiles<const GROUPS: usize>(PhantomData<*const ()>);

impl<const GROUPS: usize> Tiles<GROUPS> {
    /// Multiplies tokens, whose values are `stride` apart, by all groups of two panels.
    ///
    /// Both are signed bytes and the sums are integers, or with `BF16` the sums are floats.
    #[inline(always)]
    pub(crate) fn multiply<const BF16: bool>(
        &self,
        values: &[i32],
        stride: usize,
        panels: [&[Bytes]; 2],
        products: &mut Products,
    ) {
        let groups = panels[0].len();
        assert!(groups > 0 && groups.is_multiple_of(GROUPS) && panels[1].len() == groups);
        let (values, row) = (&values[..(TOKENS - 1) * stride + groups], size_of::<Bytes>());
        // Each operand is loaded just before its first product, while the one before is under way.
        macro_rules! product {
            ($dot:literal) => {
                asm!(
                    "tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3",
                    "2:",
                    "tileloadd tmm4, [{first} + {stride}]",
                    "tileloadd tmm6, [{left} + {row}]",
                    concat!($dot, " tmm0, tmm4, tmm6"),
                    "tileloadd tmm7, [{right} + {row}]",
                    concat!($dot, " tmm1, tmm4, tmm7"),
                    "tileloadd tmm5, [{second} + {stride}]",
                    concat!($dot, " tmm2, tmm5, tmm6"),
                    concat!($dot, " tmm3, tmm5, tmm7"),
                    "add {first}, 4 * {groups}", "add {second}, 4 * {groups}",
                    "add {left}, 64 * {groups}", "add {right}, 64 * {groups}",
                    "dec {steps}",
                    "jnz 2b",
                    "tilestored [{to} + 2 * {row}], tmm0",
                    "tilestored [{to} + 2 * {row} + 64], tmm1",
                    "tilestored [{to} + 2 * {row} + 2048], tmm2",
                    "tilestored [{to} + 2 * {row} + 2112], tmm3",
                    first = inout(reg) values.as_ptr() => _,
                    second = inout(reg) values[LANES * stride..].as_ptr() => _,
                    left = inout(reg) panels[0].as_ptr() => _,
                    right = inout(reg) panels[1].as_ptr() => _,
                    steps = inout(reg) groups / GROUPS => _,
                    stride = in(reg) size_of::<i32>() * stride,
                    row = in(reg) row,
                    to = in(reg) products,
                    groups = const GROUPS,
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                    out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                    options(nostack),
                )
            };
        }
        // SAFETY: the registers have their shapes, the loads stay within the slices, and the stores fill `products`.
        unsafe { if BF16 { product!("tdpbf16ps") } else { product!("tdpbssd") } }
    }
}

/// Registers in use make each switch of threads save 8 KB more.
impl<const GROUPS: usize> Drop for Tiles<GROUPS> {
    fn drop(&mut self) {
        // SAFETY: there was a token for the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
