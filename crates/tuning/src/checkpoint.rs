//! A run's state between two steps, as a GGUF file, with all that must be the same for the run to go on from it.

use crate::Options;
use aws_lc_rs::digest;
use std::{fs, io, path::Path, path::PathBuf};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Array, Error, Result, Source, ensure};
use tensorite_models::{Adapter, Example, Trainer};

const VERSION: u32 = 1;

const KIND: &str = "general.type";
const VERSION_KEY: &str = "tensorite.checkpoint.version";
const STEPS: &str = "tensorite.checkpoint.steps";
const CONTENTS: &str = "tensorite.checkpoint.sha256";
const RUN: &str = "tensorite.run.";

/// What makes a run the same run: options by their flags, and files by a digest.
pub type Identity = Vec<(&'static str, String)>;

/// The value of an option that was not given. A checkpoint that lacks an option has this for it, so releases can add
/// options and still read each other's checkpoints.
pub(crate) const UNSET: &str = "unset";

pub(crate) struct Checkpoint {
    path: PathBuf,
    identity: Identity,
}

impl Checkpoint {
    /// That of a run which will write this adapter.
    pub(crate) fn beside(adapter: &Path, identity: Identity) -> Self {
        Self { path: path_for(adapter), identity }
    }

    /// The file that an earlier run left, if there is one. It is an error if this run cannot go on from it.
    pub(crate) fn find(&self, options: &Options) -> Result<Option<Gguf>> {
        let (found, restart) = (self.path.exists().then(|| self.open(options)).transpose(), options.name("--restart"));
        found.map_err(|error| {
            error.context(format!("cannot resume from {} ({restart} starts anew)", self.path.display()))
        })
    }

    fn open(&self, options: &Options) -> Result<Gguf> {
        let file = Gguf::open(&self.path)?;
        let metadata = file.metadata();
        let version: u32 = metadata.optional(VERSION_KEY)?.ok_or_else(|| Error::malformed("it is no checkpoint"))?;
        ensure!(version == VERSION, "its format is version {version}, and this program reads version {VERSION}");
        for (name, now) in &self.identity {
            let then: &str = metadata.optional(&key(name))?.unwrap_or(UNSET);
            ensure!(then == now || name.starts_with('-'), "it was made with other {name}");
            ensure!(then == now, "it was made with {} {then}, not {now}", options.name(name));
        }
        for (found, _) in metadata.iter().filter(|(found, _)| found.starts_with(RUN)) {
            let is_known = self.identity.iter().any(|(name, _)| key(name) == found);
            ensure!(
                is_known || metadata.require::<&str>(found)? == UNSET,
                "it needs {found:?}, which this release lacks"
            );
        }
        let contents = of_contents(metadata.require(STEPS)?, &of_tensors(&file)?);
        ensure!(metadata.require::<&str>(CONTENTS)? == contents, "it is damaged");
        Ok(file)
    }

    pub(crate) fn restore(&self, file: &Gguf, trainer: &mut Trainer) -> Result<()> {
        let restored = trainer.restore(file.metadata().require(STEPS)?, |name| Array::from_gguf(file, name));
        restored.map_err(|error| error.context(self.path.display()))
    }

    /// Replaces the file, whole or not at all.
    pub(crate) fn save(&self, trainer: &mut Trainer) -> Result<()> {
        let (state, mut metadata) = (trainer.state()?, Metadata::new());
        let arrays = || state.iter().map(|(name, array)| (name.as_str(), array));
        metadata.insert(KIND, "checkpoint");
        metadata.insert(VERSION_KEY, VERSION);
        metadata.insert(STEPS, trainer.steps() as u64);
        metadata.insert(CONTENTS, of_contents(trainer.steps() as u64, &of_arrays(arrays())));
        for (name, value) in &self.identity {
            metadata.insert(key(name), value.as_str());
        }
        Array::save_gguf(&self.path, &metadata, arrays())
    }

    pub(crate) fn remove(&self) -> Result<()> {
        let removed = fs::remove_file(&self.path)
            .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) });
        removed.map_err(|error| Error::from(error).context(format!("cannot remove {}", self.path.display())))
    }
}

/// Where the run that writes this adapter keeps its checkpoint.
pub fn path_for(adapter: &Path) -> PathBuf {
    adapter.with_added_extension("checkpoint")
}

fn key(name: &str) -> String {
    format!("{RUN}{}", name.trim_start_matches('-').replace([' ', '-'], "_"))
}

fn sha256(fill: impl FnOnce(&mut digest::Context)) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    fill(&mut hash);
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn of_contents(steps: u64, tensors: &str) -> String {
    sha256(|hash| hash.update(format!("{steps} {tensors}").as_bytes()))
}

fn of_arrays<'a>(arrays: impl Iterator<Item = (&'a str, &'a Array)>) -> String {
    sha256(|hash| arrays.flat_map(|(name, array)| [name.as_bytes(), array.as_bytes()]).for_each(|it| hash.update(it)))
}

/// A digest that tells one adapter from another.
pub fn of_adapter(adapter: &Adapter) -> String {
    format!("{} {}", of_arrays(adapter.tensors()), adapter.alpha())
}

/// The same as for their arrays. It reads in pieces, which leaves none of a model resident.
pub(crate) fn of_tensors(file: &Gguf) -> Result<String> {
    const PIECE: usize = 1 << 20;
    let (mut piece, mut result) = (vec![0; PIECE], Ok(()));
    let digest = sha256(|hash| {
        result = file.tensors().try_for_each(|tensor| {
            hash.update(tensor.name().as_bytes());
            let size = tensor.ty()?.bytes()?;
            (0..size).step_by(PIECE).try_for_each(|offset| {
                let piece = &mut piece[..PIECE.min(size - offset)];
                tensor.read_at(offset, piece).map(|()| hash.update(piece))
            })
        });
    });
    result.map(|()| digest)
}

/// Their order counts too, so a release that shuffles in another way does not resume as if it were the same run.
pub(crate) fn of_batches(batches: &[Vec<Example>]) -> String {
    sha256(|hash| {
        for example in batches.iter().flatten() {
            let targets = example.targets().map(|target| target.unwrap_or(u32::MAX));
            let words =
                [example.inputs().len() as u32].into_iter().chain(example.inputs().iter().copied()).chain(targets);
            hash.update(&Vec::from_iter(words.flat_map(u32::to_le_bytes)));
        }
    })
}
