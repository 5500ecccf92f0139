//! Records the target and its features. Cargo gives this program the flags that it will give the package, from
//! whichever variable or configuration file they come.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=XTASK_TARGET={}", env::var("TARGET").unwrap_or_default());
    println!("cargo::rustc-env=XTASK_FEATURES={}", env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default());
}
