//! Statehouse, a model checkpoint registry and converter.
//!
//! Its interfaces are the `statehouse` command and the HTTP API that it serves; the library exposes only that command.

mod analysis;
mod api;
mod buffer;
mod cast;
mod catalog;
mod cli;
mod cpu;
mod diff;
mod error;
mod formats;
#[cfg(test)]
mod fuzz;
mod jobs;
mod manifest;
mod normalize;
mod registry;
mod render;
mod stopwatch;
mod store;
mod tensor;
#[cfg(test)]
mod testing;
mod web;

pub use cli::main;
