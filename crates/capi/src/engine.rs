//! `tensorite_engine` and `tensorite_reply`.

use crate::arguments::{Items, Out, Text, Versioned, required};
use crate::gguf::GgufHandle;
use crate::model::{ContextOptions, for_context};
use crate::status::{Status, create, free, give};
use crate::tokenizer::{Turn, messages};
use tensorite::{Error, Result};
use tensorite_engine::{Chat, Engine, Event, FinishReason, Grammar, Processor, Prompt, Reply, Request, Usage};
use tensorite_models::Model;
use tensorite_text::Sampler;

/// `tensorite_engine_options`.
#[repr(C)]
struct EngineOptions<'a> {
    size: usize,
    longest: usize,
    sequences: usize,
    cache_tokens: usize,
    draft: Option<&'a Model>,
    speculate: bool,
}

/// `tensorite_reply_options`.
#[repr(C)]
struct ReplyOptions<'a> {
    size: usize,
    max_tokens: usize,
    sampler: Option<&'a Sampler>,
    stop: Items<'a, Option<Text<'a>>>,
    stop_count: usize,
    json_schema: Option<Text<'a>>,
}

/// `tensorite_event`.
#[repr(C)]
struct CEvent {
    kind: i32,
    reason: i32,
    text: *const u8,
    length: usize,
    call: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    reply_tokens: usize,
}

struct ReplyHandle {
    reply: Reply,
    /// What was last lent to the caller, and a zero.
    text: String,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_engine_new(
    model: Option<&Model>,
    gguf: Option<&GgufHandle>,
    given: Option<Versioned<EngineOptions>>,
    context: Option<Versioned<ContextOptions>>,
    out: Out<Box<Engine>>,
) -> Status {
    create(out, "engine", || {
        let mut options = tensorite_engine::EngineOptions::default();
        options.context = for_context(context, "context")?.context;
        if let Some(given) = given {
            let given = given.get("options")?;
            [options.longest, options.cache_tokens] =
                [given.longest, given.cache_tokens].map(|it| (it > 0).then_some(it));
            (options.sequences, options.speculate, options.draft) =
                (given.sequences, given.speculate, given.draft.cloned());
        }
        let model = required(model, "model")?.clone();
        Engine::new(model, Some(Processor::from_gguf(required(gguf, "gguf")?.file.metadata())?), options)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_engine_free(engine: Option<Box<Engine>>) {
    free(engine);
}

fn submit(engine: Option<&Engine>, chat: Chat, given: Option<Versioned<ReplyOptions>>) -> Result<ReplyHandle> {
    let mut request = Request::new(Prompt::Chat(chat));
    if let Some(given) = given {
        let given = given.get("options")?;
        request.max_tokens = Some(given.max_tokens).filter(|&most| most != usize::MAX);
        request.sampling = given.sampler.map(|sampler| sampler.options().clone());
        for (index, &stop) in given.stop.take(given.stop_count, "stop")?.iter().enumerate() {
            request.stop.push(required(stop, &format!("stop[{index}]"))?.str()?.into());
        }
        request.grammar = given.json_schema.map(|schema| Grammar::json_schema(schema.str()?)).transpose()?;
    }
    Ok(ReplyHandle { reply: required(engine, "engine")?.submit(request)?, text: String::new() })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_engine_chat(
    engine: Option<&Engine>,
    turns: Items<Turn>,
    turn_count: usize,
    options: Option<Versioned<ReplyOptions>>,
    out: Out<Box<ReplyHandle>>,
) -> Status {
    create(out, "reply", || submit(engine, messages(turns, turn_count)?[..].into(), options))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_engine_chat_json(
    engine: Option<&Engine>,
    json: Option<Text>,
    options: Option<Versioned<ReplyOptions>>,
    out: Out<Box<ReplyHandle>>,
) -> Status {
    create(out, "reply", || submit(engine, Chat::from_json(required(json, "json")?.str()?)?, options))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_reply_next(handle: Option<&mut ReplyHandle>, event: Out<CEvent>) -> Status {
    give(event, "event", || {
        let (handle, mut usage, mut reason) = (required(handle, "reply")?, Usage::default(), 0);
        let (kind, call, text) = loop {
            break match handle.reply.next().ok_or_else(|| Error::invalid("the reply has ended"))?? {
                Event::Text(text) => (1, 0, text),
                Event::Reasoning(text) => (2, 0, text),
                Event::ToolCall { index, name, .. } => (3, index, name),
                Event::ToolArguments { index, text, .. } => (4, index, text),
                Event::Finish(finish) => {
                    let stop;
                    (reason, stop) = match finish.reason {
                        FinishReason::ToolCalls => (1, None),
                        FinishReason::Stop(stop) => (2, Some(stop)),
                        FinishReason::MaxTokens => (3, None),
                        FinishReason::ContextFull => (4, None),
                        _ => (0, None),
                    };
                    usage = finish.usage;
                    (0, 0, stop.unwrap_or_default())
                }
                _ => continue,
            };
        };
        handle.text = text + "\0";
        let (text, length) = (handle.text.as_ptr(), handle.text.len() - 1);
        let Usage { prompt_tokens, cached_tokens, reply_tokens, .. } = usage;
        Ok(CEvent { kind, reason, text, length, call, prompt_tokens, cached_tokens, reply_tokens })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_reply_free(handle: Option<Box<ReplyHandle>>) {
    free(handle);
}
