//! TQ1_0: 256 values in 54 bytes. `value = d * (code - 1)`, with codes from 0 to 2.
//! A byte over 256 is a fraction, whose first digits in base 3 are codes.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..32 | Codes 0 to 159: the first 32 are the first digits, and so on |
//! | 32..48 | Codes 160 to 239, likewise |
//! | 48..52 | Codes 240 to 255, in four digits |
//! | 52..54 | `d`, an `f16` |

use crate::bits::Half;
use crate::search::quick;
use std::ops::Range;

/// Each run's bytes, and the codes that they hold.
const RUNS: [(Range<usize>, Range<usize>); 3] = [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)];
const D: Half = Half(52);

pub(super) fn decode(block: &[u8; 54], values: &mut [f32; 256]) {
    let d = D.read(block);
    for (bytes, span) in RUNS {
        for (values, power) in values[span].chunks_exact_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
            // Overflow drops the digits before the one that is wanted.
            let code = |byte: u8| (u16::from(byte.wrapping_mul(power)) * 3) >> 8;
            super::expand(&block[bytes.clone()], values, |byte| d * (f32::from(code(byte)) - 1.0));
        }
    }
}

pub(super) fn encode_quickly(values: &[f32; 256], block: &mut [u8; 54]) {
    let fit = quick::ternary(values);
    for (bytes, span) in RUNS {
        for (codes, worth) in fit.codes[span].chunks_exact(bytes.len()).zip([81, 27, 9, 3, 1]) {
            block[bytes.clone()].iter_mut().zip(codes).for_each(|(byte, code)| *byte += code * worth);
        }
    }
    // From 243rds to 256ths. Rounding down would change the digits.
    block[..52].iter_mut().for_each(|byte| *byte = (u16::from(*byte) << 8).div_ceil(243) as u8);
    D.write(block, fit.d);
}
