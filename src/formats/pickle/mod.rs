//! A pickle interpreter that runs nothing.
//!
//! `machine` turns opcodes into a graph in which every call is only recorded. `convert` then gives meaning to the few
//! calls that build plain data, numpy arrays and tensors; every other object stays inert.

mod convert;
mod globals;
mod graph;
mod machine;
mod numpy;
mod text;
mod unlisted;

pub(super) use convert::Converter;
pub(super) use graph::{Item, Node, Pickle};
