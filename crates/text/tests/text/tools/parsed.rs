//! From replies to events.

use super::*;

fn parse(family: &Family, request: Value, reply: &str) -> Reply {
    let [controls, texts] = family.vocabularies().map(|tokenizer| {
        Reply::of(&family.prompt(&tokenizer, request.clone(), None).unwrap(), &tokenizer, &encode(&tokenizer, reply))
    });
    assert_eq!(controls, texts);
    controls
}

#[test]
fn each_format_gives_its_calls_wherever_the_stream_is_cut() {
    for family in FAMILIES {
        let (text, request) = (family.reply(), json!({"tools": tools()}));
        let reply = parse(&family, request.clone(), &text);
        let expected = [("write", arguments()), ("now", json!({}))];
        assert_eq!(reply.calls(), expected[..1 + usize::from(text.contains("now"))], "{text}");
        assert_eq!((&*reply.text, &*reply.reasoning), ("", ""), "{text}");

        // This vocabulary would print that letter as a space.
        let letters = Vec::from_iter(text.chars().filter(|_| !text.contains('▁')));
        for length in [2, 3, 7, 1000].into_iter().filter(|_| !letters.is_empty()) {
            let pieces = Vec::from_iter(letters.chunks(length).map(String::from_iter));
            let tokenizer = vocabulary("", &Vec::from_iter(pieces.iter().map(String::as_str)));
            let tokens = Vec::from_iter((END + 2..).take(pieces.len()));
            assert_eq!(
                Reply::of(&family.prompt(&tokenizer, request.clone(), None).unwrap(), &tokenizer, &tokens),
                reply
            );
        }
    }
}

#[test]
fn a_long_string_streams_before_it_ends() {
    for family in FAMILIES {
        let text = family.reply();
        let reply = parse(&family, json!({"tools": tools()}), &text[..text.find('é').unwrap() + 2]);
        assert!(reply.calls[0].1.ends_with("\"  é"), "{reply:?}");
    }
}

#[test]
fn xml_keeps_indentation_in_any_order_and_needs_no_end_of_reasoning() {
    let call = "<tool_call>\n<function=write>\n<parameter=force>\nfalse\n</parameter>\n\
                <parameter=text>\n\n    12\n\n</parameter>\n</function>\n</tool_call>";
    let reply = parse(&XML, json!({"tools": tools()}), &format!("<think>\nSo.\n{call}"));
    assert_eq!(reply.calls(), [("write", json!({"force": false, "text": "\n    12\n"}))]);
    assert_eq!((&*reply.reasoning, &*reply.text), ("So.", ""));
}

#[test]
fn the_schema_says_which_values_between_tags_are_strings() {
    let cases = [
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "number"}), "12", json!(12)),
        (json!({"type": "number"}), "12 or so", json!("12 or so")),
        (json!({"type": ["string", "null"]}), "12", json!("12")),
        (json!({"type": ["string", "null"]}), "['tis", json!("['tis")),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "null", json!(null)),
        (json!({"$ref": "#/$defs/digits"}), "12", json!("12")),
        (json!({}), "\"it's\"", json!("\"it's\"")),
        (json!({"type": "array"}), "['a', None, {'b': (1,2)}]", json!(["a", null, {"b": [1, 2]}])),
        (json!({"type": "array"}), "[\"</parameter>\"]", json!(["</parameter>"])),
    ];
    for (schema, text, value) in cases {
        let tools = [tool("f", json!({"properties": {"a": schema}, "$defs": {"digits": {"enum": ["12"]}}}))];
        let call = format!("<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>");
        assert_eq!(parse(&XML, json!({"tools": tools}), &call).calls(), [("f", json!({"a": value}))]);
    }
}

#[test]
fn reasoning_and_text_lose_only_the_line_ends_around_marks() {
    let opened = json!({"chat_template_kwargs": {"opens": true}});
    let harmony = "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B";
    let cases = [
        (&HERMES, json!({}), "\n<think>\nA\n\n B\n</think>\n\n  C \n", "A\n\n B", "  C \n"),
        (&HERMES, json!({}), " Just <b>this", "", "Just <b>this"),
        (&HERMES, json!({}), "<thin", "", "<thin"),
        (&MISTRAL, json!({}), "[THINK]A[/THINK]B", "A", "B"),
        (&HARMONY, json!({}), harmony, "A", "B"),
        (&GEMMA4, json!({}), "<|channel>thought\nA\n<channel|>B", "A", "B"),
        (&GRANITE3, json!({}), "<think>A</think><response>B</response>", "A", "B"),
        (&GRANITE3, opened.clone(), "A</think>B <b>", "A", "B <b>"),
        (&GRANITE3, opened, "Cut </thi", "Cut </thi", ""),
        (
            &LLAMA,
            json!({"tools": tools()}),
            r#"As {"name": "now", "parameters": {}}"#,
            "",
            r#"As {"name": "now", "parameters": {}}"#,
        ),
        (&LLAMA, json!({}), r#"{"name": "now", "parameters": {}}"#, "", r#"{"name": "now", "parameters": {}}"#),
        (&NEMOTRON2, json!({"tools": tools()}), "No <TOOL \u{FDD0}", "", "No <TOOL \u{FFFD}"),
    ];
    for (family, request, text, reasoning, answer) in cases {
        assert_eq!(
            parse(family, request, text),
            Reply { reasoning: reasoning.into(), text: answer.into(), calls: vec![] }
        );
    }
}

#[test]
fn a_control_token_s_spelling_is_no_mark() {
    let tokenizer = vocabulary(MISTRAL.marks, &[]);
    let (prompt, text) = (MISTRAL.prompt(&tokenizer, json!({"tools": tools()}), None).unwrap(), MISTRAL.reply());
    assert_eq!(Reply::of(&prompt, &tokenizer, &tokenizer.encode(&text).unwrap()), Reply { text, ..Reply::default() });
}
