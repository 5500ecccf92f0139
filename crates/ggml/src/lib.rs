//! The bridge to stock ggml 1.0, and so to llama.cpp, in both directions.
//!
//! `tensorite::Registry` loads ggml's back ends through it. [`export!`] makes one of ours a plug-in for ggml, in a
//! crate of type `cdylib`:
//!
//! ```
//! tensorite_ggml::export!(tensorite_reference::ReferenceBackend::new());
//! ```
//!
//! ggml then lists each device as `tensorite-NAME`. The graphs that it hands over become
//! [`Program`](tensorite_base::Program)s, which the back end fuses and places as it does Tensorite's own.

mod abi;
mod buffer;
mod codes;
mod content;
mod device;
mod graph;
mod host;
mod host_buffer;
mod import;
mod profile;
mod queue;
mod registry;
mod simplify;
mod storages;
mod stream;
mod support;
mod translate;

#[cfg(test)]
mod tests;

// For the runtime, and for what `export!` expands to.
#[doc(hidden)]
pub use {import::Imported, registry::Entry};

/// Exports the back end that an expression builds, as ggml's `ggml_backend_score` and `ggml_backend_init`.
///
/// A host that is not ggml 1.0, or that has other layouts or op numbers, is refused with a message in its log.
#[macro_export]
macro_rules! export {
    ($backend:expr) => {
        const _: () = {
            static ENTRY: $crate::Entry = $crate::Entry::new(|| ::std::boxed::Box::new($backend));

            #[unsafe(no_mangle)]
            extern "C" fn ggml_backend_score() -> ::std::ffi::c_int {
                ENTRY.score()
            }

            #[unsafe(no_mangle)]
            extern "C" fn ggml_backend_init() -> *const ::std::ffi::c_void {
                ENTRY.init()
            }
        };
    };
}
