//! Carries a request's replies from the engine to the client, streamed or whole, in any of the APIs.
//!
//! When a client leaves, its future or its stream is dropped, and with that the replies, which stops the work.

use crate::answer::{Answer, Change};
use crate::error::{Refusal, Result};
use crate::{body::Body, fields::Fields, state::App};
use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use std::task::{Context, Poll, ready};
use std::{convert::Infallible, future::poll_fn, iter::repeat_n, sync::Arc};
use tensorite_engine::{Prompt, Reply, Request, check_length};
use tokio::sync::OwnedSemaphorePermit;

/// How an API writes a response. There is an answer for each choice.
pub(crate) trait Format: Send + 'static {
    fn whole(&self, answers: &[Answer]) -> Value;
    fn change(&mut self, choice: usize, answer: &Answer, change: Change<'_>, out: &mut Vec<sse::Event>);
    /// Ends a stream, after all its answers or after an error.
    fn end(&mut self, answers: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>);
}

/// An event that is named by its `type`.
pub(crate) fn typed(data: &Value) -> sse::Event {
    sse::Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// The replies to one request.
pub(crate) struct Generation {
    app: Arc<App>,
    replies: Vec<Reply>,
    answers: Vec<Answer>,
    /// The choice whose turn it is.
    next: usize,
    _places: OwnedSemaphorePermit,
}

impl Generation {
    /// Starts `each` replies to each request.
    pub(crate) fn start(app: &Arc<App>, requests: impl ExactSizeIterator<Item = Request>, each: usize) -> Result<Self> {
        let (_places, generator, mut all) = (app.admit(requests.len() * each)?, app.generator()?, Vec::new());
        for mut request in requests {
            let tokens = match &request.prompt {
                Prompt::Tokens(tokens) => tokens.len(),
                _ => generator.processor()?.lay_out(&mut request)?.len(),
            };
            check_length(tokens, generator.engine.longest()).map_err(Refusal::too_long)?;
            all.extend((0..).zip(repeat_n(request, each)).map(|(choice, mut own)| {
                // One seed would make a prompt's choices the same.
                let seed = own.sampling.as_mut().and_then(|sampling| sampling.seed.as_mut());
                seed.into_iter().for_each(|seed| *seed = seed.wrapping_add(choice));
                own
            }));
        }
        let replies = generator.engine.submit_all(all)?;
        let answers = replies.iter().map(|_| Answer::default()).collect();
        Ok(Self { app: Arc::clone(app), replies, answers, next: 0, _places })
    }

    /// Takes one event of any reply. False if all have ended.
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        tell: &mut dyn FnMut(usize, &Answer, Change<'_>),
    ) -> Poll<Result<bool>> {
        let count = self.replies.len();
        for choice in (self.next..count).chain(0..self.next) {
            let (reply, answer) = (&mut self.replies[choice], &mut self.answers[choice]);
            if let Poll::Ready(Some(event)) = reply.poll_next(context) {
                (answer.usage, self.next) = (reply.usage(), (choice + 1) % count);
                answer.push(event.map_err(Refusal::of_reply)?, &mut |answer, change| tell(choice, answer, change));
                return Poll::Ready(Ok(true));
            }
        }
        if self.answers.iter().all(|answer| answer.reason.is_some()) { Poll::Ready(Ok(false)) } else { Poll::Pending }
    }

    async fn whole(mut self, format: impl Format) -> Result<Response> {
        while poll_fn(|context| self.poll(context, &mut |_, _, _| {})).await? {}
        Ok(Json(format.whole(&self.answers)).into_response())
    }

    fn stream(self, mut format: impl Format) -> Response {
        let mut running = Some(self);
        let batches = stream::poll_fn(move |context| {
            let (Some(generation), mut out) = (&mut running, Vec::new()) else { return Poll::Ready(None) };
            let tell =
                &mut |choice, answer: &Answer, change: Change<'_>| format.change(choice, answer, change, &mut out);
            let outcome = ready!(generation.poll(context, tell));
            if !matches!(outcome, Ok(true)) {
                format.end(&generation.answers, outcome.err(), &mut out);
                running = None;
            }
            Poll::Ready(Some(stream::iter(out)))
        });
        let events = Sse::new(batches.flatten().map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
        // The header keeps nginx from holding the events back.
        ([("x-accel-buffering", "no")], events).into_response()
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        for (reply, answer) in self.replies.iter().zip(&self.answers) {
            self.app.metrics.count_reply(reply.usage(), answer.reason.is_some());
        }
    }
}

/// Answers a request that `start` reads and submits.
pub(crate) async fn respond<F: Format>(
    body: Body,
    start: impl FnOnce(&Arc<App>, Fields) -> Result<(Generation, F)> + Send + 'static,
) -> Result<Response> {
    let read = move |app: &Arc<App>, mut fields: Fields| Ok((fields.flag("stream")?, start(app, fields)?));
    let (is_streamed, (generation, format)) = body.read(read).await?;
    if is_streamed { Ok(generation.stream(format)) } else { generation.whole(format).await }
}
