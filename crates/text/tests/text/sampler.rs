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
    let drawn: std::collections::BTreeSet<_> = (0..200).map(|_| sampler.sample(&logits, &[]).unwrap()).collect();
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
fn options_out_of_range_are_refused() {
    let settings: [Setting; 4] =
        [|o| o.temperature = f32::NAN, |o| o.top_p = 1.5, |o| o.min_p = -0.1, |o| o.repeat_penalty = 0.0];
    assert!(settings.into_iter().all(|set| Sampler::new(options(set)).is_err()));
}
