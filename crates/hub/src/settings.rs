//! Where the hub, the caches and the login are. The `HF_` variables mean what they mean to the hub's Python client.
//!
//! hf-hub's own reading differs: it has no offline mode, expands no `~`, and takes `/tmp` for the home without `HOME`.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};
use tensorite_base::{Error, Result};

/// How many seconds a server may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const TIMEOUT: u32 = 30;

/// The hub and this machine's caches. Making one touches neither the disk nor the network.
#[derive(Clone)]
pub struct Hub {
    pub(crate) endpoint: String,
    pub(crate) is_offline: bool,
    pub(crate) timeout: Duration,
    token: Option<String>,
    /// The file that `hf auth login` writes.
    token_file: Option<PathBuf>,
    /// A user with no home has neither folder, and can still open a file.
    downloads: Option<PathBuf>,
    cache: Option<PathBuf>,
}

impl Hub {
    /// The settings that the environment gives.
    pub fn from_env() -> Self {
        let home = folder("HF_HOME").or_else(|| {
            let caches = folder("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| Some(home.as_ref()?.join(name));
        let named = path("TENSORITE_CACHE");
        let standard = || folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok()).filter(|&it| it > 0);
        let logs_in = !is_true(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            is_offline: is_true(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            timeout: Duration::from_secs(seconds.unwrap_or(TIMEOUT).into()),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).filter(|_| logs_in),
            token_file: folder("HF_TOKEN_PATH").or_else(|| in_home("token")).filter(|_| logs_in),
            downloads: named.as_ref().map(|cache| cache.join("hub")).or_else(standard),
            cache: named.or_else(|| Some(dirs::cache_dir()?.join("tensorite"))),
        }
    }

    /// Fails if the token's file is there and cannot be read.
    pub(crate) fn token(&self) -> Result<Option<String>> {
        match &self.token_file {
            Some(file) if self.token.is_none() && file.exists() => {
                Ok(Some(tensorite_files::read_text(file)?.trim().to_owned()).filter(|token| !token.is_empty()))
            }
            _ => Ok(self.token.clone()),
        }
    }

    /// The cache in the hub's standard layout.
    pub(crate) fn downloads(&self) -> Result<&Path> {
        self.downloads.as_deref().ok_or_else(no_cache)
    }

    /// The cache that only Tensorite uses.
    pub(crate) fn cache(&self) -> Result<&Path> {
        self.cache.as_deref().ok_or_else(no_cache)
    }
}

fn no_cache() -> Error {
    Error::invalid("there is no cache folder: set TENSORITE_CACHE")
}

fn text(variable: &str) -> Option<String> {
    Some(env::var(variable).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A path in which `~` and variables are expanded, since no shell has seen those in a Dockerfile or a `.env` file.
fn folder(variable: &str) -> Option<PathBuf> {
    let path = path(variable)?;
    let Some(written) = path.to_str() else { return Some(path) };
    let home = || dirs::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(written, home, |name| env::var(name).ok()).as_ref().into())
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}
