//! What a GPU can do, as plain data, so that choices can be tested without one.

use std::cmp::Ordering;
use std::{fmt, str::FromStr};
use tensorite_base::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    #[allow(dead_code, reason = "its generations will share this type and the portable kernels")]
    Amd,
}

/// A generation of GPUs. Those of different vendors have no order, so `>= HOPPER` is false for any of AMD's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capability {
    vendor: Vendor,
    version: (u32, u32),
}

impl Capability {
    pub(crate) const TURING: Self = Self::nvidia(7, 5);
    pub(crate) const AMPERE: Self = Self::nvidia(8, 0);
    pub(crate) const ADA: Self = Self::nvidia(8, 9);
    pub(crate) const HOPPER: Self = Self::nvidia(9, 0);
    pub(crate) const BLACKWELL: Self = Self::nvidia(10, 0);

    pub(crate) const fn nvidia(major: u32, minor: u32) -> Self {
        Self { vendor: Vendor::Nvidia, version: (major, minor) }
    }
}

impl PartialOrd for Capability {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.vendor == other.vendor).then(|| self.version.cmp(&other.version))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [(Capability, &str); 5] = [
            (Capability::BLACKWELL, "Blackwell or later"),
            (Capability::HOPPER, "Hopper"),
            (Capability::ADA, "Ada"),
            (Capability::AMPERE, "Ampere"),
            (Capability::TURING, "Turing"),
        ];
        write!(f, "{}.{}", self.version.0, self.version.1)?;
        NAMES.iter().find(|(first, _)| self >= first).map_or(Ok(()), |(_, name)| write!(f, " ({name})"))
    }
}

/// A build of the kernels. Later ones are more special.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kernels {
    /// For every GPU from Turing on.
    Portable,
    /// With Hopper's warp-group products and copy engine, which no other generation has.
    Hopper,
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Hopper => "hopper",
        })
    }
}

impl FromStr for Kernels {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Portable, Self::Hopper].into_iter().find(|own| own.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::invalid(format!("unknown kernels {name:?}; the names are portable and hopper")))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub capability: Capability,
    pub kernels: Kernels,
    pub multiprocessors: usize,
    /// Bytes of shared memory.
    pub shared_per_block: usize,
    pub shared_per_multiprocessor: usize,
}

impl Hardware {
    /// The system keeps this much shared memory for each block.
    const RESERVED_SHARED: usize = 1024;

    pub(crate) fn with_best_kernels(self, cap: Option<Kernels>) -> Result<Self> {
        let best = match self.capability {
            Capability::HOPPER => Kernels::Hopper,
            later if later >= Capability::TURING => Kernels::Portable,
            old => {
                let least = Capability::TURING;
                return Err(Error::unsupported(format!("its compute capability is {old}, and the least is {least}")));
            }
        };
        Ok(Self { kernels: cap.map_or(best, |cap| cap.min(best)), ..self })
    }

    /// Whether a launch can start while the one before it still runs.
    pub(crate) fn overlaps_launches(&self) -> bool {
        self.capability >= Capability::HOPPER
    }

    /// Whether copies into shared memory go on while their thread computes.
    pub(crate) fn copies_asynchronously(&self) -> bool {
        self.capability >= Capability::AMPERE
    }

    /// The shared memory that leaves room for a second such block.
    pub(crate) fn half_of_shared(&self) -> usize {
        self.shared_per_multiprocessor / 2 - Self::RESERVED_SHARED
    }

    /// Some cards, as NVIDIA's programming guide describes them.
    #[cfg(test)]
    pub(crate) fn made_up() -> [(&'static str, Self); 6] {
        let card = |major, minor, multiprocessors, block: usize, all: usize| Self {
            capability: Capability::nvidia(major, minor),
            kernels: Kernels::Portable,
            multiprocessors,
            shared_per_block: block << 10,
            shared_per_multiprocessor: all << 10,
        };
        [
            ("T4", card(7, 5, 40, 64, 64)),
            ("A100", card(8, 0, 108, 163, 164)),
            ("RTX 3060", card(8, 6, 28, 99, 100)),
            ("RTX 4090", card(8, 9, 128, 99, 100)),
            ("H100", card(9, 0, 132, 227, 228)),
            ("RTX 5090", card(12, 0, 170, 99, 100)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hopper_gets_its_kernels_and_only_if_allowed() {
        for (name, card) in Hardware::made_up() {
            let chosen = |cap| card.with_best_kernels(cap).unwrap().kernels;
            assert_eq!(chosen(None) == Kernels::Hopper, name == "H100");
            assert_eq!(chosen(Some(Kernels::Hopper)), chosen(None));
            assert_eq!(chosen(Some(Kernels::Portable)), Kernels::Portable);
            assert_eq!(card.overlaps_launches(), ["H100", "RTX 5090"].contains(&name));
        }
    }

    #[test]
    fn older_cards_and_other_vendors_are_refused() {
        let refusal =
            |capability| Hardware { capability, ..Hardware::made_up()[0].1 }.with_best_kernels(None).unwrap_err();
        assert_eq!(
            refusal(Capability::nvidia(7, 0)).to_string(),
            "its compute capability is 7.0, and the least is 7.5 (Turing)"
        );
        let amd = Capability { vendor: Vendor::Amd, version: (9, 0) };
        assert_eq!(amd.partial_cmp(&Capability::HOPPER), None);
        assert!(refusal(amd).to_string().starts_with("its compute capability is 9.0,"));
    }
}
