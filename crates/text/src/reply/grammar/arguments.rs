//! The grammar of one tool's arguments. What a format writes as JSON is left to `llguidance`'s own compiler of schemas.

use super::lark::{ANY, Exit, Lark, Trigger, quoted};
use crate::grammar::{schema, searched_for};
use crate::reply::{
    formats::{Arguments, around_value},
    pattern::{LONGEST_WORD, Piece},
    tools::Tool,
    variants::Variant,
    write,
};
use serde_json::{Value, json};
use std::collections::HashMap;
use tensorite_base::{Error, Result, ensure};

/// A rule's parameter has this many bits, which say which members have come.
const TRACKED: usize = 64;

pub(super) struct Values<'a, 'b> {
    lark: &'a mut Lark<'b>,
    tool: &'a Tool,
    style: Arguments,
    /// The rule of each schema that was met, so that one may hold itself.
    rules: HashMap<String, String>,
    undefined: Vec<(String, Value)>,
}

impl<'a, 'b> Values<'a, 'b> {
    /// A tool's arguments, and then `tail`.
    pub(super) fn of(lark: &'a mut Lark<'b>, tool: &'a Tool, style: Arguments, tail: &str) -> Result<String> {
        let mut values = Self { lark, tool, style, rules: HashMap::new(), undefined: Vec::new() };
        let (open, between, close) = match style {
            Arguments::Json => return Ok(format!("{} {tail}", values.json(tool.parameters.clone())?)),
            Arguments::Bare(_) => ("\"{\"", "\",\"", format!("\"}}\" {tail}")),
            Arguments::Python => ("\"(\"", "\",\" GAP?", format!("\")\" {tail}")),
            Arguments::Tagged { .. } => ("GAP?", "GAP?", format!("GAP? {tail}")),
        };
        let objects = tool.variants(&tool.parameters, &mut values.lark.budget)?;
        let options =
            objects.iter().map(|object| values.members(object, between, &close)).collect::<Result<Vec<_>>>()?;
        let all = format!("{open} {}", either(&options)?);
        while let Some((name, schema)) = values.undefined.pop() {
            let options = tool
                .variants(&schema, &mut values.lark.budget)?
                .iter()
                .map(|own| values.literal(own))
                .collect::<Result<Vec<_>>>()?;
            values.lark.define(&name, &either(&options)?);
            values.lark.check_size()?;
        }
        Ok(all)
    }

    /// A value in JSON. The schema may refer to any part of the tool's.
    fn json(&mut self, schema: Value) -> Result<String> {
        let mut schema = json!({"allOf": [schema]});
        if repoint(&mut schema) {
            self.lark.budget.spend([&self.tool.parameters])?;
            schema["$defs"] = json!({"tool": self.tool.parameters});
            repoint(&mut schema["$defs"]);
        }
        let rule = self.lark.rule(&format!("%json {}", schema::with_options(schema, self.tool.is_strict)));
        self.lark.check_size().map(|()| rule)
    }

    /// An object's members in any order, each at most once and the required ones all, and then `close`.
    fn members(&mut self, object: &Variant, between: &str, close: &str) -> Result<String> {
        self.refuse(object, &["const", "minProperties", "maxProperties", "patternProperties"])?;
        let (listed, others) = (object["properties"].as_object(), &object["additionalProperties"]);
        let mut keys = Vec::from_iter(object["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
        keys.sort_unstable();
        keys.dedup();
        let required = keys.len();
        ensure!(
            required <= TRACKED,
            "\"required\" has {required} names; the limit in this model's format is {TRACKED}"
        );
        let optional = listed.into_iter().flatten().filter(|own| *own.1 != false && !keys.contains(&&**own.0));
        keys.extend(Vec::from_iter(optional.map(|own| &**own.0)));

        let mut members = Vec::new();
        for &key in &keys {
            self.check_key(key)?;
            members.push(self.member(&quoted(key), object["properties"].get(key).unwrap_or(others))?);
        }
        let tracked = members.len().min(TRACKED);
        if *others != false && (listed.is_none() || !others.is_null()) {
            let known = String::from_iter(keys.iter().map(|key| format!(" & ~{}", quoted(key))));
            let key = self.lark.lexeme(&format!("/[a-zA-Z0-9_.-]{{1,{LONGEST_WORD}}}/{known}"));
            members.push(self.member(&key, others)?);
        }
        if tracked == 0 {
            return Ok(members.first().map_or(close.into(), |free| format!("({free} ({between} {free})*)? {close}")));
        }
        let rest = self.lark.reserve();
        let mut firsts = Vec::from_iter((required == 0).then(|| close.to_owned()));
        let mut laters =
            vec![if required == 0 { close.into() } else { format!("{close} %if is_ones([0:{required}])") }];
        for (bit, member) in members.iter().enumerate() {
            firsts.push(format!("{member} {rest}::{:#x}", if bit < tracked { 1u64 << bit } else { 0 }));
            laters.push(match bit < tracked {
                true => format!("{between} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"),
                false => format!("{between} {member} {rest}::_"),
            });
        }
        self.lark.define(&format!("{rest}::_"), &laters.join(" | "));
        either(&firsts)
    }

    /// A key stands unescaped, so it must not hold what ends it.
    fn check_key(&self, key: &str) -> Result<()> {
        let ends = match self.style {
            Arguments::Tagged { string, .. } => string.split_once("$key").and_then(|halves| halves.1.chars().next()),
            Arguments::Python => Some('='),
            Arguments::Json | Arguments::Bare(_) => Some(':'),
        };
        let starts_well = key.starts_with(|c: char| !c.is_whitespace() && !"\"'{}[](),".contains(c));
        let is_sound = starts_well && key.len() <= LONGEST_WORD && key == key.trim_end();
        ensure!(
            is_sound && !key.contains(|c| Some(c) == ends),
            "this model's format cannot write the name \"{key:.200}\""
        );
        Ok(())
    }

    fn member(&mut self, key: &str, schema: &Value) -> Result<String> {
        let Arguments::Tagged { string, other, is_framed } = self.style else {
            let assigns = if self.style == Arguments::Python { "\"=\"" } else { "\":\"" };
            return Ok(format!("{key} {assigns} {}", self.value(schema)));
        };
        let (strings, others): (Vec<_>, Vec<_>) = self
            .tool
            .variants(schema, &mut self.lark.budget)?
            .into_iter()
            .partition(|variant| variant["type"] == "string");
        let frame = if is_framed { "\"\\n\"" } else { "" };
        let head = |lark: &Lark<'_>, own| lark.pieces(&lark.controls.pattern(&[around_value(own).0]).0, key);
        let mut options = Vec::new();
        if !strings.is_empty() {
            // Otherwise the lexer would take any array or object for a string, and hold it to no schema.
            let has_brackets =
                string == other && others.iter().any(|own| own["type"] == "array" || own["type"] == "object");
            let guard = if has_brackets { " & ~/\\s*[\\[{(](?s:.*)/" } else { "" };
            let value = self.unescaped(&strings, guard, is_framed, around_value(string).1)?;
            options.push(format!("{} {frame} {value}", head(self.lark, string)));
        }
        if !others.is_empty() {
            let mut values = Vec::from_iter(others.iter().filter_map(|own| constants(own).map(String::from)));
            values.push(self.json(json!({"anyOf": others}))?);
            let tail = self.lark.marks(around_value(other).1);
            options.push(format!("{} {frame} {} GAP? {tail}", head(self.lark, other), either(&values)?));
        }
        self.lark.check_size()?;
        Ok(self.lark.rule(&either(&options)?))
    }

    /// A string with no escapes, and the mark that ends it.
    fn unescaped(&mut self, variants: &[Variant], guard: &str, is_framed: bool, end: &str) -> Result<String> {
        let mut options = Vec::new();
        for variant in variants {
            self.refuse(variant, &["format"])?;
            let least = variant["minLength"].as_u64().unwrap_or(0);
            let most = upper_bound(&variant["maxLength"]).map_or(String::new(), |most| most.to_string());
            let mut all = vec![format!("/(?s:.{{{least},{most}}})/")];
            all.extend(variant["const"].as_str().map(quoted));
            match variant["pattern"].as_str().map(searched_for) {
                Some(Some(expression)) => all.push(format!("/{expression}/")),
                Some(None) => self.tool.cannot_enforce("pattern")?,
                None => {}
            }
            options.push(format!("({})", all.join(" & ")));
        }
        let mut marks = self.lark.controls.pattern(&[end]).0;
        let mut body = format!("{}{guard}", either(&options)?);
        if is_framed {
            // The parser also ends a value at a mark with no line end before it.
            let Piece::Text(mark) = &mut marks[0] else { unreachable!("a pattern starts with a mark") };
            body += &format!(" & ~({ANY} {} {ANY})", quoted(mark));
            mark.insert(0, '\n');
        }
        let may_be_empty = |own: &Variant| own["minLength"].as_u64() <= Some(0) && own["const"].as_str() <= Some("");
        let allows_empty = variants.iter().any(|own| may_be_empty(own) && own.get("pattern").is_none());
        let exit = Exit { marks: &marks, then: Some(""), trigger: Trigger::All };
        Ok(match marks[0].is_control() && !allows_empty {
            true => format!("{} {}", self.lark.lexeme(&format!("{body} & /(?s:.+)/")), self.lark.pieces(&marks, "")),
            false => self.lark.text_until(&body, &[exit], false),
        })
    }

    /// The rule for a value in Python or with bare keys.
    fn value(&mut self, schema: &Value) -> String {
        let reserve = || {
            self.undefined.push((self.lark.reserve(), schema.clone()));
            self.undefined[self.undefined.len() - 1].0.clone()
        };
        self.rules.entry(schema.to_string()).or_insert_with(reserve).clone()
    }

    fn literal(&mut self, variant: &Variant) -> Result<String> {
        let is_plain = variant.as_object().is_some_and(|keywords| keywords.len() == 1);
        Ok(match (variant["type"].as_str().unwrap_or_default(), self.style, variant.get("const")) {
            ("string", Arguments::Bare(mark), _) => {
                format!("{} {}", self.lark.marks(mark), self.unescaped(std::slice::from_ref(variant), "", false, mark)?)
            }
            ("string", _, _) if is_plain => format!(r#"{} | /'([^'\\\n]|\\['"\\nt])*'/"#, self.json(variant.clone())?),
            ("string", _, Some(Value::String(text))) if !text.contains(['\'', '\\']) => {
                format!("{} | {}", self.json(variant.clone())?, quoted(&format!("'{text}'")))
            }
            ("array" | "object", _, Some(value)) => {
                self.lark.text(&write::value(self.style, self.lark.controls, value))
            }
            ("array", ..) => self.array(variant)?,
            ("object", Arguments::Bare(_), _) => format!("\"{{\" {}", self.members(variant, "\",\"", "\"}\"")?),
            _ => either(&Vec::from_iter(
                constants(variant).map(String::from).into_iter().chain([self.json(variant.clone())?]),
            ))?,
        })
    }

    fn array(&mut self, array: &Variant) -> Result<String> {
        let (least, most) = (array["minItems"].as_u64().unwrap_or(0), upper_bound(&array["maxItems"]));
        let (leading, rest) = match array["items"].as_array() {
            Some(leading) => (&leading[..], &array["additionalItems"]),
            None => (array["prefixItems"].as_array().map_or(&[][..], Vec::as_slice), &array["items"]),
        };
        ensure!(most.is_none_or(|most| least <= most), "the schema's \"minItems\" is over its \"maxItems\"");
        // A tuple is always written whole.
        let leading = &leading[..leading.len().min(most.map_or(usize::MAX, |most| most as usize))];
        let most = if *rest == false { Some(leading.len() as u64) } else { most };
        let mut items = Vec::from_iter(leading.iter().map(|schema| self.value(schema)));
        let is_optional = least == 0 && items.is_empty();
        if items.is_empty() && most != Some(0) {
            items.push(self.value(rest));
        }
        let (count, mut all) = (items.len() as u64, items.join(" \",\" GAP? "));
        if most != Some(count) {
            let most = most.map_or(String::new(), |most| (most - count).to_string());
            all += &format!(" (\",\" GAP? {}){{{},{most}}}", self.value(rest), least.saturating_sub(count));
        }
        Ok(if is_optional && count > 0 { format!("\"[\" ({all})? \"]\"") } else { format!("\"[\" {all} \"]\"") })
    }

    fn refuse(&self, variant: &Variant, keywords: &[&str]) -> Result<()> {
        let mut present = keywords.iter().filter(|keyword| variant.get(keyword).is_some());
        present.try_for_each(|keyword| self.tool.cannot_enforce(keyword))
    }
}

/// Templates print constants as Python does, and so models have learnt to.
fn constants(variant: &Variant) -> Option<&'static str> {
    match (variant["type"].as_str()?, variant["const"].as_bool()) {
        ("null", _) => Some("\"None\""),
        ("boolean", Some(true)) => Some("\"True\""),
        ("boolean", Some(false)) => Some("\"False\""),
        ("boolean", None) => Some("\"True\" | \"False\""),
        _ => None,
    }
}

/// Generators of schemas write the largest integer for none, and no reply is nearly so long.
fn upper_bound(keyword: &Value) -> Option<u64> {
    keyword.as_u64().filter(|&most| most < 1 << 30)
}

fn either(options: &[String]) -> Result<String> {
    match options {
        [] => Err(Error::invalid("no value satisfies a part of the schema")),
        _ => Ok(format!("({})", options.join(" | "))),
    }
}

/// Makes references point into a copy of the tool's schema, and says whether there are any.
fn repoint(schema: &mut Value) -> bool {
    let own = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#')).map(String::from);
    let is_found = own.map(|target| schema["$ref"] = format!("#/$defs/tool{target}").into()).is_some();
    match schema {
        Value::Object(all) => all.values_mut().map(repoint).fold(is_found, |one, other| one | other),
        Value::Array(all) => all.iter_mut().map(repoint).fold(false, |one, other| one | other),
        _ => false,
    }
}
