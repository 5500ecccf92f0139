//! Every format's decoder against another implementation's results, and every quantizer against its promises.

use tensorite_base::DType;
use tensorite_quant::{dequantize, quantize, quantize_with_importance, round};

/// Knuth's 64-bit linear congruential generator.
struct Random(u64);

impl Random {
    fn byte(&mut self) -> u8 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 56) as u8
    }

    /// Near enough to normal, with a deviation of `sigma`.
    fn weights(&mut self, len: usize, sigma: f32) -> Vec<f32> {
        (0..len).map(|_| ((0..12).map(|_| f32::from(self.byte())).sum::<f32>() - 1530.0) / 256.0 * sigma).collect()
    }
}

fn quantized_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized())
}

/// Neither a level nor a group's scale can be zero in these.
const WITHOUT_ZERO: [DType; 8] = [
    DType::Q1_0,
    DType::IQ1_S,
    DType::IQ1_M,
    DType::IQ2_XXS,
    DType::IQ2_XS,
    DType::IQ2_S,
    DType::IQ3_XXS,
    DType::IQ3_S,
];

fn round_trip(dtype: DType, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    // Dirty and misaligned, as a caller's buffer may be.
    let mut buffer = vec![0xA5; dtype.row_bytes(values.len()).unwrap() + 1];
    match importance {
        Some(importance) => quantize_with_importance(dtype, values, importance, &mut buffer[1..]).unwrap(),
        None => quantize(dtype, values, &mut buffer[1..]).unwrap(),
    }
    let mut decoded = vec![f32::NAN; values.len()];
    dequantize(dtype, &buffer[1..], &mut decoded).unwrap();
    decoded
}

fn relative_error<'a>(pairs: impl Iterator<Item = (&'a f32, &'a f32)>) -> f32 {
    let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b).powi(2), size + a * a));
    f32::sqrt(error / size)
}

/// The digests are of what ggml 1.0 decodes from the same bytes.
#[test]
fn random_bytes_decode_as_in_ggml() {
    for (dtype, expected) in [
        (DType::F16, 0x7739ced633a6ae02),
        (DType::BF16, 0xe4a9b0e384b818e5),
        (DType::Q4_0, 0xb4450260d7c37445),
        (DType::Q4_1, 0xce506baa0e9e5eae),
        (DType::Q5_0, 0xd4119df53ebb50e5),
        (DType::Q5_1, 0x0784b8cf181b8c00),
        (DType::Q8_0, 0x642e5c3f3701b8c5),
        (DType::Q2_K, 0xf02be856d246a0a8),
        (DType::Q3_K, 0x6a2fccaa14e0f5a5),
        (DType::Q4_K, 0x269570dc2634bbb9),
        (DType::Q5_K, 0xf0497384751da7f1),
        (DType::Q6_K, 0x98c618ffcc449e6d),
        (DType::IQ4_NL, 0x384237ac5261a185),
        (DType::IQ4_XS, 0x1974254425392125),
        (DType::IQ3_S, 0xf5e6010733d3a7e5),
        (DType::IQ3_XXS, 0x354fa35ca148ae9d),
        (DType::IQ2_S, 0x04790dda24d98c59),
        (DType::IQ2_XS, 0xf0e48aaeb1716b31),
        (DType::IQ2_XXS, 0x4f1706481e390cc1),
        (DType::IQ1_M, 0x8fffe02e4be0cf65),
        (DType::IQ1_S, 0x019c47224dce9f45),
        (DType::TQ1_0, 0x2ffeb4a40f4d4125),
        (DType::TQ2_0, 0x9d15f4d673904025),
        (DType::Q1_0, 0xd9ed19d7e9cc9f25),
        (DType::Q2_0, 0x104e6e8d735f97e5),
        (DType::MXFP4, 0x3d7b62ac4bc72325),
        (DType::NVFP4, 0x80bee335be772325),
        (DType::F8_E4M3, 0xdfdd04885b233abb),
    ] {
        let (mut random, mut values) = (Random(1), vec![0.0; 16384]);
        let bytes: Vec<_> = (0..dtype.row_bytes(values.len()).unwrap()).map(|_| random.byte()).collect();
        dequantize(dtype, &bytes, &mut values).unwrap();
        // FNV-1a over words. Which NaN an operation gives depends on the processor.
        let words = values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() });
        let digest =
            words.fold(0xcbf29ce484222325u64, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100000001b3));
        assert_eq!(digest, expected, "{dtype}");
    }
}

/// The bounds are the errors of ggml 1.0's quantizers on the same values, rounded up.
#[test]
fn normal_weights_come_back_as_close_as_from_ggml() {
    let values = Random(2).weights(1 << 15, 0.02);
    for (dtype, bound) in [
        (DType::Q8_0, 0.005282),
        (DType::Q4_0, 0.08495),
        (DType::Q4_1, 0.07757),
        (DType::Q5_0, 0.04219),
        (DType::Q5_1, 0.03758),
        (DType::IQ4_NL, 0.07562),
        (DType::IQ4_XS, 0.07612),
        (DType::IQ3_S, 0.1646),
        (DType::IQ3_XXS, 0.2132),
        (DType::IQ2_S, 0.2623),
        (DType::IQ2_XS, 0.2969),
        (DType::IQ2_XXS, 0.3421),
        (DType::IQ1_M, 0.5785),
        (DType::IQ1_S, 0.4818),
        (DType::TQ1_0, 0.801),
        (DType::TQ2_0, 0.801),
        (DType::Q1_0, 0.5948),
        (DType::Q2_0, 0.7156),
        (DType::MXFP4, 0.1138),
        (DType::NVFP4, 0.1038),
        (DType::F8_E4M3, 0.03291),
        (DType::Q2_K, 0.2936),
        (DType::Q3_K, 0.1487),
        (DType::Q4_K, 0.07083),
        (DType::Q5_K, 0.03573),
        (DType::Q6_K, 0.01753),
    ] {
        let error = relative_error(values.iter().zip(&round_trip(dtype, &values, None)));
        assert!(error < bound, "{dtype}: {error}");
    }
}

#[test]
fn floats_round_to_nearest_even() {
    let values: Vec<_> = [1.0 + 1.0 / 2048.0, 1.0 + 3.0 / 2048.0, 1.0 + 3.0 / 256.0, -7e4, -0.0].repeat(27);
    assert_eq!(round_trip(DType::F32, &values, None), values);
    let f16 = [1.0, 1.0 + 4.0 / 2048.0, 1.0 + 3.0 / 256.0, f32::NEG_INFINITY, 0.0];
    assert_eq!(round_trip(DType::F16, &values, None), f16.repeat(27));
    assert_eq!(round_trip(DType::BF16, &values, None), [1.0, 1.0, 1.0 + 4.0 / 256.0, -70144.0, 0.0].repeat(27));
}

#[test]
fn zeros_stay_zeros() {
    for dtype in quantized_types() {
        for importance in [None, Some(&[0.0; 256][..]), Some(&[1.0; 256])] {
            assert_eq!(round_trip(dtype, &[0.0; 256], importance), [0.0; 256], "{dtype}");
        }
    }
    // Also beside groups that are not zero, and share their block's scale.
    for dtype in quantized_types().filter(|dtype| !WITHOUT_ZERO.contains(dtype)) {
        let mut values = Random(3).weights(256, 1.0);
        values[64..96].fill(0.0);
        assert_eq!(round_trip(dtype, &values, None)[64..96], [0.0; 32], "{dtype}");
    }
}

#[test]
fn any_magnitude_decodes_to_finite_values_no_worse_than_zeros() {
    for dtype in quantized_types() {
        for exponent in -44..=37 {
            let values = Random(4).weights(256, 10f64.powi(exponent) as f32);
            let decoded = round_trip(dtype, &values, None);
            let squares =
                |of: &dyn Fn(usize) -> f64| (0..256).map(|i| (f64::from(values[i]) - of(i)).powi(2)).sum::<f64>();
            // IQ4's table has no level for zero: under the smallest scale, 6e-8, a value may be five of those from a level.
            let floor = if matches!(dtype, DType::IQ4_NL | DType::IQ4_XS) && (-8..=-7).contains(&exponent) {
                256.0 * 3e-7f64.powi(2)
            } else {
                0.0
            };
            assert!(squares(&|i| decoded[i].into()) <= squares(&|_| 0.0) + floor, "{dtype} at 1e{exponent}");
        }
    }
}

#[test]
fn small_weights_lose_little_to_subnormal_scales() {
    // The 8-bit floats of the other two end at 1/512.
    for dtype in quantized_types().filter(|dtype| !matches!(dtype, DType::NVFP4 | DType::F8_E4M3)) {
        let [usual, small] = [0.02, 1e-4].map(|sigma| {
            let values = Random(7).weights(4096, sigma);
            relative_error(values.iter().zip(&round_trip(dtype, &values, None)))
        });
        // So coarse a scale undoes the search, whose gain is up to a sixth. Clipping would cost far more.
        assert!(small < 1.25 * usual, "{dtype}: {small} against {usual}");
    }
}

#[test]
fn constant_and_one_sided_blocks_survive() {
    let ramp: Vec<_> = (0..256).map(|i| 3.0 + (i % 16) as f32 / 64.0).collect();
    for dtype in quantized_types() {
        for values in [vec![0.75; 256], vec![-0.75; 256], ramp.iter().map(|value| -value).collect(), ramp.clone()] {
            let error = relative_error(values.iter().zip(&round_trip(dtype, &values, None)));
            // With 4-bit floats, the nearest that the ramp can be given is 3 throughout.
            let bound = if matches!(dtype, DType::MXFP4 | DType::NVFP4) { 0.045 } else { 0.03 };
            assert!(error < bound, "{dtype}: {error} near {}", values[0]);
        }
    }
}

#[test]
fn values_that_are_not_numbers_decode_to_finite_ones() {
    let mut random = Random(5);
    for dtype in quantized_types() {
        for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN] {
            let mut values = random.weights(512, 1.0);
            values[7] = odd;
            values[256..].fill(odd);
            assert!(round_trip(dtype, &values, None).iter().all(|value| value.is_finite()), "{dtype} with {odd}");
        }
        let any: Vec<_> = (0..4096).map(|_| f32::from_le_bytes([(); 4].map(|()| random.byte()))).collect();
        let importance: Vec<_> =
            any.iter().rev().map(|value| if value.is_finite() { value.abs() } else { 0.0 }).collect();
        assert!(round_trip(dtype, &any, Some(&importance)).iter().all(|value| value.is_finite()), "{dtype}");
    }
}

/// That the codes are ggml's is checked against ggml, in `tests/peer`.
#[test]
fn rounding_is_nearly_as_close_as_a_search_and_as_safe() {
    for dtype in quantized_types() {
        let rounded = |values: &[f32]| {
            let (mut bytes, mut decoded) = (vec![0xA5; dtype.row_bytes(values.len()).unwrap()], values.to_vec());
            round(dtype, values, &mut bytes).unwrap();
            dequantize(dtype, &bytes, &mut decoded).unwrap();
            decoded
        };
        let values = Random(8).weights(4096, 1.0);
        let [direct, searched] =
            [rounded(&values), round_trip(dtype, &values, None)].map(|own| relative_error(values.iter().zip(&own)));
        assert!(direct < 1.25 * searched, "{dtype}: {direct} against {searched}");
        assert_eq!(rounded(&[0.0; 256]), [0.0; 256], "{dtype}");
        for odd in [f32::NAN, f32::INFINITY, f32::MIN, 1e-11, 1e-44] {
            let values: Vec<_> = (0..256).map(|index| if index % 3 == 0 { 0.0 } else { odd }).collect();
            assert!(rounded(&values).iter().all(|value| value.is_finite()), "{dtype} with {odd}");
        }
    }
}

#[test]
fn importance_moves_the_error_away_and_none_at_all_is_the_same_for_all() {
    let values = Random(6).weights(4096, 0.02);
    let importance: Vec<_> = (0..512).map(|column| if column % 8 == 0 { 100.0 } else { 0.0 }).collect();
    for dtype in quantized_types() {
        let error =
            |importance, step| relative_error(values.iter().zip(&round_trip(dtype, &values, importance)).step_by(step));
        let gain = error(Some(&importance), 8) / error(None, 8);
        match dtype {
            DType::Q8_0 | DType::Q2_0 | DType::Q1_0 | DType::TQ1_0 | DType::TQ2_0 | DType::F8_E4M3 => {
                assert_eq!(gain, 1.0, "{dtype}")
            }
            // It has only two scales to choose from.
            DType::MXFP4 => assert!(gain < 1.0, "{dtype}: {gain}"),
            _ => assert!(gain < 0.8, "{dtype}: {gain}"),
        }
        assert!((error(Some(&[0.0; 512]), 1) / error(Some(&[1.0; 512]), 1) - 1.0).abs() < 0.01, "{dtype}");
    }
}

/// Models are trained or published in these formats, and passed on as 16-bit floats.
#[test]
fn weights_that_a_format_holds_exactly_come_back_exactly() {
    let mut random = Random(9);
    let mut drawn = |levels: &[i8]| -> Vec<f32> {
        (0..4096).map(|_| f32::from(levels[usize::from(random.byte()) % levels.len()]) * 0.0234375).collect()
    };
    for (dtype, values) in [
        (DType::Q1_0, drawn(&[-1, 1])),
        (DType::Q2_0, drawn(&[-1, 0, 1])),
        (DType::TQ1_0, drawn(&[-1, 0, 1])),
        (DType::TQ2_0, drawn(&[-1, 0, 0, 0, 0, 0, 0, 1])),
        (DType::MXFP4, round_trip(DType::MXFP4, &Random(10).weights(4096, 0.02), None)),
    ] {
        assert!(round_trip(dtype, &values, None) == values, "{dtype}");
    }
}

#[test]
fn every_8_bit_float_survives_and_ties_go_to_even() {
    let (mut values, mut bytes) = ([0.0; 127], [0; 127]);
    for sign in [0, 128] {
        let codes: [u8; 127] = std::array::from_fn(|code| sign + code as u8);
        dequantize(DType::F8_E4M3, &codes, &mut values).unwrap();
        quantize(DType::F8_E4M3, &values, &mut bytes).unwrap();
        assert_eq!(bytes, codes);
        let ties: Vec<_> = values.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
        quantize(DType::F8_E4M3, &ties, &mut bytes[..126]).unwrap();
        assert!(bytes[..126].iter().zip(codes).all(|(&byte, below)| byte == below + below % 2));
    }
}

#[test]
fn wrong_sizes_and_types_are_errors() {
    let message = |result: tensorite_base::Result<()>| result.unwrap_err().to_string();
    assert_eq!(message(dequantize(DType::Q4_0, &[0; 17], &mut [0.0; 32])), "32 q4_0 values take 18 bytes, not 17");
    assert!(message(quantize(DType::Q4_K, &[0.0; 32], &mut [0; 18])).contains("blocks of 256"));
    assert!(message(quantize(DType::I32, &[0.0], &mut [0; 4])).contains("i32"));
    for importance in [&[][..], &[1.0; 16], &[1.0; 64], &[-1.0; 32], &[f32::NAN; 32]] {
        assert!(quantize_with_importance(DType::Q4_0, &[0.0; 32], importance, &mut [0; 18]).is_err());
    }
    quantize_with_importance(DType::Q4_0, &[], &[], &mut []).unwrap();
}
