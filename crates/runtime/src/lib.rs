//! Finds devices and runs graphs on them.
