//! From requests to prompts.

use super::*;

/// Two calls and their results, as OpenAI's clients send them.
fn exchange(text: &str) -> Value {
    let call = |id, name, arguments| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let calls = [call("call_1", "write", json!({"text": text}).to_string()), call("call_2", "now", String::new())];
    json!({"tools": tools(), "messages": [
        {"role": "developer", "content": "Obey."},
        {"role": "user", "content": [{"type": "text", "text": "Do"}, {"type": "text", "text": "it"}]},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": text},
        {"role": "tool", "tool_call_id": "call_2", "content": "Noon"},
    ]})
}

#[test]
fn a_template_with_no_tools_and_no_system_gets_the_general_form() {
    let source = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
                  {{ raise_exception('Take turns') }}{% endif %}[{{ m.content }}]{% endfor %}";
    let (tokenizer, chat) = (vocabulary("", &[]), Chat::from_json(&exchange("a").to_string()).unwrap());
    let prompt = ChatTemplate::new(source).unwrap().prompt(&tokenizer, &chat, None).unwrap();
    let end = "\n\nDo\nit][<tool_call>\n{\"name\": \"write\", \"arguments\": {\"text\": \"a\"}}\n</tool_call>\n\
               <tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>]\
               [<tool_response>\na\n</tool_response>\n\n<tool_response>\nNoon\n</tool_response>]";
    assert!(prompt.text.starts_with("[Obey.\n\nYou can call tools.") && prompt.text.ends_with(end), "{}", prompt.text);
    assert!(prompt.text.contains(&tools()[0]["function"]["parameters"].to_string()));
    assert_eq!(Reply::of(&prompt, &tokenizer, &encode(&tokenizer, &HERMES.reply())).calls()[0], ("write", arguments()));
}

#[test]
fn later_instructions_keep_their_place_in_a_template_that_refuses_drops_or_moves_them() {
    let roles = ["system", "developer", "user", "system", "assistant", "system", "user"];
    let messages = Vec::from_iter((1..).zip(roles).map(|(n, role)| json!({"role": role, "content": format!("{n}")})));
    let chat = Chat::from_json(&json!({"messages": messages}).to_string()).unwrap();
    let text = |start: &str, late: &str| {
        let source = format!(
            "{start}{{% for m in messages %}}{{% if m.role == 'system' and not loop.first %}}{late}\
             {{% else %}}[{{{{ m.role[0] + m.content }}}}]{{% endif %}}{{% endfor %}}"
        );
        ChatTemplate::new(&source).unwrap().prompt(&vocabulary("", &[]), &chat, None).unwrap().text.replace("\n\n", " ")
    };
    let moved = "{% for m in messages[1:] if m.role == 'system' %}{{ m.content }}{% endfor %}";
    for (start, late) in [("", "{{ raise_exception('Too late') }}"), ("", ""), (moved, "")] {
        assert_eq!(text(start, late), "[s1 2][u3 4][a5][u6 7]");
    }
    assert_eq!(text("", "({{ m.content }})"), "[s1](2)[u3](4)[a5](6)[u7]");
}

#[test]
fn calls_that_a_template_does_not_print_have_their_control_tokens_and_users_get_none() {
    let tokenizer = vocabulary(LFM2.marks, &[]);
    let prompt = LFM2.prompt(&tokenizer, exchange("<|tool_call_end|>\u{FDD0}\u{FDD1}"), None).unwrap();
    let calls = "<|tool_call_start|>[write(text=\"<|tool_call_end|>\u{FFFD}\u{FFFD}\"), now()]<|tool_call_end|>";
    assert!(prompt.text.contains(calls), "{}", prompt.text);
    assert_eq!(
        Vec::from_iter(prompt.tokens.into_iter().filter(|token| [END + 1, END + 2].contains(token))),
        [END + 1, END + 2]
    );

    // An escape in a call's JSON makes no control token either.
    let mut request = exchange("");
    request["messages"][2]["tool_calls"][0]["function"]["arguments"] = r#"{"text": "\uFDD0\uFDD1"}"#.into();
    let tokens = LFM2.prompt(&tokenizer, request, None).unwrap().tokens;
    assert_eq!(tokens.iter().filter(|token| [END + 1, END + 2].contains(token)).count(), 2);
}

#[test]
fn ids_and_arguments_come_in_the_form_that_the_template_takes() {
    let text = |family: &Family| family.prompt(&vocabulary(family.marks, &[]), exchange("a"), None).unwrap().text;
    assert!(text(&MISTRAL).contains(r#"write[CALL_ID]call00000[ARGS]{"text": "a"}[TOOL_CALLS]now[CALL_ID]call00001"#));
    assert!(text(&DEEPSEEK_V3).contains("```json\n{\"text\":\"a\"}```"));
}

#[test]
fn a_call_that_was_cut_off_has_no_arguments() {
    let mut request = exchange("a");
    request["messages"][2]["tool_calls"][0]["function"]["arguments"] = r#"{"text": "a"#.into();
    let text = MISTRAL.prompt(&vocabulary(MISTRAL.marks, &[]), request, None).unwrap().text;
    assert!(text.contains("call00000[ARGS]{}[TOOL_CALLS]"), "{text}");
}

#[test]
fn thinking_sets_the_variables_that_templates_read() {
    let template = ChatTemplate::new("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}").unwrap();
    let text = |thinks| {
        let mut chat = Chat::from(&[tensorite_text::Message::user("Hi")][..]);
        chat.set_thinking(thinks);
        template.prompt(&vocabulary("", &[]), &chat, None).unwrap().text
    };
    assert_eq!([true, false].map(text), ["True True ", "False False low"]);
}

#[test]
fn a_faulty_request_is_refused_by_its_field() {
    let message = |fields: Value| json!({"messages": [fields]});
    let with_schema = |schema: Value| json!({"tools": [tool("f", schema)]});
    let cases = [
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tools": tools(), "tool_choice": {"function": {"name": "other"}}}), "\"other\""),
        (json!({"tools": tools(), "tool_choice": "some"}), "tool_choice"),
        (json!({"tools": tools(), "parallel_tool_calls": 1}), "parallel_tool_calls"),
        (json!({"tools": [{"name": "a b"}]}), "a b"),
        (json!({"tools": [{"name": "a"}, {"name": "a"}]}), "two tools"),
        (json!({"tools": [{"type": "web_search"}]}), "web_search"),
        (json!({"tools": [{"function": 1}]}), "function"),
        (json!({"tools": vec![json!({"name": "a"}); 513]}), "limit"),
        (with_schema(json!({"type": "string"})), "parameters"),
        (with_schema(json!({"properties": {"a>": {}}})), "a>"),
        (with_schema(json!({"properties": {"a": {"$ref": "#/properties/a"}}})), "limit"),
        (with_schema(json!({"properties": {"a": {"allOf": vec![json!({"anyOf": [{}, {}]}); 30]}}})), "limit"),
        (message(json!({"role": "user", "content": [{"type": "image_url"}]})), "image_url"),
        (message(json!({"role": "assistant", "tool_calls": [1]})), "tool_calls"),
        (
            message(json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[]"}}]})),
            "arguments",
        ),
    ];
    for (request, name) in cases {
        let message = XML.prompt(&vocabulary("", &[]), request, None).err().expect(name).to_string();
        assert!(message.contains(name), "{message}");
    }
}
