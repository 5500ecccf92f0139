//! Ops that pick values by their indices.

use crate::{Value, constant::table, graph::Kind};
use tensorite_base::{Op, Result, ensure};

impl Value<'_> {
    /// The rows of this table that `ids` names, in `f32`. See [`Op::GetRows`].
    #[track_caller]
    pub fn get_rows(self, ids: Self) -> Result<Self> {
        self.compute(Op::GetRows, [ids])
    }

    /// A copy of this table in which the rows that `ids` names are `rows`. See [`Op::SetRows`].
    #[track_caller]
    pub fn with_rows(self, rows: Self, ids: Self) -> Result<Self> {
        self.op("with_rows", || {
            let ty = Op::SetRows.infer(&[rows.ty(), ids.ty(), self.ty()])?;
            self.graph.add(Kind::Scatter, &[rows, ids, self], ty)
        })
    }

    /// What lies at these indices of an axis, in `f32`. The shape of `ids` takes the axis's place.
    #[track_caller]
    pub fn take(self, axis: usize, ids: Self) -> Result<Self> {
        self.op("take", || {
            self.len(axis)?;
            let (own, count) = (self.shape(), ids.shape().elements());
            let table = if axis + 1 == own.len() { self.unsqueeze(own.len())? } else { self };
            let rows = table.get_rows(ids.reshape(&[count])?.broadcast(&[&own[..axis], &[count]].concat())?)?;
            rows.reshape(&[&own[..axis], &ids.shape(), &own[axis + 1..]].concat())
        })
    }

    /// With an axis reversed, in `f32`.
    #[track_caller]
    pub fn flip(self, axis: usize) -> Result<Self> {
        self.op("flip", || {
            let len = self.len(axis)?;
            self.take_each(axis, len, |index| len - 1 - index)
        })
    }

    /// With zeros above a diagonal of the two innermost axes. The main diagonal is 0, and those above it count up.
    #[track_caller]
    pub fn tril(self, diagonal: isize) -> Result<Self> {
        self.op("tril", || self.keep(self.diagonals()?.less(self.graph.full(&[], diagonal as f32 + 1.0)?)?))
    }

    /// With zeros below a diagonal, likewise.
    #[track_caller]
    pub fn triu(self, diagonal: isize) -> Result<Self> {
        self.op("triu", || self.keep(self.diagonals()?.greater(self.graph.full(&[], diagonal as f32 - 1.0)?)?))
    }

    /// Which diagonal each place of a matrix is on.
    fn diagonals(self) -> Result<Self> {
        ensure!(self.rank() >= 2, "{} is no matrix", self.shape());
        let (rows, columns) = (self.len(self.rank() - 2)?, self.shape().row_len());
        self.graph.arange(columns)? - self.graph.arange(rows)?.unsqueeze(1)
    }

    /// [`take`](Self::take), with `len` indices that are known now.
    pub(super) fn take_each(self, axis: usize, len: usize, source: impl Fn(usize) -> usize) -> Result<Self> {
        ensure!(i32::try_from(self.len(axis)?).is_ok(), "axis {axis} of {} is too long for i32 indices", self.shape());
        self.take(axis, self.graph.indices(&[len], &table(len, |index| source(index) as i32)?)?)
    }
}
