//! The named mixes. The names and the choices are llama-quantize's, so that a `q4_k_m` file has the size and speed that
//! users expect of that name.

use super::Mix;
use super::outline::{Role, Role::*, When, When::*};
use tensorite_base::DType::{self, *};

pub(super) type Rule = (Role, When, DType);

/// The rules that most mixes share.
pub(super) const USUAL: &[Rule] = &[(Key, EightExperts, Q8_0), (Value, EightExperts, Q8_0)];
/// Those of the mixes below 3 bits that use codebooks.
const NARROW: &[Rule] = &[MIXTRAL, (Key, EightExperts, Q4_K), (Value, Grouped, Q4_K), (Value, Experts(4), Q4_K)];
const MIXTRAL: Rule = (AttentionOut, EightExperts, Q5_K);

/// A mix of 8 bits or more, which has no need to widen anything.
const fn even(name: &'static str, file_type: u32, body: DType) -> Mix {
    Mix { name, file_type, body, head: body, experts: body, shared: &[], rules: &[] }
}

const fn mix(name: &'static str, file_type: u32, body: DType, rules: &'static [Rule]) -> Mix {
    Mix { head: Q6_K, shared: USUAL, rules, ..even(name, file_type, body) }
}

const fn narrow(name: &'static str, file_type: u32, body: DType, rules: &'static [Rule]) -> Mix {
    Mix { head: Q5_K, shared: NARROW, rules, ..even(name, file_type, body) }
}

pub(super) const DEFAULT: Mix = even("q8_0", 7, Q8_0);

const IQ4: &[Rule] = &[MIXTRAL, (Value, Grouped, Q5_K), (Down, All(&[FirstShare(8), Unweighted]), Q5_K)];
const IQ2_WIDER: &[Rule] =
    &[(Embedding, Always, IQ3_S), (Value, Always, IQ3_S), (Down, FirstShare(8), IQ3_S), (AttentionOut, Always, IQ3_S)];
const IQ2: &[Rule] = &[(Embedding, Always, Q2_K), (Value, Always, Q2_K), (Down, FirstShare(8), Q2_K)];
const IQ1: &[Rule] = &[IQ2[0], IQ2[1], IQ2[2], (AttentionOut, Always, IQ2_XXS)];
const TERNARY: &[Rule] = &[(Embedding, Always, Q4_K)];

#[rustfmt::skip]
pub(super) const MIXES: &[Mix] = &[
    even("f32", 0, F32),
    even("f16", 1, F16),
    even("bf16", 32, BF16),
    DEFAULT,
    even("f8_e4m3", 42, F8_E4M3),
    mix("q6_k", 18, Q6_K, &[]),
    mix("q5_k_m", 17, Q5_K, &[(Value, Spread, Q6_K), (Down, Spread, Q6_K)]),
    mix("q5_k_s", 16, Q5_K, &[]),
    mix("q5_1", 9, Q5_1, &[]),
    mix("q5_0", 8, Q5_0, &[(Down, All(&[FirstShare(8), Weighted]), Q5_1)]),
    mix("q4_k_m", 15, Q4_K, &[MIXTRAL, (Value, Spread, Q6_K), (Down, Spread, Q6_K)]),
    mix("q4_k_s", 14, Q4_K, &[MIXTRAL, (Value, First(4), Q5_K), (Down, FirstShare(8), Q5_K)]),
    mix("q4_1", 3, Q4_1, &[]),
    mix("q4_0", 2, Q4_0, &[(Down, All(&[FirstShare(8), Weighted]), Q4_1)]),
    mix("iq4_nl", 25, IQ4_NL, IQ4),
    mix("nvfp4", 39, NVFP4, &[]),
    Mix { experts: MXFP4, ..even("mxfp4_moe", 38, Q8_0) },
    mix("mxfp4", 38, MXFP4, &[]),
    mix("iq4_xs", 30, IQ4_XS, IQ4),
    mix("q3_k_l", 13, Q3_K, &[
        // Narrower than in the smaller mixes, but it is what llama-quantize writes.
        (AttentionOut, EightExperts, Q3_K),
        (Value, Always, Q5_K), (Down, Always, Q5_K), (AttentionOut, Always, Q5_K),
    ]),
    mix("q3_k_m", 12, Q3_K, &[
        MIXTRAL, (Value, First(2), Q5_K), (Down, FirstShare(16), Q5_K),
        (Value, Always, Q4_K), (Down, Always, Q4_K), (AttentionOut, Always, Q4_K),
    ]),
    mix("iq3_m", 27, IQ3_S, &[
        MIXTRAL, (Value, Always, Q4_K), (AttentionOut, Always, Q4_K),
        (Down, FirstShare(8), Q4_K), (Down, All(&[EightExperts, Spread]), Q4_K),
    ]),
    mix("iq3_s", 26, IQ3_S, &[MIXTRAL, (Value, Grouped, Q4_K)]),
    mix("q3_k_s", 11, Q3_K, &[MIXTRAL]),
    mix("iq3_xs", 22, IQ3_S, &[
        MIXTRAL, (Value, Grouped, Q4_K), (Query, Always, IQ3_XXS), (Key, Always, IQ3_XXS), (Up, Middle, IQ3_XXS),
    ]),
    Mix { head: Q5_K, ..mix("iq3_xxs", 23, IQ3_XXS, &[
        MIXTRAL, (Embedding, Always, IQ3_S), (AttentionOut, Always, IQ3_S), (Query, Always, IQ2_S), (Key, Always, IQ2_S),
        (Value, Grouped, Q4_K), (Value, Unweighted, IQ3_S),
        (Down, All(&[FirstShare(8), Unweighted]), Q4_K), (Down, Unweighted, Q3_K),
    ]) },
    mix("q2_k", 10, Q2_K, &[
        MIXTRAL, (Value, Grouped, Q4_K), (Value, Always, Q3_K), (Down, Always, Q3_K), (AttentionOut, Always, Q3_K),
    ]),
    mix("q2_k_s", 21, Q2_K, &[(Value, Grouped, Q4_K), (Down, FirstShare(8), Q4_K)]),
    narrow("iq2_m", 29, IQ2_S, IQ2_WIDER),
    narrow("iq2_s", 28, IQ2_XS, IQ2_WIDER),
    narrow("iq2_xs", 20, IQ2_XS, IQ2),
    mix("q2_0", 41, Q2_0, TERNARY),
    narrow("iq2_xxs", 19, IQ2_XXS, IQ2),
    mix("tq2_0", 37, TQ2_0, TERNARY),
    narrow("iq1_m", 31, IQ1_M, IQ1),
    mix("tq1_0", 36, TQ1_0, TERNARY),
    narrow("iq1_s", 24, IQ1_S, IQ1),
    mix("q1_0", 40, Q1_0, &[]),
];
