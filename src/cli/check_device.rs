//! `check-device`: proves that the torch back end gives the native one's bytes on this machine, and times both.

use std::time::Instant;

use rayon::prelude::*;
use serde_json::json;

use super::output;
use crate::convert::verify::{compare, edge_values};
use crate::convert::{Backend, BackendChoice, Block, CastError, Conversion, DeviceChoice};
use crate::tensor::{BLOCK, Dtype};

#[derive(clap::Args)]
pub struct CheckDevice {
    /// The device to check: auto, cpu or cuda:N
    #[arg(long, env = "STATEHOUSE_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// The share of the GPU's memory that may be used
    #[arg(long, env = "STATEHOUSE_GPU_MEMORY_FRACTION", default_value_t = 0.25)]
    gpu_memory_fraction: f64,
    /// Check all 2³² f32 patterns, instead of a sample with every rounding edge
    #[arg(long, env = "STATEHOUSE_EXHAUSTIVE")]
    exhaustive: bool,
    /// MiB of f32 to time each back end on
    #[arg(long, env = "STATEHOUSE_MEBIBYTES", default_value_t = 1024)]
    mebibytes: u32,
}

impl CheckDevice {
    pub fn run(self, as_json: bool) -> anyhow::Result<()> {
        let torch = Backend::open(Some(BackendChoice::Torch), self.device, self.gpu_memory_fraction)?;
        let mut checked = 0;
        for (from, bytes) in edge_values(1) {
            for clamp in [false, true] {
                checked += bytes
                    .par_chunks(BLOCK as usize)
                    .map(|bytes| compare(&torch, from, clamp, bytes))
                    .sum::<Result<u64, CastError>>()?;
            }
        }
        if self.exhaustive {
            let patterns = |upper: u32| {
                (0..=0xffff).flat_map(|lower: u32| (upper << 16 | lower).to_le_bytes()).collect::<Vec<u8>>()
            };
            checked += (0..=0xffff)
                .into_par_iter()
                .map(|upper| compare(&torch, Dtype::F32, false, &patterns(upper)))
                .sum::<Result<u64, CastError>>()?;
        }
        let native = throughput(&Backend::Native, self.mebibytes)?;
        let ours = throughput(&torch, self.mebibytes)?;
        let device = torch.device();
        let threads = crate::cpu::threads();
        if as_json {
            output::json(
                &json!({"device": device, "identical_casts": checked, "threads": threads, "native_gb_per_s": native, "torch_gb_per_s": ours}),
            )?;
        } else {
            output::text(&format!("torch on {device} and native agree on {checked} casts, and on what they lost"))?;
            output::text(&format!(
                "f32 to fp16 with error statistics, from and to host memory, on {threads} threads:"
            ))?;
            output::text(&format!("  native on cpu: {native:.2} GB/s\n  torch on {device}: {ours:.2} GB/s"))?;
        }
        Ok(())
    }
}

/// In GB/s of input, with batches the size of a job's.
fn throughput(backend: &Backend, mebibytes: u32) -> anyhow::Result<f64> {
    let bytes: Vec<u8> = (0..16 * BLOCK)
        .flat_map(|_| rand::random_range(-0.1f32..0.1).to_le_bytes())
        .take(mebibytes.max(4) as usize * BLOCK as usize)
        .collect();
    let batches: Vec<&[u8]> = bytes.chunks(4 * BLOCK as usize).cycle().take(mebibytes.div_ceil(4) as usize).collect();
    let cast = |bytes: &&[u8]| {
        backend
            .cast(&[Block { from: Dtype::F32, conversion: Conversion { to: Dtype::F16, clamp: false }, bytes }])
            .map(drop)
    };
    batches.par_iter().take(2 * crate::cpu::threads()).try_for_each(cast)?;
    let started = Instant::now();
    batches.par_iter().try_for_each(cast)?;
    Ok(batches.iter().map(|batch| batch.len() as f64).sum::<f64>() / 1e9 / started.elapsed().as_secs_f64())
}
