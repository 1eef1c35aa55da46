//! Everything that speaks HTTP.

pub mod api;
mod hub;
pub mod listen;
pub mod web;
