//! Chooses the back end and its device. Each conversion adds its own method to [`Backend`], and both back ends must
//! give identical bytes for it.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::CastError;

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
    pub fn open(backend: Option<BackendChoice>, device: DeviceChoice, memory_fraction: f64) -> Result<Self, CastError> {
        let refuse = |reason: String| Err(CastError::Device(reason));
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
                tracing::info!("no GPU is available, so casts use the CPU");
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
        return Self::Torch(super::torch::Torch::open(gpu, memory_fraction)?).tested();
        #[cfg(not(feature = "torch"))]
        refuse("this build has no torch back end; build with `--features torch`".into())
    }

    #[cfg(feature = "torch")]
    fn tested(self) -> Result<Self, CastError> {
        super::cast::verify::check_edges(&self)
            .map_err(|error| CastError::Device(format!("{} failed its test: {error}", self.device())))?;
        Ok(self)
    }

    /// An error once the device can no longer be trusted. Only a new process can use it again.
    pub fn health(&self) -> Result<(), CastError> {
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
