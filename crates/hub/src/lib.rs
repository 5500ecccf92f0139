//! Turns a model's name into a GGUF file on this machine.
//!
//! A [`Name`] is a GGUF file, a folder of safetensors, or a repository on the Hugging Face hub. Downloads go to the
//! cache that the hub's other clients share. What only Tensorite needs, such as conversions, goes to a cache of its own.
//!
//! ```no_run
//! use tensorite_hub::{Hub, Name};
//!
//! let name = Name::parse("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let gguf = tensorite_gguf::Gguf::open(Hub::from_env().locate(&name, &())?.gguf)?;
//! # Ok::<(), tensorite_base::Error>(())
//! ```
//!
//! Its calls block, and must not be made on a thread that runs async tasks.
//!
//! This crate is internal: any release may change it.

#![forbid(unsafe_code)]

mod choose;
mod client;
mod conversions;
mod disk;
mod download;
mod fetch;
mod hash;
mod list;
mod name;
mod old_downloads;
mod remove;
mod repository;
mod settings;

pub use list::{Entry, Kind};
pub use name::{Name, Remote};
pub use remove::Removed;
pub use settings::Hub;

use choose::Wanted;
use conversions::Source;
use fetch::Fetch;
use hash::Care;
use std::path::PathBuf;
use tensorite_base::Result;
use tensorite_convert::Mix;
use tensorite_gguf::{Gguf, Metadata};

/// Whoever asked for a model: it hears how the work goes, and may turn a download down. `()` does neither.
pub trait Observer {
    /// Long work begins. The result is called with the bytes done and their total, and dropped at the end.
    fn task(&self, _what: &str) -> Box<dyn Fn(u64, u64) + '_> {
        Box::new(|_, _| ())
    }

    /// Something that a user would want to know, such as why there is a wait. It may quote a server.
    fn note(&self, _line: &str) {}

    /// Sees a model's metadata before its weights are downloaded, and its header if it is a GGUF file. An error of the
    /// kind `Unsupported` ends the download.
    fn accept(&self, _metadata: &Metadata, _header: Option<&Gguf>) -> Result<()> {
        Ok(())
    }
}

impl Observer for () {}

/// A model that is ready to open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Located {
    /// The GGUF file, or its first part.
    pub gguf: PathBuf,
    /// The folder of safetensors that it was converted from, if it was.
    pub source: Option<PathBuf>,
}

impl Hub {
    /// Finds a model. What the cache lacks is downloaded and converted.
    ///
    /// A cached model needs no network. Its files are hashed again only if they have been written to.
    pub fn locate(&self, name: &Name, observer: &dyn Observer) -> Result<Located> {
        self.gguf(name, Care::Usual, observer)
    }

    /// Like [`locate`](Self::locate), but gets the newest commit of the revision, and hashes every cached file.
    pub fn pull(&self, name: &Name, observer: &dyn Observer) -> Result<Located> {
        self.gguf(name, Care::Thorough, observer)
    }

    /// The weights as they were published, to convert from: a GGUF file, or a folder of safetensors.
    pub fn original(&self, name: &Name, observer: &dyn Observer) -> Result<PathBuf> {
        match name {
            Name::Path(path) => name::existing(path).map(|()| path.clone()),
            Name::Remote(remote) => Fetch::new(self, remote, Wanted::MostPrecise, Care::Usual, observer)
                .and_then(|fetch| Ok(fetch.run()?.entry()))
                .map_err(|error| error.context(remote)),
        }
    }

    fn gguf(&self, name: &Name, care: Care, observer: &dyn Observer) -> Result<Located> {
        match name {
            Name::Path(path) if path.is_dir() => Source::of_folder(self, path)?.convert(Mix::default(), care, observer),
            Name::Path(_) => Ok(Located { gguf: self.original(name, observer)?, source: None }),
            Name::Remote(remote) => self.remote_gguf(remote, care, observer).map_err(|error| error.context(remote)),
        }
    }

    fn remote_gguf(&self, remote: &Remote, care: Care, observer: &dyn Observer) -> Result<Located> {
        let model = Fetch::new(self, remote, Wanted::Usual, care, observer)?.run()?;
        if model.choice.is_gguf {
            return Ok(Located { gguf: model.entry(), source: None });
        }
        let mix = remote.ty.as_deref().map(str::parse).transpose()?.unwrap_or_default();
        Source::of_download(self, &remote.id, &model)?.convert(mix, care, observer)
    }
}
