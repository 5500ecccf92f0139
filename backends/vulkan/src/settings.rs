//! What the environment asks for, read once.

use crate::hardware::Feature;
use std::{env, path::PathBuf};
use tensorite_base::Result;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub disabled: Vec<Feature>,
    /// Where to read SPIR-V instead of the embedded copy.
    pub shaders: Option<PathBuf>,
    /// Where compiled pipelines are kept.
    pub cache: Option<PathBuf>,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self> {
        const DISABLE: &str = "TENSORITE_VULKAN_DISABLE";
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = path("TENSORITE_CACHE").or_else(|| Some(dirs::cache_dir()?.join("tensorite")));
        Self { disabled: Vec::new(), shaders: path("TENSORITE_SHADER_DIR"), cache: cache.map(|all| all.join("vulkan")) }
            .without(&env::var_os(DISABLE).unwrap_or_default().to_string_lossy())
            .map_err(|error| error.context(DISABLE))
    }

    pub(crate) fn without(mut self, features: &str) -> Result<Self> {
        for name in features.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            self.disabled.push(name.parse()?);
        }
        Ok(self)
    }
}
