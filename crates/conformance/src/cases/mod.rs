//! The list of cases. Each file adds those of a family of ops.

mod attention;
mod device;
mod elementwise;
mod epilogues;
mod fusion;
mod gradients;
mod indexing;
mod layers;
mod products;
mod recurrences;
mod rows;
mod sampling;
mod updates;

use crate::{Options, case::Case, random::Random};
use tensorite_base::{DType, Device, Result, ensure};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// The float and quantized types.
fn weight_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_integer())
}

type Build = dyn Fn(&mut Case) -> Result<()> + Send;
type Scenario = dyn Fn(&dyn Device, &Options) -> Result<()> + Send;

pub(crate) enum Work {
    /// Builds a program, which the bench checks against the reference.
    Program(Box<Build>),
    /// Drives the device itself.
    Scenario(Box<Scenario>),
}

pub(crate) struct Entry {
    pub(crate) op: &'static str,
    pub(crate) name: String,
    pub(crate) work: Work,
}

/// How often a quick run takes a case.
#[derive(Clone, Copy)]
enum Quick {
    Always,
    OneIn(usize),
    Never,
}

pub(crate) struct Catalog {
    quick: bool,
    entries: Vec<Entry>,
}

impl Catalog {
    pub(crate) fn chosen(options: &Options) -> Result<Vec<Entry>> {
        let mut entries = Self::entries(options.quick);
        if let Some(op) = &options.op {
            let mut names: Vec<_> = entries.iter().map(|entry| entry.op).collect();
            names.sort_unstable();
            names.dedup();
            ensure!(names.contains(&op.as_str()), "unknown op {op:?}; the names are {}", names.join(", "));
            entries.retain(|entry| entry.op == op);
        }
        Ok(entries)
    }

    pub(crate) fn entries(quick: bool) -> Vec<Entry> {
        let mut catalog = Self { quick, entries: Vec::new() };
        let families = [
            elementwise::add,
            rows::add,
            sampling::add,
            indexing::add,
            products::add,
            attention::add,
            recurrences::add,
            fusion::add,
            epilogues::add,
            layers::add,
            updates::add,
            gradients::add,
            device::add,
        ];
        families.into_iter().for_each(|add| add(&mut catalog));
        catalog.entries
    }

    fn add(
        &mut self,
        op: &'static str,
        quick: Quick,
        name: impl AsRef<str>,
        build: impl Fn(&mut Case) -> Result<()> + Send + 'static,
    ) {
        self.add_work(op, quick, name.as_ref(), Work::Program(Box::new(build)));
    }

    fn add_work(&mut self, op: &'static str, quick: Quick, name: &str, work: Work) {
        let name = format!("{op} {name}");
        let in_quick = match quick {
            Quick::Always => true,
            Quick::OneIn(count) => Random::named(&format!("{name} sampled")).one_in(count),
            Quick::Never => false,
        };
        if in_quick || !self.quick {
            self.entries.push(Entry { op, name, work });
        }
    }
}

#[test]
fn names_are_unique_and_a_quick_run_has_every_op() {
    use std::collections::BTreeSet;
    let [full, quick] = [false, true].map(Catalog::entries);
    let mut names = BTreeSet::new();
    full.iter().for_each(|entry| assert!(names.insert(&entry.name), "{} is there twice", entry.name));
    let ops = |entries: &[Entry]| entries.iter().map(|entry| entry.op).collect::<BTreeSet<_>>();
    assert_eq!(ops(&full), ops(&quick));
}
