//! The libtorch device, CUDA or the CPU, and the state that every kernel on it shares. libtorch only ever sees raw
//! values, never a file.

use std::os::unix::process::CommandExt;
use std::sync::OnceLock;

use parking_lot::Mutex;
use tch::{Cuda, Device, Kind, Tensor};

use super::CastError;
use crate::tensor::Dtype;

const ALLOCATOR_SETTINGS: &str = "PYTORCH_CUDA_ALLOC_CONF";
/// The bytes on the device at once, per thread: at first, and after running out of memory has halved them.
pub(super) const LARGEST_BATCH: usize = 16 << 20;
pub(super) const SMALLEST_BATCH: usize = 4 << 10;
/// After this many batches in a row have fitted, twice the size is tried.
pub(super) const BATCHES_TO_GROW: u32 = 32;

pub struct Torch {
    pub(super) device: Device,
    pub(super) batch_size: Mutex<BatchSize>,
    pub(super) staging: Mutex<Vec<Tensor>>,
    /// Why the device can no longer be trusted.
    fault: OnceLock<String>,
}

/// It shrinks when the device runs out of memory and grows back, since another process may have let go by then.
pub(super) struct BatchSize {
    pub(super) bytes: usize,
    fitted: u32,
}

impl BatchSize {
    pub(super) const LARGEST: Self = Self { bytes: LARGEST_BATCH, fitted: 0 };

    pub(super) fn shrink_to(&mut self, bytes: usize) {
        *self = Self { bytes: self.bytes.min(bytes), fitted: 0 };
    }

    pub(super) fn count_fit(&mut self) {
        self.fitted += 1;
        if self.fitted == BATCHES_TO_GROW {
            *self = Self { bytes: LARGEST_BATCH.min(2 * self.bytes), fitted: 0 };
        }
    }
}

/// Any error of CUDA's but a lack of memory stays with the process's context, and fails all that follows.
pub(super) fn is_fatal(error: &str) -> bool {
    error.contains("CUDA") && !error.contains("out of memory")
}

pub fn gpu_count() -> usize {
    Cuda::device_count() as usize
}

pub(super) fn kind(dtype: Dtype) -> Kind {
    match dtype {
        Dtype::F16 => Kind::Half,
        Dtype::BF16 => Kind::BFloat16,
        Dtype::F64 => Kind::Double,
        _ => Kind::Float,
    }
}

impl Torch {
    /// For a GPU this may replace the process with a new run of itself, so it must come before any other work.
    pub fn open(gpu: Option<usize>, memory_fraction: f64) -> Result<Self, CastError> {
        let settings = std::env::var(ALLOCATOR_SETTINGS).unwrap_or_default();
        if gpu.is_some() && !settings.contains("per_process_memory_fraction") {
            // The allocator takes its limit only from the environment, and may read that while the library loads.
            let settings = format!("{settings},per_process_memory_fraction:{memory_fraction}");
            let restart = |program| {
                let mut command = std::process::Command::new(program);
                command
                    .args(std::env::args_os().skip(1))
                    .env(ALLOCATOR_SETTINGS, settings.trim_start_matches(','))
                    .exec()
            };
            let error = std::env::current_exe().map_or_else(|error| error, restart);
            return Err(CastError::Device(format!("cannot restart with a GPU memory limit: {error}")));
        }
        // The CPU pool supplies the threads.
        tch::set_num_threads(1);
        Ok(Self {
            device: gpu.map_or(Device::Cpu, Device::Cuda),
            batch_size: Mutex::new(BatchSize::LARGEST),
            staging: Mutex::default(),
            fault: OnceLock::new(),
        })
    }

    pub fn device(&self) -> String {
        if let Device::Cuda(index) = self.device { format!("cuda:{index}") } else { "cpu".into() }
    }

    pub fn versions(&self) -> Vec<(&'static str, String)> {
        let cuda = self.device.is_cuda().then(|| ("cuda", tch::utils::version_cudart().to_string()));
        [("tch", "0.24.0".into()), ("libtorch", "2.11".into())].into_iter().chain(cuda).collect()
    }

    pub fn health(&self) -> Result<(), CastError> {
        let Some(fault) = self.fault.get() else { return Ok(()) };
        Err(CastError::Device(format!("{} can no longer be used by this process: {fault}", self.device())))
    }

    /// Stops trusting the device, for the rest of the process's life. The first reason is the one that is reported.
    pub(super) fn record_fault(&self, reason: String) {
        self.fault.get_or_init(|| reason);
    }
}
