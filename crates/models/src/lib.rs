//! Language models on Tensorite.
