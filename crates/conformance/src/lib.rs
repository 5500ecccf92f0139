//! The cases that every Tensorite back end must pass.
