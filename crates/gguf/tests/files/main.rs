//! Reading and writing, with files that are assembled here byte by byte.

mod damaged;
mod raw;
mod reading;
mod writing;
