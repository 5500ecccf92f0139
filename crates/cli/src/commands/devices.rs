//! `tensorite devices`: what can compute here, and what was passed over.

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};
use std::io::{self, Write};
use tensorite::{Device, Registry, Skipped};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (registry, mut out) = (Registry::new(), io::stdout().lock());
    let best = registry.best().ok();
    let is_default = |device: &Device| best.as_ref() == Some(device);
    if args.json {
        let devices: Vec<_> = registry.devices().iter().map(|device| describe(device, is_default(device))).collect();
        let skipped = registry.skipped().iter();
        let skipped: Vec<_> = skipped.map(|it| json!({"path": it.origin.to_string(), "reason": it.reason})).collect();
        return Ok(writeln!(out, "{}", json!({"devices": devices, "skipped": skipped}))?);
    }
    let mut line = |text: String| writeln!(out, "{}", crate::terminal::one_line(&text));
    for device in registry.devices() {
        let default = if is_default(device) { " (default)" } else { "" };
        line(format!("{}{default}: {}", device.name(), device.info().description))?;
        line(format!("  back end: {} ({}), {}", device.backend(), device.origin(), device.guid()))?;
        if let Some(memory) = device.raw().memory() {
            line(format!("  memory: {} free of {}", HumanBytes(memory.free), HumanBytes(memory.total)))?;
        }
        device.info().capabilities.iter().try_for_each(|(name, value)| line(format!("  {name}: {value}")))?;
    }
    for Skipped { origin, reason, superseded, .. } in registry.skipped() {
        line(format!("{} ({origin}): {reason}", if *superseded { "spare" } else { "passed over" }))?;
    }
    Ok(registry.missing_gpu().map_or(Ok(()), |reason| line(format!("a GPU is missing: {reason}")))?)
}

fn describe(device: &Device, is_default: bool) -> Value {
    let capabilities = device.info().capabilities.iter().map(|(name, value)| (name.clone(), json!(value)));
    json!({
        "name": device.name(),
        "backend": device.backend(),
        "guid": device.guid().to_string(),
        "origin": device.origin().to_string(),
        "description": device.info().description,
        "default": is_default,
        "memory": device.raw().memory().map(|memory| json!({"free": memory.free, "total": memory.total})),
        "capabilities": Map::from_iter(capabilities),
    })
}
