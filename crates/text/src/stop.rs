//! Ends a streamed text at the first of some strings.

use std::mem;
use tensorite_base::{Result, ensure};

/// Each string costs a step for every byte of the text.
const MOST_STRINGS: usize = 256;

/// Passes text on until it holds a stop string. Where the text is cut into pieces makes no difference.
///
/// The string that is complete first stops the text, and of several the longest.
///
/// ```
/// let mut stop = tensorite_text::StopStrings::new(["?\nc"])?;
/// assert_eq!(["a", "b?", "\nc"].map(|piece| stop.push(piece)), ["a", "b", ""]);
/// assert_eq!(stop.found(), Some("?\nc"));
/// # Ok::<(), tensorite_base::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    searches: Vec<Search>,
    /// The end of the text, which may be the start of a string.
    held: String,
    found: Option<usize>,
}

/// Knuth, Morris and Pratt's search for one string.
#[derive(Clone, Debug)]
struct Search {
    string: String,
    /// For a match of each length, the longest shorter one with which it ends.
    fallbacks: Vec<usize>,
    matched: usize,
}

impl Search {
    fn new(string: String) -> Self {
        let mut search = Self { string, fallbacks: vec![0, 0], matched: 0 };
        for at in 1..search.string.len() {
            search.step(search.string.as_bytes()[at]);
            search.fallbacks.push(search.matched);
        }
        Self { matched: 0, ..search }
    }

    fn step(&mut self, byte: u8) {
        let bytes = self.string.as_bytes();
        while self.matched > 0 && bytes[self.matched] != byte {
            self.matched = self.fallbacks[self.matched];
        }
        self.matched += usize::from(bytes[self.matched] == byte);
    }
}

impl StopStrings {
    /// Takes up to 256 strings, of which none may be empty.
    pub fn new(strings: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let mut searches = Vec::from_iter(strings.into_iter().map(|string| Search::new(string.into())));
        ensure!(
            searches.len() <= MOST_STRINGS,
            "there are {} stop strings; the limit is {MOST_STRINGS}",
            searches.len()
        );
        ensure!(searches.iter().all(|search| !search.string.is_empty()), "a stop string is empty");
        searches.sort_by_key(|search| std::cmp::Reverse(search.string.len()));
        Ok(Self { searches, ..Self::default() })
    }

    /// The text that is now known to come before any stop string. After one is found, there is no more.
    pub fn push(&mut self, piece: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        let start = self.held.len();
        self.held += piece;
        for (end, byte) in (start + 1..).zip(piece.bytes()) {
            self.searches.iter_mut().for_each(|search| search.step(byte));
            self.found = self.searches.iter().position(|search| search.matched == search.string.len());
            if let Some(found) = self.found {
                self.held.truncate(end - self.searches[found].matched);
                return mem::take(&mut self.held);
            }
        }
        let doubtful = self.searches.iter().map(|search| search.matched).max().unwrap_or(0);
        self.held.drain(..self.held.len() - doubtful).collect()
    }

    /// The string that stopped the text, if one has.
    pub fn found(&self) -> Option<&str> {
        self.found.map(|found| &*self.searches[found].string)
    }

    /// Ends the text, and gives what was held back. A string that began in it is forgotten.
    pub fn finish(&mut self) -> String {
        self.searches.iter_mut().for_each(|search| search.matched = 0);
        mem::take(&mut self.held)
    }
}
