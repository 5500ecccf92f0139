//! Notes and progress bars, on standard error.

use crate::terminal::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    fmt::Display,
    io::{self, Write},
};

/// Prints a line for the user. Unlike `eprintln!`, it does not panic when nobody listens.
pub(crate) fn note(line: impl Display) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all(printable(&format!("{line}\n")).as_bytes());
}

/// A bar that disappears when dropped. Without a terminal, it is one line that says what is being done.
pub(crate) struct Bar(ProgressBar);

impl Bar {
    /// A bar that counts bytes.
    pub(crate) fn bytes(what: impl Display) -> Self {
        Self::new(what, "{msg}\n{wide_bar} {bytes} / {total_bytes}, {bytes_per_sec}, {eta} left")
    }

    /// A bar that counts anything else.
    pub(crate) fn count(what: impl Display) -> Self {
        Self::new(what, "{msg}\n{wide_bar} {pos} / {len}, {eta} left")
    }

    fn new(what: impl Display, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates above are valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        if bar.is_hidden() {
            note(&what);
        }
        Self(bar.with_message(printable(&what.to_string())))
    }

    pub(crate) fn set(&self, done: u64, total: u64) {
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}
