//! HTTP requests to the hub, and downloads that resume.

use crate::{locate::digest, progress::Bar};
use anyhow::{Context, Result, anyhow, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::{
    env, fmt, fs,
    io::{Read, Write},
    path::Path,
    sync::Arc,
    time::Duration,
};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::{Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// Smaller files arrive before a progress bar could be read.
const WORTH_A_BAR: u64 = 1 << 22;

/// The hub's answer that something does not exist or is not ours to read. It does not always tell which.
#[derive(Debug)]
pub(super) struct Refused(StatusCode);

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the hub answered {}: check the name, and for a private or gated model, HF_TOKEN", self.0)
    }
}

impl std::error::Error for Refused {}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub(super) fn from_environment() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a large C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tensorite/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: variable("HF_TOKEN"),
        }
    }

    fn get(&self, path: &str, from: u64) -> Result<Response<Body>> {
        let url = format!("{}/{}", self.endpoint.trim_end_matches('/'), utf8_percent_encode(path, ESCAPED_IN_PATHS));
        tracing::debug!("GET {url} from byte {from}");
        let mut request = self.agent.get(&url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|error| anyhow!("cannot reach {}: {error}", self.endpoint))?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
                Err(Refused(status).into())
            }
            status => bail!("the hub answered {status}"),
        }
    }

    pub(super) fn json(&self, path: &str) -> Result<serde_json::Value> {
        let body = self.get(path, 0)?.body_mut().read_to_vec().map_err(|error| anyhow!("reading {path}: {error}"))?;
        serde_json::from_slice(&body).with_context(|| format!("{} did not answer in JSON", self.endpoint))
    }

    /// Fetches a file, which appears at `to` only once it is whole.
    pub(super) fn download(&self, path: &str, to: &Path) -> Result<()> {
        let mut response = self.get(path, 0)?;
        let total = response.body().content_length().unwrap_or(0);
        // The partial file is named for the version that it holds, so that two versions are never joined.
        let version = response.headers().get("ETag").cloned();
        let partial = to.with_added_extension(format!("{}.part", digest((&version, total))));
        let mut done = fs::metadata(&partial).map_or(0, |metadata| metadata.len());
        if version.is_some() && (1..total).contains(&done) {
            response = self.get(path, done)?;
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            done = 0;
        }

        let cannot_write = || format!("cannot write {}", partial.display());
        to.parent().map(fs::create_dir_all).transpose().with_context(cannot_write)?;
        let mut file = fs::File::options().create(true).append(true).open(&partial).with_context(cannot_write)?;
        file.set_len(done).with_context(cannot_write)?;

        let name = to.file_name().unwrap_or_default().display();
        let bar = (total >= WORTH_A_BAR).then(|| Bar::bytes(format_args!("Downloading {name}")));
        let (mut body, mut piece) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        loop {
            let len = body
                .read(&mut piece)
                .map_err(|error| anyhow!("cut short at {done} of {total} bytes ({error}); run again to resume"))?;
            if len == 0 {
                break;
            }
            file.write_all(&piece[..len]).with_context(cannot_write)?;
            done += len as u64;
            bar.iter().for_each(|bar| bar.set(done, total));
        }
        fs::rename(&partial, to).with_context(cannot_write)
    }
}
