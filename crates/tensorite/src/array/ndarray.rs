//! To the arrays of `ndarray` and back.

use crate::{Array, Element, Error, Result};
use ndarray::{ArrayRef, ArrayView, ArrayViewD, Dimension};

impl Array {
    /// A copy of an `ndarray` array or view, whatever its strides. It needs the feature `ndarray`.
    ///
    /// ```
    /// use ndarray::{Ix2, array};
    /// use tensorite::Array;
    ///
    /// let transposed = Array::from_ndarray(&array![[1, 2, 3], [4, 5, 6]].t())?;
    /// assert_eq!(transposed.as_ndarray::<i32, Ix2>()?, array![[1, 4], [2, 5], [3, 6]]);
    /// # Ok::<(), tensorite::Error>(())
    /// ```
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Self> {
        Self::collect(array.shape(), array.iter().copied())
    }

    /// The values as an `ndarray` view, with no copy. Fails unless they are stored as `T` and `D` has their rank;
    /// `IxDyn` takes any. It needs the feature `ndarray`.
    pub fn as_ndarray<T: Element, D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
        let (ty, rank) = (self.ty(), D::NDIM.unwrap_or(self.shape().len()));
        ArrayViewD::from_shape(&ty.shape[..], self.as_slice()?)
            .and_then(ArrayViewD::into_dimensionality)
            .map_err(|_| Error::invalid(format!("the array {ty} cannot be viewed with {rank} axes")))
    }
}
