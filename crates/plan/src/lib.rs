//! Fusion, ordering and memory placement for Tensorite's back ends.
