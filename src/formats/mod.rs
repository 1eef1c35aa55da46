//! Readers and writers of checkpoint formats.
//!
//! A reader is a function from a [`Region`] to a [`Value`] tree. It parses structure only, runs nothing, never
//! allocates from a declared size, and either describes the whole file or refuses it. A new format is a module here
//! and a line in `detect`.

mod alone;
mod arrays;
mod detect;
mod distributed;
mod error;
mod forecast;
mod foreign;
mod gguf;
mod hdf5;
mod holes;
mod json;
pub mod limits;
mod npz;
mod paddle;
mod parts;
mod pickle;
mod reading;
mod region;
mod safetensors;
mod shards;
mod tensorflow;
#[cfg(test)]
mod tests;
mod torch;
mod upload;
pub mod write;
mod zip;

pub use alone::storages_alone;
pub use distributed::is_rank_file;
pub use error::ReadError;
pub use forecast::{FORECAST_BYTES, Forecast, Recent};
pub use foreign::Foreign;
pub use json::{python_json, quote_non_finite, rewrite_python_json};
pub use reading::{Checkpoint, Storage, read_values, sibling};
pub use region::{Region, Scratch};
pub use upload::{Save, Upload, UploadedFile};

/// The names of the formats that are read.
pub const FORMATS: [&str; 24] = [
    "torch-zip",
    "torch-legacy",
    "torchscript",
    "torch-zip-sharded",
    "torch-legacy-sharded",
    "safetensors",
    "safetensors-sharded",
    "dcp",
    "dcp-safetensors",
    "torch-ranks",
    "deepspeed-zero",
    "megatron-dist",
    "tf-bundle",
    "tensorpack-npz",
    "chainer-npz",
    "chainer-hdf5",
    "npz",
    "hdf5",
    "hdf5-sharded",
    "paddle-pickle",
    "paddle-tar",
    "pickle",
    "gguf",
    "gguf-sharded",
];
