//! Everything that speaks HTTP.

pub mod api;
mod hub;
pub mod listen;
pub mod web;

pub use hub::place_of_weights;
