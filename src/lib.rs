//! Statehouse, a model checkpoint registry and converter.
//!
//! Its interfaces are the `statehouse` command and the HTTP API that it serves; the library exposes only that command.

mod analysis;
mod catalog;
mod chunks;
mod cli;
mod client;
mod codec;
mod convert;
mod cpu;
mod formats;
#[cfg(test)]
mod fuzz;
mod jobs;
#[cfg(test)]
mod layers;
mod manifest;
mod memory;
mod normalize;
mod records;
mod registry;
mod server;
mod tensor;
#[cfg(test)]
mod testing;

pub use cli::main;
