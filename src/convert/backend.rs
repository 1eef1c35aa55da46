//! Chooses the back end and its device, and runs kernels there.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use super::{ConvertError, Kernel, Kind, Rows};
use crate::tensor::BLOCK;

const WHY_NO_GPU: &str = if cfg!(feature = "torch") {
    "libtorch finds no such CUDA device"
} else {
    "this build has no CUDA support; build with `--features torch`"
};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum BackendChoice {
    /// SIMD on the CPU.
    Native,
    /// libtorch, on CUDA or the CPU; in builds with the `torch` feature.
    Torch,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or("use auto, cpu or cuda:N"),
        }
    }
}

pub enum Backend {
    Native,
    #[cfg(feature = "torch")]
    Torch(super::torch::Torch),
}

impl Backend {
    pub fn open(
        backend: Option<BackendChoice>,
        device: DeviceChoice,
        memory_fraction: f64,
    ) -> Result<Self, ConvertError> {
        let refuse = |reason: String| Err(ConvertError::Device(reason));
        #[cfg(feature = "torch")]
        let gpus = super::torch::gpu_count();
        #[cfg(not(feature = "torch"))]
        let gpus = 0;
        let is_native = backend == Some(BackendChoice::Native);
        let gpu = match device {
            DeviceChoice::Cuda(index) if is_native => {
                return refuse(format!("the native back end runs on the CPU, not on cuda:{index}"));
            }
            DeviceChoice::Cuda(index) if index >= gpus => {
                return refuse(format!("cuda:{index} is not available: {WHY_NO_GPU}"));
            }
            DeviceChoice::Cuda(index) => Some(index),
            DeviceChoice::Auto if gpus > 0 && !is_native => Some(0),
            DeviceChoice::Auto if !is_native => {
                tracing::info!("no GPU is available, so conversions use the CPU");
                None
            }
            DeviceChoice::Auto | DeviceChoice::Cpu => None,
        };
        if !(memory_fraction > 0.0 && memory_fraction <= 1.0) {
            return refuse("--gpu-memory-fraction must be above 0, and at most 1".into());
        } else if gpu.is_none() && backend != Some(BackendChoice::Torch) {
            return Ok(Self::Native);
        }
        #[cfg(feature = "torch")]
        return Self::Torch(super::torch::Torch::open(gpu, memory_fraction)?).tested()?.timed(backend.is_none());
        #[cfg(not(feature = "torch"))]
        refuse("this build has no torch back end; build with `--features torch`".into())
    }

    #[cfg(feature = "torch")]
    fn tested(self) -> Result<Self, ConvertError> {
        for example in Kind::ALL.into_iter().flat_map(|kind| super::check::Example::hard(kind, 61)) {
            let failed = |error| ConvertError::Device(format!("{} failed its test: {error}", self.device()));
            example.compare(&self).map_err(failed)?;
        }
        Ok(self)
    }

    /// If it `may_choose`, finds the kernels that this machine's cores run faster than its device.
    #[cfg(feature = "torch")]
    fn timed(mut self, may_choose: bool) -> Result<Self, ConvertError> {
        let bytes = 4 * crate::cpu::threads() as u64 * self.step_bytes();
        for kind in Kind::ALL.into_iter().filter(|_| may_choose) {
            let on_device = super::check::rate(&self, kind, bytes)?;
            let native = super::check::rate(&Self::Native, kind, bytes)?;
            tracing::info!(kernel = kind.name(), on_device, native, "timed in GB/s; the faster is used");
            if let Self::Torch(torch) = &mut self {
                torch.slower.extend((on_device < native).then_some(kind));
            }
        }
        Ok(self)
    }

    /// The back end to use for a kind of kernel: this one, unless the native one was found faster.
    pub fn for_kind(self: &Arc<Self>, kind: Kind) -> Arc<Self> {
        let slower: &[Kind] = match &**self {
            Self::Native => &[],
            #[cfg(feature = "torch")]
            Self::Torch(torch) => &torch.slower,
        };
        if slower.contains(&kind) { Arc::new(Self::Native) } else { self.clone() }
    }

    /// The bytes of each of a kernel's outputs.
    pub fn run(&self, kernel: &Kernel, rows: &Rows) -> Result<Vec<Vec<u8>>, ConvertError> {
        match self {
            Self::Native => Ok(kernel.native(rows)),
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.run(kernel, rows),
        }
    }

    /// How much of an input to give it at a time: a whole number of blocks.
    pub fn step_bytes(&self) -> u64 {
        match self {
            Self::Native => BLOCK,
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.largest_batch().max(BLOCK),
        }
    }

    /// An error once the device can no longer be trusted. Only a new process can use it again.
    pub fn health(&self) -> Result<(), ConvertError> {
        match self {
            Self::Native => Ok(()),
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.health(),
        }
    }

    pub fn name(&self) -> &'static str {
        if matches!(self, Self::Native) { "native" } else { "torch" }
    }

    pub fn device(&self) -> String {
        match self {
            Self::Native => "cpu".into(),
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.device(),
        }
    }

    pub fn versions(&self) -> BTreeMap<String, String> {
        let libraries: Vec<(&str, String)> = match self {
            Self::Native => Vec::new(),
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.versions(),
        };
        libraries
            .into_iter()
            .chain([("statehouse", env!("CARGO_PKG_VERSION").into())])
            .map(|(name, version)| (name.into(), version))
            .collect()
    }
}

#[cfg(all(test, feature = "torch"))]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_is_slower_on_the_device_runs_natively() {
        let mut torch = crate::convert::torch::Torch::open(None, 1.0).unwrap();
        torch.slower.push(Kind::Cast);
        let backend = Arc::new(Backend::Torch(torch));
        assert_eq!([Kind::Cast, Kind::Merge].map(|kind| backend.for_kind(kind).name()), ["native", "torch"]);
    }
}
