//! `tensorite remove`: deletes a model from the cache.

use crate::{locate::Needs, progress::note};
use anyhow::Result;
use indicatif::HumanBytes;
use std::path::PathBuf;
use tensorite_hub::{Hub, Name};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// hf:OWNER/REPO for all of a repository, with @REVISION or :TYPE for less; or a folder, for its conversions
    #[arg(value_name = "MODEL")]
    model: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let removed = Hub::from_env().remove(&Name::parse(&args.model)?, &Needs::File)?;
    note(format_args!("Removed {}", HumanBytes(removed.bytes)));
    if removed.shared_bytes > 0 {
        let size = HumanBytes(removed.shared_bytes);
        note(format_args!(
            "{size} stay in the store that the hub's client shares; `hf cache prune` frees what is unused"
        ));
    }
    Ok(())
}
