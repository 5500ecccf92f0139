//! `tensorite list`: the models in the cache.

use crate::{progress::note, terminal};
use anyhow::Result;
use indicatif::HumanBytes;
use std::io::{self, Write};
use tensorite_hub::{Entry, Hub, Kind};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (entries, mut out) = (Hub::from_env().list()?, io::stdout().lock());
    if args.json {
        return Ok(writeln!(out, "{}", terminal::json(&serde_json::to_value(&entries)?))?);
    }
    if entries.is_empty() {
        note("The cache has no models. `tensorite pull hf:OWNER/REPO` fetches one.");
        return Ok(());
    }
    let heading = ["name", "type", "kind", "size", "commit"].map(String::from);
    let rows = Vec::from_iter([heading].into_iter().chain(entries.iter().map(row)));
    let [name, ty] = [0, 1].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for [a, b, kind, size, commit] in &rows {
        writeln!(out, "{}", format!("{a:name$}  {b:ty$}  {kind:10}  {size:>10}  {commit:.8}").trim_end())?;
    }
    Ok(())
}

fn row(entry: &Entry) -> [String; 5] {
    let kind = match entry.kind {
        Kind::Download => "download",
        Kind::Conversion => "conversion",
        Kind::Unfinished => "unfinished",
    };
    let (ty, commit) = (entry.ty.as_deref().unwrap_or_default(), entry.commit.as_deref().unwrap_or_default());
    [&entry.name, ty, kind, &HumanBytes(entry.bytes).to_string(), commit].map(terminal::one_line)
}
