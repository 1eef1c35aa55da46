//! The cast on libtorch.
//!
//! On CUDA a batch is copied into a pinned buffer that is kept for the next one, sent without blocking, cast and
//! measured on the device, and fetched without blocking; the thread waits once, at the end. Each thread of the CPU
//! pool does this for its own batch, so copies overlap with the fetching, decoding and encoding of others.
//!
//! A device is not taken on trust. A sample of every block is cast again natively, and after one mismatch or fatal
//! error every call fails. The bytes equal the native kernel's; the sums of a [`Loss`] may differ by rounding.

use parking_lot::Mutex;
use tch::{Device, Kind, TchError, Tensor};

use super::loss::overflow_edge;
use super::verify::check_sample;
use super::{Block, Loss};
use crate::convert::CastError;
use crate::convert::torch::{BatchSize, SMALLEST_BATCH, Torch, is_fatal, kind};
use crate::tensor::Dtype;

impl Torch {
    pub fn cast(&self, blocks: &[Block]) -> Result<Vec<(Vec<u8>, Loss)>, CastError> {
        let outcome =
            in_batches(blocks, &self.batch_size, |batch| self.cast_batch(batch).map_err(|error| error.to_string()));
        let fault = match &outcome {
            Ok(results) => blocks.iter().zip(results).find_map(|(block, (cast, _))| check_sample(block, cast).err()),
            Err(error) => Some(error.to_string()).filter(|error| is_fatal(error)),
        };
        if let Some(fault) = fault {
            self.record_fault(fault);
        }
        // Whatever was cast beside a fault is not trusted either.
        self.health().and(outcome)
    }

    /// No block may be empty. Each starts at a multiple of eight bytes in the buffer, to be viewed as any float.
    fn cast_batch(&self, blocks: &[Block]) -> Result<Vec<(Vec<u8>, Loss)>, TchError> {
        let len = blocks.iter().map(|block| block.bytes.len().next_multiple_of(8)).sum::<usize>() as i64;
        let staging = match self.staging.lock().pop().filter(|buffer| buffer.numel() as i64 >= len) {
            Some(buffer) => buffer,
            None => {
                let buffer = Tensor::f_empty([(len as u64).next_power_of_two() as i64], (Kind::Uint8, Device::Cpu))?;
                if self.device.is_cuda() { buffer.f_pin_memory(self.device)? } else { buffer }
            }
        };
        let mut results = Vec::new();
        let mut start = 0;
        for block in blocks {
            let len = block.bytes.len() as i64;
            let mut slot = staging.f_narrow(0, start, len)?;
            slot.f_copy_(&Tensor::f_from_data_size(block.bytes, &[len], Kind::Uint8)?)?;
            start += block.bytes.len().next_multiple_of(8) as i64;
            let source = slot.f_to_device_(self.device, Kind::Uint8, true, false)?.f_view_dtype(kind(block.from))?;
            let (cast, figures) = cast_and_measure(&source, block)?;
            // A non-blocking copy to the host lands in pinned memory from libtorch's own cache.
            let fetch = |tensor: Tensor| tensor.f_to_device_(Device::Cpu, tensor.kind(), true, false);
            results.push((fetch(cast.f_view_dtype(Kind::Uint8)?)?, fetch(figures)?));
        }
        if self.device.is_cuda() {
            // A blocking copy waits for everything before it, and reports a failure as an error.
            Tensor::f_zeros([1], (Kind::Float, self.device))?.f_double_value(&[0])?;
        }
        let read = |(cast, figures): (Tensor, Tensor)| {
            let mut bytes = vec![0; cast.numel()];
            let mut numbers = [0f64; 5];
            cast.f_copy_data_u8(&mut bytes, cast.numel())?;
            figures.f_copy_data(&mut numbers, 5)?;
            let [max_abs, squared_error, squared_source, overflowed, flushed] = numbers;
            Ok((
                bytes,
                Loss { max_abs, squared_error, squared_source, overflowed: overflowed as u64, flushed: flushed as u64 },
            ))
        };
        let results = results.into_iter().map(read).collect();
        // Only after the wait may another thread have the buffer. After an earlier error it is dropped instead.
        self.staging.lock().push(staging);
        results
    }
}

/// The cast values as integers, and the fields of a [`Loss`].
fn cast_and_measure(source: &Tensor, block: &Block) -> Result<(Tensor, Tensor), TchError> {
    let to = block.conversion.to;
    let wide = source.f_to_kind(Kind::Double)?;
    let finite = wide.f_isfinite()?;
    let mut single = source.f_to_kind(Kind::Float)?;
    if block.conversion.clamp {
        let limit = f64::from(block.conversion.largest());
        single = wide.f_clamp(-limit, limit)?.f_to_kind(Kind::Float)?.f_where_self(&finite, &single)?;
    }
    let cast = single.f_to_kind(kind(to))?;
    // Devices differ in the NaN that they give, so the canonical one is written as an integer.
    let (bits, nan) = match to {
        Dtype::F16 => (Kind::Int16, 0x7e00),
        Dtype::BF16 => (Kind::Int16, 0x7fc0),
        _ => (Kind::Int, 0x7fc0_0000),
    };
    let after = cast.f_to_kind(Kind::Double)?;
    let lost = after.f_isfinite()?.f_logical_not()?;
    let error = after.f_sub(&wide)?.f_abs()?.f_masked_fill(&lost, 0.0)?;
    let figures = [
        error.f_max()?,
        error.f_square()?.f_sum(Kind::Double)?,
        wide.f_masked_fill(&lost, 0.0)?.f_square()?.f_sum(Kind::Double)?,
        wide.f_abs()?.f_ge(overflow_edge(to))?.f_logical_and(&finite)?.f_sum(Kind::Double)?,
        wide.f_ne(0.0)?.f_logical_and(&after.f_eq(0.0)?)?.f_sum(Kind::Double)?,
    ];
    Ok((cast.f_view_dtype(bits)?.f_masked_fill(&wide.f_isnan()?, nan)?, Tensor::f_stack(&figures, 0)?))
}

/// Runs the blocks in batches of at most `limit` bytes, halving that whenever the device runs out of memory.
///
/// It then starts over, so `run` must be repeatable. Sizes are powers of two, so no element is cut.
fn in_batches(
    blocks: &[Block],
    limit: &Mutex<BatchSize>,
    run: impl Fn(&[Block]) -> Result<Vec<(Vec<u8>, Loss)>, String>,
) -> Result<Vec<(Vec<u8>, Loss)>, CastError> {
    'sized: loop {
        let size = limit.lock().bytes;
        let pieces = blocks.iter().enumerate().flat_map(|(index, block)| {
            block.bytes.chunks(size / 2).map(move |bytes| (index, Block { bytes, ..*block }))
        });
        let mut results = vec![(Vec::new(), Loss::default()); blocks.len()];
        for batch in crate::cpu::batches(pieces, size as u64 / 2, |(_, piece)| piece.bytes.len() as u64) {
            let (indices, pieces): (Vec<usize>, Vec<Block>) = batch.into_iter().unzip();
            let done = match run(&pieces) {
                Err(error) if error.contains("out of memory") && size > SMALLEST_BATCH => {
                    tracing::warn!(bytes = size / 2, "the device is out of memory; using smaller batches");
                    limit.lock().shrink_to(size / 2);
                    continue 'sized;
                }
                outcome => outcome.map_err(|error| {
                    CastError::Device(format!("libtorch failed: {}", error.lines().next().unwrap_or_default()))
                })?,
            };
            for (index, (bytes, loss)) in indices.into_iter().zip(done) {
                let (all, total) = &mut results[index];
                if all.is_empty() {
                    *all = bytes
                } else {
                    all.extend(bytes)
                }
                *total = total.merge(loss);
            }
        }
        limit.lock().count_fit();
        return Ok(results);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::convert::torch::{BATCHES_TO_GROW, LARGEST_BATCH};
    use crate::convert::{Backend, Conversion};

    #[test]
    fn a_device_that_runs_out_of_memory_gets_smaller_batches_and_gives_the_same_bytes() {
        let bytes: Vec<u8> = (0..50_000).flat_map(|index| (index as f32 * 0.37).to_le_bytes()).collect();
        let block = Block { from: Dtype::F32, conversion: Conversion { to: Dtype::F16, clamp: false }, bytes: &bytes };
        let blocks = [block, Block { bytes: &bytes[..12], ..block }];
        let torch = Torch::open(None, 1.0).unwrap();
        let with_room = |room: usize| {
            let limit = Mutex::new(BatchSize::LARGEST);
            let run = |batch: &[Block]| match batch.iter().map(|block| block.bytes.len()).sum::<usize>() <= room {
                true => Ok(torch.cast_batch(batch).unwrap()),
                false => Err("CUDA out of memory. Tried to allocate".into()),
            };
            in_batches(&blocks, &limit, run).map(|results| (results, limit.into_inner().bytes))
        };
        let (results, limit) = with_room(20_000).unwrap();
        assert_eq!(limit, 32 << 10);
        for (ours, native) in results.iter().zip(Backend::Native.cast(&blocks).unwrap()) {
            assert_eq!((&ours.0, ours.1.max_abs), (&native.0, native.1.max_abs));
        }
        assert!(with_room(0).unwrap_err().to_string().contains("out of memory"));
    }

    #[test]
    fn batches_grow_back_once_there_is_room_again() {
        let block = Block { from: Dtype::F32, conversion: Conversion { to: Dtype::F16, clamp: false }, bytes: &[0; 8] };
        let limit = Mutex::new(BatchSize::LARGEST);
        assert!(in_batches(&[block], &limit, |_| Err("CUDA out of memory".into())).is_err());
        assert_eq!(limit.lock().bytes, SMALLEST_BATCH);
        for _ in 0..13 * BATCHES_TO_GROW {
            in_batches(&[block], &limit, |batch| Ok(Backend::Native.cast(batch).unwrap())).unwrap();
        }
        assert_eq!(limit.lock().bytes, LARGEST_BATCH);
    }
}
