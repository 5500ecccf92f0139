//! The interpreter against results that Transformers gave, and against templates that are made to harm the host.

mod limits;

use serde_json::json;
use tensorite_jinja::{Rendered, Template, Variables};

fn render(source: &str) -> Result<Rendered, String> {
    let messages = json!([{"role": "user", "content": "hi"}]);
    let input = json!({"messages": messages, "tools": null, "documents": null, "add_generation_prompt": true});
    let variables = Variables { own: &[("eos_token", "</s>")], input: input.as_object().unwrap() };
    Template::new(source).and_then(|template| template.render(variables)).map_err(|error| error.to_string())
}

#[test]
fn templates_give_what_they_give_in_transformers() {
    let cases = include_str!("cases.txt").lines().filter(|line| !line.is_empty() && !line.starts_with("//"));
    let wrong = Vec::from_iter(cases.filter_map(|case| {
        let (source, expected) = case.split_once("  ⇒  ").expect(case);
        let found = render(&source.replace('⏎', "\n")).map(|rendered| rendered.text);
        let expected: Option<String> = serde_json::from_str(expected).unwrap();
        (found.as_ref().ok() != expected.as_ref()).then(|| format!("{case}\n    but found {found:?}"))
    }));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn each_byte_knows_whether_it_stems_from_the_input() {
    for (expression, expected) in [
        ("'a' + text + eos_token", "a__</s>"),
        ("text | upper | center(4)", " __ "),
        ("text.replace('h', 'x')[::-1]", "_x"),
        ("[text, 1] | tojson", "[\"__\", 1]"),
        ("'%s:{}'.format(text) % text", "__:__"),
        ("messages[0]", "{'____': '____', '_______': '__'}"),
        ("text | list | join('-') | indent(1, true)", " _-_"),
    ] {
        let rendered = render(&format!("{{% set text = messages[0].content %}}{{{{ {expression} }}}}")).unwrap();
        let marked = rendered.text.chars().zip(rendered.from_input).map(|(c, is_input)| if is_input { '_' } else { c });
        assert_eq!(String::from_iter(marked), expected, "{expression}");
    }
}
