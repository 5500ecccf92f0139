//! The grammars that hold replies to their tools.

use super::*;
use crate::grammar::babble;
use tensorite_text::{Constraint, GrammarCompiler};

fn constraint(tokenizer: &Tokenizer, prompt: &Prompt) -> Constraint {
    GrammarCompiler::new(tokenizer).unwrap().compile(prompt.grammar.as_ref().unwrap()).unwrap()
}

#[track_caller]
fn assert_allows(family: &Family, request: Value, answer: Option<&Grammar>, cases: &[(&str, bool)]) {
    for tokenizer in family.vocabularies() {
        let mut constraint = constraint(&tokenizer, &family.prompt(&tokenizer, request.clone(), answer).unwrap());
        for &(text, is_allowed) in cases {
            let tokens = [encode(&tokenizer, text), vec![END]].concat();
            let accepted = constraint.accepted(&tokens).unwrap();
            assert_eq!(
                accepted == tokens.len(),
                is_allowed,
                "{text:?} after {:?}",
                tokenizer.decode(&tokens[..accepted])
            );
        }
    }
}

#[test]
fn each_format_s_grammar_follows_the_choice_of_tools() {
    for family in FAMILIES {
        let (call, is_harmony) = (family.reply(), family.marks == HARMONY.marks);
        let (unknown, mistyped) = (call.replace("write", "wrote"), call.replace("[1", "[true"));
        let text = if is_harmony { "<|channel|>final<|message|>Hi <b>" } else { "Hi <b>" };
        let named = json!({"type": "function", "function": {"name": "now"}});
        let choices = [
            (json!("auto"), true, true),
            (json!("required"), true, false),
            (json!("none"), false, true),
            (named, false, false),
        ];
        for (choice, calls, talks) in choices {
            let cases = [(&*call, calls), (text, talks), (&unknown, false), (&mistyped, false)];
            assert_allows(&family, json!({"tools": tools(), "tool_choice": choice}), None, &cases);
        }
        let serial = json!({"tools": tools(), "parallel_tool_calls": false});
        assert_allows(&family, serial, None, &[(&call, !call.contains("now"))]);
    }
}

#[test]
fn a_model_without_a_format_makes_one_call_unless_asked_for_more() {
    let plain = Family { call: "", ..HERMES };
    assert_allows(&plain, json!({"tools": tools()}), None, &[(&plain.reply(), false)]);
    assert_allows(&plain, json!({"tools": tools(), "parallel_tool_calls": true}), None, &[(&plain.reply(), true)]);
}

#[test]
fn reasoning_and_text_may_come_before_a_call() {
    let request = || json!({"tools": tools()});
    for family in [HERMES, XML] {
        let replies = ["<think>\nA\n</think>\n\nB\n", "<think>A", "B"].map(|start| start.to_owned() + &family.reply());
        assert_allows(&family, request(), None, &replies.each_ref().map(|reply| (&**reply, true)));
    }
    let next = "<|end|><|start|>assistant";
    let aside =
        format!("<|channel|>analysis<|message|>A{next}<|channel|>commentary<|message|>B{next}{}", HARMONY.reply());
    assert_allows(&HARMONY, request(), None, &[(&aside, true), ("No header", false)]);
    let twice = XML.reply().replace("lines>\n[1, 2]", "force>\ntrue");
    let lacking = "<tool_call>\n<function=write>\n</function>\n</tool_call>";
    assert_allows(&XML, request(), None, &[(&twice, false), (lacking, false)]);
}

#[test]
fn an_answer_s_schema_leaves_reasoning_and_calls_free() {
    let answer =
        Grammar::json_schema(r#"{"properties": {"nat": {"type": "integer"}}, "required": ["nat"], "type": "object"}"#);
    let (answer, good) = (answer.as_ref().ok(), r#"{"nat": 1}"#);
    let cases =
        [(good, true), (&format!("<think>Any</think>\n\n{good}"), true), ("<think>A</think>B", false), ("B", false)];
    assert_allows(&HERMES, json!({}), answer, &cases);
    let opened = json!({"chat_template_kwargs": {"opens": true}});
    assert_allows(&GRANITE3, opened, answer, &[(good, false), (&format!("Any</think>{good}"), true)]);
    assert_allows(&HARMONY, json!({}), answer, &[(good, false), (&format!("<|channel|>final<|message|>{good}"), true)]);
    for family in [HERMES, LLAMA, MISTRAL] {
        assert_allows(
            &family,
            json!({"tools": tools()}),
            answer,
            &[(good, true), (&family.reply(), true), ("B", false)],
        );
    }
}

#[test]
fn the_text_after_any_reasoning_is_exactly_what_its_grammar_allows() {
    let answers = [Grammar::regex(" ?a[0-9]"), Grammar::lark("start: \" \"? \"a\" /[0-9]/")].map(Result::unwrap);
    for (family, answer) in
        [HERMES, HARMONY, MISTRAL, LLAMA].iter().flat_map(|it| answers.iter().map(move |own| (it, own)))
    {
        let [tokenizer, _] = family.vocabularies();
        let prompt = family.prompt(&tokenizer, json!({}), Some(answer)).unwrap();
        let start = constraint(&tokenizer, &prompt);
        for seed in 0..10 {
            let reply = Reply::of(&prompt, &tokenizer, &babble(&tokenizer, start.clone(), seed));
            let text = reply.text.strip_prefix(' ').unwrap_or(&reply.text);
            assert!(matches!(text.as_bytes(), [b'a', b'0'..=b'9']), "{reply:?}");
        }
    }
}

#[test]
fn calls_that_come_by_chance_in_free_text_are_valid() {
    let tools = [tool("f", json!({"properties": {"on": {"type": "boolean"}}, "required": ["on"]}))];
    for family in FAMILIES {
        let (tokenizer, mut count) = (vocabulary(family.marks, &["</"]), 0);
        let prompt = family.prompt(&tokenizer, json!({"tools": tools}), None).unwrap();
        let start = constraint(&tokenizer, &prompt);
        for seed in 0..12 {
            let reply = Reply::of(&prompt, &tokenizer, &babble(&tokenizer, start.clone(), seed));
            assert!(reply.calls().iter().all(|(name, call)| *name == "f" && call["on"].is_boolean()), "{reply:?}");
            count += reply.calls.len();
        }
        // DeepSeek-V3.2's first mark takes two tokens, which seldom meet by chance.
        assert!(count > 0 || family.marks == DEEPSEEK_V3_2.marks, "{}", family.marks);
    }
}

#[test]
fn random_logits_give_valid_calls_in_each_format() {
    let point = json!({
        "type": "object", "required": ["x"], "additionalProperties": false,
        "properties": {"x": {"type": "integer", "minimum": 1, "maximum": 9}, "next": {"$ref": "#/$defs/point"}},
    });
    let properties = json!({
        "word": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^a[0-9]$|^b$"},
        "unit": {"enum": ["cm", "it's", 7, null]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "é"}], "items": false, "minItems": 2},
        "note": {"type": ["string", "null"], "maxLength": 6},
    });
    let required = ["word", "code", "unit", "points", "pair"];
    let parameters = json!({"properties": properties, "required": required, "$defs": {"point": point}});
    let tools = json!([{"name": "draw", "parameters": parameters, "strict": true}]);
    for family in FAMILIES {
        for (seed, tokenizer) in (0..).step_by(100).zip(family.vocabularies()) {
            let request = json!({"tools": tools, "tool_choice": "required"});
            let prompt = family.prompt(&tokenizer, request, None).unwrap();
            let start = constraint(&tokenizer, &prompt);
            for seed in seed..seed + 4 {
                let reply = Reply::of(&prompt, &tokenizer, &babble(&tokenizer, start.clone(), seed));
                assert!(!reply.calls.is_empty() && reply.text.is_empty(), "{reply:?}");
                for (name, call) in reply.calls() {
                    let length = |key: &str| call[key].as_str().map(|text| text.chars().count());
                    let (code, points) = (call["code"].as_str().unwrap(), call["points"].as_array().unwrap());
                    let chain = |point| std::iter::successors(Some(point), |point: &&Value| point.get("next"));
                    let checks = [
                        name == "draw" && call.as_object().unwrap().keys().all(|key| properties.get(key).is_some()),
                        (Some(1)..=Some(4)).contains(&length("word")),
                        code == "b" || code.len() == 2 && code.starts_with('a'),
                        properties["unit"]["enum"].as_array().unwrap().contains(&call["unit"]),
                        (1..=2).contains(&points.len()),
                        points.iter().flat_map(chain).all(|point| (Some(1)..=Some(9)).contains(&point["x"].as_i64())),
                        call["pair"][0].is_boolean() && call["pair"][1] == "é",
                        call["note"].is_null() || length("note").unwrap() <= 6,
                    ];
                    assert_eq!(checks, [true; 8], "{call} in {}", family.marks);
                }
            }
        }
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named_if_its_tool_is_strict() {
    let cases = [
        (&HERMES, json!({"type": "string", "pattern": "(?!a)"}), "\"pattern\""),
        (&HERMES, json!({"type": "array", "uniqueItems": true}), "\"uniqueItems\""),
        (&XML, json!({"type": "string", "format": "date"}), "\"format\""),
        (&XML, json!({"type": "string", "pattern": "(^a)+"}), "\"pattern\""),
        (&XML, json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "\"oneOf\""),
    ];
    for (family, schema, keyword) in cases {
        let tokenizer = vocabulary(family.marks, &[]);
        let request =
            |strict| json!({"tools": [{"name": "f", "parameters": {"properties": {"a": schema}}, "strict": strict}]});
        let message = family.prompt(&tokenizer, request(true), None).err().expect(keyword).to_string();
        assert!(message.contains(keyword) && message.contains("\"f\""), "{message}");
        constraint(&tokenizer, &family.prompt(&tokenizer, request(false), None).unwrap());
    }
}

#[test]
fn the_schemas_that_generators_and_people_write_are_taken() {
    let properties = json!({
        "url": {"type": "string", "format": "uri-reference", "pattern": "^(?!-).*", "maxLength": 4_000_000_000u64},
        "count": {"type": "integer", "format": "int64", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_991u64},
        "headers": {"type": "object", "propertyNames": {"minLength": 1}, "additionalProperties": {"type": "string"}},
        "either": {"oneOf": [{"type": "object"}, {"type": "object", "properties": {"a": {}}, "minProperties": 1}]},
        "node": {"anyOf": [{"$ref": "#", "description": "More"}, {"type": "null"}], "default": null},
        "sloppy": {"type": "STRING", "required": true, "nullable": true},
        "filter[name]": {"type": "array", "uniqueItems": true},
    });
    let parameters =
        json!({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": properties});
    for family in FAMILIES {
        let tokenizer = vocabulary(family.marks, &["</", "</parameter>"]);
        let request =
            json!({"tools": [tool("f", parameters.clone())], "tool_choice": "required", "parallel_tool_calls": false});
        let prompt = family.prompt(&tokenizer, request, None).unwrap();
        let start = constraint(&tokenizer, &prompt);
        for seed in 0..3 {
            let reply = Reply::of(&prompt, &tokenizer, &babble(&tokenizer, start.clone(), seed));
            let [(_, call)] = &reply.calls()[..] else { panic!("{reply:?}") };
            assert!(call.as_object().unwrap().keys().all(|key| properties.get(key).is_some()), "{call}");
            assert!(call["count"].is_null() || call["count"].as_u64() > Some(0), "{call}");
        }
    }
}

#[test]
fn as_many_tools_and_parameters_as_agents_have_are_held() {
    let property = |at: usize| (format!("p{at}"), json!({"type": (["string", "integer"][at % 2]), "maximum": at}));
    let parameters = |count| json!({"properties": Value::from_iter((0..count).map(property)), "required": ["p1"]});
    let tools =
        Vec::from_iter((0..512).map(|at| tool(&format!("f{at}"), parameters(if at == 511 { 80 } else { 2 + at % 5 }))));
    let xml = "<tool_call><function=f511><parameter=p79>\n79\n</parameter><parameter=p1>\n1\n</parameter></function></tool_call>";
    let json = r#"<tool_call>{"name": "f511", "arguments": {"p1": 1, "p79": 79}}</tool_call>"#;
    for (family, call) in [(XML, xml), (HERMES, json)] {
        let tokenizer = vocabulary(family.marks, &[]);
        let mut constraint = constraint(&tokenizer, &family.prompt(&tokenizer, json!({"tools": tools}), None).unwrap());
        for token in [encode(&tokenizer, call), vec![END]].concat() {
            assert_eq!(constraint.allowed().unwrap()[token as usize / 32] >> (token % 32) & 1, 1);
            constraint.push(token).unwrap();
        }
    }
}
