//! Writes calls in a format, for templates that do not, and to find out which format a template has.

use super::{
    formats::{Arguments, Calls, around_value},
    pattern::Controls,
};
use serde_json::Value;

/// Calls as a template gets them: each has an `id`, and a `function` with a `name` and an object of `arguments`.
pub(crate) fn calls(format: &Calls, controls: &Controls, calls: &[Value]) -> String {
    let (head, tail) = format.halves().next().expect("each format has a form");
    let one = |call: &Value| {
        let [id, name] = [&call["id"], &call["function"]["name"]].map(|word| word.as_str().unwrap_or_default());
        let fill = |half| controls.hide(half).replace("$id", id).replace("$name", name);
        fill(head) + &arguments(format.arguments, controls, &call["function"]["arguments"]) + &fill(tail)
    };
    let all = Vec::from_iter(calls.iter().map(one)).join(format.between.unwrap_or("\n"));
    controls.hide(format.open) + &all + &controls.hide(format.close)
}

fn arguments(style: Arguments, controls: &Controls, arguments: &Value) -> String {
    let members = arguments.as_object().into_iter().flatten();
    match style {
        Arguments::Json | Arguments::Bare(_) => value(style, controls, arguments),
        Arguments::Python => {
            let members = members.map(|(key, own)| format!("{key}={}", value(style, controls, own)));
            format!("({})", Vec::from_iter(members).join(", "))
        }
        Arguments::Tagged { string, other, is_framed } => String::from_iter(members.map(|(key, own)| {
            let (head, tail) = around_value(if own.is_string() { string } else { other });
            let text = own.as_str().map_or_else(|| value(style, controls, own), String::from);
            let (head, frame) = (controls.hide(head).replace("$key", key), if is_framed { "\n" } else { "" });
            format!("{head}{frame}{text}{frame}{}\n", controls.hide(tail))
        })),
    }
}

/// With the spaces that models saw in training: Python's, or none.
pub(super) fn value(style: Arguments, controls: &Controls, own: &Value) -> String {
    let inner = |own| value(style, controls, own);
    let is_bare = matches!(style, Arguments::Bare(_));
    let list = |items: Vec<String>| items.join(if is_bare { "," } else { ", " });
    let key = |key: &String| if is_bare { format!("{key}:") } else { format!("{}: ", Value::from(&**key)) };
    match (own, style) {
        (Value::Array(items), _) => format!("[{}]", list(items.iter().map(inner).collect())),
        (Value::Object(_), Arguments::Python) => value(Arguments::Json, controls, own),
        (Value::Object(all), _) => format!("{{{}}}", list(all.iter().map(|own| key(own.0) + &inner(own.1)).collect())),
        (Value::String(text), Arguments::Bare(quote)) => format!("{0}{text}{0}", controls.hide(quote)),
        (Value::Bool(true), Arguments::Python) => "True".into(),
        (Value::Bool(false), Arguments::Python) => "False".into(),
        (Value::Null, Arguments::Python) => "None".into(),
        _ => own.to_string(),
    }
}
