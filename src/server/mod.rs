//! Everything that speaks HTTP.

pub mod api;
mod hub;
pub mod web;
