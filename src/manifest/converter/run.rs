//! Runs some of a conversion's works as a stream. Reading, the kernels, hashing and the caller's writing overlap.
//!
//! A kernel takes whole rows, and its outputs are then cut anew, into the blocks in which tensors are hashed.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Converter;
use crate::convert::{Backend, ConvertError, Input, Kernel, Lora, Loss, Merger, Method, Rows};
use crate::cpu::{self, contiguous};
use crate::manifest::Scanned;
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype, Stats, steps};

/// Some elements of a source's tensor.
pub struct Span {
    pub input: Input,
    pub elements: Range<u64>,
}

/// Where the sources' values are: in the store, or in local files.
pub trait ReadValues: Sync {
    type Error: From<ConvertError> + Send + 'static;

    /// Gives `work` each step with the values of its spans, on the CPU pool. The results come in order, in batches.
    fn read<T: Send + Sync + 'static, R: Send + 'static>(
        &self,
        steps: Vec<(Vec<Span>, T)>,
        work: impl Fn(T, Vec<Bytes>) -> R + Clone + Send + Sync + 'static,
    ) -> impl Future<Output = Result<Batches<R, Self::Error>, Self::Error>> + Send;
}

pub type Batches<R, E> = BoxStream<'static, Result<Vec<R>, E>>;

/// A block of the result.
pub struct NewBlock {
    pub tensor: usize,
    /// Within that tensor.
    pub index: usize,
    pub dtype: Dtype,
    pub hash: Digest,
    pub bytes: Bytes,
}

/// What a run has made. Another worker may have to assemble it, so it is stored as JSON until its job ends.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub(super) plan: Digest,
    /// Its works' tensors, in order.
    pub(super) tensors: Vec<Made>,
    pub(super) losses: BTreeMap<usize, Loss>,
    pub(super) kernel_ms: f64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Made {
    pub blocks: Vec<Digest>,
    pub crc32: u32,
    pub stats: Stats,
}

/// Some rows of a work.
struct Step {
    work: usize,
    /// A kernel, unless the work copies or is constant.
    method: Arc<Method>,
    rows: Range<usize>,
    is_last: bool,
}

/// What some steps took and lost, apart from their outputs.
#[derive(Default)]
struct Tally {
    losses: Vec<(usize, Loss)>,
    bytes_read: u64,
    in_kernels: Duration,
}

struct Stepped {
    step: Step,
    outputs: Vec<Bytes>,
    tally: Tally,
}

/// Blocks, each with its tensor.
struct Batch<B> {
    blocks: Vec<(usize, B)>,
    tally: Tally,
}

pub struct Run<E> {
    converter: Arc<Converter>,
    works: Range<usize>,
    batches: BoxStream<'static, Result<Batch<(Bytes, Scanned)>, E>>,
    scans: HashMap<usize, Scanned>,
    tally: Tally,
}

impl Tally {
    fn add(&mut self, more: Self) {
        self.losses.extend(more.losses);
        self.bytes_read += more.bytes_read;
        self.in_kernels += more.in_kernels;
    }
}

impl Step {
    fn run(self, backend: &Backend, inputs: Vec<Bytes>) -> Result<Stepped, ConvertError> {
        let mut tally = Tally { bytes_read: inputs.iter().map(|input| input.len() as u64).sum(), ..Tally::default() };
        let outputs = match &*self.method {
            Method::Run(kernel) => {
                let started = Instant::now();
                let rows = Rows { range: self.rows.clone(), inputs: inputs.iter().map(|input| &**input).collect() };
                let outputs = backend.run(kernel, &rows)?;
                tally.losses.extend(kernel.loss(&rows, &outputs).map(|loss| (self.work, loss)));
                tally.in_kernels = started.elapsed();
                outputs.into_iter().map(Bytes::from).collect()
            }
            Method::Constant(bytes) => vec![bytes.clone().into()],
            Method::Copy => inputs,
            Method::Merge(_) => unreachable!("a merge is given its kernel first"),
        };
        Ok(Stepped { step: self, outputs, tally })
    }
}

/// Cuts the outputs of steps into whole blocks.
#[derive(Default)]
struct Cutter {
    /// For each unfinished tensor: the pieces of its next block, and their length.
    pending: HashMap<usize, (Vec<Bytes>, usize)>,
}

impl Cutter {
    fn cut(&mut self, converter: &Converter, steps: Vec<Stepped>) -> Batch<Vec<Bytes>> {
        let mut batch = Batch { blocks: Vec::new(), tally: Tally::default() };
        for Stepped { step, outputs, tally } in steps {
            batch.tally.add(tally);
            for (tensor, mut bytes) in converter.plan.works[step.work].outputs.clone().zip(outputs) {
                let (mut pieces, mut len) = self.pending.remove(&tensor).unwrap_or_default();
                while !bytes.is_empty() {
                    let piece = bytes.split_to(bytes.len().min(BLOCK as usize - len));
                    len += piece.len();
                    pieces.push(piece);
                    if len == BLOCK as usize || (step.is_last && bytes.is_empty()) {
                        batch.blocks.push((tensor, std::mem::take(&mut pieces)));
                        len = 0;
                    }
                }
                if len > 0 {
                    self.pending.insert(tensor, (pieces, len));
                }
            }
        }
        batch
    }
}

impl Converter {
    /// Starts some works. Those whose tensors share the sources' chunks give no blocks.
    pub async fn run<V: ReadValues>(
        self: &Arc<Self>,
        works: Range<usize>,
        values: &V,
        backend: &Arc<Backend>,
    ) -> Result<Run<V::Error>, V::Error> {
        let mut mergers = self.mergers(works.clone(), values, backend).await?;
        let mut steps = Vec::new();
        for index in works.clone().filter(|index| self.shared(&self.plan.works[*index]).is_none()) {
            let merge = mergers.remove(&index).map(|merger| Method::Run(Kernel::Merge(merger)));
            let method = merge.unwrap_or_else(|| self.plan.works[index].method.clone());
            steps.extend(self.steps(index, method, backend.step_bytes()));
        }
        let backend = backend.clone();
        let stepped = values.read(steps, move |step: Step, inputs| step.run(&backend, inputs)).await?;
        let converter = self.clone();
        let mut cutter = Cutter::default();
        let scan = move |steps: Result<Vec<_>, V::Error>| {
            let Batch { blocks, tally } = cutter.cut(&converter, steps?.into_iter().collect::<Result<_, _>>()?);
            let converter = converter.clone();
            let scan_block = move |(tensor, pieces): (usize, Vec<Bytes>)| {
                let bytes = contiguous(pieces);
                let scanned = Scanned::of(&bytes, Some(converter.plan.tensors[tensor].dtype));
                (tensor, (bytes, scanned))
            };
            Ok(cpu::run(move || Ok(Batch { blocks: blocks.into_iter().map(scan_block).collect(), tally })))
        };
        let batches = stepped.map(scan).try_buffered(cpu::threads().clamp(2, 16)).boxed();
        Ok(Run { converter: self.clone(), works, batches, scans: HashMap::new(), tally: Tally::default() })
    }

    /// Whole rows that take about `bytes` of an input, or the more that a strided one is best read in.
    fn steps(&self, work: usize, method: Method, bytes: u64) -> Vec<(Vec<Span>, Step)> {
        let inputs = &self.plan.works[work].inputs;
        let layouts = || inputs.iter().map(|input| &self.tensor(*input).layout);
        let numel = layouts().next().map_or(1, |layout| layout.numel());
        let best = layouts().map(|layout| layout.step().max(bytes / layout.dtype().size())).max().unwrap_or(1);
        let row_len = if let Method::Run(kernel) = &method { kernel.row_len() as u64 } else { 1 };
        let method = Arc::new(method);
        let step = |elements: Range<u64>| {
            let spans = inputs.iter().map(|&input| Span { input, elements: elements.clone() }).collect();
            let rows = (elements.start / row_len) as usize..(elements.end / row_len) as usize;
            (spans, Step { work, method: method.clone(), rows, is_last: elements.end == numel })
        };
        steps(numel, (best / row_len).max(1) * row_len).map(step).collect()
    }

    fn lora(&self, work: usize) -> Option<&Lora> {
        if let Method::Merge(lora) = &self.plan.works[work].method { Some(lora) } else { None }
    }

    /// The kernel of each merge among some works.
    async fn mergers<V: ReadValues>(
        self: &Arc<Self>,
        works: Range<usize>,
        values: &V,
        backend: &Arc<Backend>,
    ) -> Result<HashMap<usize, Merger>, V::Error> {
        let merges = Vec::from_iter(works.filter_map(|work| Some((work, self.lora(work)?))));
        if merges.is_empty() {
            return Ok(HashMap::new());
        }
        let whole = |input: Input| Span { input, elements: 0..self.tensor(input).layout.numel() };
        let adapters =
            merges.iter().map(|(work, lora)| (lora.inputs().map(whole).collect(), (*work, Lora::clone(lora))));
        let adapters = Vec::from_iter(adapters);
        let prepare = |(work, lora): (usize, Lora), tensors: Vec<Bytes>| (work, lora.merger(&tensors));
        let mergers = values.read(adapters, prepare).await?.try_concat().await?;
        let mut mergers = HashMap::from_iter(mergers);

        // DoRA takes a pass of its own for the norms. Its steps have one size on every device, and so its sums one order.
        let mut steps = Vec::new();
        for (work, _) in merges.iter().filter(|(_, lora)| lora.is_dora()) {
            steps.extend(self.steps(*work, Method::Run(Kernel::Merge(mergers[work].clone())), BLOCK));
        }
        let converter = self.clone();
        let backend = backend.clone();
        let measure = move |step: Step, inputs| {
            let Stepped { step, outputs, .. } = step.run(&backend, inputs)?;
            let squares = converter.lora(step.work).expect("it is a merge").squares(&outputs[0]);
            Ok::<_, ConvertError>((step, squares))
        };
        let mut measured = values.read(steps, measure).await?;
        let mut total = Vec::new();
        while let Some(batch) = measured.try_next().await? {
            for (step, squares) in batch.into_iter().collect::<Result<Vec<_>, _>>()? {
                let lora = self.lora(step.work).expect("it is a merge");
                lora.add_squares(&mut total, squares);
                if step.is_last {
                    let merger = lora.normalized(&mergers[&step.work], &std::mem::take(&mut total));
                    mergers.insert(step.work, merger);
                }
            }
        }
        Ok(mergers)
    }
}

impl<E> Run<E> {
    /// The next blocks. Those of one tensor come in order.
    pub async fn next(&mut self) -> Result<Option<Vec<NewBlock>>, E> {
        let Some(Batch { blocks, tally }) = self.batches.try_next().await? else { return Ok(None) };
        self.tally.add(tally);
        let note = |(tensor, (bytes, scanned)): (usize, (Bytes, Scanned))| {
            let total = self.scans.entry(tensor).or_default();
            let index = total.blocks.len();
            total.append(&scanned);
            NewBlock { tensor, index, dtype: self.converter.plan.tensors[tensor].dtype, hash: scanned.blocks[0], bytes }
        };
        Ok(Some(blocks.into_iter().map(note).collect()))
    }

    /// Of the sources, so far.
    pub fn bytes_read(&self) -> u64 {
        self.tally.bytes_read
    }

    /// Once there are no more blocks.
    pub fn finish(mut self) -> Part {
        let converter = &self.converter;
        let mut tensors = Vec::new();
        for work in &converter.plan.works[self.works] {
            if let Some(storage) = converter.shared(work) {
                let tensor = converter.tensor(work.inputs[0]);
                tensors.push(Made { blocks: storage.chunks.clone(), crc32: tensor.crc32, stats: tensor.stats });
                continue;
            }
            for tensor in work.outputs.clone() {
                let Scanned { blocks, crc, stats } = self.scans.remove(&tensor).unwrap_or_default();
                tensors.push(Made { blocks, crc32: crc.finalize(), stats });
            }
        }
        let mut losses = BTreeMap::<usize, Loss>::new();
        for (work, loss) in self.tally.losses {
            let total = losses.entry(work).or_default();
            *total = total.merge(loss);
        }
        Part { plan: converter.digest(), tensors, losses, kernel_ms: self.tally.in_kernels.as_micros() as f64 / 1000.0 }
    }
}
