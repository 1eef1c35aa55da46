//! The libtorch device, CUDA or the CPU, and what every kernel on it shares. libtorch only ever sees raw values, never
//! a file.
//!
//! On CUDA a batch goes through pinned memory from libtorch's own cache, without blocking, and its thread waits once,
//! at the end. Each thread of the CPU pool does this for its own batch, so the device works while others fetch, decode
//! and encode.
//!
//! A device is not taken on trust. A sample of every batch is made again natively, and after one mismatch or fatal
//! error every call fails.

use std::os::unix::process::CommandExt;
use std::sync::OnceLock;

use multiversion::multiversion;
use parking_lot::Mutex;
use tch::{Cuda, Device, Kind, TchError, Tensor};

use super::{ConvertError, Kernel, Rows, check};
use crate::tensor::Dtype;

const ALLOCATOR_SETTINGS: &str = "PYTORCH_CUDA_ALLOC_CONF";
/// The bytes of an input on a GPU at once, per thread.
const GPU_BATCH: usize = 8 << 20;
/// The same on the CPU, where a kernel's temporaries should stay in the cache.
const CPU_BATCH: usize = 512 << 10;
/// What running out of memory may halve those to.
const SMALLEST_BATCH: usize = 4 << 10;
/// After this many calls in a row have fitted, twice the size is tried.
const CALLS_TO_GROW: u32 = 32;

pub(super) type Result<T, E = TchError> = std::result::Result<T, E>;

pub struct Torch {
    device: Device,
    batch_size: Mutex<BatchSize>,
    /// The kernels that the CPU's own cores run faster.
    pub(super) slower: Vec<super::Kind>,
    /// Why the device can no longer be trusted.
    fault: OnceLock<String>,
}

/// It shrinks when the device runs out of memory and grows back, since another process may have let go by then.
struct BatchSize {
    bytes: usize,
    largest: usize,
    fitted: u32,
}

impl BatchSize {
    fn new(largest: usize) -> Self {
        Self { bytes: largest, largest, fitted: 0 }
    }

    fn shrink_to(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
        self.fitted = 0;
    }

    fn count_fit(&mut self) {
        self.fitted += 1;
        if self.fitted == CALLS_TO_GROW {
            self.bytes = self.largest.min(2 * self.bytes);
            self.fitted = 0;
        }
    }
}

/// Any error of CUDA's but a lack of memory stays with the process's context, and fails all that follows.
fn is_fatal(error: &str) -> bool {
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

/// As the native kernels do it: an f64 is rounded to f32 on its way to a 16-bit type.
pub(super) fn narrowed(values: &Tensor, to: Dtype) -> Result<Tensor> {
    if values.kind() == Kind::Double && to.size() == 2 {
        return values.f_to_kind(Kind::Float)?.f_to_kind(kind(to));
    }
    values.f_to_kind(kind(to))
}

impl Torch {
    /// For a GPU this may replace the process with a new run of itself, so it must come before any other work.
    pub fn open(gpu: Option<usize>, memory_fraction: f64) -> Result<Self, ConvertError> {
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
            return Err(ConvertError::Device(format!("cannot restart with a GPU memory limit: {error}")));
        }
        // The CPU pool supplies the threads.
        tch::set_num_threads(1);
        Ok(Self {
            device: gpu.map_or(Device::Cpu, Device::Cuda),
            batch_size: Mutex::new(BatchSize::new(if gpu.is_some() { GPU_BATCH } else { CPU_BATCH })),
            slower: Vec::new(),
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

    pub fn health(&self) -> Result<(), ConvertError> {
        let Some(fault) = self.fault.get() else { return Ok(()) };
        Err(ConvertError::Device(format!("{} can no longer be used by this process: {fault}", self.device())))
    }

    pub fn largest_batch(&self) -> u64 {
        self.batch_size.lock().largest as u64
    }

    pub fn run(&self, kernel: &Kernel, rows: &Rows) -> Result<Vec<Vec<u8>>, ConvertError> {
        let run = |batch: &Rows| self.run_batch(kernel, batch).map_err(|error| error.to_string());
        let outcome = in_batches(rows, &self.batch_size, run);
        let fault = match &outcome {
            Ok(outputs) => check::sample(kernel, rows, outputs).err(),
            Err(error) => Some(error.to_string()).filter(|error| is_fatal(error)),
        };
        if let Some(fault) = fault {
            self.fault.get_or_init(|| fault);
        }
        // Whatever was made beside a fault is not trusted either.
        self.health().and(outcome)
    }

    fn run_batch(&self, kernel: &Kernel, rows: &Rows) -> Result<Vec<Vec<u8>>> {
        let outputs = match kernel {
            Kernel::Cast(caster) => vec![caster.on_torch(self, rows.inputs[0])?],
            Kernel::Quantize(quantizer) => quantizer.on_torch(self, rows.inputs[0])?.into(),
            Kernel::Merge(merger) => vec![merger.on_torch(self, rows)?],
            Kernel::Average(averager) => vec![averager.on_torch(self, &rows.inputs)?],
        };
        let mut outputs = self.fetch(&outputs)?;
        if let Some(dtype) = kernel.target() {
            make_nans_canonical(dtype, &mut outputs[0]);
        }
        Ok(outputs)
    }

    /// Puts values of a float type on the device, as a vector.
    pub(super) fn send(&self, dtype: Dtype, bytes: &[u8]) -> Result<Tensor> {
        let values = Tensor::f_from_data_size(bytes, &[bytes.len() as i64 / dtype.size() as i64], kind(dtype))?;
        if !self.device.is_cuda() {
            return Ok(values);
        }
        values.f_pin_memory(self.device)?.f_to_device_(self.device, kind(dtype), true, false)
    }

    fn fetch(&self, tensors: &[Tensor]) -> Result<Vec<Vec<u8>>> {
        let to_host = |tensor: &Tensor| {
            tensor.f_reshape([-1])?.f_view_dtype(Kind::Uint8)?.f_to_device_(Device::Cpu, Kind::Uint8, true, false)
        };
        let on_host: Vec<Tensor> = tensors.iter().map(to_host).collect::<Result<_>>()?;
        if self.device.is_cuda() {
            // A blocking copy waits for everything before it, and reports a failure as an error.
            Tensor::f_zeros([1], (Kind::Float, self.device))?.f_double_value(&[0])?;
        }
        let read = |tensor: &Tensor| {
            let mut bytes = vec![0; tensor.numel()];
            tensor.f_copy_data_u8(&mut bytes, tensor.numel()).map(|()| bytes)
        };
        on_host.iter().map(read).collect()
    }
}

/// Devices differ in the NaN that they give.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn make_nans_canonical(dtype: Dtype, bytes: &mut [u8]) {
    #[inline(always)]
    fn replace<const N: usize>(bytes: &mut [u8], is_nan: impl Fn([u8; N]) -> bool, canonical: [u8; N]) {
        for value in bytes.as_chunks_mut().0 {
            *value = if is_nan(*value) { canonical } else { *value };
        }
    }
    match dtype {
        Dtype::F16 => replace(bytes, |value| u16::from_le_bytes(value) & 0x7fff > 0x7c00, [0, 0x7e]),
        Dtype::BF16 => replace(bytes, |value| u16::from_le_bytes(value) & 0x7fff > 0x7f80, [0xc0, 0x7f]),
        Dtype::F32 => replace(bytes, |value| f32::from_le_bytes(value).is_nan(), [0, 0, 0xc0, 0x7f]),
        _ => replace(bytes, |value| f64::from_le_bytes(value).is_nan(), [0, 0, 0, 0, 0, 0, 0xf8, 0x7f]),
    }
}

/// Runs the rows in batches of at most `limit` bytes, halving that whenever the device runs out of memory.
fn in_batches(
    rows: &Rows,
    limit: &Mutex<BatchSize>,
    run: impl Fn(&Rows) -> Result<Vec<Vec<u8>>, String>,
) -> Result<Vec<Vec<u8>>, ConvertError> {
    let row_bytes = rows.inputs[0].len() / rows.range.len();
    let mut outputs = Vec::<Vec<u8>>::new();
    let mut left = rows.range.clone();
    while !left.is_empty() {
        let size = limit.lock().bytes;
        let end = left.end.min(left.start + (size / row_bytes).max(1));
        match run(&rows.part(left.start..end)) {
            Err(error) if error.contains("out of memory") && size > SMALLEST_BATCH => {
                tracing::warn!(bytes = size / 2, "the device is out of memory; using smaller batches");
                limit.lock().shrink_to(size / 2);
                continue;
            }
            Err(error) => {
                let cause = error.lines().next().unwrap_or_default();
                return Err(ConvertError::Device(format!("libtorch failed: {cause}")));
            }
            Ok(made) if outputs.is_empty() => outputs = made,
            Ok(made) => outputs.iter_mut().zip(made).for_each(|(output, more)| output.extend(more)),
        }
        left.start = end;
    }
    limit.lock().count_fit();
    Ok(outputs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::convert::check::Example;

    #[test]
    fn a_device_that_runs_out_of_memory_gets_smaller_batches_and_gives_the_same_bytes() {
        let torch = Torch::open(None, 1.0).unwrap();
        for kind in crate::convert::Kind::ALL {
            let example = Example::usual(kind, 64 << 10);
            let with_room = |room: usize| {
                let limit = Mutex::new(BatchSize::new(GPU_BATCH));
                let run = |batch: &Rows| match batch.inputs[0].len() <= room {
                    true => Ok(torch.run_batch(&example.kernel, batch).unwrap()),
                    false => Err("CUDA out of memory. Tried to allocate".into()),
                };
                in_batches(&example.rows(), &limit, run).map(|outputs| (outputs, limit.into_inner().bytes))
            };
            assert!(with_room(20_000).unwrap() == (example.kernel.native(&example.rows()), 16 << 10), "{kind:?}");
            assert!(with_room(0).unwrap_err().to_string().contains("out of memory"));
        }
    }

    #[test]
    fn batches_grow_back_once_there_is_room_again() {
        let rows = Rows { range: 0..2, inputs: vec![&[0; 8]] };
        let limit = Mutex::new(BatchSize::new(GPU_BATCH));
        assert!(in_batches(&rows, &limit, |_| Err("CUDA out of memory".into())).is_err());
        assert_eq!(limit.lock().bytes, SMALLEST_BATCH);
        for _ in 0..13 * CALLS_TO_GROW {
            in_batches(&rows, &limit, |_| Ok(vec![Vec::new()])).unwrap();
        }
        assert_eq!(limit.lock().bytes, GPU_BATCH);
    }
}
