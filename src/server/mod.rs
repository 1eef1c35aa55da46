//! Everything that speaks HTTP.

pub mod api;
mod hub;
pub mod listen;
mod oidc;
mod outbound;
pub mod web;
pub mod webhooks;

pub use hub::{Upstream, is_variant, is_weights_name, place_of_weights};
pub use oidc::Issuers;
pub use outbound::{http_builder, is_loopback};
