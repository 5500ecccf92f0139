//! Why a request failed, in a form that both OpenAI's and Anthropic's clients read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use std::fmt::Display;
use tensorite::{Error, ErrorKind};

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    pub(crate) message: String,
    field: Option<String>,
    code: Option<&'static str>,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), field: None, code: None }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn busy(reason: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{reason}: try again soon"))
    }

    pub(crate) fn of_field(field: &str, problem: impl Display) -> Self {
        Self::invalid(format!("\"{field}\" {problem}")).at(field)
    }

    pub(crate) fn at(self, field: &str) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    /// Agents shorten their history when they see OpenAI's code, or the words that Anthropic starts with.
    pub(crate) fn too_long(error: Error) -> Self {
        Self { code: Some("context_length_exceeded"), ..Self::invalid(format!("prompt is too long: {error}")) }
    }

    /// For a request that the engine has accepted. What is malformed then is the model.
    pub(crate) fn of_reply(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Malformed => Self::logged(StatusCode::INTERNAL_SERVER_ERROR, &error),
            _ => error.into(),
        }
    }

    fn logged(status: StatusCode, error: &Error) -> Self {
        // Other messages may quote the request.
        if status.is_server_error() {
            tracing::warn!("a request failed: {error}");
        }
        Self::new(status, error)
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = json!({"type": kind, "message": self.message, "param": self.field, "code": self.code});
        json!({"type": "error", "error": error})
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::Malformed => StatusCode::BAD_REQUEST,
            ErrorKind::OutOfMemory | ErrorKind::DeviceLost => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::logged(status, &error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        response.headers_mut().extend(match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}

/// Runs work that would hold up other connections on a thread where it may.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let failed = |_| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "a fault in the server ended the request");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}
