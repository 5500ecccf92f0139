//! Leaves Python's symbols to the interpreter that loads the module.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    pyo3_build_config::add_extension_module_link_args();
}
