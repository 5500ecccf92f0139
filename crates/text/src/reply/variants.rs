//! Takes a schema apart by the types that it allows, for formats that do not write each type as JSON does.

use super::tools::Tool;
use serde_json::{Map, Value, json};
use tensorite_base::{Error, Result, ensure};

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// References and options multiply, so both the work on one value's schema and its depth are bounded.
const MOST_STEPS: usize = 20_000;
const DEEPEST: usize = 32;

/// A schema with one `type`, and with none of `$ref`, `enum`, `anyOf`, `oneOf` and `allOf`.
pub(super) type Variant = Value;

pub(super) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

impl Tool {
    /// Schemas that together allow what this part of the tool's schema allows.
    pub(super) fn variants(&self, schema: &Value) -> Result<Vec<Variant>> {
        let mut variants = Vec::new();
        for keywords in self.options(schema, 0, &mut 0)? {
            let types = keywords.get("type").and_then(Value::as_str).map_or(TYPES.into(), |own| vec![own]);
            for own in types {
                ensure!(own == "integer" || TYPES.contains(&own), "the schema has the unknown \"type\" \"{own:.80}\"");
                let mut variant = Value::from(keywords.clone());
                variant["type"] = own.into();
                variants.push(variant);
            }
        }
        Ok(variants)
    }

    /// An error for a strict tool.
    pub(super) fn cannot_enforce(&self, keyword: &str) -> Result<()> {
        let message = format!("the schema's \"{keyword}\" cannot be enforced in this model's format of calls");
        if self.is_strict { Err(Error::unsupported(message)) } else { Ok(()) }
    }

    fn options(&self, schema: &Value, depth: usize, steps: &mut usize) -> Result<Vec<Map<String, Value>>> {
        ensure!(depth <= DEEPEST, "the schema's \"$ref\" and options go deeper than the limit of {DEEPEST}");
        let Some(keywords) = schema.as_object() else { return Ok(vec![Map::new(); usize::from(*schema != false)]) };
        let only = |keyword: &str, value: &Value| Map::from_iter([(keyword.into(), value.clone())]);
        let constant =
            |value: &Value| Map::from_iter([("const".into(), value.clone()), ("type".into(), type_of(value).into())]);
        let mut all = vec![Map::new()];
        for (keyword, value) in keywords {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut inner = |schema| self.options(schema, depth + 1, steps);
            let factors = match &**keyword {
                "$defs" | "definitions" => continue,
                "$ref" => {
                    let target = value.as_str().and_then(|target| self.parameters.pointer(&target[1..]));
                    vec![inner(target.unwrap_or(&Value::Null))?]
                }
                "allOf" => items.iter().map(inner).collect::<Result<_>>()?,
                "anyOf" | "oneOf" => vec![items.iter().map(inner).collect::<Result<Vec<_>>>()?.concat()],
                "enum" => vec![items.iter().map(constant).collect()],
                "const" => vec![vec![constant(value)]],
                "type" => vec![items.iter().map(|own| only("type", own)).collect()],
                _ => vec![vec![only(keyword, value)]],
            };
            if keyword == "oneOf" {
                self.cannot_enforce(keyword)?;
            }
            for factor in factors {
                *steps += 1 + all.len() * factor.len();
                ensure!(*steps <= MOST_STEPS, "one value's schema has options beyond the limit of {MOST_STEPS}");
                let pairs = all.iter().flat_map(|one| factor.iter().map(move |other| self.both(one.clone(), other)));
                all = pairs.filter_map(Result::transpose).collect::<Result<_>>()?;
            }
        }
        Ok(all)
    }

    /// What two schemas both allow, unless their types show that to be nothing.
    fn both(&self, mut one: Map<String, Value>, other: &Map<String, Value>) -> Result<Option<Map<String, Value>>> {
        for (keyword, theirs) in other {
            let own = one.entry(keyword).or_insert_with(|| theirs.clone());
            let is_number = |kind: &Value| kind == "number" || kind == "integer";
            match (&**keyword, own, theirs) {
                (_, own, _) if own == theirs => {}
                ("type", own, _) if is_number(own) && is_number(theirs) => *own = "integer".into(),
                ("type" | "const", ..) => return Ok(None),
                ("required", Value::Array(own), Value::Array(theirs)) => own.extend_from_slice(theirs),
                ("properties", Value::Object(own), Value::Object(theirs)) => {
                    for (name, schema) in theirs {
                        let joint = own.get(name).map_or(schema.clone(), |own| json!({"allOf": [own, schema]}));
                        own.insert(name.clone(), joint);
                    }
                }
                _ => self.cannot_enforce(keyword)?,
            }
        }
        Ok(Some(one))
    }
}
