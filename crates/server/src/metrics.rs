//! `/metrics`, in Prometheus's text format.

use crate::state::App;
use axum::http::{StatusCode, header};
use axum::{extract::State, response::IntoResponse};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tensorite_engine::Usage;

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Totals>);

#[derive(Clone, Default)]
struct Totals {
    responses: BTreeMap<u16, u64>,
    usage: Usage,
    abandoned: usize,
}

impl Metrics {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn count_response(&self, status: StatusCode) {
        *self.totals().responses.entry(status.as_u16()).or_default() += 1;
    }

    pub(crate) fn count_encoded(&self, tokens: usize) {
        self.totals().usage.prompt_tokens += tokens;
    }

    pub(crate) fn count_reply(&self, usage: Usage, is_whole: bool) {
        let mut totals = self.totals();
        totals.abandoned += usize::from(!is_whole);
        add(&mut totals.usage, usage);
    }
}

pub(crate) fn add(total: &mut Usage, usage: Usage) {
    total.prompt_tokens += usage.prompt_tokens;
    total.cached_tokens += usage.cached_tokens;
    total.reply_tokens += usage.reply_tokens;
    total.reasoning_tokens += usage.reasoning_tokens;
    total.drafted_tokens += usage.drafted_tokens;
    total.accepted_tokens += usage.accepted_tokens;
    total.prompt_time += usage.prompt_time;
    total.reply_time += usage.reply_time;
}

pub(crate) async fn report(State(app): State<Arc<App>>) -> impl IntoResponse {
    let Totals { responses, usage, abandoned } = app.metrics.totals().clone();
    let mut all = vec![
        ("requests_admitted", "Replies that hold a place in the queue", app.places_taken() as f64),
        ("prompt_tokens_total", "Tokens in prompts, cached or not", usage.prompt_tokens as f64),
    ];
    if let Ok(stats) = app.generator().map(|generator| generator.engine.stats()) {
        all.extend([
            ("prompt_tokens_cached_total", "Tokens in prompts that were in the cache", usage.cached_tokens as f64),
            ("prompt_seconds_total", "Time from requests to their first tokens", usage.prompt_time.as_secs_f64()),
            ("tokens_predicted_total", "Tokens in replies", usage.reply_tokens as f64),
            ("tokens_predicted_seconds_total", "Time from first to last tokens", usage.reply_time.as_secs_f64()),
            ("tokens_drafted_total", "Tokens that speculation guessed", usage.drafted_tokens as f64),
            ("tokens_accepted_total", "Guesses that were right", usage.accepted_tokens as f64),
            ("requests_abandoned_total", "Replies that failed or whose client left", abandoned as f64),
            ("requests_processing", "Replies that are being computed", stats.running as f64),
            ("requests_deferred", "Replies that wait for their turn or for room", stats.waiting as f64),
            ("kv_cache_tokens", "Tokens in the pages of running replies", stats.tokens_in_use as f64),
            ("kv_cache_capacity_tokens", "Tokens that the cache has room for now", stats.cache_tokens as f64),
            ("steps_total", "Steps of the model", stats.steps as f64),
            ("step_tokens_total", "Tokens in those steps", stats.computed_tokens as f64),
            ("preemptions_total", "Times that a reply was set aside for lack of room", stats.preemptions as f64),
        ]);
    }
    let head = |name: &str, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP tensorite_{name} {help}.\n# TYPE tensorite_{name} {kind}\n")
    };
    let mut text = head("responses_total", "Responses by their status");
    text.extend(
        responses.iter().map(|(status, count)| format!("tensorite_responses_total{{status=\"{status}\"}} {count}\n")),
    );
    text.extend(all.iter().map(|(name, help, value)| format!("{}tensorite_{name} {value}\n", head(name, help))));
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
