//! What each API answers, whole and streamed.

use crate::fixture::REPLY;
use crate::*;

fn random() -> Running {
    Setup { weights: Weights::Random(1), ..Setup::default() }.start()
}

/// Its template leaves the model reasoning.
fn thinker() -> Running {
    let mut setup = Setup::default();
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}\
                    {{ '<think></think>' if enable_thinking is false else '<think>' }}{{ '\\n' }}";
    setup.metadata.insert("tokenizer.chat_template", template);
    setup.start()
}

#[test]
fn every_api_gives_the_same_text_whole_and_streamed() {
    let server = Setup::default().start();
    for (path, whole, piece) in [
        (CHAT, "/choices/0/message/content", "/choices/0/delta/content"),
        (COMPLETIONS, "/choices/0/text", "/choices/0/text"),
        (RESPONSES, "/output/0/content/0/text", "/delta"),
        (MESSAGES, "/content/0/text", "/delta/text"),
    ] {
        for (stop, expected) in [("€", "Hé"), ("é€!", "H"), ("!?", REPLY)] {
            let body = hello(json!({"stop": stop, "stop_sequences": [stop], "user": "ignored", "x_agent": {"a": 1}}));
            let body = with(body, json!({"prompt": (path == COMPLETIONS).then_some("hi\n")}));
            assert_eq!(joined(&[server.post(path, &body).json()], whole), expected, "{path}");
            let events = server.post(path, &with(body, json!({"stream": true}))).events();
            assert_eq!(joined(&events, piece), expected, "{path}");
        }
    }
}

#[test]
fn every_api_says_why_a_reply_ended() {
    let server = Setup::default().start();
    let (cut, stopped) = (json!({"max_tokens": 1, "max_output_tokens": 1}), json!({"stop_sequences": ["!"]}));
    for (path, pointer, more, expected) in [
        (CHAT, "/choices/0/finish_reason", &json!({}), "stop"),
        (CHAT, "/choices/0/finish_reason", &cut, "length"),
        (RESPONSES, "/status", &json!({}), "completed"),
        (RESPONSES, "/incomplete_details/reason", &cut, "max_output_tokens"),
        (MESSAGES, "/stop_reason", &json!({}), "end_turn"),
        (MESSAGES, "/stop_reason", &cut, "max_tokens"),
        (MESSAGES, "/stop_sequence", &stopped, "!"),
    ] {
        assert_eq!(joined(&[server.post(path, &hello(more.clone())).json()], pointer), expected);
    }
}

#[test]
fn reasoning_has_its_own_place_and_can_be_turned_off() {
    let (server, on) = (thinker(), json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}));
    for (path, more, whole, piece) in [
        (CHAT, json!({}), "/choices/0/message/reasoning_content", "/choices/0/delta/reasoning_content"),
        (CHAT, json!({"reasoning_effort": "none"}), "/choices/0/message/content", "/choices/0/delta/content"),
        (MESSAGES, on, "/content/0/thinking", "/delta/thinking"),
        (MESSAGES, json!({}), "/content/0/text", "/delta/text"),
    ] {
        assert_eq!(joined(&[server.post(path, &hello(more.clone())).json()], whole), REPLY, "{path} {more}");
        assert_eq!(joined(&server.post(path, &hello(with(more, json!({"stream": true})))).events(), piece), REPLY);
    }
    for stream in [false, true] {
        let body = hello(json!({"thinking": {"type": "adaptive", "display": "omitted"}, "stream": stream}));
        let body = server.post(MESSAGES, &body).body;
        assert!(body.contains(r#""thinking":"""#) && !body.contains('€'), "{body}");
    }
    let events = server.post(RESPONSES, &hello(json!({"stream": true}))).events();
    assert_eq!(events[4]["type"], "response.reasoning_text.delta");
    let item = &events.last().unwrap()["response"]["output"][0];
    assert!(item["type"] == "reasoning" && item["content"][0]["text"] == REPLY, "{item}");
}

#[test]
fn two_calls_in_a_stream_have_their_indices_and_one_id_each() {
    let parameters = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]});
    let tools = json!([{"type": "function", "function": {"name": "lamp", "parameters": parameters}}]);
    let body = hello(json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": true, "top_k": 0}));
    let server = random();
    let seeded = |seed| with(body.clone(), json!({"seed": seed, "min_p": 0, "top_p": 1}));
    let calls = |body: &Value| server.post(CHAT, body).json()["choices"][0]["message"]["tool_calls"].take();
    let (body, whole) =
        (0..99).map(seeded).map(|body| (body.clone(), calls(&body))).find(|own| own.1[1].is_object()).unwrap();

    let events = server.post(CHAT, &with(body, json!({"stream": true}))).events();
    assert!(events.iter().all(|event| event["id"] == events[0]["id"]));
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    let ids = [0, 1].map(|index| {
        let all = events.iter().map(|event| event["choices"][0]["delta"]["tool_calls"][0].clone());
        let own = Vec::from_iter(all.filter(|call| call["index"] == index));
        let arguments = joined(&own, "/function/arguments");
        assert!(serde_json::from_str::<Value>(&arguments).unwrap()["on"].is_boolean());
        assert!(whole[index]["function"]["arguments"] == arguments && joined(&own, "/function/name") == "lamp");
        assert_eq!(own[0]["id"], joined(&own, "/id"));
        own[0]["id"].clone()
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn a_conversation_with_tools_is_the_same_prompt_in_every_api() {
    let (schema, server) = (json!({"type": "object", "properties": {}}), random());
    let (user, arguments) = (json!({"role": "user", "content": "hi"}), r#"{"a":1}"#);
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let chat = json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "messages": [
        {"role": "system", "content": "be"}, user, {"role": "assistant", "content": "so", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
    ]});
    let responses = json!({"tools": [{"type": "function", "name": "f", "parameters": schema}], "input": [
        {"role": "developer", "content": "be"},
        user, {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "so"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "42"},
    ]});
    let used = json!([{"type": "text", "text": "so"}, {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]);
    let messages = json!({"tools": [{"name": "f", "input_schema": schema}], "system": "be", "messages": [
        user, {"role": "assistant", "content": used},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "42"}]},
    ]});
    let usage = |path, body| server.post(path, &with(body, json!({"max_tokens": 1, "max_output_tokens": 1}))).json();
    let length = usage(CHAT, chat)["usage"]["prompt_tokens"].take();
    assert_eq!(usage(RESPONSES, responses)["usage"]["input_tokens"], length);
    assert_eq!(usage("/v1/messages/count_tokens", messages)["input_tokens"], length);
}

fn allowed(mode: &str, name: &str) -> Value {
    let tools = json!([{"type": "function", "function": {"name": name}}]);
    json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
}

#[test]
fn only_an_allowed_tool_is_called() {
    let (server, tools) = (random(), json!([{"function": {"name": "a"}}, {"function": {"name": "b"}}]));
    for name in ["a", "b"] {
        let body = hello(json!({"tools": tools, "tool_choice": allowed("required", name), "temperature": 0}));
        assert_eq!(server.post(CHAT, &body).json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"], name);
    }
}

#[test]
fn a_custom_tool_in_a_namespace_is_called_by_its_own_name_and_read_back() {
    let format = json!({"type": "grammar", "syntax": "regex", "definition": "say \"(a|b)\""});
    let tools =
        json!([{"type": "namespace", "name": "box", "tools": [{"type": "custom", "name": "run", "format": format}]}]);
    let (server, body) = (random(), hello(json!({"tools": tools, "tool_choice": "required", "temperature": 0})));
    let call = server.post(RESPONSES, &body).json()["output"][0].take();
    assert!(call["type"] == "custom_tool_call" && call["name"] == "run" && call["namespace"] == "box", "{call}");
    assert!(call["input"] == "say \"a\"" || call["input"] == "say \"b\"", "{call}");
    let events = server.post(RESPONSES, &with(body.clone(), json!({"stream": true}))).events();
    assert!(call["input"] == joined(&events, "/delta") && call["input"] == joined(&events, "/input"));

    let length = |call: &Value, kind: &str| {
        let input = json!([{"role": "user", "content": "hi"}, call, {"type": kind, "call_id": "c", "output": "42"}]);
        let body = with(body.clone(), json!({"input": input, "max_output_tokens": 1}));
        server.post(RESPONSES, &body).json()["usage"]["input_tokens"].take()
    };
    let arguments = json!({"input": call["input"]}).to_string();
    let function = json!({"type": "function_call", "call_id": "c", "name": "box__run", "arguments": arguments});
    assert_eq!(length(&call, "custom_tool_call_output"), length(&function, "function_call_output"));
}

#[test]
fn anthropics_blocks_are_the_text_that_they_stand_for() {
    let mut setup = Setup::default();
    let template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}<think>{{ '\\n' }}";
    setup.metadata.insert("tokenizer.chat_template", template);
    let (server, user) = (setup.start(), |content| json!({"role": "user", "content": content}));
    let count = |body| server.post("/v1/messages/count_tokens", &hello(body)).json()["input_tokens"].take();

    let system =
        json!([{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "be"}]);
    assert_eq!(count(json!({"system": system})), count(json!({"system": "be"})));
    let document = json!([{"type": "document", "title": "T", "source": {"type": "text", "data": "words"}}]);
    let found = json!([{"type": "search_result", "title": "T", "source": "S", "content": [{"text": "abc"}]}]);
    let result = |content| user(json!([{"type": "tool_result", "tool_use_id": "c", "content": content}]));
    for blocks in [document, found] {
        assert_eq!(
            count(json!({"messages": [user(blocks.clone())]})),
            count(json!({"messages": [user(json!("T\nwords"))]}))
        );
        assert_eq!(
            count(json!({"messages": [result(blocks)]})),
            count(json!({"messages": [result(json!("T\nwords"))]}))
        );
    }

    // Thinking that was not shown comes back in its signature.
    let turns = ["summarized", "omitted"].map(|display| {
        let body = hello(json!({"thinking": {"type": "adaptive", "display": display}}));
        let content = server.post(MESSAGES, &body).json()["content"].take();
        let events = server.post(MESSAGES, &with(body, json!({"stream": true}))).events();
        assert!(content[0]["signature"] == joined(&events, "/delta/signature") && content[0]["signature"] != "");
        count(json!({"messages": [user(json!("")), {"role": "assistant", "content": content}, user(json!("hi"))]}))
    });
    assert_eq!(turns.map(|own| own.as_u64().unwrap() - REPLY.len() as u64), [count(json!({})).as_u64().unwrap(); 2]);
}

#[test]
fn anthropics_usage_parts_the_cached_tokens_from_the_others() {
    let server = Setup::default().start();
    // The template adds 8 tokens, 4 of them before the text.
    let (shared, mut start) = ("a".repeat(76), vec![256, 257]);
    start.extend(format!("u\n{shared}").bytes().map(u32::from));
    server.post(COMPLETIONS, &json!({"prompt": start, "max_tokens": 1})).json();
    let messages = json!([{"role": "user", "content": shared + &"b".repeat(16)}]);
    let events = server.post(MESSAGES, &hello(json!({"messages": messages, "stream": true}))).events();
    let kinds = "message_start content_block_start content_block_delta content_block_stop message_delta message_stop";
    let mut found = Vec::from_iter(events.iter().filter_map(|event| event["type"].as_str()));
    found.dedup();
    assert_eq!(found.join(" "), kinds);
    for usage in [&events[0]["message"]["usage"], &events[events.len() - 2]["usage"]] {
        assert!(usage["input_tokens"] == 20 && usage["cache_read_input_tokens"] == 80, "{usage}");
    }
    assert_eq!([server.metric("prompt_tokens_total"), server.metric("prompt_tokens_cached_total")], [180.0, 80.0]);
}

#[test]
fn anthropics_reply_goes_on_from_a_last_message_of_the_assistant() {
    let messages = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Hé"}]);
    let message = Setup::default().start().post(MESSAGES, &hello(json!({"messages": messages}))).json();
    assert_eq!(message["content"][0]["text"], "€!");
}

#[test]
fn choices_differ_and_a_seed_repeats_them() {
    let body = json!({"prompt": ["ab", "cde"], "n": 2, "seed": 5, "ignore_eos": true, "return_token_ids": true});
    let server = random();
    let [first, second] = [(); 2].map(|()| server.post(COMPLETIONS, &body).json());
    assert!(
        first["choices"] == second["choices"] && first["choices"][0]["token_ids"] != first["choices"][1]["token_ids"]
    );
    assert!(first["usage"]["prompt_tokens"] == 7 && first["usage"]["completion_tokens"] == 4 * 16, "{first}");
}

#[test]
fn log_probabilities_cover_each_token_once() {
    let (server, body) = (Setup::default().start(), hello(json!({"logprobs": true, "top_logprobs": 2})));
    let whole = server.post(CHAT, &body).json()["choices"][0]["logprobs"]["content"].take();
    let events = server.post(CHAT, &with(body, json!({"stream": true}))).events();
    let streamed = events.iter().flat_map(|event| event["choices"][0]["logprobs"]["content"].as_array().unwrap());
    assert_eq!(Value::from_iter(streamed.cloned()), whole);
    assert_eq!(
        Value::from_iter(whole.as_array().unwrap().iter().map(|own| own["bytes"][0].clone())),
        json!(REPLY.as_bytes())
    );
    assert_eq!(whole[0]["top_logprobs"].as_array().unwrap().len(), 2);
}

#[test]
fn a_model_without_a_vocabulary_continues_token_ids() {
    let server = Setup { metadata: fixture::bare(), ..Setup::default() }.start();
    let body = json!({"prompt": [120], "max_tokens": 3, "ignore_eos": true});
    assert_eq!(server.post(COMPLETIONS, &body).json()["choices"][0]["token_ids"], json!([120, 120, 120]));
    let events = server.post(COMPLETIONS, &with(body, json!({"stream": true}))).events();
    assert_eq!(events.iter().filter(|event| event["choices"][0]["token_ids"] == json!([120])).count(), 3);
    server.post(CHAT, &hello(json!({}))).refuses(400, "no vocabulary");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Setup::default().start();
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "(?=a)b"}}});
    let lark = json!({"type": "grammar", "syntax": "lark", "definition": "start: \"a\""});
    let with_part = |kind| json!([{"role": "user", "content": [{"type": kind}]}]);
    for (path, more, words) in [
        (CHAT, json!({"response_format": format, "stream": true}), "pattern"),
        (CHAT, json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (CHAT, json!({"response_format": {"type": "json_object"}, "regex": "a"}), "another schema"),
        (CHAT, json!({"messages": with_part("image_url")}), "messages[0].content[0].type"),
        (CHAT, json!({"messages": [{"role": "king", "content": ""}]}), "messages[0].role"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"modalities": ["audio"]}), "modalities"),
        (CHAT, json!({"mirostat": 2}), "mirostat"),
        (CHAT, json!({"temperature": "hot"}), "temperature"),
        (CHAT, json!({"top_p": 2}), "top_p"),
        (CHAT, json!({"n": 9}), "the queue holds 8"),
        (CHAT, json!({"logit_bias": {"259": 1}}), "logit_bias"),
        (COMPLETIONS, json!({"suffix": "a"}), "suffix"),
        (COMPLETIONS, json!({"prompt": [259]}), "no token 259"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 129]}), "the limit is 128"),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (RESPONSES, json!({"tools": [{"type": "web_search"}]}), "web_search"),
        (RESPONSES, json!({"input": [{"type": "item_reference"}]}), "input[0].type"),
        (RESPONSES, json!({"tools": [{"type": "custom", "name": "a", "format": lark}]}), "tools[0].format.syntax"),
        (CHAT, json!({"tool_choice": allowed("required", "absent")}), "absent"),
        (MESSAGES, json!({"max_tokens": null}), "max_tokens"),
        (MESSAGES, json!({"messages": with_part("image")}), "messages[0].content[0].type"),
        (MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "tools[0].type"),
        ("/v1/embeddings", json!({}), "--embeddings"),
    ] {
        server.post(path, &hello(more)).refuses(400, words);
    }
    let long = server.post(COMPLETIONS, &json!({"prompt": vec![1; 9000]}));
    assert!(long.status == 400 && long.body.contains("context_length_exceeded"), "{}", long.body);
    server.post(MESSAGES, &hello(json!({"system": "a".repeat(9000)}))).refuses(400, "prompt is too long");
    server.post(CHAT, &hello(json!({"mirostat": 0.0, "modalities": ["text"], "audio": null}))).json();
    assert_eq!(server.metric("requests_admitted"), 0.0);
}
