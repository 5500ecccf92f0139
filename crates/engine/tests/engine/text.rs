//! From tokens to events, on a model that always says the same.

use crate::fixture::{self, REPLY, Weights};
use crate::*;
use std::task::{Context, Poll, Waker};
use tensorite::gguf::Gguf;
use tensorite_engine::{Chat, Grammar, Message, Processor};

fn engine(weights: Weights) -> Result<Engine> {
    engine_on(&Registry::built_in().device("cpu")?, weights)
}

pub(crate) fn engine_on(device: &tensorite::Device, weights: Weights) -> Result<Engine> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    fixture::write_gguf(&path, &fixture::chat(), weights);
    let gguf = Gguf::open(&path)?;
    let model = Model::load(&gguf, device)?;
    Engine::new(model, Some(Processor::from_gguf(gguf.metadata())?), options(64))
}

pub(crate) fn hello() -> Request {
    Request::chat(&[Message::user("hi")])
}

#[test]
#[cfg(feature = "hub")]
fn a_chat_is_streamed_in_whole_characters() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    fixture::write_gguf(&path, &fixture::chat(), Weights::Scripted);
    // The reply keeps the engine alive.
    let reply = Engine::open(path.to_str().unwrap())?.submit(hello())?;
    let events = reply.collect::<Result<Vec<_>>>()?;
    let pieces = events.iter().filter_map(|event| if let Event::Text(text) = event { Some(text) } else { None });
    assert_eq!(Vec::from_iter(pieces), ["H", "é", "€", "!"]);
    let Some(Event::Finish(Finish { reason, usage, .. })) = events.last() else { panic!("{events:?}") };
    assert_eq!((reason, usage.prompt_tokens, usage.reply_tokens), (&FinishReason::EndOfTurn, 10, 7));
    Ok(())
}

#[test]
fn a_reply_can_be_polled() -> Result<()> {
    let (mut reply, mut events) = (engine(Weights::Scripted)?.submit(hello())?, 0);
    loop {
        match reply.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(event)) => events += event.map(|_| 1)?,
            Poll::Ready(None) => break,
            Poll::Pending => std::thread::yield_now(),
        }
    }
    assert_eq!(events, 7 + 4 + 1);
    Ok(())
}

#[test]
fn a_stop_string_ends_the_answer_and_one_that_never_comes_holds_nothing_back() -> Result<()> {
    let engine = engine(Weights::Scripted)?;
    for (stop, expected, tokens) in [("€", "Hé", 6), ("é€!", "H", 7), ("!?", REPLY, 7), ("H", "", 1)] {
        let mut request = hello();
        request.stop = vec![stop.into()];
        let (text, Finish { reason, usage, .. }) = engine.submit(request)?.text()?;
        let why = if text == REPLY { FinishReason::EndOfTurn } else { FinishReason::Stop(stop.into()) };
        assert_eq!((&*text, reason, usage.reply_tokens), (expected, why, tokens));
    }
    Ok(())
}

#[test]
fn what_a_draft_has_after_the_turns_end_is_not_sent_counted_or_cached() -> Result<()> {
    let engine = engine(Weights::Scripted)?;
    let turn = [&b"abcdef\n"[..], REPLY.as_bytes()].concat().into_iter().map(u32::from).chain([258, 120, 120, 120]);
    let turn = Vec::from_iter(turn);
    // The prompt's n-grams guess the reply, its end, and more.
    let prompt = [&turn[..], &turn, &turn[..7]].concat();
    let (text, finish) = engine.submit(Request::new(Prompt::Tokens(prompt.clone())))?.text()?;
    let guessed_past_the_end = finish.usage.drafted_tokens > finish.usage.accepted_tokens + 1;
    assert!(text == REPLY && finish.usage.reply_tokens == 7 && guessed_past_the_end, "{finish:?}");
    let next = engine.submit(request(&[&prompt[..], &turn[7..]].concat(), 1, 0))?.text()?.1;
    assert_eq!(next.usage.cached_tokens, prompt.len() + 7);
    Ok(())
}

#[test]
fn a_random_model_is_held_to_a_grammar() -> Result<()> {
    let engine = engine(Weights::Random(1))?;
    let schema = r#"{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false}"#;
    let with = |grammar: Grammar| -> Result<_> {
        let mut request = hello();
        request.grammar = Some(grammar);
        let (text, finish) = engine.submit(request)?.text()?;
        assert_eq!(finish.reason, FinishReason::EndOfTurn);
        Ok((text, finish.usage))
    };
    let value: serde_json::Value = serde_json::from_str(&with(Grammar::json_schema(schema)?)?.0).unwrap();
    assert!(value["ok"].is_boolean());
    let (text, usage) = with(Grammar::regex("(abcdefgh){9}[01]")?)?;
    assert!(
        text.len() == 73 && text.starts_with(&"abcdefgh".repeat(9)) && usage.accepted_tokens > 20,
        "{text} {usage:?}"
    );
    Ok(())
}

#[test]
fn calls_of_tools_are_numbered_and_their_arguments_are_json() -> Result<()> {
    let parameters =
        serde_json::json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]});
    let tools = ["lamp", "fan"]
        .map(|name| serde_json::json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    let chat = serde_json::json!({"messages": [{"role": "user", "content": "hi"}], "tools": tools, "tool_choice": "required", "parallel_tool_calls": true});
    let (engine, mut most) = (engine(Weights::Random(1))?, 0);
    for seed in 0..8 {
        let (mut request, mut calls) = (request(&[], 2000, seed), Vec::new());
        request.prompt = Prompt::Chat(Chat::from_json(&chat.to_string())?);
        for event in engine.submit(request)? {
            match event? {
                Event::ToolCall { index, name, .. } => {
                    assert!(index == calls.len() && ["lamp", "fan"].contains(&&*name));
                    calls.push(String::new());
                }
                Event::ToolArguments { index, text, .. } => calls[index] += &text,
                Event::Finish(finish) => assert_eq!(finish.reason, FinishReason::ToolCalls),
                _ => {}
            }
        }
        assert!(calls.iter().all(|json| serde_json::from_str::<serde_json::Value>(json).unwrap()["on"].is_boolean()));
        most = most.max(calls.len());
    }
    assert!(most > 1);
    Ok(())
}
