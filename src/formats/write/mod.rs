//! Writers. Each lays a file out as literal bytes and whole tensors, so its length is known before any data is read.
//! Output is deterministic; a change to it takes a new [`VERSION`], which is part of every ETag.

mod npz;
mod pt;
mod safetensors;
mod zip;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tensor::Dtype;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Safetensors,
    Pt,
    Npz,
    /// A single uploaded file, as it came.
    Original,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "`{name}` is {what}, which the {format} format cannot carry; leave it out with `exclude`, or use `format=original`. `format=pt` carries every dense tensor"
)]
pub struct WriteError {
    pub name: String,
    pub what: String,
    pub format: &'static str,
}

/// What to write.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Contents {
    /// Names in order, each with its index in `tensors`. Tied names share one.
    pub names: Vec<(String, usize)>,
    pub tensors: Vec<Described>,
    /// Chainer's parameters that have no array yet. Only npz has a way to say so.
    pub uninitialized: Vec<String>,
    /// The safetensors `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// The state dict's `_metadata`.
    pub modules: serde_json::Map<String, serde_json::Value>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Described {
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// The size of its values in bytes.
    pub len: u64,
    /// Their CRC-32, which only the zip formats use. It affects no length.
    #[serde(skip)]
    pub crc32: u32,
}

#[derive(Debug)]
pub enum Segment {
    Literal(Vec<u8>),
    /// The values of the tensor at this index.
    Tensor(usize),
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Pt => "pt",
            Self::Npz => "npz",
            Self::Original => "original",
        }
    }

    pub fn is_zip(self) -> bool {
        matches!(self, Self::Pt | Self::Npz)
    }

    pub fn lay_out(self, contents: &Contents) -> Result<Vec<Segment>, WriteError> {
        match self {
            Self::Pt => Ok(pt::lay_out(contents)),
            Self::Npz => npz::lay_out(contents),
            Self::Safetensors | Self::Original => safetensors::lay_out(contents),
        }
    }
}
