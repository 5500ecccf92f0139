//! `/v1/models`, with the fields of both OpenAI's list and Anthropic's.

use crate::error::{Refusal, Result};
use crate::state::App;
use axum::extract::{Path, State, rejection::PathRejection};
use axum::{Json, http::StatusCode};
use serde_json::{Value, json};
use std::sync::Arc;

pub(crate) async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    let name = &app.options.name;
    Json(json!({"object": "list", "data": [describe(&app)], "has_more": false, "first_id": name, "last_id": name}))
}

pub(crate) async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    match name.is_ok_and(|name| name.0 == app.options.name) {
        true => Ok(Json(describe(&app))),
        false => Err(Refusal::new(StatusCode::NOT_FOUND, format!("the only model here is {:?}", app.options.name))),
    }
}

fn describe(app: &App) -> Value {
    // In Anthropic's list, the epoch stands for an unknown date of release.
    json!({
        "id": app.options.name, "object": "model", "created": app.started, "owned_by": "tensorite",
        "type": "model", "display_name": app.options.name, "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active", "max_input_tokens": app.longest(), "max_model_len": app.longest(),
    })
}
