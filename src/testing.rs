//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The f32 weights of a seed, each moved by up to `drift`.
pub fn weights(seed: u64, count: usize, drift: f32) -> Vec<u8> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count)
        .flat_map(|_| (random.random_range(-0.1..0.1f32) + drift * random.random_range(-1.0..1.0f32)).to_le_bytes())
        .collect()
}

/// A safetensors file of f32 vectors.
pub fn safetensors(tensors: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut header = serde_json::Map::new();
    let mut data = Vec::new();
    for (name, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(
            name.to_string(),
            serde_json::json!({"dtype": "F32", "shape": [bytes.len() / 4], "data_offsets": offsets}),
        );
        data.extend(bytes);
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}
