//! Converts small models that are made here.

mod fixture;
mod mixes;
mod vocabularies;
mod weights;
