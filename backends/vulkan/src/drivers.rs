//! What is known of drivers beyond what they report. No other file names a vendor's driver.
//!
//! The faults of AMD's and Intel's are those that llama.cpp's users and maintainers have published.

use crate::hardware::{Feature, Report};
use ash::vk::DriverId;
use tensorite_base::DeviceKind;

const AMD_OWN: &[DriverId] = &[DriverId::AMD_PROPRIETARY, DriverId::AMD_OPEN_SOURCE];
const INTEL: &[DriverId] = &[DriverId::INTEL_PROPRIETARY_WINDOWS, DriverId::INTEL_OPEN_SOURCE_MESA];

struct Distrust {
    drivers: &'static [DriverId],
    when: fn(&Report) -> bool,
    feature: Feature,
    reason: &'static str,
}

const DISTRUSTED: &[Distrust] = &[
    Distrust {
        drivers: INTEL,
        // From Xe2 on, no subgroup is smaller than 16.
        when: |report| report.subgroup_choice.as_ref().is_none_or(|sizes| *sizes.start() < 16),
        feature: Feature::Coopmat,
        reason: "before Xe2 they are slower than dot products, and on some chips wrong",
    },
    Distrust {
        drivers: AMD_OWN,
        when: |report| !report.has_mixed_dot,
        feature: Feature::Coopmat,
        reason: "chips before RDNA 3 have no matrix units, and the driver emulates them",
    },
    Distrust {
        drivers: &[DriverId::AMD_PROPRIETARY],
        when: |report| report.kind == DeviceKind::IntegratedGpu,
        feature: Feature::Coopmat,
        reason: "on integrated GPUs the driver has crashed when asked for their shapes",
    },
    Distrust {
        drivers: &[DriverId::MESA_LLVMPIPE],
        when: |report| report.subgroup != 8,
        feature: Feature::Coopmat,
        reason: "it lists them for any size of subgroups, and they work only with 8",
    },
];

/// Why a feature that the device offers is not to be used.
pub(crate) fn distrust(report: &Report, feature: Feature) -> Option<&'static str> {
    let applies =
        |row: &&Distrust| row.feature == feature && row.drivers.contains(&report.driver) && (row.when)(report);
    DISTRUSTED.iter().find(applies).map(|row| row.reason)
}

/// Why a device is not to be used at all.
pub(crate) fn refusal(report: &Report) -> Option<&'static str> {
    let misreports = report.driver == DriverId::MOLTENVK && !report.name.starts_with("Apple");
    misreports.then_some("on other GPUs than Apple's, MoltenVK runs subgroups of another size than it reports")
}

/// On an H100, driver 580 stalled for good in one of five runs that submitted to a compute queue while other
/// threads built pipelines. Its general queue does not, but reads prompts a quarter slower.
pub(crate) fn compute_queue_races_with_builds(report: &Report) -> bool {
    report.driver == DriverId::NVIDIA_PROPRIETARY
}

/// Sizes that follow from how many registers a thread has, which Vulkan does not tell.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The size to ask for, where there is a choice.
    pub subgroup: usize,
    /// The most tokens in a tile of cooperative matrices. Each takes one register in every thread.
    pub matrix_tokens: usize,
    /// The most tokens in a tile of dot products, and the most rows of weights for each thread.
    pub dot_tokens: usize,
    pub dot_slots: usize,
    /// The most keys that attention on cooperative matrices takes at once.
    pub attention_keys: usize,
    /// The most queries whose sums a thread keeps without them.
    pub attention_rows: usize,
}

/// What suits most GPUs.
pub(crate) const USUAL: Tuning =
    Tuning { subgroup: 32, matrix_tokens: 64, dot_tokens: 16, dot_slots: 2, attention_keys: 64, attention_rows: 8 };

pub(crate) fn tuning(report: &Report) -> Tuning {
    match report.driver {
        DriverId::NVIDIA_PROPRIETARY | DriverId::MESA_NVK => Tuning { matrix_tokens: 128, ..USUAL },
        // Twice the threads have half the registers each, and matrices need 16.
        driver if INTEL.contains(&driver) => Tuning { subgroup: 16, dot_tokens: 8, ..USUAL },
        DriverId::ARM_PROPRIETARY | DriverId::MESA_PANVK | DriverId::QUALCOMM_PROPRIETARY | DriverId::MESA_TURNIP => {
            Tuning { matrix_tokens: 32, dot_tokens: 8, dot_slots: 1, ..USUAL }
        }
        // It takes seconds to compile a large tile, and runs it no faster.
        DriverId::MESA_LLVMPIPE => {
            Tuning { matrix_tokens: 16, dot_tokens: 2, dot_slots: 1, attention_keys: 16, attention_rows: 2, ..USUAL }
        }
        _ => USUAL,
    }
}
