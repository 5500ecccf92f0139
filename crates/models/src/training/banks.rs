//! Parameters end to end in a few long tensors, so that the optimizer's steps do not grow with their number.

use crate::layout::Layout;
use crate::{adapter, weights::OUTPUT};
use tensorite::{Device, Error, Result, ensure};

/// Each parameter starts at a multiple of this many values, where kernels are fastest. A bank has rows of this length.
const ROW: usize = 64;
/// A bank holds no more values, unless one parameter does. Every GPU has buffers of this size.
const MOST_VALUES: usize = 1 << 24;

/// Parameters on one device. Their gradients and each of their moments lie in the same way, in tensors of their own.
/// The gaps hold zeros, which a step leaves as they are.
pub(super) struct Bank {
    /// Its name in the optimizer's graph.
    pub(super) name: String,
    pub(super) device: Device,
    /// Their names, and the values at which they start.
    pub(super) parameters: Vec<(String, usize)>,
    len: usize,
}

impl Bank {
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.len / ROW, ROW]
    }
}

/// The names of the adapter's tensors in order, if they can be trained.
pub(super) fn parameters(layout: &Layout) -> Result<Vec<String>> {
    // The loss takes its logits from the output matrix alone, a piece at a time.
    let is_extra =
        |name: &&String| name.strip_prefix(OUTPUT).is_some_and(|end| end.starts_with('.') && end != ".weight");
    if let Some(name) = layout.weights.keys().filter(is_extra).min() {
        return Err(Error::unsupported(format!("cannot train with {name}: the output must be a plain matrix")));
    }
    let device = layout.head().device.name();
    ensure!(
        layout.head().piece_rows.is_none(),
        "the output matrix lies on {device} in pieces, and training needs it whole: place the model for training"
    );
    let mut names = Vec::from_iter(layout.weights.keys().filter(|name| adapter::changed_by(name).is_some()).cloned());
    names.sort_unstable();
    Ok(names)
}

pub(super) fn of(layout: &Layout, parameters: &[String]) -> Vec<Bank> {
    let mut banks = Vec::<Bank>::new();
    for name in parameters {
        let (weight, count) = (&layout.weights[name], banks.len());
        let (device, len) = (&weight.device, weight.ty.shape.elements().next_multiple_of(ROW));
        let most =
            device.info().largest_buffer().map_or(MOST_VALUES, |bytes| MOST_VALUES.min(bytes / size_of::<f32>()));
        let index = banks.iter().position(|bank| bank.device == *device && bank.len + len <= most).unwrap_or(count);
        if index == count {
            banks.push(Bank { name: format!("bank{count}"), device: device.clone(), parameters: Vec::new(), len: 0 });
        }
        let bank = &mut banks[index];
        bank.parameters.push((name.clone(), bank.len));
        bank.len += len;
    }
    banks
}
