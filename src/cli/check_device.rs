//! `check-device`: proves that the torch back end gives the native one's bytes on this machine, and times both.

use rayon::prelude::*;
use serde_json::json;

use super::output;
use crate::analysis::{Cell, Style, Table};
use crate::convert::check::{Example, rate};
use crate::convert::{Backend, BackendChoice, ConvertError, DeviceChoice, Kind};
use crate::tensor::{BLOCK, Dtype};

#[derive(clap::Args)]
pub struct CheckDevice {
    /// The device to check: auto, cpu or cuda:N
    #[arg(long, env = "STATEHOUSE_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// The share of the GPU's memory that may be used
    #[arg(long, env = "STATEHOUSE_GPU_MEMORY_FRACTION", default_value_t = 0.25)]
    gpu_memory_fraction: f64,
    /// Cast all 2³² f32 patterns, instead of a sample with every rounding edge
    #[arg(long, env = "STATEHOUSE_EXHAUSTIVE")]
    exhaustive: bool,
    /// MiB to time each kernel on
    #[arg(long, env = "STATEHOUSE_MEBIBYTES", default_value_t = 1024)]
    mebibytes: u32,
}

/// One kernel on both back ends.
#[derive(serde::Serialize)]
struct Checked {
    kernel: String,
    identical_values: u64,
    native_gb_per_s: f64,
    torch_gb_per_s: f64,
}

impl CheckDevice {
    pub fn run(self, as_json: bool) -> anyhow::Result<()> {
        let torch = Backend::open(Some(BackendChoice::Torch), self.device, self.gpu_memory_fraction)?;
        let kernels: Vec<Checked> =
            Kind::ALL.into_iter().map(|kind| self.check(&torch, kind)).collect::<Result<_, _>>()?;
        let device = torch.device();
        let threads = crate::cpu::threads();
        if as_json {
            let cast = &kernels[0];
            return Ok(output::json(&json!({
                "device": device,
                "threads": threads,
                "identical_casts": cast.identical_values,
                "native_gb_per_s": cast.native_gb_per_s,
                "torch_gb_per_s": cast.torch_gb_per_s,
                "kernels": kernels,
            }))?);
        }
        let rows = kernels.iter().map(|checked| {
            let [native, torch] =
                [checked.native_gb_per_s, checked.torch_gb_per_s].map(|rate| Cell::word(format!("{rate:.2}")));
            vec![Cell::word(&checked.kernel), Cell::count(checked.identical_values as i64), native, torch]
        });
        output::text(&format!("torch on {device} and native give the same bytes. Rates are in GB/s of input,"))?;
        output::text(&format!("from and to host memory, on {threads} threads.\n\n"))?;
        Ok(output::text(&Table::new(&["kernel", "values compared", "native", "torch"], rows).render(Style::Text))?)
    }

    fn check(&self, torch: &Backend, kind: Kind) -> Result<Checked, ConvertError> {
        let compare = |example: Example| example.compare(torch);
        let mut identical_values = Example::hard(kind, 1).into_par_iter().map(compare).sum::<Result<u64, _>>()?;
        if self.exhaustive && kind == Kind::Cast {
            let patterns = |upper: u32| {
                let bytes = Vec::from_iter((0..=0xffff).flat_map(|lower: u32| (upper << 16 | lower).to_le_bytes()));
                [Dtype::F16, Dtype::BF16].map(|to| Example::cast(Dtype::F32, to, false, bytes.clone()))
            };
            identical_values +=
                (0..=0xffff).into_par_iter().flat_map_iter(patterns).map(compare).sum::<Result<u64, _>>()?;
        }
        identical_values += compare(Example::usual(kind, torch.step_bytes() as usize))?;
        let bytes = u64::from(self.mebibytes.max(1)) * BLOCK;
        let native_gb_per_s = rate(&Backend::Native, kind, bytes)?;
        let torch_gb_per_s = rate(torch, kind, bytes)?;
        Ok(Checked { kernel: kind.name(), identical_values, native_gb_per_s, torch_gb_per_s })
    }
}
