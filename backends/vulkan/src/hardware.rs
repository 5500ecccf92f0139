//! All that depends on the device, as plain data: what it reports, and what the kernels may therefore use.

use crate::drivers;
use ash::vk;
use std::{fmt, ops::RangeInclusive, str::FromStr};
use tensorite_base::{DeviceKind, Error, Result};

/// Something that a device may lack, and that may be turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    /// NVIDIA's additions to cooperative matrices: any shape, and reductions and functions of their values.
    Coopmat2,
    Coopmat,
    /// Dot products of four bytes.
    IntDot,
    /// Arithmetic in 16 bits.
    F16,
    /// Addresses as 64-bit integers, and not as pairs of words.
    Int64,
    /// The host reads and writes the device's memory in place.
    Mapping,
    /// Tiles of the sizes that the table of drivers gives, and not the usual ones.
    Tuning,
    /// A queue that does no graphics. It does not wait for the desktop's, and its dispatches follow more closely.
    ComputeQueue,
}

impl Feature {
    /// Each comes after the one that it needs.
    pub(crate) const ALL: [Self; 8] = [
        Self::F16,
        Self::Int64,
        Self::IntDot,
        Self::Coopmat,
        Self::Coopmat2,
        Self::Mapping,
        Self::Tuning,
        Self::ComputeQueue,
    ];

    fn needs(self) -> Option<Self> {
        match self {
            Self::Coopmat2 => Some(Self::Coopmat),
            Self::Coopmat => Some(Self::F16),
            _ => None,
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Coopmat2 => "coopmat2",
            Self::Coopmat => "coopmat",
            Self::IntDot => "int-dot",
            Self::F16 => "f16",
            Self::Int64 => "int64",
            Self::Mapping => "mapping",
            Self::Tuning => "tuning",
            Self::ComputeQueue => "compute-queue",
        })
    }
}

impl FromStr for Feature {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names = Self::ALL.map(|feature| feature.to_string());
        let found = names.iter().position(|own| own == name).map(|index| Self::ALL[index]);
        found.ok_or_else(|| Error::invalid(format!("unknown feature {name:?}; the names are {}", names.join(", "))))
    }
}

/// The sides of a subgroup's product: `[m, k]` times `[k, n]`, f16 summed in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// What a device says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Report {
    pub name: String,
    pub driver: vk::DriverId,
    pub driver_info: String,
    pub kind: DeviceKind,
    pub features: Vec<Feature>,
    /// The size that a pipeline gets unless it asks, and those that it may ask for.
    pub subgroup: usize,
    pub subgroup_choice: Option<RangeInclusive<usize>>,
    pub most_subgroups: usize,
    pub most_threads: usize,
    pub shared_bytes: usize,
    pub push_bytes: usize,
    /// Only vendors' extensions tell.
    pub compute_units: Option<usize>,
    /// Whether it has an instruction for dot products of signed with unsigned bytes, which dates AMD's chips.
    pub has_mixed_dot: bool,
}

/// What the kernels are chosen from.
#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub features: Vec<Feature>,
    /// Those that the device offers and the table of drivers turned down, with the reason.
    pub distrusted: Vec<(Feature, &'static str)>,
    /// There is one with [`Feature::Coopmat`]. With [`Feature::Coopmat2`], its multiples work too.
    pub matrices: Option<Shape>,
    pub subgroup: usize,
    /// A power of two, of at least a subgroup.
    pub most_threads: usize,
    pub shared_bytes: usize,
    /// How many words of arguments fit in the push constants, after the address of the others.
    pub pushed_words: usize,
    pub compute_units: usize,
    pub tuning: drivers::Tuning,
    /// Whether nothing may be submitted while a pipeline is being built.
    pub builds_apart: bool,
}

/// Shaders lay out their work for workgroups of at least this many threads, which Vulkan guarantees.
pub(crate) const BASE_THREADS: usize = 128;

impl Hardware {
    /// `shapes` lists those of a kind of cooperative matrix. It is not called for one that is off, since some drivers
    /// crash there.
    pub(crate) fn choose(
        report: &Report,
        disabled: &[Feature],
        shapes: impl Fn(Feature) -> Vec<Shape>,
    ) -> Result<Self> {
        drivers::refusal(report).map_or(Ok(()), |reason| Err(Error::unsupported(reason)))?;
        let tuning = if disabled.contains(&Feature::Tuning) { drivers::USUAL } else { drivers::tuning(report) };
        let within = |sizes: &RangeInclusive<usize>| tuning.subgroup.max(*sizes.start()).min(*sizes.end());
        let subgroup = report.subgroup_choice.as_ref().map_or(report.subgroup, within);
        let most_threads = report.most_threads.min(report.most_subgroups.saturating_mul(subgroup)).min(1024);
        if !subgroup.is_power_of_two() || !(4..=BASE_THREADS).contains(&subgroup) || most_threads < BASE_THREADS {
            return Err(Error::unsupported(format!(
                "its subgroups have {subgroup} threads and its workgroups {most_threads}, \
                 and the shaders need 4 to {BASE_THREADS} and at least {BASE_THREADS}"
            )));
        }
        let mut own = Self {
            features: Vec::new(),
            distrusted: Vec::new(),
            matrices: None,
            subgroup,
            most_threads: 1 << most_threads.ilog2(),
            shared_bytes: report.shared_bytes,
            pushed_words: report.push_bytes.clamp(128, 256) / 4 - 2,
            compute_units: report.compute_units.filter(|&units| units > 0).unwrap_or(match report.kind {
                DeviceKind::Gpu => 32,
                _ => 8,
            }),
            tuning,
            builds_apart: false,
        };
        for feature in Feature::ALL {
            let is_wanted = report.features.contains(&feature) && !disabled.contains(&feature);
            if !is_wanted || feature.needs().is_some_and(|needed| !own.has(needed)) {
                continue;
            }
            if let Some(reason) = drivers::distrust(report, feature) {
                own.distrusted.push((feature, reason));
                continue;
            }
            let works = match feature {
                Feature::Coopmat => {
                    let usable = shapes(feature).into_iter().filter(|&shape| own.suits(shape));
                    own.matrices = usable.max_by_key(|shape| (shape.m * shape.n, shape.k));
                    own.matrices.is_some()
                }
                Feature::Coopmat2 => own.matrices.is_some_and(|shape| {
                    // Each side of a matrix is some other's too, as a product's result becomes the next one's operand.
                    let least = shape.m.min(shape.n).min(shape.k);
                    shapes(feature)
                        .iter()
                        .any(|grain| [grain.m, grain.n, grain.k].iter().all(|&side| least % side == 0))
                }),
                _ => true,
            };
            own.features.extend(works.then_some(feature));
        }
        own.builds_apart = own.has(Feature::ComputeQueue) && drivers::compute_queue_races_with_builds(report);
        Ok(own)
    }

    /// Whether the shaders' tiles divide into this shape, and fit in shared memory at all.
    fn suits(&self, Shape { m, n, k }: Shape) -> bool {
        let sides_fit = [m, n].iter().all(|side| [8, 16].contains(side) && *side <= self.subgroup);
        sides_fit && [8, 16, 32].contains(&k) && self.subgroup <= 64 && self.shared_bytes >= 32 << 10
    }

    pub(crate) fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// The name of the best kernels for products.
    pub(crate) fn tier(&self) -> String {
        let best = [Feature::Coopmat2, Feature::Coopmat, Feature::IntDot].into_iter().find(|&tier| self.has(tier));
        best.map_or("plain".to_owned(), |tier| tier.to_string())
    }

    /// A workgroup's size for this many threads' work. Few sizes make few pipelines.
    pub(crate) fn threads_for(&self, work: usize) -> usize {
        let size = match work {
            ..=32 => 32,
            33..=512 => BASE_THREADS,
            _ => 512,
        };
        size.clamp(self.subgroup, self.most_threads)
    }
}
