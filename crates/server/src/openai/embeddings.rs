//! `/v1/embeddings`.

use crate::encoding::{self, MOST_TEXTS};
use crate::error::{Refusal, Result, blocking};
use crate::fields::{Fields, Input};
use crate::{body::Body, state::App};
use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use std::sync::Arc;

/// Millions of numbers would take too much memory as `Value`s.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Entry<'a>>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Entry<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

pub(crate) async fn create(body: Body) -> Result<Response> {
    let (app, _place) = (Arc::clone(&body.app), body.app.admit(1)?);
    let (sequences, is_base64) = body.read(|app, fields| read(app, fields)).await?;
    let (values, tokens) = encoding::run(&app, sequences).await?;
    blocking(move || {
        let entry = |(index, vector)| Entry { object: "embedding", index, embedding: spell(vector, is_base64) };
        let data = values.chunks(app.encoding()?.config.width).enumerate().map(entry).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(List { object: "list", data, model: &app.options.name, usage }).into_response())
    })
    .await
}

fn spell(vector: &[f32], is_base64: bool) -> Vector<'_> {
    let bytes = vector.iter().flat_map(|value| value.to_le_bytes());
    if is_base64 { Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(bytes))) } else { Vector::Floats(vector) }
}

fn read(app: &App, mut fields: Fields) -> Result<(Vec<encoding::Sequence>, bool)> {
    let encoding = app.encoding()?;
    if encoding.config.is_reranker {
        return Err(Refusal::invalid("this server's model reranks, at /v1/rerank, and gives no vectors"));
    }
    fields.refuse(&[("dimensions", &encoding.config.width.to_string())])?;
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(fields.unknown("encoding_format", other, "float and base64")),
    };
    let cuts = fields.flag("truncate")?;
    let encode = |(index, input)| {
        let (excess, tokens) = match input {
            Input::Tokens(tokens) => (tokens.len().saturating_sub(encoding.longest), tokens),
            Input::Text(text) => {
                let sequence = encoding.tokenizer.encode_sequence(&text, encoding.longest)?;
                (if cuts { 0 } else { sequence.dropped }, sequence.tokens)
            }
        };
        match (excess, tokens.len()) {
            (1.., _) => Err(encoding.too_long("input", index, excess)),
            (_, 0) => Err(Refusal::of_field(&format!("input[{index}]"), "is empty")),
            _ => Ok((tokens, Vec::new())),
        }
    };
    let inputs = Input::list(&mut fields, "input", MOST_TEXTS)?;
    Ok((inputs.into_iter().enumerate().map(encode).collect::<Result<_>>()?, is_base64))
}
