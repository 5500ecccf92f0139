//! Takes a schema apart by the types that it allows, for formats that do not write each type as JSON does.

use super::tools::Tool;
use serde_json::{Map, Value, json};
use tensorite_base::{Error, Result, ensure};

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// References and options multiply, so the values that are copied to expand a chat's schemas are counted.
const MOST_COPIES: usize = 10_000_000;
const DEEPEST: usize = 32;

/// How many values have been copied.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend<'a>(&mut self, values: impl IntoIterator<Item = &'a Value>) -> Result<()> {
        fn size(value: &Value) -> usize {
            1 + match value {
                Value::Array(all) => all.iter().map(size).sum(),
                Value::Object(all) => all.iter().map(|(key, own)| key.len() / 32 + size(own)).sum(),
                _ => value.as_str().map_or(0, |text| text.len() / 32),
            }
        }
        self.0 += 1 + values.into_iter().map(size).sum::<usize>();
        ensure!(
            self.0 <= MOST_COPIES,
            "the schema's \"$ref\" and options expand beyond the limit of {MOST_COPIES} values"
        );
        Ok(())
    }
}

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
    pub(super) fn variants(&self, schema: &Value, budget: &mut Budget) -> Result<Vec<Variant>> {
        let mut variants = Vec::new();
        for keywords in self.options(schema, 0, budget)? {
            let types = keywords.get("type").and_then(Value::as_str).map_or(TYPES.into(), |own| vec![own]);
            for own in types {
                budget.spend(keywords.values())?;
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

    fn options(&self, schema: &Value, depth: usize, budget: &mut Budget) -> Result<Vec<Map<String, Value>>> {
        ensure!(depth <= DEEPEST, "the schema's \"$ref\" and options go deeper than the limit of {DEEPEST}");
        budget.spend([])?;
        let Some(keywords) = schema.as_object() else { return Ok(vec![Map::new(); usize::from(*schema != false)]) };
        let only = |keyword: &str, value: &Value| Map::from_iter([(keyword.into(), value.clone())]);
        let constant =
            |value: &Value| Map::from_iter([("const".into(), value.clone()), ("type".into(), type_of(value).into())]);
        let mut all = vec![Map::new()];
        for (keyword, value) in keywords {
            if all.is_empty() {
                break;
            }
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut inner = |schema| self.options(schema, depth + 1, budget);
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
                let mut joined = Vec::new();
                for (one, other) in all.iter().flat_map(|one| factor.iter().map(move |other| (one, other))) {
                    budget.spend(one.values().chain(other.values()))?;
                    joined.extend(self.both(one.clone(), other)?);
                }
                all = joined;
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
