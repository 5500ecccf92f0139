//! Stop strings.

use tensorite_text::StopStrings;

fn stopped<'a>(strings: &[&str], pieces: impl IntoIterator<Item = &'a str>) -> (String, Option<String>) {
    let mut stop = StopStrings::new(strings.iter().copied()).unwrap();
    let text = String::from_iter(pieces.into_iter().map(|piece| stop.push(piece)));
    (text + &stop.finish(), stop.found().map(String::from))
}

#[test]
fn a_string_may_span_tokens_or_end_within_one() {
    let text = |string| stopped(&[string], ["a", "b?", "\nc"]).0;
    assert_eq!(["\n", "?\nc", "cd"].map(text), ["ab?", "ab", "ab?\nc"]);
}

#[test]
fn streamed_equals_whole() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word =
        |most| String::from_iter((0..random.usize(1..=most)).map(|_| ['a', 'a', 'é', 'è'][random.usize(..4)]));
    for _ in 0..2000 {
        let (strings, pieces) = ([6, 6, 9].map(&mut word), [1, 3, 5, 2, 4].map(&mut word));
        let (strings, whole) = (strings.each_ref().map(String::as_str), pieces.concat());
        let ends = strings.iter().filter_map(|&string| whole.find(string).map(|at| (at + string.len(), at, string)));
        let expected = ends.min().map_or((whole.clone(), None), |(_, at, own)| (whole[..at].into(), Some(own.into())));
        assert_eq!(stopped(&strings, pieces.iter().map(String::as_str)), expected);
        assert_eq!(stopped(&strings, [&*whole]), expected);
    }
}

#[test]
fn only_what_may_start_a_string_is_held_back() {
    let mut stop = StopStrings::new(["aab"]).unwrap();
    assert_eq!(["xa", "a", "a", "c"].map(|piece| stop.push(piece)), ["x", "", "a", "aac"]);
    assert!(StopStrings::new([""]).is_err() && StopStrings::new(["a"; 257]).is_err());
}
