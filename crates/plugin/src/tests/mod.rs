//! What needs the crate's insides. The tests that load real libraries are in `tests/plugins`.

#[cfg(unix)]
mod header;
mod probe;
mod round_trip;
