//! The ways to name a model.

use crate::disk::is_inside;
use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
};
use tensorite_base::{Error, Result, ensure};

/// The revision of a name that gives none.
pub(crate) const MAIN: &str = "main";

/// A model, as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    /// A GGUF file, or a folder with `config.json` and safetensors.
    Path(PathBuf),
    /// A model on the hub.
    Remote(Remote),
}

/// `hf:OWNER/REPO[@REVISION][:TYPE]`. Its parts are safe to use in paths.
#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    /// `OWNER/REPO`.
    pub(crate) id: String,
    /// A branch, a tag or a commit.
    pub(crate) revision: Option<String>,
    pub(crate) ty: Option<String>,
}

impl Name {
    /// Whatever does not start with `hf:` is a path.
    pub fn parse(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        match name.to_str().and_then(|name| name.strip_prefix("hf:")) {
            Some(rest) => Remote::parse(rest).map(Self::Remote).map_err(|error| error.context(name.display())),
            None => Ok(Self::Path(name.to_owned())),
        }
    }
}

impl Remote {
    pub(crate) fn parse(name: &str) -> Result<Self> {
        let (name, ty) = name.split_once(':').map_or((name, None), |(name, ty)| (name, Some(ty)));
        let (id, revision) = name.split_once('@').map_or((name, None), |(id, revision)| (id, Some(revision)));
        // The cache joins an owner and a repository with `--`, so the hub allows that in neither.
        let is_word = |word: &str| {
            let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            is_plain && word.starts_with(|c| !".-".contains(c)) && !word.contains("--")
        };
        let is_id = id.split_once('/').is_some_and(|(owner, repository)| is_word(owner) && is_word(repository));
        let is_valid = is_id && revision.is_none_or(is_inside) && ty != Some("");
        ensure!(is_valid, "a model on the hub is named hf:OWNER/REPO[@REVISION][:TYPE]");
        let revision = revision.map(|it| if is_commit(it) { it.to_ascii_lowercase() } else { it.into() });
        Ok(Self { id: id.into(), revision, ty: ty.map(String::from) })
    }

    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN)
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf:{}", self.id)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.ty.iter().try_for_each(|ty| write!(f, ":{ty}"))
    }
}

/// Whether a revision is a commit's whole id, by SHA-1 or SHA-256.
pub(crate) fn is_commit(revision: &str) -> bool {
    matches!(revision.len(), 40 | 64) && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn existing(path: &Path) -> Result<()> {
    fs::metadata(path).map(drop).map_err(|error| {
        let hint = if error.kind() == io::ErrorKind::NotFound { "; a model on the hub is hf:OWNER/REPO" } else { "" };
        Error::from(io::Error::other(format!("{}: {error}{hint}", path.display())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_a_revision_and_a_type() {
        let expected = Remote { id: "o/r.1".into(), revision: Some("refs/pr/7".into()), ty: Some("Q4_0".into()) };
        assert_eq!(expected.to_string(), "hf:o/r.1@refs/pr/7:Q4_0");
        assert_eq!(Name::parse(expected.to_string()).unwrap(), Name::Remote(expected));
        assert_eq!(Remote::parse("o/r").unwrap().revision(), "main");
        assert_eq!(Name::parse("./hf:o/r").unwrap(), Name::Path("./hf:o/r".into()));
    }

    #[test]
    fn no_name_reaches_into_another_folder() {
        for name in ["r", "o/", "../r", "o/..", "o/r/x", "a--b/c", "o/r@", "o/r@../x", "o/r@/etc", "o/r@.", "o/r:"] {
            assert!(Name::parse(format!("hf:{name}")).is_err(), "{name}");
        }
    }
}
