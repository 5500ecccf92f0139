//! Each instruction set of this machine against the portable one, operation by operation.

use super::*;
use crate::Isa;

fn tokens() -> impl Iterator<Item = (Isa, Token)> {
    Isa::available().into_iter().map(|isa| Isa::best(Some(isa)))
}

fn noise(seed: u32) -> Bytes {
    std::array::from_fn(|i| ((seed * 64 + i as u32).wrapping_mul(0x9e37_79b9).wrapping_pow(3) >> 24) as u8)
}

/// Inputs are small integers, so that every float result is exact whether or not it is fused.
fn results<S: Simd>(s: S, seed: u32) -> Vec<Bytes> {
    let [a, b, c] = [0, 1, 2].map(|i| s.load_int(&noise(3 * seed + i)));
    let [x, y, z] = [a, b, c].map(|bytes| s.byte_to_float(bytes, seed as usize % 4));
    let shift = seed as usize % 32;
    let dot = s.dot_bytes(s.splat_int(0), s.bit_field(a, 1, 7, 0), b);
    let dot = if S::WIDE_SUMS { dot } else { s.dot_words(s.splat_int(0), dot, s.splat_int(0x0001_0001)) };
    let narrow = [s.bit_field(a, 1, 7, 0), s.bit_field(c, 0, 7, 0)];
    let values = bytemuck::cast(*noise(seed + 9).map(|byte| byte >> 1 ^ byte & 0x81 | 1).first_chunk::<16>().unwrap());
    let pairs = s.pair_sums(s.dot_pairs(s.pair_sums([b, c]), s.pair_codes(narrow), values));
    let table = Table::<1024, 2>::new(std::array::from_fn(|i| (i as u32).wrapping_mul(0x9e37_79b9) & 0x3333_3333));
    let found = s.look_up(&table, &Pairs::new(s, s.and(a, s.splat_int(0x03ff_03ff))));
    let ints = [
        s.and(a, b),
        s.or(a, b),
        s.xor(a, b),
        s.widen_bytes(noise(seed).first_chunk().unwrap()),
        s.add_words(a, b),
        s.mul_words(a, b),
        s.mul_words_upper(a, b),
        found[0],
        found[1],
        s.add_bytes(a, b),
        s.add_lanes(a, b),
        s.sub_lanes(a, b),
        s.max_lanes(a, b),
        s.narrow_lanes(s.shift_right_signed(a, 16), s.shift_right_signed(b, 16)),
        s.load_int(&bytemuck::cast([s.narrow_words(s.upper_bytes(a)); 2])),
        s.shift_left(a, shift),
        s.shift_right(a, shift),
        s.shift_right_signed(a, shift),
        s.upper_bytes(a),
        s.shuffle(a, s.bit_field(b, 0, 4, 0)),
        s.dot_words(a, b, c),
        s.pin(dot),
    ];
    let halves = s.store_f16(s.div(x, s.splat(7.0)));
    let floats = [
        s.sub(s.add(x, y), z),
        s.mul_add(x, y, s.mul(y, z)),
        s.max(x, y),
        s.min(x, y),
        s.max(s.splat(f32::NAN), y),
        s.if_less(x, y, z, x),
        s.load_f16(&halves),
        s.load_bf16(&halves),
        s.load(&bytemuck::cast([s.sum_each([x, y, z, s.mul(x, y)]); 4])),
    ];
    // Sums in words would differ, and no kernel pairs those.
    let pairs = pairs.into_iter().filter(|_| S::WIDE_SUMS);
    ints.into_iter()
        .chain(floats.map(|vector| s.to_bits(vector)))
        .chain(pairs)
        .map(|vector| s.store_int(vector))
        .collect()
}

#[test]
fn every_instruction_set_agrees_with_plain_rust() {
    for (isa, token) in tokens() {
        for seed in 0..200 {
            let found = with_simd!(token, |s| results(s, seed));
            assert_eq!(found, results(Portable, seed)[..found.len()], "{isa}, seed {seed}");
        }
    }
}

#[test]
fn a_matrix_is_transposed() {
    let values = Vec::from_iter((0..32 * 48).map(|index| index as f32));
    let wanted = Vec::from_iter((0..32 * 48).map(|index| values[index % 32 * 48 + index / 32]));
    for (isa, token) in tokens() {
        let mut found = [Floats::default(); 96];
        transpose(token, values.as_chunks().0, 32, &mut found);
        assert_eq!(found.as_flattened(), wanted, "{isa}");
    }
}

#[test]
fn exp_is_accurate_over_its_whole_range() {
    let edges = [f32::NEG_INFINITY, -200.0, 88.7, 88.8, 1e30, f32::INFINITY, f32::NAN];
    let inputs: Vec<f32> = (-8700..8800).map(|i| i as f32 * 0.010_03).chain(edges).collect();
    for (isa, token) in tokens() {
        let mut outputs = inputs.clone();
        with_simd!(token, |s| math::map(s, &mut outputs, |x| math::exp(s, x)));
        for (x, found) in inputs.iter().zip(outputs) {
            let wanted = f64::from(*x).exp() as f32;
            let close = found == wanted || (found - wanted).abs() <= 2.0 * f32::EPSILON * wanted;
            assert!(close || found.is_nan() && wanted.is_nan(), "{isa}: exp({x}) gave {found}, not {wanted}");
        }
    }
}
