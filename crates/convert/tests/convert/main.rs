//! Converts small models that are made here.

mod fixture;
mod importance;
mod mixes;
mod vocabularies;
mod weights;
