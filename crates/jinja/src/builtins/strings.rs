//! The methods of Python's strings.

use super::{Args, access, format};
use crate::value::{Kind, Seq, Str, Text, Value, is_printable, is_space};
use crate::{Result, budget::Budget};
use std::iter;
use unicode_categories::UnicodeCategories;

pub(super) const METHODS: &str = "split startswith endswith strip lstrip rstrip replace format join lower upper rsplit \
    splitlines partition rpartition removeprefix removesuffix find rfind index rindex count capitalize title swapcase \
    casefold center ljust rjust zfill expandtabs isalnum isalpha isascii isdecimal isdigit isidentifier isnumeric islower \
    isupper isprintable isspace istitle";

pub(super) fn method<'a>(text: &Str<'a>, name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    Ok(Value::Str(match name {
        "split" | "rsplit" => return split(text, name == "rsplit", args),
        "splitlines" => {
            let keeps_ends = args.bind(["keepends"])?[0].is_true();
            budget.scan(text.len())?;
            return Value::seq(budget, Kind::List, lines(text, keeps_ends).map(Value::Str));
        }
        "partition" | "rpartition" => return partition(text, name == "rpartition", args),
        "startswith" | "endswith" | "find" | "rfind" | "index" | "rindex" | "count" => return search(text, name, args),
        "strip" | "lstrip" | "rstrip" => strip(text, name, args)?,
        "removeprefix" | "removesuffix" => {
            let [affix] = args.bind(["affix"])?;
            let affix = &**affix.str()?;
            budget.copy(affix.len())?;
            text.part(
                if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) }
                    .unwrap_or(text),
            )
        }
        "replace" => {
            let [old, new, count] = args.bind(["old", "new", "count"])?;
            replace(budget, text, old.str()?, &escaped_if(budget, text.is_markup, new.str()?)?, &count)?
                .markup(text.is_markup)
        }
        "join" => {
            let items = args.bind(["iterable"])?[0].items(budget)?;
            let parts = items.iter().map(|item| escaped_if(budget, text.is_markup, item.str()?));
            join(budget, text, parts)?.markup(text.is_markup)
        }
        "format" => format::braces(text, args)?,
        "center" | "ljust" | "rjust" | "zfill" => justify(text, name, args)?,
        "expandtabs" => expand_tabs(text, args)?,
        "lower" | "upper" | "casefold" | "capitalize" | "title" | "swapcase" => {
            args.bind([]).and_then(|[]| recase(budget, text, name))?
        }
        _ => return budget.spend(text.len()).map(|()| Value::Bool(is_all(text, name))),
    }))
}

/// The text for a web page, unless it is that already. Jinja does this to whatever joins a `safe` string.
pub(super) fn escaped_if<'a>(budget: &'a Budget, is_needed: bool, text: &Str<'a>) -> Result<Str<'a>> {
    if !is_needed || text.is_markup {
        return Ok(text.clone());
    }
    let escaped = text.mapped(budget, |_, c, out| match "&<>'\"".find(c) {
        Some(at) => *out += ["&amp;", "&lt;", "&gt;", "&#39;", "&#34;"][at],
        None => out.push(c),
    });
    Ok(escaped?.markup(true))
}

pub(super) fn join<'a>(
    budget: &'a Budget,
    separator: &Str<'a>,
    parts: impl Iterator<Item = Result<Str<'a>>>,
) -> Result<Str<'a>> {
    Text::build(budget, |out| {
        parts.enumerate().try_for_each(|(at, part)| out.repeat(separator, at.min(1)).and_then(|()| out.add(&part?)))
    })
}

/// At most how many times to do something. A negative count sets no limit.
fn at_most(count: &Value) -> Result<usize> {
    Ok(count.given().map_or(Ok(-1), Value::int)?.try_into().unwrap_or(usize::MAX))
}

pub(super) fn replace<'a>(
    budget: &'a Budget,
    text: &Str<'a>,
    old: &str,
    new: &Str<'a>,
    count: &Value,
) -> Result<Str<'a>> {
    budget.scan(text.len() + old.len())?;
    join(budget, new, text.splitn(at_most(count)?.saturating_add(1), old).map(|part| Ok(text.part(part))))
}

pub(super) fn lines<'a>(text: &Str<'a>, keeps_ends: bool) -> impl Iterator<Item = Str<'a>> {
    let is_end = |c| matches!(c, '\n'..='\r' | '\x1C'..='\x1E' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut rest = &**text;
    iter::from_fn(move || {
        let at = rest.find(is_end).or((!rest.is_empty()).then_some(rest.len()))?;
        let end = rest.ceil_char_boundary(at + if rest[at..].starts_with("\r\n") { 2 } else { 1 });
        let line = text.part(&rest[..if keeps_ends { end } else { at }]);
        rest = &rest[end..];
        Some(line)
    })
}

fn separator<'v>(budget: &Budget, text: &str, value: &'v Value) -> Result<&'v str> {
    let separator = value.str()?;
    if separator.is_empty() {
        fail!("the separator is empty");
    }
    budget.scan(text.len() + separator.len()).map(|()| &**separator)
}

fn split<'a>(text: &Str<'a>, from_end: bool, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [between, count]) = (args.budget, args.bind(["sep", "maxsplit"])?);
    let mut count = at_most(&count)?;
    let parts: Box<dyn Iterator<Item = &str>> = match between
        .given()
        .map(|it| separator(budget, text, it))
        .transpose()?
    {
        Some(between) if from_end => Box::new(text.rsplitn(count.saturating_add(1), between)),
        Some(between) => Box::new(text.splitn(count.saturating_add(1), between)),
        None => {
            budget.scan(text.len())?;
            let mut rest = &**text;
            Box::new(iter::from_fn(move || {
                let all = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut =
                    if from_end { all.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { all.split_once(is_space) };
                let word;
                (word, rest) = cut.filter(|_| count > 0).unwrap_or((all, ""));
                count = count.saturating_sub(1);
                Some(word).filter(|word| !word.is_empty())
            }))
        }
    };
    let parts = Seq::collect(budget, Kind::List, parts.map(|part| Ok(Value::Str(text.part(part)))))?;
    if from_end { Value::seq(budget, Kind::List, parts.iter().rev().cloned()) } else { Ok(Value::Seq(parts)) }
}

fn partition<'a>(text: &Str<'a>, from_end: bool, args: &Args<'a>) -> Result<Value<'a>> {
    let [between] = args.bind(["sep"])?;
    let between = separator(args.budget, text, &between)?;
    let (found, otherwise) = if from_end { (text.rfind(between), 0) } else { (text.find(between), text.len()) };
    let (start, end) = found.map_or((otherwise, otherwise), |at| (at, at + between.len()));
    let parts = [&text[..start], &text[start..end], &text[end..]];
    Value::seq(args.budget, Kind::Tuple, parts.map(|part| Value::Str(text.part(part))))
}

fn search<'a>(whole: &Str<'a>, name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [wanted, start, end]) = (args.budget, args.bind(["sub", "start", "end"])?);
    let (mut text, mut is_past_end) = (whole.clone(), false);
    if start.given().or(end.given()).is_some() {
        is_past_end = start.as_int() > Some(Value::Str(whole.clone()).length(budget)? as i128);
        let bounds = [start, end, Value::None].map(|bound| bound.or(Value::None));
        text = access::slice(budget, &Value::Str(text), bounds)?.str()?.clone();
    }
    if name.ends_with("with") {
        let choices = if let Value::Seq(choices) = &wanted { choices } else { std::slice::from_ref(&wanted) };
        for choice in choices {
            let choice = &**choice.str()?;
            budget.copy(choice.len())?;
            if if name == "startswith" { text.starts_with(choice) } else { text.ends_with(choice) } {
                return Ok(Value::Bool(true));
            }
        }
        return Ok(Value::Bool(false));
    }
    let wanted = &**wanted.str()?;
    budget.scan(text.len() + wanted.len())?;
    if name == "count" {
        return Ok(Value::count(text.matches(wanted).count()));
    }
    match if name.starts_with('r') { text.rfind(wanted) } else { text.find(wanted) }.filter(|_| !is_past_end) {
        Some(at) => Ok(Value::count(whole[..text.as_ptr().addr() - whole.as_ptr().addr() + at].chars().count())),
        None if name.ends_with("find") => Ok(Value::Int(-1)),
        None => fail!("the substring is not found"),
    }
}

fn strip<'a>(text: &Str<'a>, name: &str, args: &Args<'a>) -> Result<Str<'a>> {
    let [chars] = args.bind(["chars"])?;
    let mut set = chars.given().map(Value::str).transpose()?.map(|chars| Vec::from_iter(chars.chars()));
    args.budget.spend(set.as_ref().map_or(0, Vec::len))?;
    set.iter_mut().for_each(|set| set.sort_unstable());
    let goes = |c: char| set.as_ref().map_or(is_space(c), |set| set.binary_search(&c).is_ok());
    let rest = if name == "rstrip" { text } else { text.trim_start_matches(goes) };
    let rest = if name == "lstrip" { rest } else { rest.trim_end_matches(goes) };
    args.budget.scan(text.len() - rest.len()).map(|()| text.part(rest))
}

fn justify<'a>(text: &Str<'a>, name: &str, args: &Args<'a>) -> Result<Str<'a>> {
    let [width, fill] = args.bind(["width", "fillchar"])?;
    let (width, fill) = (width.size()?, fill.or(Value::own(if name == "zfill" { "0" } else { " " })));
    if fill.length(args.budget)? != 1 {
        fail!("the fill must be one character");
    }
    let missing = width.saturating_sub(Value::Str(text.clone()).length(args.budget)?);
    let before = match name {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let sign = usize::from(name == "zfill" && text.starts_with(['+', '-']));
    Text::build(args.budget, |out| format::pad(out, text, sign, fill.str()?, [before, missing - before]))
}

fn expand_tabs<'a>(text: &Str<'a>, args: &Args<'a>) -> Result<Str<'a>> {
    let ([width], mut column) = (args.bind(["tabsize"])?, 0);
    let width = width.or(Value::Int(8)).size()?;
    Text::build(args.budget, |out| {
        text.characters().try_for_each(|c| {
            let (c, count) = match &*c {
                "\t" => (Str::own(" "), column % width.max(1)..width),
                _ => (c, 0..1),
            };
            column = if matches!(&*c, "\n" | "\r") { 0 } else { column.saturating_add(count.len()) };
            args.budget.spend(1)?;
            out.repeat(&c, count.len())
        })
    })
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

/// Changes the case as the method of this name does. `words` is the `title` filter, whose words start elsewhere.
pub(super) fn recase<'a>(budget: &'a Budget, text: &Str<'a>, name: &str) -> Result<Str<'a>> {
    text.mapped(budget, |at, c, out| {
        let (before, after) = (&text[..at], &text[at + c.len_utf8()..]);
        let is_upper = match name {
            "upper" => true,
            "capitalize" => at == 0,
            "title" => !before.ends_with(is_cased),
            "words" => at == 0 || before.ends_with(|c| is_space(c) || "-({[<".contains(c)),
            "swapcase" => c.is_lowercase(),
            _ => false,
        };
        match c {
            _ if is_upper => out.extend(c.to_uppercase()),
            _ if name == "casefold" => out.extend(c.to_uppercase().flat_map(char::to_lowercase)),
            'Σ' if before.ends_with(is_cased) && !after.starts_with(is_cased) => out.push('ς'),
            _ => out.extend(c.to_lowercase()),
        }
    })
}

fn is_all(text: &str, name: &str) -> bool {
    let all = |is: fn(char) -> bool| !text.is_empty() && text.chars().all(is);
    match name {
        "isalnum" => all(|c| c.is_letter() || c.is_numeric()),
        "isalpha" => all(char::is_letter),
        "isascii" => text.is_ascii(),
        "isdecimal" => all(char::is_number_decimal_digit),
        "isdigit" => all(|c| c.is_number_decimal_digit() || matches!(c, '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉')),
        "isidentifier" => all(|c| c == '_' || c.is_alphanumeric()) && !text.starts_with(char::is_numeric),
        "istitle" => {
            let mut words = text.split(|c| !is_cased(c)).filter(|word| !word.is_empty());
            text.contains(is_cased)
                && words.all(|word| word.char_indices().all(|(at, c)| c.is_uppercase() == (at == 0)))
        }
        "isnumeric" => all(char::is_numeric),
        "islower" => text.contains(char::is_lowercase) && !text.contains(char::is_uppercase),
        "isupper" => text.contains(char::is_uppercase) && !text.contains(char::is_lowercase),
        "isprintable" => text.chars().all(is_printable),
        _ => all(is_space),
    }
}
