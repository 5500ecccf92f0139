//! The filters that take one value or a text.

use super::{Args, access, among, arithmetic, format, numbers, sequences, strings};
use crate::value::{JsonStyle, Kind, Str, Text, Value};
use crate::{Result, syntax::Operator};

/// All of Jinja's but a few that lay out web pages.
pub(super) const NAMES: &str = "abs attr batch capitalize center count d default dictsort e escape first float forceescape \
    format groupby indent int items join last length list lower map max min random reject rejectattr replace reverse round \
    safe select selectattr slice sort string sum title tojson trim truncate unique upper urlencode wordcount";

pub(crate) fn filter<'a>(name: &str, value: &Value<'a>, args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    let text = || value.to_str(budget);
    let bare = || args.bind([]).and_then(|[]| text());
    Ok(match name {
        "length" | "count" => Value::count(args.bind([]).and_then(|[]| value.length(budget))?),
        "default" | "d" => {
            let [default, if_false] = args.bind(["default_value", "boolean"])?;
            let is_missing = matches!(value, Value::Undefined(_)) || if_false.is_true() && !value.is_true();
            let default = if args.positional.is_empty() { default.or(Value::own("")) } else { default };
            if is_missing { default } else { value.clone() }
        }
        "attr" => {
            let [name] = args.bind(["name"])?;
            access::own_attribute(budget, value, name.str()?)?.unwrap_or(Value::Undefined(name.str()?.clone()))
        }
        "abs" => {
            arithmetic(&Value::Int(if value.float()?.is_sign_negative() { -1 } else { 1 }), Operator::Multiply, value)?
        }
        "int" => {
            let [default, base] = args.bind(["default", "base"])?;
            numbers::to_int(budget, value, base.or(Value::Int(10)).int()?)?
                .map_or(default.or(Value::Int(0)), Value::Int)
        }
        "float" => {
            let [default] = args.bind(["default"])?;
            numbers::to_float(budget, value)?.map_or(default.or(Value::Float(0.0)), Value::Float)
        }
        "round" => {
            let [digits, method] = args.bind(["precision", "method"])?;
            numbers::round(budget, value, digits.or(Value::Int(0)).int()?, method.or(Value::own("common")).str()?)?
        }
        "tojson" => Value::Str(to_json(value, args)?),
        "string" => Value::Str(bare()?),
        "safe" => Value::Str(bare()?.markup(true)),
        "escape" | "e" => Value::Str(strings::escaped_if(budget, true, &bare()?)?),
        "forceescape" => Value::Str(strings::escaped_if(budget, true, &bare()?.markup(false))?),
        "lower" | "upper" | "capitalize" => strings::method(&text()?, name, args)?,
        "title" => Value::Str(strings::recase(budget, &bare()?, "words")?.markup(false)),
        "trim" => strings::method(&text()?, "strip", args)?,
        "center" => {
            let mut passed = Args::new(budget)?;
            passed.positional.push(args.bind(["width"])?[0].clone().or(Value::Int(80)))?;
            strings::method(&text()?, name, &passed)?
        }
        "replace" => {
            let [old, new, count] = args.bind(["old", "new", "count"])?;
            Value::Str(strings::replace(budget, &text()?, &old.to_str(budget)?, &new.to_str(budget)?, &count)?)
        }
        "format" => {
            let values = match (args.positional.len(), args.named.len()) {
                (_, 0) => Value::seq(budget, Kind::Tuple, args.positional.iter().cloned())?,
                (0, _) => Value::Dict(super::dict(args)?.into()),
                _ => fail!("`format` takes its values by position or by name, and not both"),
            };
            Value::Str(format::percent(budget, &text()?, &values)?)
        }
        "indent" => Value::Str(indent(value.str()?, args)?),
        "truncate" => truncate(value, args)?,
        "wordcount" => {
            let text = bare()?;
            budget.spend(text.len())?;
            Value::count(text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count())
        }
        "urlencode" => Value::Str(value.str()?.mapped(budget, |_, c, out| match c {
            _ if c.is_ascii_alphanumeric() || "_.-~/".contains(c) => out.push(c),
            _ => out.extend(c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("%{byte:02X}"))),
        })?),
        _ if among(NAMES, name).is_some() => sequences::filter(name, value, args)?,
        _ => fail!("the filter `{name}` is not supported"),
    })
}

/// An indentation that is given as itself, or as its width.
fn indentation<'a>(width: &Value<'a>, args: &Args<'a>) -> Result<Str<'a>> {
    match width {
        Value::Str(text) => Ok(text.clone()),
        _ => Text::build(args.budget, |out| out.repeat(&Str::own(" "), width.size()?)),
    }
}

/// Transformers puts `json.dumps` in place of Jinja's own filter, which is for web pages.
fn to_json<'a>(value: &Value<'a>, args: &Args<'a>) -> Result<Str<'a>> {
    let [is_ascii, indent, separators, sorts_keys] =
        args.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(|width| indentation(width, args)).transpose()?;
    let (comma, colon) = match separators.given().map(|pair| pair.items(args.budget)).transpose()?.as_deref() {
        None => (Str::own(if indent.is_some() { "," } else { ", " }), Str::own(": ")),
        Some(pair) if pair.len() == 2 => (pair[0].str()?.clone(), pair[1].str()?.clone()),
        Some(_) => fail!("`separators` should be two strings"),
    };
    let style = JsonStyle { is_ascii: is_ascii.is_true(), indent, comma, colon, sorts_keys: sorts_keys.is_true() };
    Text::build(args.budget, |out| style.write(out, value, 0))
}

fn indent<'a>(text: &Str<'a>, args: &Args<'a>) -> Result<Str<'a>> {
    let [width, first, blank] = args.bind(["width", "first", "blank"])?;
    let indentation = indentation(&width.or(Value::Int(4)), args)?;
    // A line end at the very end starts one more line.
    let ended = Text::build(args.budget, |out| out.add(text).and_then(|()| out.put("\n")))?;
    args.budget.scan(ended.len())?;
    let indented = Text::build(args.budget, |out| {
        strings::lines(&ended, false).enumerate().try_for_each(|(at, line)| {
            let is_indented = if at == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
            out.put(if at == 0 { "" } else { "\n" })?;
            out.repeat(&indentation, is_indented.into())?;
            out.add(&line)
        })
    });
    Ok(indented?.markup(text.is_markup))
}

fn truncate<'a>(text: &Value<'a>, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [length, cuts_words, end, leeway]) =
        (args.budget, args.bind(["length", "killwords", "end", "leeway"])?);
    let (length, end) = (length.or(Value::Int(255)).size()?, end.or(Value::own("...")));
    let Some(room) = length.checked_sub(end.length(budget)?) else { fail!("`truncate` has no room for its end") };
    if text.length(budget)? <= length.saturating_add(leeway.given().map_or(Ok(5), Value::size)?) {
        return Ok(text.clone());
    }
    let start = access::characters(budget, text.str()?, 0, room)?;
    let kept = start.rsplit_once(' ').filter(|_| !cuts_words.is_true()).map_or(&*start, |(words, _)| words);
    Text::build(budget, |out| out.add(&start.part(kept)).and_then(|()| out.add(end.str()?))).map(Value::Str)
}
