//! Python's two ways to format: `%` and `str.format`.

use super::{Args, access, numbers, strings::escaped_if};
use crate::value::{Kind, Str, Text, Value, with_exponent};
use crate::{Result, budget::Budget};

/// The most digits that a number can be asked for.
const MOST_DIGITS: usize = 400;

/// How one value is written.
#[derive(Default)]
struct Spec<'a> {
    fill: Option<Str<'a>>,
    align: Option<char>,
    sign: Option<char>,
    has_prefix: bool,
    has_zeros: bool,
    width: usize,
    grouping: Option<char>,
    precision: Option<usize>,
    kind: Option<char>,
}

/// Takes the first character, if it is one of these.
fn take(rest: &mut &str, choices: &str) -> Option<char> {
    let c = rest.chars().next().filter(|&c| choices.contains(c))?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

fn take_number(rest: &mut &str) -> usize {
    let mut number = 0usize;
    while let Some(digit) = take(rest, "0123456789") {
        number = number.saturating_mul(10).saturating_add(digit as usize - '0' as usize);
    }
    number
}

/// `format % values`.
pub(super) fn percent<'a>(budget: &'a Budget, format: &Str<'a>, values: &Value<'a>) -> Result<Str<'a>> {
    let mut unused = match values {
        Value::Seq(tuple) if tuple.kind == Kind::Tuple => tuple.iter(),
        _ => std::slice::from_ref(values).iter(),
    };
    budget.spend(format.len())?;
    let (mut out, mut rest) = (Text::new(budget)?, &**format);
    while let Some((before, after)) = rest.split_once('%') {
        out.add(&format.part(before))?;
        rest = after;
        if take(&mut rest, "%").is_some() {
            out.add(&format.part(&after[..1]))?;
            continue;
        }
        let value = match (rest.strip_prefix('(').and_then(|rest| rest.split_once(')')), values) {
            (Some((key, after)), Value::Dict(dict)) => {
                rest = after;
                dict.get(&Value::Str(format.part(key)))?
            }
            _ => unused.next(),
        };
        let Some(value) = value else { fail!("the format needs a value that is not given") };
        let mut spec = Spec { align: Some('>'), ..Spec::default() };
        while let Some(flag) = take(&mut rest, "-+ #0") {
            match flag {
                '-' => spec.align = Some('<'),
                '#' => spec.has_prefix = true,
                '0' => spec.has_zeros = true,
                _ => spec.sign = spec.sign.max(Some(flag)),
            }
        }
        spec.width = take_number(&mut rest);
        spec.precision = take(&mut rest, ".").map(|_| take_number(&mut rest));
        let Some(kind) = take(&mut rest, "srdiouxXeEfFgGc") else { fail!("a `%` in the format is not understood") };
        let value = match kind {
            's' => Value::Str(escaped_if(budget, format.is_markup, &value.to_str(budget)?)?),
            'r' => Value::Str(Text::build(budget, |out| out.repr(value))?),
            'd' | 'i' | 'u' => {
                numbers::to_int(budget, value.float().map(|_| value)?, 10)?.map_or(Value::None, Value::Int)
            }
            _ => value.clone(),
        };
        let is_text = matches!(value, Value::Str(_));
        spec.has_zeros &= !is_text && spec.align == Some('>');
        spec.align.take_if(|_| spec.has_zeros);
        spec.kind = Some(kind).filter(|kind| !("srdiu".contains(*kind) || is_text && *kind == 'c'));
        spec.write(&mut out, &value)?;
    }
    if unused.len() > 0 && !matches!(values.type_name(), "dict" | "list" | "range" | "Undefined") {
        fail!("the format does not use all of its values");
    }
    out.add(&format.part(rest)).map(|()| out.finish().markup(format.is_markup))
}

/// `format.format(...)`.
pub(super) fn braces<'a>(format: &Str<'a>, args: &Args<'a>) -> Result<Str<'a>> {
    Ok(Text::build(args.budget, |out| fields(out, format, args, &mut 0))?.markup(format.is_markup))
}

fn fields<'a>(out: &mut Text<'a>, format: &Str<'a>, args: &Args<'a>, next: &mut usize) -> Result<()> {
    let (budget, mut rest) = (args.budget, &**format);
    budget.spend(format.len())?;
    while let Some(at) = rest.find(['{', '}']) {
        let is_doubled = rest[at + 1..].starts_with(&rest[at..=at]);
        out.add(&format.part(&rest[..at + usize::from(is_doubled)]))?;
        rest = &rest[at..];
        if is_doubled {
            rest = &rest[2..];
            continue;
        }
        let mut depth = 0;
        let closes = |c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth <= 0
        };
        let Some(end @ 1..) = rest.find(closes) else { fail!("a brace in the format has no partner") };
        let field = &rest[1..end];
        let (field, spec) = field.split_once(':').unwrap_or((field, &field[..0]));
        let (path, conversion) = field.split_once('!').unwrap_or((field, ""));
        let value = look_up(&format.part(path), args, next)?;
        let value = match conversion {
            "" => value,
            "s" => Value::Str(value.to_str(budget)?),
            "r" => Value::Str(Text::build(budget, |out| out.repr(&value))?),
            _ => fail!("the conversion `!{conversion}` is not supported"),
        };
        let spec = budget.nested(|| Text::build(budget, |out| fields(out, &format.part(spec), args, next)))?;
        let written = match spec.is_empty() {
            true => value.to_str(budget)?,
            false => Text::build(budget, |out| Spec::parse(&spec)?.write(out, &value))?,
        };
        out.add(&escaped_if(budget, format.is_markup, &written)?)?;
        rest = &rest[end + 1..];
    }
    out.add(&format.part(rest))
}

/// The value of a field such as `0.name[key]`.
fn look_up<'a>(path: &Str<'a>, args: &Args<'a>, next: &mut usize) -> Result<Value<'a>> {
    let key = |word: &str| word.parse().map_or_else(|_| Value::Str(path.part(word)), Value::count);
    let mut words = path.split(['.', '[']);
    let first = match words.next().filter(|word| !word.is_empty()).map(key) {
        None => args.positional.get(std::mem::replace(next, *next + 1)),
        Some(at @ Value::Int(_)) => args.positional.get(at.size()?),
        Some(name) => args.named.get(&name)?,
    };
    let Some(first) = first else { fail!("the format needs a value that is not given") };
    words.try_fold(first.clone(), |value, word| match word.strip_suffix(']') {
        Some(word) => access::item(args.budget, &value, &key(word)),
        None => access::attribute(args.budget, &value, path.part(word)),
    })
}

impl<'a> Spec<'a> {
    fn parse(text: &Str<'a>) -> Result<Self> {
        let first = text.ceil_char_boundary(1);
        let fill = text[first..].starts_with(['<', '>', '^', '=']).then(|| text.part(&text[..first]));
        let rest = &mut &text[if fill.is_some() { first } else { 0 }..];
        let spec = Self {
            fill,
            align: take(rest, "<>^="),
            sign: take(rest, "+- ").filter(|&sign| sign != '-'),
            has_prefix: take(rest, "#").is_some(),
            has_zeros: take(rest, "0").is_some(),
            width: take_number(rest),
            grouping: take(rest, ",_"),
            precision: take(rest, ".").map(|_| take_number(rest)),
            kind: take(rest, "sdboxXeEfFgGc%"),
        };
        if rest.is_empty() { Ok(spec) } else { fail!("the format `{}` is not understood", &**text) }
    }

    fn write(&self, out: &mut Text<'a>, value: &Value<'a>) -> Result<()> {
        let budget = out.budget();
        let (text, sign, usual) = match value {
            Value::Str(text) if matches!(self.kind, None | Some('s')) => {
                (access::characters(budget, text, 0, self.precision.unwrap_or(usize::MAX))?, 0, '<')
            }
            _ => {
                let (sign, digits) = self.number(value)?;
                budget.spend(8 * digits.len())?;
                let text = Text::build(budget, |out| out.put(&sign).and_then(|()| out.put(&digits)))?;
                (text, sign.len(), if self.has_zeros { '=' } else { '>' })
            }
        };
        let missing = self.width.saturating_sub(Value::Str(text.clone()).length(budget)?);
        let (before, sign) = match self.align.unwrap_or(usual) {
            '<' => (0, 0),
            '^' => (missing / 2, 0),
            '>' => (missing, 0),
            _ => (missing, sign),
        };
        let fill = self.fill.clone().unwrap_or(Str::own(if self.has_zeros { "0" } else { " " }));
        pad(out, &text, sign, &fill, [before, missing - before])
    }

    /// The sign with any prefix, and the digits.
    fn number(&self, value: &Value) -> Result<(String, String)> {
        let (float, precision) = (value.float()?, self.precision.unwrap_or(6));
        if precision > MOST_DIGITS {
            fail!("a format asks for {precision} digits; the limit is {MOST_DIGITS}");
        }
        let (size, int) = (float.abs(), || value.int().map(i128::unsigned_abs));
        let kind = self.kind.unwrap_or(if value.as_int().is_some() { 'd' } else { 'r' });
        let (prefix, mut digits) = match kind.to_ascii_lowercase() {
            'd' => ("", format!("{:01$}", int()?, self.precision.unwrap_or(0))),
            'b' => ("0b", format!("{:b}", int()?)),
            'o' => ("0o", format!("{:o}", int()?)),
            'x' => ("0x", format!("{:x}", int()?)),
            'c' => match value.int()?.try_into().ok().and_then(char::from_u32) {
                Some(c) => ("", c.into()),
                None => fail!("{float} is no character"),
            },
            's' => return Err(value.is_not("a string")),
            _ if !size.is_finite() => ("", size.to_string().to_lowercase()),
            'f' => ("", format!("{size:.precision$}")),
            '%' => ("", format!("{:.precision$}%", size * 100.0)),
            'e' => ("", with_exponent(format!("{size:.precision$e}"))),
            'r' if self.precision.is_none() => ("", with_exponent(format!("{size:?}"))),
            kind => ("", general(size, precision.max(1), kind == 'r')),
        };
        if let Some(mark) = self.grouping {
            let (len, group) = match prefix {
                "" => (digits.bytes().take_while(u8::is_ascii_digit).count(), 3),
                _ => (digits.len(), 4),
            };
            (1..len).rev().filter(|at| (len - at) % group == 0).for_each(|at| digits.insert(at, mark));
        }
        let sign = if float.is_sign_negative() && !float.is_nan() { Some('-') } else { self.sign };
        let sign = String::from_iter(sign) + if self.has_prefix { prefix } else { "" };
        Ok(if kind.is_ascii_uppercase() { (sign.to_uppercase(), digits.to_uppercase()) } else { (sign, digits) })
    }
}

/// This many significant digits, without zeros at the end, and with an exponent only if the number is large or small.
fn general(size: f64, digits: usize, keeps_point: bool) -> String {
    let scientific = format!("{size:.*e}", digits - 1);
    let (mantissa, exponent) = scientific.split_once('e').expect("a finite number has an exponent");
    let exponent: i32 = exponent.parse().expect("it is a number");
    let trim = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_owned()
    };
    if !(-4..digits as i32 - i32::from(keeps_point)).contains(&exponent) {
        return with_exponent(format!("{}e{exponent}", trim(mantissa)));
    }
    let plain = trim(&format!("{size:.*}", (digits as i32 - 1 - exponent) as usize));
    if keeps_point && !plain.contains('.') { plain + ".0" } else { plain }
}

/// Writes a text between fills. Its first `sign` bytes stay in front.
pub(super) fn pad<'a>(
    out: &mut Text<'a>,
    text: &Str<'a>,
    sign: usize,
    fill: &Str<'a>,
    counts: [usize; 2],
) -> Result<()> {
    out.add(&text.part(&text[..sign]))?;
    out.repeat(fill, counts[0])?;
    out.add(&text.part(&text[sign..]))?;
    out.repeat(fill, counts[1])
}
