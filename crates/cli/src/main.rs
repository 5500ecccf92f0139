//! The `tensorite` command.

fn main() {}
