//! Receives a request's body, within limits of size and time.

use crate::error::{Refusal, Result, blocking};
use crate::{fields::Fields, state::App};
use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// A million tokens fit, as text or as ids.
const LARGEST: usize = 16 << 20;
/// The most bytes in all the bodies that are not yet parsed.
pub(crate) const ALL_BODIES: usize = 16 * LARGEST;

pub(crate) struct Body {
    pub(crate) app: Arc<App>,
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl Body {
    /// Parses it, and has `read` work on the fields where that may block.
    pub(crate) async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&Arc<App>, Fields) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(move || {
            let _room = self.room;
            read(&self.app, Fields::parse(&self.bytes)?)
        })
        .await
    }
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Refusal;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let timeout = app.options.timeout;
        let late =
            |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, format!("the body took more than {timeout:?} to come"));
        tokio::time::timeout(timeout, receive(request, app)).await.map_err(late)?
    }
}

async fn receive(request: Request, app: &Arc<App>) -> Result<Body> {
    let check = |length: u64| match length > LARGEST as u64 {
        true => Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a body's limit is {} MiB", LARGEST >> 20))),
        false => Ok(()),
    };
    let reserve = |length: usize| {
        let room = Arc::clone(&app.body_bytes).try_acquire_many_owned(length as u32);
        room.map_err(|_| Refusal::busy(format!("{} MiB of requests are being received", ALL_BODIES >> 20)))
    };
    check(request.body().size_hint().lower())?;
    let mut body = Body { app: Arc::clone(app), bytes: Vec::new(), room: reserve(0)? };
    let mut chunks = request.into_body().into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Refusal::invalid(format!("the body broke off: {error}")))?;
        check((body.bytes.len() + chunk.len()) as u64)?;
        body.room.merge(reserve(chunk.len())?);
        body.bytes.extend_from_slice(&chunk);
    }
    Ok(body)
}
