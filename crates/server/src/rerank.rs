//! `/v1/rerank`, in the form that llama-server, Jina and Cohere share.

use crate::encoding::{self, MOST_TEXTS};
use crate::error::{Refusal, Result};
use crate::{body::Body, fields::Fields, state::App};
use axum::Json;
use serde_json::{Value, json};
use std::sync::Arc;

/// The query is tokenized with each document, so its length counts many times.
const LONGEST_QUERY: usize = 64 << 10;

pub(crate) async fn create(body: Body) -> Result<Json<Value>> {
    let (app, _place) = (Arc::clone(&body.app), body.app.admit(1)?);
    let (pairs, top, echoed) = body.read(|app, fields| read(app, fields)).await?;
    let (scores, tokens) = encoding::run(&app, pairs).await?;
    let mut ranked = Vec::from_iter(scores.into_iter().enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results = Vec::from_iter(ranked.into_iter().take(top).map(|(index, score)| match echoed.get(index) {
        Some(text) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
        None => json!({"index": index, "relevance_score": score}),
    }));
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(json!({"object": "list", "model": app.options.name, "results": results, "usage": usage})))
}

/// The pairs, how many results are wanted, and the documents if they are to be sent back.
fn read(app: &App, mut fields: Fields) -> Result<(Vec<encoding::Sequence>, usize, Vec<String>)> {
    let encoding = app.encoding()?;
    if !encoding.config.is_reranker {
        return Err(Refusal::invalid("this server's model embeds, and only a cross-encoder reranks"));
    }
    fields.refuse(&[("max_tokens_per_doc", "null"), ("rank_fields", "null")])?;
    let (query, cuts) = (fields.need::<String>("query")?, fields.flag("truncate")?);
    if query.len() > LONGEST_QUERY {
        return Err(fields.error("query", format!("has {} bytes; the limit is {LONGEST_QUERY}", query.len())));
    }
    let mut documents: Vec<String> = match fields.peek("documents")[0].is_object() {
        true => fields.list("documents")?.iter_mut().map(|document| document.need("text")).collect::<Result<_>>()?,
        false => fields.need("documents")?,
    };
    if documents.len() > MOST_TEXTS {
        return Err(fields.error("documents", format!("has {} entries; the limit is {MOST_TEXTS}", documents.len())));
    }
    let encode = |(index, document): (usize, &String)| {
        let pair = encoding.tokenizer.encode_pair(&query, document, encoding.longest)?;
        match pair.dropped.iter().sum() {
            excess if excess > 0 && !cuts => Err(encoding.too_long("documents", index, excess)),
            _ => Ok((pair.tokens, pair.types)),
        }
    };
    let pairs = documents.iter().enumerate().map(encode).collect::<Result<_>>()?;
    if !fields.flag("return_documents")? {
        documents.clear();
    }
    Ok((pairs, fields.take("top_n")?.unwrap_or(usize::MAX), documents))
}
