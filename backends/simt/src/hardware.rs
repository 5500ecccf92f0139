//! What a GPU can do, as plain data, so that choices can be tested without one.

use std::cmp::Ordering;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Vendor {
    Nvidia,
    Amd,
}

/// A generation of GPUs. Those of different vendors have no order, so `>= HOPPER` is false for any of AMD's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability {
    vendor: Vendor,
    /// For AMD, the minor number is the last two digits of a chip's name, which are hexadecimal.
    version: (u32, u32),
}

impl Capability {
    /// The first of NVIDIA's that the kernels run on.
    pub const TURING: Self = Self::nvidia(7, 5);
    const AMPERE: Self = Self::nvidia(8, 0);
    const ADA: Self = Self::nvidia(8, 9);
    /// The one that has kernels of its own.
    pub const HOPPER: Self = Self::nvidia(9, 0);
    const BLACKWELL: Self = Self::nvidia(10, 0);

    /// The first of AMD's that the kernels run on.
    pub const VEGA: Self = Self::gfx(9, 0x00);
    const CDNA_1: Self = Self::gfx(9, 0x08);
    const CDNA_2: Self = Self::gfx(9, 0x0a);
    const CDNA_3: Self = Self::gfx(9, 0x40);
    const CDNA_4: Self = Self::gfx(9, 0x50);
    const RDNA_1: Self = Self::gfx(10, 0x10);
    const RDNA_2: Self = Self::gfx(10, 0x30);
    const RDNA_3: Self = Self::gfx(11, 0x00);
    const RDNA_4: Self = Self::gfx(12, 0x00);

    /// A compute capability.
    pub const fn nvidia(major: u32, minor: u32) -> Self {
        Self { vendor: Vendor::Nvidia, version: (major, minor) }
    }

    const fn gfx(major: u32, minor: u32) -> Self {
        Self { vendor: Vendor::Amd, version: (major, minor) }
    }

    /// That of a chip such as `gfx90a` or `gfx1100`.
    pub fn amd(chip: &str) -> Option<Self> {
        let digits = chip.strip_prefix("gfx")?;
        let (major, minor) = digits.split_at_checked(digits.len().checked_sub(2)?)?;
        Some(Self::gfx(major.parse().ok()?, u32::from_str_radix(minor, 16).ok()?))
    }

    fn generation(self) -> Option<&'static str> {
        const FIRSTS: [(Capability, &str); 14] = [
            (Capability::BLACKWELL, "Blackwell or later"),
            (Capability::HOPPER, "Hopper"),
            (Capability::ADA, "Ada"),
            (Capability::AMPERE, "Ampere"),
            (Capability::TURING, "Turing"),
            (Capability::RDNA_4, "RDNA 4 or later"),
            (Capability::RDNA_3, "RDNA 3"),
            (Capability::RDNA_2, "RDNA 2"),
            (Capability::RDNA_1, "RDNA 1"),
            (Capability::CDNA_4, "CDNA 4"),
            (Capability::CDNA_3, "CDNA 3"),
            (Capability::CDNA_2, "CDNA 2"),
            (Capability::CDNA_1, "CDNA 1"),
            (Capability::VEGA, "Vega"),
        ];
        // Two integrated Vegas have numbers among CDNA's.
        let like = if [Self::gfx(9, 0x09), Self::gfx(9, 0x0c)].contains(&self) { Self::VEGA } else { self };
        FIRSTS.iter().find(|(first, _)| like >= *first).map(|&(_, name)| name)
    }
}

impl PartialOrd for Capability {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.vendor == other.vendor).then(|| self.version.cmp(&other.version))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version;
        match self.vendor {
            Vendor::Nvidia => write!(f, "{major}.{minor}")?,
            Vendor::Amd => write!(f, "gfx{major}{minor:02x}")?,
        }
        self.generation().map_or(Ok(()), |name| write!(f, " ({name})"))
    }
}

/// What kernels are chosen by.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Its generation.
    pub capability: Capability,
    /// As the driver counts them.
    pub multiprocessors: usize,
    /// The bytes of shared memory that a launch may ask for.
    pub shared_per_block: usize,
    /// Those that a multiprocessor's blocks have together.
    pub shared_per_multiprocessor: usize,
    /// Of the clock that kernels read for a profile.
    pub nanoseconds_per_tick: f64,
}

impl Hardware {
    /// The system keeps this much shared memory for each block.
    const RESERVED_SHARED: usize = 1024;

    /// Whether a launch can have so many. AMD counts a launch's threads in 32 bits, where NVIDIA counts its blocks.
    pub(crate) fn can_launch(&self, blocks: u32, threads: u32) -> bool {
        self.capability.vendor == Vendor::Nvidia || blocks.checked_mul(threads).is_some()
    }

    /// Whether products also have kernels without the rarer formats. Their gain is known only on NVIDIA's chips.
    pub(crate) fn has_lean_kernels(&self) -> bool {
        self.capability.vendor == Vendor::Nvidia
    }

    /// Whether a launch can start while the one before it still runs.
    pub(crate) fn overlaps_launches(&self) -> bool {
        self.capability >= Capability::HOPPER
    }

    /// Whether copies into shared memory go on while their thread computes.
    pub(crate) fn copies_asynchronously(&self) -> bool {
        self.capability >= Capability::AMPERE
    }

    /// The shared memory that each of so many blocks on one multiprocessor can have.
    pub(crate) fn share_of_shared(&self, blocks: usize) -> usize {
        (self.shared_per_multiprocessor / blocks.max(1) - Self::RESERVED_SHARED).min(self.shared_per_block)
    }

    /// Some cards, as their makers describe them.
    #[cfg(test)]
    pub(crate) fn made_up() -> [(&'static str, Self); 8] {
        let card = |major, minor, multiprocessors, block: usize, all: usize| Self {
            capability: Capability::nvidia(major, minor),
            multiprocessors,
            shared_per_block: block << 10,
            shared_per_multiprocessor: all << 10,
            nanoseconds_per_tick: 1.0,
        };
        let amd = |chip, multiprocessors| Self {
            capability: Capability::amd(chip).unwrap(),
            shared_per_block: (64 << 10) - 128,
            ..card(0, 0, multiprocessors, 64, 64)
        };
        [
            ("T4", card(7, 5, 40, 64, 64)),
            ("A100", card(8, 0, 108, 163, 164)),
            ("RTX 3060", card(8, 6, 28, 99, 100)),
            ("RTX 4090", card(8, 9, 128, 99, 100)),
            ("H100", card(9, 0, 132, 227, 228)),
            ("RTX 5090", card(12, 0, 170, 99, 100)),
            ("MI210", amd("gfx90a", 104)),
            ("RX 7900 XTX", amd("gfx1100", 48)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nvidias_later_cards_overlap_launches_and_copies() {
        for (name, card) in Hardware::made_up() {
            assert_eq!(card.overlaps_launches(), ["H100", "RTX 5090"].contains(&name));
            assert_eq!(card.copies_asynchronously(), !["T4", "MI210", "RX 7900 XTX"].contains(&name));
        }
        assert_eq!(Capability::VEGA.partial_cmp(&Capability::HOPPER), None);
    }

    #[test]
    fn amds_chips_are_known_by_their_generations() {
        let generations = [
            ("Vega", &["gfx900", "gfx906", "gfx909", "gfx90c"][..]),
            ("CDNA 1", &["gfx908"]),
            ("CDNA 2", &["gfx90a"]),
            ("CDNA 3", &["gfx942"]),
            ("CDNA 4", &["gfx950"]),
            ("RDNA 1", &["gfx1012"]),
            ("RDNA 2", &["gfx1030", "gfx1036"]),
            ("RDNA 3", &["gfx1100", "gfx1151"]),
            ("RDNA 4 or later", &["gfx1201"]),
        ];
        for (name, chip) in generations.iter().flat_map(|(name, chips)| chips.iter().map(move |chip| (name, chip))) {
            assert_eq!(Capability::amd(chip).unwrap().to_string(), format!("{chip} ({name})"));
        }
        assert!(Capability::amd("gfx803").unwrap() < Capability::VEGA);
        assert_eq!(["", "gfx", "gfx90", "gfx9é0", "gfx11-generic", "sm_90"].map(Capability::amd), [None; 6]);
    }
}
