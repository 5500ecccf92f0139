//! Converts small models that are made here.

mod fixture;
mod importance;
mod mixes;
mod settings;
mod vocabularies;
mod weights;
