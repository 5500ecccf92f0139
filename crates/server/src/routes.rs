//! The paths, and the checks that come before them.

use crate::error::{Refusal, Result};
use crate::{anthropic, body::turn_away, metrics, openai, page, rerank, state::App};
use axum::extract::{MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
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
        .merge(page::routes())
        .fallback(async |request: Request| {
            let message = format!("there is no path {:.200}; the API's paths start with /v1/", request.uri().path());
            turn_away(request, Refusal::new(StatusCode::NOT_FOUND, message)).await
        })
        .method_not_allowed_fallback(async |request: Request| {
            let message = format!("this path takes no {:.20}", request.method().as_str());
            turn_away(request, Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message)).await
        })
        .layer(app.options.access.cors())
        .layer(from_fn_with_state(Arc::clone(app), check_site))
        .with_state(Arc::clone(app))
}

async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    pass(app.options.access.check_key(request.headers()), request, next).await
}

async fn pass(verdict: Result<()>, request: Request, next: Next) -> Response {
    match verdict {
        Ok(()) => next.run(request).await,
        Err(refusal) => turn_away(request, refusal).await,
    }
}

/// Every request passes here, so it is also counted and logged, with nothing that the client wrote.
async fn check_site(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (started, route) = (Instant::now(), request.extensions().get::<MatchedPath>().cloned());
    let response = pass(app.options.access.check_site(request.headers()), request, next).await;
    app.metrics.count_response(response.status());
    let route = route.as_ref().map_or("an unknown path", |route| route.as_str());
    tracing::debug!("{route}: {} after {:.1?}", response.status(), started.elapsed());
    response
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.health().map(|()| Json(json!({"status": "ok"})))
}
