//! `check-device`: proves that the torch back end gives the native one's bytes on this machine, and times both.

use std::time::Instant;

use anyhow::ensure;
use rayon::prelude::*;
use serde_json::json;

use super::output;
use crate::cast::{Backend, BackendChoice, Block, Conversion, DeviceChoice};
use crate::tensor::{BLOCK, Dtype};

const TARGETS: [Dtype; 3] = [Dtype::F16, Dtype::BF16, Dtype::F32];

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
        let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        // Every upper half, with the lower halves on and beside the ties of both targets.
        let lower = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff];
        let edges: Vec<u32> = (0..=0xffff).flat_map(|upper| lower.map(|lower| upper << 16 | lower)).collect();
        let singles: Vec<u8> = edges.iter().flat_map(|bits| bits.to_le_bytes()).collect();
        let nudged = |(index, bits): (usize, &u32)| {
            f64::from(f32::from_bits(*bits)) * [1.0, 1.0 + 1e-9, 1.0 - 1e-9, 1e30, 1e-30][index % 5]
        };
        let doubles: Vec<u8> = edges.iter().enumerate().map(nudged).flat_map(f64::to_le_bytes).collect();
        let mut checked = 0;
        for (from, bytes) in
            [(Dtype::F16, &halves), (Dtype::BF16, &halves), (Dtype::F32, &singles), (Dtype::F64, &doubles)]
        {
            for clamp in [false, true] {
                checked += bytes
                    .par_chunks(BLOCK as usize)
                    .map(|bytes| compare(&torch, from, clamp, bytes))
                    .sum::<anyhow::Result<u64>>()?;
            }
        }
        if self.exhaustive {
            let patterns = |upper: u32| {
                (0..=0xffff).flat_map(|lower: u32| (upper << 16 | lower).to_le_bytes()).collect::<Vec<u8>>()
            };
            checked += (0..=0xffff)
                .into_par_iter()
                .map(|upper| compare(&torch, Dtype::F32, false, &patterns(upper)))
                .sum::<anyhow::Result<u64>>()?;
        }
        let (native, ours) = (throughput(&Backend::Native, self.mebibytes)?, throughput(&torch, self.mebibytes)?);
        let (device, threads) = (torch.device(), crate::cpu::threads());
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

/// Casts to every other type on both back ends, and returns how many casts that was.
fn compare(torch: &Backend, from: Dtype, clamp: bool, bytes: &[u8]) -> anyhow::Result<u64> {
    let blocks: Vec<Block> = TARGETS
        .into_iter()
        .filter(|&to| to != from)
        .map(|to| Block { from, conversion: Conversion { to, clamp }, bytes })
        .collect();
    for ((block, (ours, a)), (native, b)) in blocks.iter().zip(torch.cast(&blocks)?).zip(Backend::Native.cast(&blocks)?)
    {
        let to = block.conversion.to;
        let wrong = ours.iter().zip(&native).position(|(a, b)| a != b).map(|byte| byte / to.size() as usize);
        let input = wrong.and_then(|index| bytes.chunks(from.size() as usize).nth(index));
        ensure!(ours == native, "{from} to {to} differs between the back ends, first for the bytes {input:02x?}");
        let close = |x: f64, y: f64| x == y || (x - y).abs() <= 1e-9 * y;
        let agree = (a.max_abs, a.overflowed, a.flushed) == (b.max_abs, b.overflowed, b.flushed)
            && close(a.squared_error, b.squared_error)
            && close(a.squared_source, b.squared_source);
        ensure!(agree, "{from} to {to}: the back ends report different losses, {a:?} and {b:?}");
    }
    Ok(blocks.len() as u64 * bytes.len() as u64 / from.size())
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
