//! Checks a JSON schema's keywords. `llguidance` passes over those that it does not know, and some others in old drafts.

use super::whole_match;
use serde_json::{Map, Value, json};
use tensorite_base::{Error, Result, ensure};

/// How deep schemas may lie within each other.
const DEEPEST: usize = 32;

/// A chain of references is compiled by recursion.
const MOST_REFERENCES: usize = 2048;

/// These say nothing about which values are valid. Nor does a keyword that starts with `x-`.
const ANNOTATIONS: &str = "$schema $id id $anchor $comment title description default examples example deprecated \
    readOnly writeOnly contentMediaType contentEncoding discriminator";

/// The keywords whose values hold no schema.
const PLAIN: &str = "const enum minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength \
    maxLength minItems maxItems minProperties maxProperties";

const TYPES: &str = "string integer number boolean null array object";

const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|own| own == word)
}

/// The schema with only the keywords that will be enforced. Any other that restricts values is an error if `is_strict`.
pub(crate) fn checked(schema: &Value, is_strict: bool) -> Result<Value> {
    Walk { root: schema, is_strict, references: 0 }.schema(schema, "#", 0)
}

/// A checked schema as the compiler takes it.
pub(crate) fn with_options(schema: Value, is_strict: bool) -> Value {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    // With no bound, a model that would rather say something else writes white space for ever.
    schema["x-guidance"] =
        json!({"whitespace_pattern": r"[ \t\r\n]{1,40}", "coerce_one_of": !is_strict, "lenient": !is_strict});
    schema
}

struct Walk<'a> {
    root: &'a Value,
    is_strict: bool,
    references: usize,
}

impl Walk<'_> {
    fn schema(&mut self, schema: &Value, path: &str, depth: usize) -> Result<Value> {
        ensure!(depth <= DEEPEST, "the schema is nested deeper than the limit of {DEEPEST}, at {path:.200}");
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(schema.clone()),
            _ => return Err(Error::invalid(format!("the schema at {path:.200} must be an object or a boolean"))),
        };
        let mut kept = Map::new();
        for (keyword, value) in keywords {
            let is_idle = match &**keyword {
                "uniqueItems" | "nullable" => *value == false,
                "propertyNames" => *value == json!({"type": "string"}),
                _ => lists(ANNOTATIONS, keyword) || keyword.starts_with("x-"),
            };
            if is_idle {
                continue;
            }
            match self.fault(keyword, value, schema) {
                Some(fault) if self.is_strict => {
                    return Err(Error::unsupported(format!("the schema's \"{keyword:.80}\" at {path:.200} {fault}")));
                }
                Some(_) => continue,
                None => kept.insert(keyword.clone(), self.within(keyword, value, path, depth)?),
            };
        }
        // What the patterns would have allowed must not be forbidden.
        if keywords.contains_key("patternProperties") && !kept.contains_key("patternProperties") {
            kept.insert("additionalProperties".into(), true.into());
        }
        ensure!(self.references <= MOST_REFERENCES, "the schema has over {MOST_REFERENCES} of \"$ref\", the limit");
        Ok(kept.into())
    }

    /// Why a keyword cannot be enforced.
    fn fault(&self, keyword: &str, value: &Value, schema: &Value) -> Option<String> {
        let uncompiled = |pattern| Some(format!("cannot be compiled: {}", whole_match(pattern, true).err()?));
        let unless = |holds: bool, fault: &str| (!holds).then(|| fault.to_owned());
        match keyword {
            "pattern" => value.as_str().map_or(Some("must be a string".into()), uncompiled),
            "patternProperties" => value.as_object()?.keys().find_map(|pattern| uncompiled(pattern)),
            "format" => unless(
                lists(FORMATS, value.as_str()?),
                &format!("is {:.80}, and not one of {FORMATS}", value.to_string()),
            ),
            "$ref" => {
                let pointer = value.as_str().and_then(|target| target.strip_prefix('#'));
                let is_found = pointer.is_some_and(|pointer| self.root.pointer(pointer).is_some());
                unless(is_found, "must point into the same schema, as \"#/$defs/name\" does")
            }
            "required" => unless(value.is_array(), "must be a list of names"),
            "type" => {
                let types = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let are_known = types.iter().all(|own| own.as_str().is_some_and(|own| lists(TYPES, own)));
                unless(are_known, &format!("must be one or more of {TYPES}"))
            }
            "prefixItems" => unless(
                !schema["items"].is_array() && schema.get("additionalItems").is_none(),
                "cannot stand beside \"additionalItems\" or a list of \"items\"",
            ),
            "properties" | "$defs" | "definitions" | "additionalProperties" | "items" | "additionalItems" => None,
            "anyOf" | "allOf" | "oneOf" => None,
            _ => unless(lists(PLAIN, keyword), "is not supported"),
        }
    }

    /// A keyword's value, with the schemas in it checked.
    fn within(&mut self, keyword: &str, value: &Value, path: &str, depth: usize) -> Result<Value> {
        self.references += usize::from(keyword == "$ref");
        let mut inner =
            |schema, place: String| self.schema(schema, &format!("{path:.200}/{keyword}{place}"), depth + 1);
        match (keyword, value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.iter().map(|(name, schema)| Ok((name, inner(schema, format!("/{name:.80}"))?))).collect()
            }
            ("anyOf" | "allOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter().enumerate().map(|(index, schema)| inner(schema, format!("/{index}"))).collect()
            }
            ("additionalProperties" | "items" | "additionalItems", _) => inner(value, String::new()),
            _ => Ok(value.clone()),
        }
    }
}
