use std::collections::BTreeSet;
use tensorite_gguf::{Metadata, Value};
use tensorite_text::{LogProbabilities, Sampler, SamplerOptions};

type Setting = fn(&mut SamplerOptions);

/// Options that leave the distribution alone, but for `set`.
fn options(set: impl FnOnce(&mut SamplerOptions)) -> SamplerOptions {
    let mut options = SamplerOptions::default();
    (options.temperature, options.top_k, options.top_p, options.min_p, options.seed) = (1.0, 0, 1.0, 0.0, Some(3));
    set(&mut options);
    options
}

#[test]
fn draws_follow_the_distribution_that_the_options_leave() {
    const DRAWS: usize = 10_000;
    let logits = [0.15f32, 0.5, 0.05, 0.3].map(f32::ln);
    let cases: [(Setting, [f64; 4]); 12] = [
        (|_| {}, [0.15, 0.5, 0.05, 0.3]),
        (|o| o.temperature = 0.5, [0.0225, 0.25, 0.0025, 0.09]),
        (|o| o.temperature = 0.0, [0.0, 1.0, 0.0, 0.0]),
        (|o| o.top_k = 3, [0.15, 0.5, 0.0, 0.3]),
        (|o| o.top_p = 0.7, [0.0, 0.5, 0.0, 0.3]),
        (|o| o.top_p = 0.0, [0.0, 1.0, 0.0, 0.0]),
        (|o| o.min_p = 0.2, [0.15, 0.5, 0.0, 0.3]),
        (|o| (o.top_k, o.top_p) = (2, 0.6), [0.0, 1.0, 0.0, 0.0]),
        (|o| (o.repeat_penalty, o.repeat_window) = (2.0, 3), [0.15, 0.25, 0.05, 0.3]),
        (|o| o.presence_penalty = 2f32.ln(), [0.15, 0.25, 0.05, 0.15]),
        (|o| o.frequency_penalty = 2f32.ln(), [0.15, 0.125, 0.05, 0.15]),
        (|o| o.logit_bias = vec![(2, 4f32.ln()), (1, f32::NEG_INFINITY), (9, 1.0)], [0.15, 0.0, 0.2, 0.3]),
    ];
    for (case, (set, weights)) in cases.into_iter().enumerate() {
        let (mut sampler, mut counts) = (Sampler::new(options(set)).unwrap(), [0.0; 4]);
        (0..DRAWS).for_each(|_| counts[sampler.sample(&logits, &[3, 1, 1, 99]).unwrap() as usize] += 1.0);
        for (count, weight) in counts.iter().zip(weights) {
            let p = weight / weights.iter().sum::<f64>();
            let deviation = (DRAWS as f64 * p * (1.0 - p)).sqrt();
            assert!((count - DRAWS as f64 * p).abs() <= 4.0 * deviation, "case {case}: {counts:?}");
        }
    }
}

#[test]
fn top_k_keeps_exactly_the_likeliest() {
    let mut logits: Vec<_> = (0..1000).map(|i| i as f32 * 1e-4).collect();
    fastrand::Rng::with_seed(4).shuffle(&mut logits);
    let mut sampler = Sampler::new(options(|o| o.top_k = 7)).unwrap();
    let drawn: BTreeSet<_> = (0..200).map(|_| sampler.sample(&logits, &[]).unwrap()).collect();
    assert!(drawn.into_iter().eq((0..1000).filter(|&id| logits[id as usize] > 992.5e-4)));
}

#[test]
fn a_seed_fixes_the_draws() {
    let draws = |seed| {
        let mut sampler = Sampler::new(options(|o| (o.seed, o.repeat_penalty) = (Some(seed), 1.1))).unwrap();
        Vec::from_iter((0..50).map(|_| sampler.sample(&[1.0; 9], &[1, 2, 3, 4]).unwrap()))
    };
    assert_eq!(draws(5), draws(5));
    assert_ne!(draws(5), draws(6));
}

fn random_logits(seed: u64, count: usize, spread: f32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..count).map(|_| (random.f32() + random.f32() + random.f32() - 2.0) * spread))
}

#[test]
fn draws_at_positions_follow_the_softmax_of_many_blocks() {
    const DRAWS: usize = 40_000;
    let (logits, history) = (random_logits(1, 200, 1.5), vec![0; DRAWS]);
    let (sampler, mut counts) = (Sampler::new(options(|o| o.temperature = 0.9)).unwrap(), [0.0; 200]);
    (0..DRAWS).for_each(|at| counts[sampler.sample_at(&logits, &history[..at], 0, None).unwrap() as usize] += 1.0);
    let weights = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit / 0.9).exp()));
    let expected = weights.iter().map(|weight| DRAWS as f64 * weight / weights.iter().sum::<f64>());
    let chi_squared: f64 = expected.zip(counts).map(|(mean, count)| (count - mean).powi(2) / mean).sum();
    // Its mean is 199, and its deviation 20.
    assert!((120.0..280.0).contains(&chi_squared), "{chi_squared}");
}

#[test]
fn cuts_keep_what_a_sort_of_the_vocabulary_keeps() {
    let cuts = [(0, 0.9, 0.0), (5, 1.0, 0.0), (300, 0.97, 0.0), (0, 0.9999, 0.0), (900, 0.99, 0.01), (0, 1.0, 0.001)];
    for ((top_k, top_p, min_p), spread) in cuts.into_iter().flat_map(|cut| [0.0, 2.0, 9.0].map(|spread| (cut, spread)))
    {
        // Rounded, so that cuts fall among equals.
        let logits =
            Vec::from_iter(random_logits(2, 1001, spread).iter().map(|logit| (logit * 4.0).round() / 4.0 + 0.0));
        let mut kept = Vec::from_iter(0..logits.len());
        kept.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        kept.truncate(if top_k == 0 { logits.len() } else { top_k });
        let best = logits[kept[0]];
        let weight = |token: &usize| f64::from(logits[*token] - best).exp();
        let mut wanted = f64::from(top_p) * kept.iter().map(weight).sum::<f64>();
        kept.retain(|token| {
            wanted -= weight(token);
            (top_p == 1.0 || wanted + weight(token) > 0.0) && weight(token) >= f64::from(min_p)
        });
        // A penalty that comes last and lifts a token shows whether that was kept.
        let mut options = options(|o| (o.top_k, o.top_p, o.min_p, o.presence_penalty) = (top_k, top_p, min_p, -1e4));
        options.order.rotate_left(1);
        let sampler = Sampler::new(options).unwrap();
        let is_kept = |&token: &usize| sampler.sample_at(&logits, &[token as u32], 0, None) == Ok(token as u32);
        let near_the_cut = |token: &usize| (logits[*token] - logits[kept[kept.len() - 1]]).abs() <= 0.25;
        let mut expected = Vec::from_iter(kept.iter().copied().filter(near_the_cut));
        expected.sort_unstable();
        let found = Vec::from_iter((0..logits.len()).filter(near_the_cut).filter(is_kept));
        assert_eq!(found, expected, "{top_k} {top_p} {min_p} {spread}");
    }
}

#[test]
fn a_position_s_draw_depends_on_no_other_and_survives_rounding() {
    let (logits, history) = (random_logits(3, 5000, 1.0), [0; 100]);
    let rounded = Vec::from_iter(logits.iter().zip(random_logits(4, 5000, 1e-4)).map(|(logit, error)| logit + error));
    let (one, other) = (Sampler::new(options(|_| {})).unwrap(), Sampler::new(options(|_| {})).unwrap());
    let forwards = Vec::from_iter((0..100).map(|at| one.sample_at(&logits, &history[..at], 0, None).unwrap()));
    let backwards = (0..100).rev().map(|at| other.sample_at(&rounded, &history[..at], 0, None).unwrap());
    assert!(backwards.eq(forwards.iter().rev().copied()));
    assert!(BTreeSet::from_iter(forwards).len() > 90);
}

#[test]
fn the_prompt_is_free_of_the_reply_s_penalties() {
    let sampler = Sampler::new(options(|o| (o.temperature, o.presence_penalty) = (0.0, 5.0))).unwrap();
    let after = |prompt| sampler.sample_at(&[3.0, 2.0, 1.0], &[0, 1], prompt, None).ok();
    assert_eq!([0, 1, 3].map(after), [Some(2), Some(0), None]);
}

#[test]
fn only_allowed_tokens_are_drawn_and_take_places() {
    let logits = Vec::from_iter((0..100).map(|token| token as f32 * 0.01));
    let sampler = Sampler::new(options(|o| o.top_k = 2)).unwrap();
    let draw = |at| sampler.sample_at(&logits, &vec![0; at], 0, Some(&[0b110, 1 << 31])).unwrap();
    assert_eq!(BTreeSet::from_iter((0..50).map(draw)), [2, 63].into());
    assert!(sampler.sample_at(&logits, &[], 0, Some(&[0; 4])).is_err());
}

#[test]
fn log_probabilities_are_the_log_softmax() {
    let mut logits = random_logits(5, 3001, 12.0);
    (logits[7], logits[8]) = (f32::NAN, f32::NEG_INFINITY);
    let mut sorted = Vec::from_iter((0..).zip(logits.iter().copied()).filter(|(_, logit)| logit.is_finite()));
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    let log_total = sorted.iter().map(|&(_, logit)| f64::from(logit).exp()).sum::<f64>().ln();
    for top in [0, 1, 20, 5000] {
        let found = LogProbabilities::new(&logits, 9, top).unwrap();
        assert!(found.top.iter().map(|own| own.0).eq(sorted.iter().take(top).map(|own| own.0)));
        for (token, value) in found.top.into_iter().chain([(9, found.chosen)]) {
            assert!((f64::from(value) - (f64::from(logits[token as usize]) - log_total)).abs() < 1e-5);
        }
    }
    assert_eq!(LogProbabilities::new(&logits, 7, 0).unwrap().chosen, f32::NEG_INFINITY);
    assert!(LogProbabilities::new(&logits, 3001, 0).is_err() && LogProbabilities::new(&[f32::NAN], 0, 0).is_err());
}

#[test]
fn values_that_are_not_numbers_are_never_chosen() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let settings: [Setting; 4] =
        [|_| {}, |o| o.temperature = 0.0, |o| o.repeat_penalty = 2.0, |o| *o = SamplerOptions::default()];
    for set in settings {
        let mut sampler = Sampler::new(options(set)).unwrap();
        assert_eq!(sampler.sample(&[nan, -infinity, -1e30, -nan], &[0, 1]), Ok(2));
        assert_eq!(sampler.sample(&[1.0, infinity, nan], &[1]), Ok(1));
        assert_eq!(sampler.sample(&[f32::MIN, f32::MAX], &[]), Ok(1));
        assert!(sampler.sample(&[nan, -infinity], &[0]).is_err() && sampler.sample(&[], &[]).is_err());
    }
}

#[test]
fn a_token_that_the_model_bans_is_never_chosen_and_takes_no_place() {
    let key = ("tokenizer.ggml.suppress_tokens", vec![3, -1, 1, 900].into());
    let banned = SamplerOptions::from_gguf(&Metadata::from_iter([key])).unwrap().banned;
    let cases: [(Setting, &[u32]); 5] = [
        (|_| {}, &[0, 2, 4]),
        (|o| o.temperature = 0.0, &[4]),
        (|o| o.top_k = 2, &[2, 4]),
        (|o| o.top_p = 0.6, &[2, 4]),
        (|o| o.repeat_penalty = 1.1, &[0, 2, 4]),
    ];
    for (set, expected) in cases {
        let mut options = options(set);
        options.banned.clone_from(&banned);
        let mut sampler = Sampler::new(options).unwrap();
        let drawn = BTreeSet::from_iter((0..200).map(|_| sampler.sample(&[0.0, 9.0, 0.1, 9.0, 0.2], &[1]).unwrap()));
        assert_eq!(Vec::from_iter(drawn), expected);
    }
}

#[test]
fn options_out_of_range_are_refused() {
    let settings: [Setting; 7] = [
        |o| o.temperature = f32::NAN,
        |o| o.top_p = 1.5,
        |o| o.min_p = -0.1,
        |o| o.repeat_penalty = 0.0,
        |o| o.presence_penalty = f32::NAN,
        |o| o.frequency_penalty = f32::INFINITY,
        |o| o.logit_bias = vec![(1, f32::NAN)],
    ];
    assert!(settings.into_iter().all(|set| Sampler::new(options(set)).is_err()));
}

fn of_model(keys: &[(&str, Value)]) -> tensorite_base::Result<SamplerOptions> {
    let keys = keys.iter().map(|(name, value)| (format!("general.sampling.{name}"), value.clone()));
    SamplerOptions::from_gguf(&Metadata::from_iter(keys))
}

#[test]
fn a_model_s_keys_are_applied_or_refused_by_name() {
    let cases: [(&str, Value, Setting); 11] = [
        ("temp", 0.25f32.into(), |o| o.temperature = 0.25),
        ("temp", 1u8.into(), |o| o.temperature = 1.0),
        ("top_k", 5i32.into(), |o| o.top_k = 5),
        ("top_k", (-1i32).into(), |o| o.top_k = 0),
        ("top_p", 0.5f64.into(), |o| o.top_p = 0.5),
        ("min_p", "0.125".into(), |o| o.min_p = 0.125),
        ("penalty_repeat", 1.5f32.into(), |o| o.repeat_penalty = 1.5),
        ("penalty_last_n", (-1i32).into(), |o| o.repeat_window = usize::MAX),
        ("mirostat", 0i32.into(), |_| {}),
        ("xtc_probability", 0f32.into(), |_| {}),
        ("sequence", "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature".into(), |_| {}),
    ];
    for (name, value, set) in cases {
        let mut expected = SamplerOptions::default();
        set(&mut expected);
        assert_eq!(of_model(&[(name, value)]), Ok(expected), "{name}");
    }
    for (name, value) in [("mirostat", 2i32.into()), ("xtc_probability", 0.5f32.into()), ("sequence", "infill".into())]
    {
        let message = of_model(&[(name, value)]).unwrap_err().to_string();
        assert!(message.contains(&format!("general.sampling.{name}")), "{message}");
    }
}

#[test]
fn a_model_s_sequence_orders_the_steps_and_turns_off_the_rest() {
    let logits = [0.15f32, 0.5, 0.05, 0.3].map(f32::ln);
    let drawn = |sequence: &str| {
        let (temp, top_p, penalty) = (0.5f32.into(), 0.6f32.into(), 9f32.into());
        let keys = [("sequence", sequence.into()), ("temp", temp), ("top_p", top_p), ("penalty_repeat", penalty)];
        let mut options = of_model(&keys).unwrap();
        options.seed = Some(1);
        let mut sampler = Sampler::new(options).unwrap();
        Vec::from_iter(BTreeSet::from_iter((0..500).map(|_| sampler.sample(&logits, &[1]).unwrap())))
    };
    assert_eq!(drawn("top_p;temperature"), [1, 3]);
    // Squared, the likeliest has 68% alone.
    assert_eq!(drawn("temperature;top_p"), [1]);
    assert_eq!(drawn("penalties;top_p"), [0, 3]);
    assert_eq!(drawn("top_p;penalties;min_p"), [3]);
    assert_eq!(drawn("top_k"), [0, 1, 2, 3]);
}
