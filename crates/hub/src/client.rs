//! Calls hf-hub, which makes the requests and repeats those that fail.
//!
//! This adds what it lacks: timeouts, waiting out a rate limit, another try when a body is broken, and the hash of a
//! file that another host stores.

use crate::{
    Hub, Observer,
    hash::Hash,
    name::is_commit,
    repository::{Blob, Listing},
};
use futures_util::StreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::{StatusCode, Url, redirect::Policy};
use std::{iter, ops::Range, thread, time::Duration};
use tensorite_base::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Runtime};

/// How often a broken answer is asked for again.
const RETRIES: u32 = 3;
/// The hub counts requests over five minutes, so it never needs to ask for more.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Failure {
    /// Another try may do better, after this long.
    Passing(String, Duration),
    /// The hub has no such thing, or none that we may read. It does not always tell which.
    Refused(Error),
    Final(Error),
}

impl Failure {
    pub(crate) fn passing(problem: impl Into<String>) -> Self {
        Self::Passing(problem.into(), Duration::ZERO)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Passing(problem, _) => io(problem),
            Failure::Refused(error) | Failure::Final(error) => error,
        }
    }
}

/// The way to one repository.
pub(crate) struct Client<'a> {
    hub: &'a Hub,
    id: &'a str,
    patient: bool,
    observer: &'a dyn Observer,
    token: Option<String>,
    repository: HFRepository<RepoTypeModel>,
    /// Follows no redirect.
    direct: reqwest::Client,
    runtime: Runtime,
}

impl<'a> Client<'a> {
    /// One that is not `patient` tries nothing twice.
    pub(crate) fn new(hub: &'a Hub, id: &'a str, patient: bool, observer: &'a dyn Observer) -> Result<Self> {
        let http = |redirects| {
            let builder = reqwest::Client::builder().user_agent(concat!("tensorite/", env!("CARGO_PKG_VERSION")));
            let builder = builder.connect_timeout(CONNECT_TIMEOUT.min(hub.timeout)).read_timeout(hub.timeout);
            builder.redirect(redirects).build().map_err(|error| io(format!("cannot set up HTTPS: {}", cause(&error))))
        };
        let token = hub.token()?;
        let mut builder = HFClient::builder().endpoint(&hub.endpoint).client(http(Policy::default())?);
        if let Some(token) = &token {
            builder = builder.token(token);
        }
        if !patient {
            builder = builder.retry_max_attempts(0);
        }
        let client = builder.build().map_err(|error| io(format!("HF_ENDPOINT is {:?}: {error}", hub.endpoint)))?;
        let (owner, name) = hf_hub::split_id(id);
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            hub,
            id,
            patient,
            observer,
            token,
            repository: client.model(owner, name),
            direct: http(Policy::none())?,
            runtime,
        })
    }

    fn call<T>(&self, call: impl Future<Output = Result<T, HFError>>) -> Result<T, Failure> {
        self.runtime.block_on(call).map_err(|error| self.judge(error))
    }

    /// The commit that a revision is at, and the names of its files.
    pub(crate) fn list(&self, revision: &str) -> Result<(String, Listing), Failure> {
        self.retry(&|| 0, || {
            let info = self.call(self.repository.info().revision(revision).send())?;
            let (commit, files) = (info.sha.filter(|commit| is_commit(commit)).zip(info.siblings))
                .ok_or_else(|| Failure::passing(format!("{} gave no commit and list of files", self.hub.endpoint)))?;
            let files = files.into_iter().map(|file| (file.rfilename, None)).collect();
            Ok((commit, Listing { files, ..Listing::default() }))
        })
    }

    /// The commit that a revision is at, and what a file holds there.
    pub(crate) fn describe(&self, revision: &str, name: &str) -> Result<(String, Blob), Failure> {
        self.retry(&|| 0, || {
            if let Some(found) = self.describe_directly(revision, name) {
                return Ok(found);
            }
            let about = self.call(self.repository.get_file_metadata().filepath(name).revision(revision).send())?;
            described(&about.commit_hash, &about.etag, Some(about.file_size))
                .ok_or_else(|| Failure::passing(format!("{} gave no hash for it", self.hub.endpoint)))
        })
    }

    /// The hub gives a large file's hash in its redirect, which hf-hub follows without reading.
    fn describe_directly(&self, revision: &str, name: &str) -> Option<(String, Blob)> {
        let mut url = Url::parse(&format!("{}/{}/resolve", self.hub.endpoint, self.id)).ok()?;
        url.path_segments_mut().ok()?.push(revision).extend(name.split('/'));
        let request = self.token.iter().fold(self.direct.head(url), |request, token| request.bearer_auth(token));
        let response = self.runtime.block_on(async { request.send().await }).ok()?;
        let header = |name| response.headers().get(name)?.to_str().ok();
        let own = |name| header(name).filter(|_| response.status().is_success());
        let size = header("x-linked-size").or(own("content-length")).and_then(|size| size.parse().ok());
        described(header("x-repo-commit")?, header("x-linked-etag").or(own("etag"))?, size)
    }

    /// One try at a file's contents, or a range of them. `take` gets each piece, with the length that was announced.
    pub(crate) fn stream(
        &self,
        commit: &str,
        name: &str,
        range: Option<Range<u64>>,
        mut take: impl FnMut(&[u8], Option<u64>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let request = self.repository.download_file_stream().filename(name).revision(commit).maybe_range(range);
        let (length, mut pieces) = self.call(request.send())?;
        while let Some(piece) = self.runtime.block_on(pieces.next()) {
            take(&piece.map_err(|error| Failure::passing(format!("cut short ({})", cause(&error))))?, length)?;
        }
        Ok(())
    }

    /// Tries until it works or the retries are spent. They count from the last try that raised `progress`.
    pub(crate) fn retry<T>(
        &self,
        progress: &dyn Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (mut retries, mut furthest) = (0, progress());
        loop {
            let (problem, wait) = match attempt() {
                Err(Failure::Passing(problem, wait)) => (problem, wait),
                result => return result,
            };
            if progress() > furthest {
                (retries, furthest) = (0, progress());
            }
            let when = if wait.is_zero() { String::new() } else { format!(" in {} s", wait.as_secs()) };
            if !self.patient || retries == RETRIES || wait > LONGEST_WAIT {
                return Err(Failure::Final(io(format!("{problem}; run again{when} to go on"))));
            }
            self.observer.note(&format!("Trying again{when}: {problem}"));
            thread::sleep(wait);
            retries += 1;
        }
    }

    fn judge(&self, error: HFError) -> Failure {
        let endpoint = &self.hub.endpoint;
        let answered = |status: StatusCode, reason: Option<String>| {
            format!("the hub answered {status}{}", reason.map(|reason| format!(" ({reason:.300})")).unwrap_or_default())
        };
        let refused = |problem: &str| {
            let advice = "check the name, and for a private or gated model, run `hf auth login` or set HF_TOKEN";
            Failure::Refused(io(format!("{problem}: {advice}")))
        };
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                refused(&answered(context.status, context.server_message))
            }
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } => {
                refused("the hub answered 404 Not Found")
            }
            HFError::RateLimited { retry_after: Some(wait), context } => {
                Failure::Passing(answered(context.status, context.server_message), wait)
            }
            HFError::RateLimited { context, .. } | HFError::Http { context } => {
                Failure::Final(io(answered(context.status, context.server_message)))
            }
            HFError::Request { source, .. } if source.is_decode() || source.is_body() => {
                Failure::passing(format!("{endpoint} did not answer as a hub does ({})", cause(&source)))
            }
            HFError::MalformedResponse { .. } => Failure::passing(format!("{endpoint} gave no commit and hash for it")),
            // Not the whole address, since that of a redirect holds a signature.
            error => Failure::Final(io(format!("cannot reach {endpoint}: {}", cause(&error)))),
        }
    }
}

fn described(commit: &str, tag: &str, size: Option<u64>) -> Option<(String, Blob)> {
    let hash = Hash::parse(tag.trim_start_matches("W/").trim_matches('"'))?;
    is_commit(commit).then(|| (commit.to_owned(), Blob { hash, size: size.filter(|&size| size > 0) }))
}

/// The innermost error, which is the one that names the cause.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

pub(crate) fn io(message: String) -> Error {
    Error::new(ErrorKind::Io, message)
}
