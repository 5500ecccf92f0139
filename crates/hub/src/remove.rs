//! Deletes from the caches, and never from anywhere else.

use crate::{
    Hub, Name, Observer, Remote,
    choose::is_of_type,
    conversions::Home,
    disk,
    old_downloads::OldDownload,
    repository::{Repository, linked_hash},
};
use std::{collections::BTreeSet, path::Path};
use tensorite_base::{Result, ensure};

/// What a removal did.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Removed {
    /// The size of the files that were deleted.
    pub bytes: u64,
    /// The size of those that stay in the store that the hub's Python client shares among repositories.
    pub shared_bytes: u64,
    is_any: bool,
}

impl Removed {
    fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.is_any |= bytes > 0;
    }

    fn delete(&mut self, path: &Path) -> Result<()> {
        self.is_any |= path.symlink_metadata().is_ok();
        disk::delete(path).map(|bytes| self.add(bytes))
    }
}

impl Hub {
    /// Deletes a model's downloads and conversions. A name without a revision or a type stands for all of them. Of a
    /// folder, only the conversions are deleted. Fails if the caches hold none of it.
    pub fn remove(&self, name: &Name, observer: &dyn Observer) -> Result<Removed> {
        let mut removed = Removed::default();
        match name {
            Name::Path(path) => {
                let listed = Home::all(self)?.into_iter().find(|home| home.0 == *path);
                removed.add(listed.map_or_else(|| Home::of_folder(self, path), Ok)?.delete(None, observer)?);
                let why = "only downloads and conversions are removed, and never your own files";
                ensure!(removed.is_any, "the cache has no conversion of {}; {why}", path.display());
            }
            Name::Remote(remote) => {
                self.remove_remote(remote, &mut removed, observer)?;
                ensure!(removed.is_any, "{remote} is not in the cache; `tensorite list` shows what is");
            }
        }
        Ok(removed)
    }

    fn remove_remote(&self, remote: &Remote, removed: &mut Removed, observer: &dyn Observer) -> Result<()> {
        let (repository, ty) = (Repository::new(self, &remote.id)?, remote.ty.as_deref());
        let named = remote.revision.as_deref().map(|revision| repository.commit_of(revision));
        let is_named = |commit: &str| named.as_ref().is_none_or(|named| named.as_deref() == Some(commit));
        for home in Home::all(self)? {
            if home.download().is_some_and(|(id, commit)| id == remote.id && is_named(&commit)) {
                removed.add(home.delete(ty, observer)?);
            }
        }
        if remote.revision.is_none() {
            let old = OldDownload::new(self, &remote.id)?.folder;
            removed.add(Home::of_folder(self, &old)?.delete(ty, observer)?);
            files(&old, ty).iter().try_for_each(|name| removed.delete(&old.join(name)))?;
            old.parent().into_iter().for_each(disk::prune);
        }
        if repository.folder.exists() {
            let _lock = repository.lock(observer)?;
            let commits: Vec<_> = repository.commits().into_iter().filter(|commit| is_named(commit)).collect();
            remove_snapshots(&repository, &commits, ty, removed)?;
            if ty.is_none() && (named.is_none() || !commits.is_empty() && repository.commits().is_empty()) {
                removed.add(disk::delete_folder(&repository.folder)?);
                disk::delete_folder(&repository.records)?;
            }
        }
        Ok(())
    }
}

/// The files of one type in a folder, or all.
fn files(folder: &Path, ty: Option<&str>) -> Vec<String> {
    disk::files(folder).into_iter().filter(|name| ty.is_none_or(|ty| is_of_type(name, ty))).collect()
}

/// Deletes files of some commits, and then those of their blobs that no other file links to.
fn remove_snapshots(
    repository: &Repository,
    commits: &[String],
    ty: Option<&str>,
    removed: &mut Removed,
) -> Result<()> {
    let mut unlinked = BTreeSet::new();
    for commit in commits {
        let snapshot = repository.snapshot(commit);
        for path in files(&snapshot, ty).iter().map(|name| snapshot.join(name)) {
            unlinked.extend(linked_hash(&path));
            removed.delete(&path)?;
        }
        // A ref to a snapshot that is gone makes the hub's client take the repository for damaged.
        if disk::files(&snapshot).is_empty() {
            let refs = repository.refs(commit).into_iter().map(|name| repository.ref_path(&name));
            for record in refs.chain([repository.listing_path(commit), repository.tree_path(commit)]) {
                disk::delete(&record)?;
            }
        }
        disk::prune(&snapshot);
    }
    for blob in repository.commits().iter().flat_map(|commit| repository.contents(commit).files.into_values().flatten())
    {
        unlinked.remove(&blob.hash);
    }
    for hash in unlinked {
        let blob = repository.blob(&hash);
        removed.shared_bytes += if blob.is_symlink() { disk::size(&blob) } else { 0 };
        removed.delete(&blob)?;
        disk::delete(&repository.stamp(&hash))?;
    }
    Ok(())
}
