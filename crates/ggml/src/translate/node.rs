//! A node's operands and parameters. It notes which are read, so that none can be set and then ignored.

use crate::graph::Tensor;
use crate::storages::Storages;
use std::cell::Cell;
use tensorite_base::{Error, Result, View};

pub(super) struct Node<'a> {
    pub tensor: &'a Tensor<'a>,
    pub output: View,
    storages: &'a Storages,
    /// A bit for each.
    sources_read: Cell<u32>,
    params_read: Cell<u32>,
}

impl<'a> Node<'a> {
    pub(super) fn new(tensor: &'a Tensor<'a>, storages: &'a Storages) -> Result<Self> {
        Ok(Self { tensor, output: storages.view(tensor)?, storages, sources_read: 0.into(), params_read: 0.into() })
    }

    pub(super) fn optional_source(&self, index: usize) -> Result<Option<View>> {
        self.sources_read.update(|bits| bits | 1 << index);
        self.tensor.sources[index].map(|source| self.storages.view(source)).transpose()
    }

    pub(super) fn source(&self, index: usize) -> Result<View> {
        self.optional_source(index)?.ok_or_else(|| Error::invalid(format!("source {index} is missing")))
    }

    /// Those of all sources, and the output.
    pub(super) fn views(&self) -> impl Iterator<Item = Result<View>> {
        self.tensor.sources().map(|source| self.storages.view(source)).chain([Ok(self.output)])
    }

    pub(super) fn integer(&self, index: usize) -> i32 {
        self.params_read.update(|bits| bits | 1 << index);
        self.tensor.params[index]
    }

    pub(super) fn size(&self, index: usize) -> Result<usize> {
        usize::try_from(self.integer(index)).map_err(|_| Error::invalid(format!("parameter {index} is negative")))
    }

    pub(super) fn float(&self, index: usize) -> f32 {
        f32::from_bits(self.integer(index).cast_unsigned())
    }

    /// Accepts any value of a parameter that cannot change our result.
    pub(super) fn ignore(&self, index: usize) {
        self.integer(index);
    }

    pub(super) fn check_all_was_read(&self) -> Result<()> {
        let unread = |bits: &Cell<u32>, index: usize| bits.get() >> index & 1 == 0;
        let Tensor { sources, params, .. } = self.tensor;
        let source = (0..sources.len()).find(|&index| sources[index].is_some() && unread(&self.sources_read, index));
        let param = (0..params.len()).find(|&index| params[index] != 0 && unread(&self.params_read, index));
        match (source, param) {
            (Some(index), _) => Err(Error::unsupported(format!("source {index} is not supported"))),
            (_, Some(index)) => Err(Error::unsupported(format!("parameter {index} is not supported"))),
            _ => Ok(()),
        }
    }
}
