use crate::*;
use tensorite_text::{ChatTemplate, Message};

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
fn faulty_and_greedy_templates_fail_with_a_cause() {
    let doubling = |step| format!("{{% set n = namespace(x='x') %}}{{% for _ in range(64) %}}{step}{{% endfor %}}");
    for (source, cause) in [
        ("\n{{ raise_exception('Roles must alternate') }}".into(), "line 2: Roles must alternate"),
        ("{% if %}".into(), "syntax error"),
        ("{{ strftime_now('%Q') }}".into(), "bad time format"),
        ("{% include 'Cargo.toml' %}".into(), "not found"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".into(),
            "more time or memory",
        ),
        (doubling("{% set n.x = n.x + n.x %}"), "more time or memory"),
        (doubling("{% set n.x = [n.x, n.x] %}") + "{{ n.x | tojson }}", "fuel"),
        (" ".repeat(1 << 21), "the limit is 1048576"),
    ] {
        let error = render(&source).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn transcripts_mark_the_replies_with_their_ends() {
    let tokenizer = plain();
    let chat = [
        ("system", "s"),
        ("user", "a"),
        ("assistant", "1<|im_end|>"),
        ("user", "b"),
        ("assistant", "2"),
        ("user", "c"),
    ];
    let chat = chat.map(|(role, content)| Message::new(role, content));
    let replies = |content: &str, messages: &[Message]| {
        let source = format!(
            "{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:{{{{ {content} }}}}<|im_end|>;{{% endfor %}}\
             {{% if add_generation_prompt %}}<|im_start|>assistant:{{% endif %}}"
        );
        let template = ChatTemplate::new(&source).unwrap();
        let transcripts = template.transcripts(&tokenizer, messages).unwrap();
        if let Some(last) = transcripts.last() {
            let prompt = template.encode(&tokenizer, &messages[..4]).unwrap();
            assert_eq!(last.tokens[..last.replies.last().unwrap().start], prompt);
        }
        Vec::from_iter(
            transcripts.into_iter().map(|it| Vec::from_iter(it.replies.into_iter().map(|at| it.tokens[at].to_vec()))),
        )
    };
    let [first, second] = ["1<|im_end|>", "2"].map(|text| [tokenizer.encode(text).unwrap(), vec![IM_END]].concat());
    assert_eq!(replies("m.content", &chat), [[first.clone(), second.clone()]]);
    // The system message moves to the last turn if that is the user's, so only a prompt has it.
    let moved = "(messages[0].content if loop.last and m.role == 'user' else '') ~ m.content";
    assert_eq!(replies(moved, &chat), [[first.clone()], [second.clone()]]);
    assert_eq!(replies("m.content if loop.last or m.role != 'assistant' else '-'", &chat), [[first], [second]]);
    assert!(replies("m.content", &chat[..2]).is_empty());

    let error = ChatTemplate::new("{{ messages[0].content }}").unwrap().transcripts(&tokenizer, &chat).unwrap_err();
    assert!(error.to_string().contains("leaves out message 3"), "{error}");
}
