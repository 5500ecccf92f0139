use std::collections::BTreeSet;
use tensorite_gguf::{Metadata, Value};
use tensorite_text::{Sampler, SamplerOptions};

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
    let cases: [(Setting, [f64; 4]); 9] = [
        (|_| {}, [0.15, 0.5, 0.05, 0.3]),
        (|o| o.temperature = 0.5, [0.0225, 0.25, 0.0025, 0.09]),
        (|o| o.temperature = 0.0, [0.0, 1.0, 0.0, 0.0]),
        (|o| o.top_k = 3, [0.15, 0.5, 0.0, 0.3]),
        (|o| o.top_p = 0.7, [0.0, 0.5, 0.0, 0.3]),
        (|o| o.top_p = 0.0, [0.0, 1.0, 0.0, 0.0]),
        (|o| o.min_p = 0.2, [0.15, 0.5, 0.0, 0.3]),
        (|o| (o.top_k, o.top_p) = (2, 0.6), [0.0, 1.0, 0.0, 0.0]),
        (|o| (o.repeat_penalty, o.repeat_window) = (2.0, 3), [0.15, 0.25, 0.05, 0.3]),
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
    let settings: [Setting; 4] =
        [|o| o.temperature = f32::NAN, |o| o.top_p = 1.5, |o| o.min_p = -0.1, |o| o.repeat_penalty = 0.0];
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
