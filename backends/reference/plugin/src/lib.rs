//! The reference back end as a library of its own.

tensorite_plugin::export!(tensorite_reference::ReferenceBackend::new());
