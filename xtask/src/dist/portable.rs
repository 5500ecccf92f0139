//! Refusing to build a package that only some processors can run.

use crate::output_of;
use anyhow::{Result, bail};
use std::{env, process::Command};

const ADVICE: &str = "the package chooses its instruction set at run time, and must start on every processor";

pub(super) fn check() -> Result<()> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    let baseline = output_of(rustc.args(["--print", "cfg", "--target", env!("XTASK_TARGET")]))?;
    if let Some(feature) = beyond(&baseline, env!("XTASK_FEATURES")).first() {
        bail!("{ADVICE}: remove the target-cpu or target-feature that needs {feature} from RUSTFLAGS or config.toml");
    }
    // Some dependencies compile C.
    for (name, flags) in env::vars_os() {
        let (name, flags) = (name.to_string_lossy(), flags.to_string_lossy());
        if let Some(flag) = flags.split_whitespace().find(|flag| name.contains("CFLAGS") && names_processor(flag)) {
            bail!("{ADVICE}: remove {flag} from {name}");
        }
    }
    Ok(())
}

/// The processor features in a list with commas that the output of `rustc --print cfg` lacks.
fn beyond<'a>(baseline: &str, features: &'a str) -> Vec<&'a str> {
    let features = features.split(',').filter(|feature| !matches!(*feature, "" | "crt-static"));
    features.filter(|feature| !baseline.contains(&format!("target_feature=\"{feature}\""))).collect()
}

fn names_processor(flag: &str) -> bool {
    let is_baseline = ["-march=x86-64", "-march=armv8-a"].contains(&flag);
    !is_baseline && ["-march=", "-mcpu=", "-mavx", "/arch:"].iter().any(|start| flag.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_narrows_the_choice_of_processors_is_refused() {
        let baseline = "target_feature=\"sse\"\ntarget_feature=\"sse2\"\n";
        assert_eq!(beyond(baseline, "avx2,crt-static,sse,sse2,sse3"), ["avx2", "sse3"]);
        assert!(beyond(baseline, "").is_empty());
        let flags = ["-march=native", "-march=x86-64-v3", "-march=x86-64", "-mtune=native", "-O2"];
        assert_eq!(flags.map(names_processor), [true, true, false, false, false]);
    }
}
