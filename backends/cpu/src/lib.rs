//! Tensorite's CPU back end.
