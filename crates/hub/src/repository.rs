//! One repository in the cache.
//!
//! ```text
//! The standard cache, models--OWNER--REPO/     Tensorite's cache, repositories/models--OWNER--REPO/
//!   blobs/HASH                                   listings/COMMIT   the files that the hub has at that commit
//!   snapshots/COMMIT/NAME   a link to a blob     stamps/HASH       that the file has passed its check
//!   refs/REVISION           a commit
//! ```
//!
//! hf-hub keeps this layout private, and fills it only with whole downloads that it has not checked.

use crate::{
    Hub, Observer,
    disk::{self, at, make_parent, read_record, write_record},
    hash::{Care, Hash, Stamp},
    name::is_commit,
};
use serde::{Deserialize, Serialize};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    path::{Path, PathBuf},
};
use tensorite_base::Result;

/// The end of an unfinished blob's name. Other clients write to `HASH.incomplete`, under another lock.
const PARTIAL: &str = ".tensorite.incomplete";

/// What the hub says of a file's contents.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) hash: Hash,
    pub(crate) size: Option<u64>,
}

/// The files of a commit. It tells whether a snapshot is whole, with no network.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listing {
    /// What the user called this commit. A ref forgets that when it moves on.
    pub(crate) revisions: BTreeSet<String>,
    /// A file's hash is known once it has been asked for.
    pub(crate) files: BTreeMap<String, Option<Blob>>,
}

impl Listing {
    pub(crate) fn hash(&self, name: &str) -> Option<&Hash> {
        Some(&self.files.get(name)?.as_ref()?.hash)
    }

    /// Adds what another listing of the same commit knows.
    pub(crate) fn add(&mut self, other: Self) {
        self.revisions.extend(other.revisions);
        for (name, blob) in other.files {
            let own = self.files.entry(name).or_default();
            *own = own.take().or(blob);
        }
    }
}

/// The listing that the Python client keeps in `trees/COMMIT.json`.
#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, TreeFile>,
}

#[derive(Deserialize)]
struct TreeFile {
    size: u64,
    blob_id: Hash,
    lfs_sha256: Option<Hash>,
}

pub(crate) struct Repository {
    /// `models--OWNER--REPO`.
    pub(crate) name: String,
    /// In the standard cache.
    pub(crate) folder: PathBuf,
    /// In Tensorite's cache.
    pub(crate) records: PathBuf,
    lock: PathBuf,
}

impl Repository {
    pub(crate) fn new(hub: &Hub, id: &str) -> Result<Self> {
        let (downloads, name) = (hub.downloads()?, format!("models--{}", id.replace('/', "--")));
        Ok(Self {
            folder: downloads.join(&name),
            records: hub.cache()?.join("repositories").join(&name),
            lock: downloads.join(".locks").join(&name).join("tensorite.lock"),
            name,
        })
    }

    /// The ids of the repositories in the standard cache.
    pub(crate) fn ids(hub: &Hub) -> Result<Vec<String>> {
        Ok(disk::names(hub.downloads()?).iter().filter_map(|name| Self::id(name)).collect())
    }

    /// The id in a folder's name.
    pub(crate) fn id(name: &str) -> Option<String> {
        name.strip_prefix("models--")?.split_once("--").map(|(owner, name)| format!("{owner}/{name}"))
    }

    /// Held by whoever adds or deletes files.
    pub(crate) fn lock(&self, observer: &dyn Observer) -> Result<File> {
        disk::lock(&self.lock, observer)
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, hash: &Hash) -> PathBuf {
        self.folder.join("blobs").join(hash.as_str())
    }

    /// It is named for the contents too, so that two versions of a file are never joined.
    pub(crate) fn partial(&self, name: &str, hash: &Hash) -> PathBuf {
        self.blob(hash).with_file_name(format!("{}.{}{PARTIAL}", hash.as_str(), disk::digest(name)))
    }

    /// The unfinished downloads: all, or those of any version of one file.
    pub(crate) fn partials(&self, name: Option<&str>) -> Vec<PathBuf> {
        let (blobs, end) = (self.folder.join("blobs"), name.map(disk::digest).unwrap_or_default() + PARTIAL);
        disk::names(&blobs).iter().filter(|blob| blob.ends_with(&end)).map(|blob| blobs.join(blob)).collect()
    }

    pub(crate) fn stamp(&self, hash: &Hash) -> PathBuf {
        self.records.join("stamps").join(hash.as_str())
    }

    pub(crate) fn verify(&self, path: &Path, hash: &Hash, care: Care, observer: &dyn Observer) -> Result<bool> {
        Stamp::verify(&self.stamp(hash), path, hash, care, observer)
    }

    /// The commits that have a snapshot.
    pub(crate) fn commits(&self) -> Vec<String> {
        disk::names(&self.folder.join("snapshots")).into_iter().filter(|name| is_commit(name)).collect()
    }

    pub(crate) fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The commit that a revision was at when any client last fetched it.
    pub(crate) fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        Some(fs::read_to_string(self.ref_path(revision)).ok()?.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// The branches and tags that are at a commit.
    pub(crate) fn refs(&self, commit: &str) -> Vec<String> {
        let revisions = disk::files(&self.folder.join("refs")).into_iter();
        revisions.filter(|revision| self.commit_of(revision).as_deref() == Some(commit)).collect()
    }

    pub(crate) fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        disk::write(&self.ref_path(revision), commit.as_bytes())
    }

    /// The commits that Tensorite has fetched as this revision, the latest first.
    pub(crate) fn history(&self, revision: &str) -> Vec<String> {
        let mut commits = self.commits();
        commits.retain(|commit| self.listing(commit).is_some_and(|listing| listing.revisions.contains(revision)));
        commits
            .sort_by_key(|commit| Reverse(fs::metadata(self.listing_path(commit)).and_then(|it| it.modified()).ok()));
        commits
    }

    pub(crate) fn listing_path(&self, commit: &str) -> PathBuf {
        self.records.join("listings").join(commit)
    }

    pub(crate) fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub(crate) fn listing(&self, commit: &str) -> Option<Listing> {
        read_record(&self.listing_path(commit)).or_else(|| {
            let blob = |file: TreeFile| Blob { hash: file.lfs_sha256.unwrap_or(file.blob_id), size: Some(file.size) };
            let files = read_record::<Tree>(&self.tree_path(commit))?.files.into_iter();
            Some(Listing { files: files.map(|(name, file)| (name, Some(blob(file)))).collect(), ..Listing::default() })
        })
    }

    /// Best effort: a cache that is read-only still serves.
    pub(crate) fn save(&self, commit: &str, listing: &Listing) {
        let _ = write_record(&self.listing_path(commit), listing);
    }

    /// What a snapshot holds, which need not be all that the hub has.
    pub(crate) fn contents(&self, commit: &str) -> Listing {
        let snapshot = self.snapshot(commit);
        let blob = |name: &str| linked_hash(&snapshot.join(name)).map(|hash| Blob { hash, size: None });
        let files = disk::files(&snapshot).into_iter().map(|name| (blob(&name), name));
        Listing { files: files.map(|(blob, name)| (name, blob)).collect(), ..Listing::default() }
    }

    /// Gives a blob its name in a snapshot.
    pub(crate) fn link(&self, commit: &str, name: &str, hash: &Hash) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let target = PathBuf::from_iter(vec![".."; 1 + name.split('/').count()]).join("blobs").join(hash.as_str());
        // Readers take no lock, so a link that another process has just made must not vanish even for a moment.
        if fs::read_link(&path).is_ok_and(|own| own == target) {
            return Ok(());
        }
        make_parent(&path)?;
        disk::delete(&path)?;
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;
        // Where links are not allowed, the other clients keep the file itself in the snapshot too.
        let linked = symlink(target, &path);
        linked.or_else(|_| fs::rename(self.blob(hash), &path)).map_err(at(&path))
    }
}

/// The hash in the name of the blob that a snapshot's file links to.
pub(crate) fn linked_hash(path: &Path) -> Option<Hash> {
    Hash::parse(fs::read_link(path).ok()?.file_name()?.to_str()?)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn a_link_that_is_right_is_left_in_place() -> Result<()> {
        let (cache, none) = (tempfile::tempdir()?, PathBuf::new);
        let repository = Repository { name: String::new(), folder: cache.path().into(), records: none(), lock: none() };
        let [old, new] = ["a", "b"].map(|digit| Hash::parse(&digit.repeat(64)).unwrap());
        let path = repository.snapshot("commit").join("file");
        repository.link("commit", "file", &old)?;
        // A second name for the link shows whether the first is still the same one.
        fs::hard_link(&path, cache.path().join("witness"))?;
        repository.link("commit", "file", &old)?;
        assert_eq!(path.symlink_metadata()?.nlink(), 2);
        repository.link("commit", "file", &new)?;
        assert_eq!(linked_hash(&path).unwrap().as_str(), new.as_str());
        Ok(())
    }
}
