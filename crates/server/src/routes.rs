//! The paths, and the checks that come before them.

use crate::error::{Refusal, Result};
use crate::{anthropic, metrics, openai, rerank, state::App};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use std::{sync::Arc, time::Instant};

pub(crate) fn all(app: &Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(openai::chat::create))
        .route("/v1/completions", post(openai::completions::create))
        .route("/v1/responses", post(openai::responses::create))
        .route("/v1/embeddings", post(openai::embeddings::create))
        .route("/v1/models", get(openai::models::list))
        .route("/v1/models/{*name}", get(openai::models::retrieve))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/rerank", post(rerank::create))
        .route("/metrics", get(metrics::report))
        .route_layer(from_fn_with_state(Arc::clone(app), check_key))
        .route("/health", get(health))
        .fallback(async |uri: Uri| {
            let message = format!("there is no path {:.200}; the API's paths start with /v1/", uri.path());
            Refusal::new(StatusCode::NOT_FOUND, message)
        })
        .method_not_allowed_fallback(async |method: Method| {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes no {:.20}", method.as_str()))
        })
        .layer(app.options.access.cors())
        .layer(from_fn_with_state(Arc::clone(app), check_site))
        .with_state(Arc::clone(app))
}

async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    app.options.access.check_key(request.headers())?;
    Ok(next.run(request).await)
}

/// Every request passes here, so it is also counted and logged, with nothing that the client wrote.
async fn check_site(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (started, route) = (Instant::now(), request.extensions().get::<axum::extract::MatchedPath>().cloned());
    let response = match app.options.access.check_site(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    app.metrics.count_response(response.status());
    let route = route.as_ref().map_or("an unknown path", |route| route.as_str());
    tracing::debug!("{route}: {} after {:.1?}", response.status(), started.elapsed());
    response
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.health().map(|()| Json(json!({"status": "ok"})))
}
