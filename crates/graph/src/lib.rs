//! Tensor graphs, and their lowering to programs.
//!
//! **This crate is internal, and any release may change it.** What the crate `tensorite` exports of it is promised there.
//!
//! A [`Graph`] records a computation on immutable [`Value`]s, and checks each op as it is added. What must change
//! between runs, such as an attention cache, is a [`State`]. `Graph::lower` gives the
//! [`Program`](tensorite_base::Program) that a back end runs.
//!
//! ```
//! use tensorite_base::DType;
//! use tensorite_graph::Graph;
//!
//! let graph = Graph::new();
//! let x = graph.input("x", DType::F32, &[4, 64])?;
//! let w = graph.input("w", DType::Q8_0, &[32, 64])?;
//! graph.output("y", x.linear(w)?.reshape(&[4, 2, 16])?)?;
//!
//! // The reshape is only a layout, so the product writes straight into the output.
//! assert_eq!(graph.lower()?.program.instructions().len(), 1);
//! # Ok::<(), tensorite_base::Error>(())
//! ```

#![forbid(unsafe_code)]

mod constant;
mod custom;
mod expansion;
mod fragment;
mod function;
mod gradient;
mod graph;
mod layout;
mod lower;
mod lowered;
mod ops;
mod state;

pub use custom::{CustomOp, Operand};
pub use expansion::{Expander, has_expansion};
pub use fragment::{Fragment, without_line};
pub use graph::{Graph, Port, Role, Value};
pub use lower::Target;
pub use lowered::Lowered;
pub use ops::{Padding, Resize, Sequences, Window};
pub use state::State;
