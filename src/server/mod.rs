//! Everything that speaks HTTP.

pub mod api;
mod hub;
pub mod listen;
pub mod web;

pub use hub::{Upstream, is_weights_name, place_of_weights};
