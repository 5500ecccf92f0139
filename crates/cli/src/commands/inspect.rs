//! `tensorite inspect`: lists a GGUF file's metadata and tensors.

use crate::{
    locate::{ModelArg, Needs},
    terminal,
};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use tensorite::gguf::{Gguf, Tensor, Value};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Print one JSON object, with every value in full
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let gguf = args.model.open_for(Needs::File)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        write_json(&gguf, &mut out)?;
    } else {
        write_listing(&gguf, &mut out)?;
    }
    Ok(out.flush()?)
}

/// Written as it goes: a tree of JSON values would take some seventy times the size of an array of bytes.
fn write_json(gguf: &Gguf, out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"{{"version":{},"metadata":{{"#, gguf.version())?;
    write_each(out, gguf.metadata().iter(), |out, (key, value)| {
        write!(out, "{}:", terminal::json(&json!(key))).and_then(|()| write_value(out, value))
    })?;
    write!(out, r#"}},"tensors":["#)?;
    write_each(out, gguf.tensors(), |out, tensor| {
        let (name, ty) = (tensor.name(), tensor.type_name());
        write!(
            out,
            "{}",
            terminal::json(&json!({"name": name, "type": ty, "shape": tensor.shape(), "bytes": tensor.size()}))
        )
    })?;
    writeln!(out, "]}}")
}

fn write_value(out: &mut dyn Write, value: &Value) -> io::Result<()> {
    match value {
        Value::String(text) => write!(out, "{}", terminal::json(&json!(text))),
        Value::Array(items) => {
            write!(out, "[")?;
            write_each(out, items.iter(), |out, item| write_value(out, &item))?;
            write!(out, "]")
        }
        // A number's own spelling is JSON's, and keeps an `f32` short: 1e-5, not 0.000009999999747378752.
        // JSON has no NaN or infinity, so those are null.
        other => write!(out, "{}", other.to_string().parse::<serde_json::Value>().unwrap_or_default()),
    }
}

/// Puts commas between the items.
fn write_each<T>(
    out: &mut dyn Write,
    items: impl Iterator<Item = T>,
    write: impl Fn(&mut dyn Write, T) -> io::Result<()>,
) -> io::Result<()> {
    items.enumerate().try_for_each(|(place, item)| {
        out.write_all(if place == 0 { b"" } else { b"," }).and_then(|()| write(out, item))
    })
}

fn write_listing(gguf: &Gguf, out: &mut impl Write) -> io::Result<()> {
    // Names come from the file, so they are escaped: a terminal would obey the control characters in them.
    let shown = |name: &str| name.escape_debug().to_string();
    let size = |bytes: Option<u64>| bytes.map_or("unknown size".into(), |bytes| HumanBytes(bytes).to_string());
    let tensor_size = |tensor: &Tensor<'_>| tensor.size().map(|bytes| bytes as u64);

    writeln!(out, "GGUF version {}", gguf.version())?;
    write_table(out, "Metadata", gguf.metadata().iter().map(|(key, value)| [shown(key), value.to_string()]))?;
    let rows = gguf.tensors().map(|tensor| {
        [shown(tensor.name()), tensor.type_name().into(), format!("{:?}", tensor.shape()), size(tensor_size(&tensor))]
    });
    write_table(out, "Tensors (shapes are outermost first)", rows)?;

    let mut groups = BTreeMap::<_, Vec<_>>::new();
    gguf.tensors().for_each(|tensor| groups.entry(tensor.type_name()).or_default().push(tensor));
    let rows = groups.into_iter().chain([("all".into(), gguf.tensors().collect())]).map(|(name, tensors)| {
        let each = tensors.iter().map(|tensor| tensor.shape().iter().fold(1, |n, &len| (len as u64).saturating_mul(n)));
        let values = each.fold(0, u64::saturating_add);
        let bytes: Option<u64> = tensors.iter().map(tensor_size).sum();
        let bits =
            bytes.filter(|_| values > 0).map(|bytes| format!("{:.2} bits a value", 8.0 * bytes as f64 / values as f64));
        let (count, values) = (format!("{} tensors", tensors.len()), format!("{} values", HumanCount(values)));
        [name.into(), count, values, size(bytes), bits.unwrap_or_default()]
    });
    write_table(out, "Totals", rows)
}

fn write_table<const N: usize>(
    out: &mut impl Write,
    title: &str,
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    /// A longer cell sticks out, and does not widen every other row.
    const WIDEST: usize = 48;
    let rows: Vec<_> = rows.collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0));
    writeln!(out, "\n{title}")?;
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
