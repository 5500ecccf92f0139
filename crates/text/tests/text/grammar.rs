//! Replies that are held to a schema, an expression or a grammar.

use crate::{IM_END, IM_START, byte_level, sentence_piece, tokenizer, with};
use serde_json::{Value, json};
use tensorite_base::Result;
use tensorite_text::{Constraint, Grammar, GrammarCompiler, Sampler, SamplerOptions, Tokenizer};

fn bytes() -> Tokenizer {
    tokenizer(&byte_level("gpt-2", &["\" :", "{ \"", "a b", "\" }", "Ã ©"]))
}

fn compile(grammar: Result<Grammar>) -> Result<Constraint> {
    GrammarCompiler::new(&bytes())?.compile(&grammar?)
}

fn schema(schema: Value) -> Result<Grammar> {
    Grammar::json_schema(&schema.to_string())
}

/// What a model that knows nothing says, without its last token. It leans to what closes a value, so that it ends.
pub(crate) fn babble(tokenizer: &Tokenizer, mut constraint: Constraint, seed: u64) -> Vec<u32> {
    let lean = |token| match tokenizer.bytes(token).as_deref() {
        None | Some([b'<', _, ..]) => 3.5,
        Some([b'"' | b'\'' | b'}' | b']' | b')' | b',' | b'/']) => 3.0,
        Some([b' ' | b'\n']) => 1.0,
        Some(_) => 0.0,
    };
    let logits = Vec::from_iter((0..tokenizer.vocabulary_size() as u32).map(lean));
    let mut options = SamplerOptions::default();
    (options.top_k, options.top_p, options.min_p, options.temperature, options.seed) = (0, 1.0, 0.0, 1.0, Some(seed));
    let (sampler, mut reply) = (Sampler::new(options).unwrap(), Vec::new());
    while reply.len() < 20_000 {
        let allowed = constraint.allowed().unwrap_or_else(|error| panic!("{error}: {:?}", tokenizer.decode(&reply)));
        let token = sampler.sample_at(&logits, &reply, 0, Some(allowed)).unwrap();
        constraint.push(token).unwrap();
        if tokenizer.ends_turn(token) {
            return reply;
        }
        reply.push(token);
    }
    panic!("no end: {:.600}", tokenizer.decode(&reply));
}

#[test]
fn random_logits_give_what_the_schema_asks() {
    let properties = json!({
        "name": {"type": "string", "pattern": "^é[a-c]{2}$", "description": "Any"},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
    });
    let grammar = schema(json!({
        "$schema": "http://json-schema.org/draft-04/schema#", "$defs": {"tag": {"const": "€"}}, "type": "object",
        "properties": properties, "required": ["name", "age", "tags"], "additionalProperties": false,
    }));
    let pieces = with(sentence_piece(&[("▁", 0.0), ("▁\"", 0.0), ("é", 0.0)]), "add_space_prefix", true);
    for tokenizer in [bytes(), tokenizer(&pieces)] {
        let start = GrammarCompiler::new(&tokenizer).unwrap().compile(grammar.as_ref().unwrap()).unwrap();
        for seed in 0..10 {
            let value: Value =
                serde_json::from_str(&tokenizer.decode(&babble(&tokenizer, start.clone(), seed))).unwrap();
            let (name, tags) = (value["name"].as_str().unwrap(), value["tags"].as_array().unwrap());
            assert!(name.starts_with('é') && name.len() == 4 && (3..=120).contains(&value["age"].as_i64().unwrap()));
            assert!((1..=3).contains(&tags.len()) && tags.iter().all(|tag| tag == "€"), "{value}");
        }
    }
}

#[test]
fn expressions_and_grammars_match_whole_texts() {
    let nested = || Grammar::lark("start: \"(\" start* \")\"");
    let cases = [
        (Grammar::regex(r"^a/\d+$"), "a/12", true),
        (Grammar::regex(r"a/\d+"), "a/", false),
        (Grammar::regex(r"a/\d+"), "a/1b", false),
        (Grammar::regex(""), "", true),
        (nested(), "(()())", true),
        (nested(), "(()", false),
        (schema(json!(true)), "[1, {}]", true),
        (schema(json!({"type": "array"})), &format!("[{}]", " ".repeat(41)), false),
    ];
    for (grammar, text, matches) in cases {
        let tokens = [bytes().encode(text).unwrap(), vec![IM_END]].concat();
        assert_eq!(compile(grammar).unwrap().accepted(&tokens).unwrap() == tokens.len(), matches, "{text}");
    }
}

#[test]
fn a_control_token_is_not_its_spelling() {
    let accepted = |grammar| compile(grammar).unwrap().accepted(&[IM_START]).unwrap();
    assert_eq!([Grammar::regex(".*"), Grammar::lark("start: <|im_start|>")].map(accepted), [0, 1]);
}

#[test]
fn a_draft_is_checked_and_taken_back() {
    let encode = |text| bytes().encode(text).unwrap();
    let mut constraint = compile(Grammar::lark("start: \"x\" N \"a\" | \"y\" N \"b\"\nN: /[0-9]+/")).unwrap();
    let at_start = constraint.allowed().unwrap().to_vec();
    assert_eq!(constraint.accepted(&encode("x1b")), Ok(2));
    assert_eq!(constraint.accepted(&[encode("x1a"), vec![IM_END, IM_END]].concat()), Ok(4));
    assert!(constraint.push(IM_END).is_err() && constraint.push(u32::MAX).is_err() && constraint.rewind(1).is_err());

    let allows = |constraint: &mut Constraint, text| {
        let token = encode(text)[0] as usize;
        constraint.allowed().unwrap()[token / 32] >> (token % 32) & 1 == 1
    };
    for (text, next, other) in [("x1", "a", "b"), ("y1", "b", "a")] {
        encode(text).into_iter().for_each(|token| constraint.push(token).unwrap());
        assert!(allows(&mut constraint, next) && !allows(&mut constraint, other));
        [encode(next)[0], IM_END].into_iter().for_each(|token| constraint.push(token).unwrap());
        assert!(constraint.push(IM_END).is_err());
        constraint.rewind(4).unwrap();
    }
    assert_eq!(constraint.allowed().unwrap(), at_start);
}

#[test]
fn what_cannot_be_enforced_is_named() {
    let within = |inner| schema(json!({"type": "object", "properties": {"a": inner}}));
    let cases = [
        (within(json!({"pattern": "(?=a)b"})), "\"pattern\" at #/properties/a"),
        (within(json!({"pattern": r"a\b"})), "\"pattern\""),
        (within(json!({"pattern": "["})), "\"pattern\""),
        (within(json!({"patternProperties": {"(": {}}})), "\"patternProperties\""),
        (within(json!({"items": {"uniqueItems": true}})), "\"uniqueItems\" at #/properties/a/items"),
        (within(json!({"anyOf": [{"not": {}}]})), "\"not\""),
        (within(json!({"maxlength": 3})), "\"maxlength\""),
        (within(json!({"type": "integer", "format": "int32"})), "\"format\""),
        (within(json!({"$ref": "file:///schema.json"})), "\"$ref\""),
        (within(json!({"prefixItems": [{}], "additionalItems": false})), "\"prefixItems\""),
        (within(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "\"oneOf\""),
        (within(json!({"type": "strng"})), "type"),
        (schema(json!({"type": "string", "minLength": 3, "maxLength": 2})), "minLength"),
        (Grammar::json_schema("{"), "no JSON"),
        (Grammar::regex(r"(a)\1"), "backreferences"),
        (Grammar::lark("start: other"), "other"),
        (Grammar::lark("start: %json {\"nullable\": true}"), "\"nullable\""),
        (Grammar::lark("start: a\na[max_tokens=3]: /a+/"), "max_tokens"),
        (Grammar::lark("start: a\na[temperature=0.5]: /a+/"), "temperature"),
        (Grammar::lark("root ::= [a-z]+"), "GBNF"),
    ];
    for (grammar, name) in cases {
        let message = compile(grammar).err().expect(name).to_string();
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn sizes_up_to_the_limits_compile_and_larger_ones_are_refused() {
    let nested = |depth| schema((0..depth).fold(json!({}), |inner, _| json!({"type": "array", "items": inner})));
    let references = |count: usize| {
        let link = |at: usize| json!({"type": "array", "items": {"$ref": format!("#/$defs/{}", at + 1)}});
        let links = (1..count).map(|at| (at.to_string(), link(at))).chain([(count.to_string(), json!({}))]);
        schema(json!({"$defs": Value::from_iter(links), "$ref": "#/$defs/1"}))
    };
    let rules = |count: usize| {
        let links = String::from_iter((2..count).map(|at| format!("r{at}: \"a\" r{}\n", at + 1)));
        Grammar::lark(&format!("start: r2\n{links}r{count}: \"b\""))
    };
    for grammar in [nested(32), references(2048), rules(4096)] {
        compile(grammar).unwrap();
    }
    for grammar in [nested(33), references(2049), rules(4097), Grammar::regex(&"a".repeat((1 << 20) + 1))] {
        assert!(grammar.unwrap_err().to_string().contains("limit"));
    }
}
