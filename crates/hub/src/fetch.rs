//! Makes a model's files whole in the cache, all from one commit.

use crate::{
    Hub, Observer,
    choose::{CONFIG, Choice, WEIGHTS, Wanted, choose},
    client::{Client, Failure, io},
    disk,
    download::Download,
    hash::Care,
    name::{MAIN, Remote},
    old_downloads::OldDownload,
    repository::{Blob, Listing, Repository, linked_hash},
};
use std::{cell::OnceCell, fs::File, path::PathBuf};
use tensorite_base::{Error, ErrorKind, Result, ensure};
use tensorite_convert::{Mix, SIDE_FILES, check_family, check_unlisted};

/// A model whose files are all there.
pub(crate) struct Fetched {
    pub(crate) folder: PathBuf,
    /// An [`OldDownload`] has none.
    pub(crate) commit: Option<String>,
    pub(crate) listing: Listing,
    pub(crate) choice: Choice,
}

impl Fetched {
    /// A GGUF file (of a split model, the first part), or a folder of safetensors.
    pub(crate) fn entry(&self) -> PathBuf {
        if self.choice.is_gguf { self.folder.join(&self.choice.weights[0]) } else { self.folder.clone() }
    }
}

pub(crate) struct Fetch<'a> {
    hub: &'a Hub,
    remote: &'a Remote,
    wanted: Wanted<'a>,
    care: Care,
    observer: &'a dyn Observer,
    repository: Repository,
    old: OldDownload,
    /// Taken at the first write, so that a cache that is read-only can serve what it has.
    lock: OnceCell<File>,
}

impl<'a> Fetch<'a> {
    /// `wanted` holds if the name has no type.
    pub(crate) fn new(
        hub: &'a Hub,
        remote: &'a Remote,
        wanted: Wanted<'a>,
        care: Care,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let (repository, old) = (Repository::new(hub, &remote.id)?, OldDownload::new(hub, &remote.id)?);
        let wanted = remote.ty.as_deref().map_or(wanted, Wanted::Type);
        Ok(Self { hub, remote, wanted, care, observer, repository, old, lock: OnceCell::new() })
    }

    pub(crate) fn run(self) -> Result<Fetched> {
        if self.hub.is_offline {
            let why = |error: Error| error.context("HF_HUB_OFFLINE is set, and the cache cannot serve it");
            return self.cached().or_else(|lack| self.unconfirmed(lack)).map_err(why);
        }
        if self.care == Care::Thorough {
            return self.online();
        }
        let spare = match self.cached() {
            Ok(model) => return Ok(model),
            Err(lack) => self.unconfirmed(lack),
        };
        let Ok(spare) = spare else { return self.online() };
        // With a copy at hand, a hub that is away is not waited for.
        let answers = Client::new(self.hub, &self.remote.id, false, &()).is_ok_and(|client| self.list(&client).is_ok());
        if answers { self.online() } else { Ok(spare) }
    }

    /// The model from a commit whose listing is known, so that it is known to be whole.
    fn cached(&self) -> Result<Fetched> {
        let revision = self.remote.revision();
        let commits = self.repository.commit_of(revision).into_iter().chain(self.repository.history(revision));
        let mut first_error = None;
        for (listing, commit) in commits.filter_map(|commit| Some((self.repository.listing(&commit)?, commit))) {
            match self.whole(commit, listing) {
                Ok(model) => return Ok(model),
                // An older commit must not stand in for a damaged one.
                Err(error) if error.kind() == ErrorKind::Malformed => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| io("it has not been downloaded, or not whole".into())))
    }

    /// The model from files that only the hub could tell to be all of it: another client's, or an old release's.
    /// They stand in for a model that is missing, but not for one that is damaged.
    fn unconfirmed(&self, lack: Error) -> Result<Fetched> {
        if lack.kind() == ErrorKind::Malformed {
            return Err(lack);
        }
        let (repository, revision) = (&self.repository, self.remote.revision());
        let commit = repository.commit_of(revision).filter(|commit| repository.listing(commit).is_none());
        let shared = commit.ok_or(lack).and_then(|commit| {
            let model = self.whole(commit.clone(), repository.contents(&commit))?;
            if model.choice.is_gguf { Ok(model) } else { check_unlisted(&model.folder).map(|()| model) }
        });
        shared.or_else(|lack| self.old.model(self.wanted).filter(|_| revision == MAIN).ok_or(lack))
    }

    fn whole(&self, commit: String, listing: Listing) -> Result<Fetched> {
        let (folder, mut choice) = (self.repository.snapshot(&commit), choose(listing.files.keys(), self.wanted)?);
        let check = |name: &str| {
            let path = folder.join(name);
            ensure!(path.symlink_metadata().is_ok(), "{name} has not been downloaded");
            // Another client may have added the file since the listing was saved.
            let hash = listing.hash(name).cloned().or_else(|| linked_hash(&path));
            let verify = |hash| self.repository.verify(&path, &hash, self.care, self.observer);
            let is_sound = hash.map_or(Ok(path.is_file()), verify)?;
            if is_sound { Ok(()) } else { Err(Error::malformed(format!("{name} is damaged"))) }
        };
        choice.complete(&folder, check)?;
        choice.weights.iter().try_for_each(|name| check(name))?;
        ensure!(choice.is_gguf || listing.files.contains_key(CONFIG), "there is no {CONFIG}");
        Ok(Fetched { folder, commit: Some(commit), listing, choice })
    }

    fn online(&self) -> Result<Fetched> {
        let client = Client::new(self.hub, &self.remote.id, true, self.observer)?;
        let (commit, listing) = self.list(&client)?;
        let mut listing = listing.map_or_else(|| Self::list_by_name(&client, &commit), Ok)?;
        let (folder, mut choice) = (self.repository.snapshot(&commit), choose(listing.files.keys(), self.wanted)?);
        // A mistyped type, or a model that cannot be converted, must not cost a download of the weights.
        if !choice.is_gguf {
            if let Wanted::Type(ty) = self.wanted {
                ty.parse::<Mix>()?;
            }
            choice.complete(&folder, |name| self.get(&client, &commit, name, false, &mut listing))?;
            self.observer.accept(&check_family(&folder)?, None)?;
        }
        for (part, name) in choice.weights.iter().enumerate() {
            self.get(&client, &commit, name, choice.is_gguf && part == 0, &mut listing)?;
        }

        // Only now, so that no client is led from a whole model to a part of one.
        let revision = self.remote.revision();
        if let Some(known) = self.repository.listing(&commit) {
            listing.add(known);
        }
        listing.revisions.insert(revision.into());
        self.repository.save(&commit, &listing);
        self.repository.set_ref(revision, &commit)?;
        Ok(Fetched { folder, commit: Some(commit), listing, choice })
    }

    /// The commit that the revision is at, and its files. Some mirrors serve files but no lists.
    fn list(&self, client: &Client) -> Result<(String, Option<Listing>), Failure> {
        match client.list(self.remote.revision()) {
            Err(Failure::Refused(_)) => Ok((client.describe(self.remote.revision(), CONFIG)?.0, None)),
            listed => listed.map(|(commit, listing)| (commit, Some(listing))),
        }
    }

    /// Safetensors and what goes with them have standard names, so they can be asked for one by one.
    fn list_by_name(client: &Client, commit: &str) -> Result<Listing> {
        let mut listing = Listing::default();
        for name in SIDE_FILES.iter().chain(&[WEIGHTS]).filter(|name| !name.ends_with('/')) {
            match client.describe(commit, name) {
                Ok((_, blob)) => drop(listing.files.insert((*name).into(), Some(blob))),
                Err(Failure::Refused(_)) => {}
                Err(failure) => return Err(Error::from(failure).context(name)),
            }
        }
        Ok(listing)
    }

    /// Puts a file into the snapshot, and its hash into the listing.
    fn get(&self, client: &Client, commit: &str, name: &str, has_header: bool, listing: &mut Listing) -> Result<()> {
        let mut get = || -> Result<(), Failure> {
            let known = listing.files.get(name).cloned().flatten();
            let blob = known.map_or_else(|| client.describe(commit, name).map(|(_, blob)| blob), Ok)?;
            listing.files.insert(name.into(), Some(blob.clone()));
            let (repository, observer) = (&self.repository, self.observer);
            if repository.verify(&repository.snapshot(commit).join(name), &blob.hash, self.care, observer)? {
                return Ok(());
            }
            if self.lock.get().is_none() {
                let _ = self.lock.set(repository.lock(observer)?);
            }
            // The hub's client takes a repository without that folder for a damaged one.
            disk::make_parent(&repository.snapshot(commit).join(name))?;
            if !self.has(name, &blob)? {
                Download { client, repository, commit, name, blob: &blob, has_header, observer }.run()?;
            }
            Ok(repository.link(commit, name, &blob.hash)?)
        };
        get().map_err(|failure| Error::from(failure).context(name))
    }

    /// Whether the contents are on this machine: from another commit, another process or an old release.
    fn has(&self, name: &str, blob: &Blob) -> Result<bool> {
        let path = self.repository.blob(&blob.hash);
        Ok(self.repository.verify(&path, &blob.hash, self.care, self.observer)?
            || self.old.adopt(name, &blob.hash, &path, self.observer)?
                && self.repository.verify(&path, &blob.hash, self.care, self.observer)?)
    }
}
