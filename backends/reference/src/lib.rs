//! Tensorite's oracle: every op as plain loops with f64 sums.
