//! Receives a request's body, within limits of size and time.

use crate::error::{Refusal, Result, blocking};
use crate::{fields::Fields, state::App};
use axum::body::{BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use std::{sync::Arc, time::Duration};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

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
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Response> {
        let (patience, length) = (app.options.timeout, request.body().size_hint().lower());
        let mut chunks = request.into_body().into_data_stream();
        let late =
            |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, format!("the body took more than {patience:?} to come"));
        match timeout(patience, receive(&mut chunks, length, app)).await.map_err(late).flatten() {
            Ok(body) => Ok(body),
            Err(refusal) => Err(close(chunks, refusal).await),
        }
    }
}

/// Refuses a request whose body has not been read.
pub(crate) async fn turn_away(request: Request, refusal: Refusal) -> Response {
    close(request.into_body().into_data_stream(), refusal).await
}

/// A client that is cut off while it sends never sees the refusal, so it gets a moment to finish.
async fn close(rest: BodyDataStream, refusal: Refusal) -> Response {
    _ = timeout(Duration::from_secs(1), rest.all(async |chunk| chunk.is_ok())).await;
    ([(header::CONNECTION, "close")], refusal).into_response()
}

async fn receive(chunks: &mut BodyDataStream, length: u64, app: &Arc<App>) -> Result<Body> {
    let check = |length: u64| match length > LARGEST as u64 {
        true => Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a body's limit is {} MiB", LARGEST >> 20))),
        false => Ok(()),
    };
    let reserve = |length: usize| {
        let room = Arc::clone(&app.body_bytes).try_acquire_many_owned(length as u32);
        room.map_err(|_| Refusal::busy(format!("{} MiB of requests are being received", ALL_BODIES >> 20)))
    };
    check(length)?;
    let mut body = Body { app: Arc::clone(app), bytes: Vec::new(), room: reserve(0)? };
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Refusal::invalid(format!("the body broke off: {error}")))?;
        check((body.bytes.len() + chunk.len()) as u64)?;
        body.room.merge(reserve(chunk.len())?);
        body.bytes.extend_from_slice(&chunk);
    }
    Ok(body)
}
