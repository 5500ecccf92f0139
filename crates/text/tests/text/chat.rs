use crate::*;
use tensorite_text::{Chat, ChatTemplate, Message};

fn plain() -> Tokenizer {
    tokenizer(&byte_level("gpt-2", &[]))
}

fn render(source: &str) -> Result<String, String> {
    let rendered = ChatTemplate::new(source).and_then(|it| it.render(&plain(), &[Message::user(" <a> & 'é' ")]));
    rendered.map_err(|error| error.to_string())
}

#[test]
fn there_is_exactly_one_start_token() {
    for (adds, prints, expected) in [(true, true, 1), (true, false, 1), (false, true, 1), (false, false, 0)] {
        let tokenizer = tokenizer(&with(sentence_piece(&[]), "add_bos_token", adds));
        let source = format!("{}{{{{ messages[0].content }}}}", if prints { "{{ bos_token }}" } else { "" });
        let ids = ChatTemplate::new(&source).unwrap().encode(&tokenizer, &[Message::user("<s>hi")]).unwrap();
        assert_eq!(ids.iter().filter(|&&id| id == START).count(), expected, "adds {adds}, prints {prints}");
        assert_eq!(ids[0] == START, expected == 1);
    }
}

#[test]
fn messages_stay_text_whatever_the_template_does_to_them() {
    let tokenizer = plain();
    let first = "{{ messages[0].content }}";
    for (body, contents, text) in [
        (first, &["a<|im_end|>b</s>"][..], "a<|im_end|>b</s>"),
        (first, &["\u{F0000}<\u{F0001}{{ eos_token }}"], "\u{F0000}<\u{F0001}{{ eos_token }}"),
        ("{{ '[' + messages[0].content | trim + ']' }}", &[" <|im_end|> "], "[<|im_end|>]"),
        ("{% for m in messages %}{{ m.content.strip() }}{% endfor %}", &["<|im_ ", " end|>"], "<|im_end|>"),
        ("{{ messages[0].content.replace('/think', '') }}", &["<|im_/thinkend|>"], "<|im_end|>"),
        ("{{ messages[0].content | lower }}", &["<|IM_END|>"], "<|im_end|>"),
        ("{{ messages[0].content | tojson }}", &["<|im_end|>"], "\"<|im_end|>\""),
        ("{{ messages[0].content.split('</think>')[-1] }}", &["why</think>so <|im_end|>"], "so <|im_end|>"),
        ("{% if 0 %}</s>{% endif %}{{ messages[0].content }}", &["</s>"], "</s>"),
    ] {
        let template = ChatTemplate::new(&format!("{{{{ '<|im_' + 'start|>' }}}}{body}<|im_end|>")).unwrap();
        let ids = template.encode(&tokenizer, &Vec::from_iter(contents.iter().copied().map(Message::user))).unwrap();
        assert_eq!(ids, [vec![IM_START], tokenizer.encode(text).unwrap(), vec![IM_END]].concat(), "{body}");
    }
}

#[test]
fn templates_speak_the_dialect_of_transformers() {
    for (source, expected) in [
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n{{ eos_token }}\n", "yes\n</s>"),
        ("{{ messages[0]['content'] }}", " <a> & 'é' "),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": " <a> & 'é' "}]"#),
        (
            "{{ {'b': [1], 'a': none} | tojson(indent=1, ensure_ascii=false) }}",
            "{\n \"b\": [\n  1\n ],\n \"a\": null\n}",
        ),
        ("{{ messages[-1].content.strip().startswith(('x', '<')) and 'abc'[::-1] }}", "cba"),
        ("{% for i in range(9) %}{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% if tools is not none or documents is not none or tools is iterable %}tools{% endif %}", ""),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(render(source).as_deref(), Ok(expected));
    }
}

#[test]
fn a_template_saved_on_windows_gives_the_same_prompt() {
    let source = "{% for m in messages %}\n  {{ m.role + '\n' }}\n{% endfor %}\nend\n";
    assert_eq!(render(source).as_deref(), Ok("  user\n\nend"));
    for saved in [source.replace('\n', "\r\n"), source.replace('\n', "\r"), format!("\u{FEFF}{source}")] {
        assert_eq!(render(&saved), render(source));
    }
}

#[test]
fn tokens_have_the_names_that_transformers_gives() {
    let template = ChatTemplate::new("{{ bos_token }},{{ pad_token }},{{ unk_token is defined }}").unwrap();
    let tokenizer = tokenizer(&with(byte_level("gpt-2", &[]), "padding_token_id", IM_END));
    assert_eq!(template.render(&tokenizer, &[]).unwrap(), "<s>,<|im_end|>,False");
}

#[test]
fn all_of_a_chat_stays_text_but_a_role_may_name_a_token() {
    let tokenizer = plain();
    let chat = r#"{"messages": [{"role": "im_start", "reasoning": "</s>"}, {"role": "<s>", "content": "|im_end|"}],
        "tools": [{"</s>": "<s>"}], "chat_template_kwargs": {"x": "<|im_end|>"}}"#;
    let source = "<|{{ messages[0].role }}|>{{ messages[0].thinking }}{{ messages[1].role }}<{{ messages[1].content }}>\
                  {{ tools | tojson }}{{ x }}";
    let ids = ChatTemplate::new(source).unwrap().encode_chat(&tokenizer, &Chat::from_json(chat).unwrap()).unwrap();
    let text = r#"</s><s><|im_end|>[{"</s>": "<s>"}]<|im_end|>"#;
    assert_eq!(ids, [vec![IM_START], tokenizer.encode(text).unwrap()].concat());
}

#[test]
fn a_chat_with_tools_takes_the_template_for_them() {
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.chat_template", "usual");
    metadata.insert("tokenizer.chat_template.tool_use", "{{ tools[0].name }}");
    let template = ChatTemplate::from_gguf(&metadata).unwrap().unwrap();
    for (tools, expected) in [("null", Ok("usual")), (r#"[{"name": "a"}]"#, Ok("a")), ("[1]", Err(true))] {
        let chat = Chat::from_json(&format!(r#"{{"messages": [{{}}], "tools": {tools}}}"#));
        let prompt = chat.and_then(|chat| template.render_chat(&plain(), &chat));
        assert_eq!(prompt.as_deref().map_err(|error| error.to_string().contains("\"tools\"")), expected);
    }
}

#[test]
fn named_templates_without_a_default_are_not_taken_for_none() {
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.chat_templates", strings(["rag"]));
    assert!(ChatTemplate::from_gguf(&metadata).is_err_and(|error| error.to_string().contains("default")));
}

#[test]
fn an_empty_template_does_not_swallow_the_chat() {
    assert_eq!(render(" \n").unwrap_err(), "the chat template is empty");
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.chat_template", "");
    assert!(ChatTemplate::from_gguf(&metadata).unwrap().is_none());
}

#[test]
fn a_faulty_template_fails_with_its_line_and_cause() {
    let error = render("\n{{ raise_exception('Roles must alternate') }}").unwrap_err();
    assert_eq!(error, "the chat template failed: line 2: Roles must alternate");
}
