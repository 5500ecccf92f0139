//! Converts small models that are made here.

mod fixture;
mod importance;
mod merge;
mod mixes;
mod settings;
mod vocabularies;
mod weights;
