//! How many layers each device gets at first, before anything is known to fit.

use crate::PlacementOptions;
use tensorite::{Device, Error, Result, ensure};

/// The devices in the order of their layers, each with its number of them. There is an entry for the CPU, if there is
/// one, even when it has no layers. Unless it was named it comes first, so the head, which is read whole for every
/// token, stays on the faster device, and the embedding, of which a token reads one row, does not take up its memory.
pub(crate) fn initial(
    named: &[Device],
    cpu: Option<&Device>,
    options: &PlacementOptions,
    layers: usize,
) -> Result<Vec<(Device, usize)>> {
    let mut shares = match &options.shares {
        Some(shares) => {
            let (given, wanted) = (shares.len(), named.len());
            ensure!(given == wanted, "the split needs one share for each device: {wanted}, not {given}");
            let valid = shares.iter().all(|&share| share >= 0.0) && shares.iter().sum::<f64>().is_normal();
            ensure!(valid, "the shares {shares:?} must be finite, none negative and not all zero");
            shares.clone()
        }
        None => by_free_memory(&named.iter().map(|device| Some(device.raw().memory()?.free)).collect::<Vec<_>>()),
    };
    let mut devices = named.to_vec();
    if let Some(cpu) = cpu.filter(|cpu| !named.contains(cpu)) {
        devices.insert(0, cpu.clone());
        shares.insert(0, 0.0);
    }

    let mut counts = apportion(layers, &shares);
    let cpu = devices.iter().position(|device| Some(device) == cpu);
    let elsewhere = layers - cpu.map_or(0, |cpu| counts[cpu]);
    if let Some(most) = options.gpu_layers.filter(|&most| most < elsewhere) {
        let cpu = cpu.ok_or_else(|| {
            Error::unsupported(format!("there is no CPU device for {} of the {layers} layers", layers - most))
        })?;
        shares[cpu] = 0.0;
        counts = apportion(most, &shares);
        counts[cpu] = layers - most;
    }
    Ok(devices.into_iter().zip(counts).collect())
}

/// A device that cannot tell its memory counts as the mean of those that can.
fn by_free_memory(free: &[Option<u64>]) -> Vec<f64> {
    // With a byte each, devices that are all full still have shares.
    let known: Vec<_> = free.iter().flatten().map(|&free| free.max(1) as f64).collect();
    let mean = if known.is_empty() { 1.0 } else { known.iter().sum::<f64>() / known.len() as f64 };
    free.iter().map(|free| free.map_or(mean, |free| free.max(1) as f64)).collect()
}

/// Cuts `count` things in these proportions. Rounding the cuts, not the parts, loses none.
fn apportion(count: usize, shares: &[f64]) -> Vec<usize> {
    let total: f64 = shares.iter().sum();
    let (mut sum, mut given) = (0.0, 0);
    let part = |share| {
        sum += share;
        let cut = (sum / total * count as f64).round() as usize;
        cut - std::mem::replace(&mut given, cut)
    };
    shares.iter().map(part).collect()
}
