//! The one way from some manifests' tensors to a new manifest's, for a job and for an offline command alike.
//!
//! A conversion is planned, split into runs of whole tensors, run in any order, and assembled. Each tensor is hashed
//! and measured in the same blocks whoever makes it, so the result does not depend on the split.

mod origin;
mod run;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
pub use origin::{Origin, SideFiles};
pub use run::{Batches, NewBlock, Part, ReadValues, Span};

use super::{Item, Manifest, Scanned, Storage, Tensor, Weight};
use crate::convert::{CastPlan, ConvertError, Input, Kernel, Loss, Method, Model, Named, Plan, Work, refuse_any};
use crate::records::{Digest, KeptTensor, Operation, Recipe, Report, TaskInfo, TensorLoss, quoted};

/// However large a model is, so that planning it again for each task stays a small part of the work.
const MOST_TASKS: u64 = 256;

pub struct Converter {
    pub sources: Vec<Arc<Manifest>>,
    pub plan: Plan,
    /// The result, without its hashes and statistics.
    pub outline: Arc<Manifest>,
    /// Whether the result may share the sources' chunks, so that a tensor which stays as it is need not be read.
    shares_chunks: bool,
    /// Only a cast can be asked to let values become infinite.
    is_cast: bool,
}

fn model<'a>(source: usize, manifest: &'a Manifest, cast: &CastPlan, origin: Option<&'a Origin>) -> Model<'a> {
    let named = |(name, id, tensor): (&'a str, u32, &'a Tensor)| {
        let Tensor { layout, stats, crc32, .. } = tensor;
        let named = Named {
            name,
            input: Input { source, tensor: id, dtype: layout.dtype() },
            shape: layout.shape(),
            is_finite: stats.is_finite(),
            peak: stats.peak(),
            crc32: *crc32,
            cast: cast.conversions.get(&id).copied(),
        };
        (name, named)
    };
    Model {
        tensors: manifest.dense().map(named).collect(),
        config: origin.and_then(Origin::config),
        adapter_config: origin.and_then(Origin::adapter_config),
    }
}

/// A plan's tensors under its names, with what else the first source says of its weights.
fn outline(plan: &Plan, first: &Manifest) -> Manifest {
    let norms: HashMap<&str, bool> = first.weights.entries.iter().map(|weight| (&*weight.name, weight.norm)).collect();
    let mut outline = Manifest { metadata: first.metadata.clone(), ..Manifest::default() };
    outline.weights.modules = first.weights.modules.clone();
    for (name, tensor) in &plan.names {
        let norm = norms.get(name.as_str()) == Some(&true);
        outline.weights.entries.push(Weight { name: name.clone(), item: Item::Tensor(*tensor as u32), norm });
    }
    for view in &plan.tensors {
        outline.storages.push(Storage { len: view.len(), chunks: Vec::new() });
        outline.tensors.push(Scanned::default().tensor(view.clone()));
    }
    outline
}

impl Converter {
    pub fn cast(source: Arc<Manifest>, recipe: &Recipe, at_publish: bool) -> Result<Self, ConvertError> {
        let cast = source.plan_cast(&source.weights, recipe, &[], at_publish)?;
        let mut plan = Plan::of_cast(&model(0, &source, &cast, None));
        let kept = |(name, id, _): (&str, u32, _)| Some(KeptTensor { name: name.into(), reason: *cast.kept.get(&id)? });
        plan.kept = source.dense().filter_map(kept).collect();
        plan.warnings = cast.warnings;

        // It stands for the source's weights, with their entries that are not decoded.
        let mut outline = outline(&plan, &source);
        outline.weights = source.weights.clone();
        outline.naming = source.naming.clone();
        outline.opaque = source.opaque;
        let dense = outline.weights.entries.iter_mut().filter(|weight| matches!(weight.item, Item::Tensor(_)));
        for (weight, (_, tensor)) in dense.zip(&plan.names) {
            weight.item = Item::Tensor(*tensor as u32);
        }
        for Work { inputs, outputs, .. } in &plan.works {
            let id = inputs[0].tensor;
            let identity = source.tensors[id as usize].identity(cast.conversions.get(&id).copied());
            outline.tensors[outputs.start].origin = Some(identity);
        }
        Ok(Self { sources: vec![source], plan, outline: Arc::new(outline), shares_chunks: true, is_cast: true })
    }

    pub fn derive(operation: &Operation, recipe: &Recipe, origins: &[Origin]) -> Result<Self, ConvertError> {
        origins.iter().try_for_each(Origin::check)?;
        if origins[0].has_components && matches!(operation, Operation::Quantize(_)) {
            let detail = format!(
                "`{}` has several components, each with its own configuration; publish one with `weights`, and quantize that",
                origins[0].name
            );
            return Err(ConvertError::refused("several_components", detail));
        }
        let first = &origins[0].weights;
        let cast = first.plan_cast(&first.weights, recipe, &[], false).map_err(|error| match error {
            ConvertError::Overflow { to, names } => {
                let names = quoted(names);
                ConvertError::refused(
                    "overflow",
                    format!("values of {names} would overflow {to}; choose another `dtype`"),
                )
            }
            other => other,
        })?;
        let unchanged = CastPlan::default();
        let models = origins.iter().enumerate().map(|(source, origin)| {
            model(source, &origin.weights, if source == 0 { &cast } else { &unchanged }, Some(origin))
        });
        let mut plan = Plan::of(operation, &Vec::from_iter(models))?;
        plan.warnings.extend(cast.warnings);
        plan.config.extend(origins[0].dtype_fields(recipe));
        let outline = Arc::new(outline(&plan, first));
        let sources = origins.iter().map(|origin| origin.weights.clone()).collect();
        Ok(Self { sources, plan, outline, shares_chunks: true, is_cast: false })
    }

    /// The same conversion for a result that is written out whole.
    pub fn unshared(self) -> Self {
        Self { shares_chunks: false, ..self }
    }

    pub fn tensor(&self, input: Input) -> &Tensor {
        &self.sources[input.source].tensors[input.tensor as usize]
    }

    /// The source's storage that a work would only copy, if the result can have that one instead.
    fn shared(&self, work: &Work) -> Option<&Storage> {
        let input = *work.inputs.first().filter(|_| self.shares_chunks && matches!(work.method, Method::Copy))?;
        let view = self.tensor(input).layout.whole()?;
        let storage = &self.sources[input.source].storages[view.storage as usize];
        (view.is_plain() && view.len() == storage.len).then_some(storage)
    }

    /// The bytes that a work reads.
    fn size(&self, work: &Work) -> u64 {
        let inputs = work.inputs.iter().filter(|_| self.shared(work).is_none());
        inputs.map(|input| self.tensor(*input).layout.len()).sum()
    }

    pub fn size_of(&self, works: Range<usize>) -> u64 {
        self.plan.works[works].iter().map(|work| self.size(work)).sum()
    }

    /// Runs of works that each read about `size` bytes. There is at least one.
    ///
    /// A worker waits for the store at the end of each, so those of a large job are up to four times as long. They shrink
    /// towards its end, where workers would otherwise wait for each other.
    pub fn split(&self, size: u64) -> Vec<Range<usize>> {
        let works = &self.plan.works;
        let mut left = self.size_of(0..works.len());
        let size = size.max(left.div_ceil(MOST_TASKS)).max(1);
        let mut tasks = Vec::new();
        let mut start = 0;
        let mut filled = 0;
        for (index, work) in works.iter().enumerate() {
            if filled >= (left / 8).clamp(size, size.saturating_mul(4)) && self.size(work) > 0 {
                tasks.push(start..index);
                start = index;
                left -= std::mem::take(&mut filled);
            }
            filled += self.size(work);
        }
        tasks.push(start..works.len());
        tasks
    }

    /// Roughly the memory that the plan and some of its works' kernels take.
    pub fn weight(&self, works: Range<usize>) -> u64 {
        let of_kernel = |work: &Work| if let Method::Merge(lora) = &work.method { 2 * lora.weight() } else { 0 };
        3 * self.outline.weight() + self.plan.works[works].iter().map(of_kernel).sum::<u64>()
    }

    /// Equal for two builds that would do the same works.
    fn digest(&self) -> Digest {
        Digest::of_json(&(&self.plan.works, &self.plan.tensors))
    }

    pub fn plan_changed() -> ConvertError {
        ConvertError::refused(
            "plan_changed",
            "workers of different builds planned this job differently; ask for it again",
        )
    }

    /// The works that read a NaN or an infinity.
    fn with_non_finite_inputs(&self) -> impl Iterator<Item = &Work> {
        self.plan.works.iter().filter(|work| work.inputs.iter().any(|input| !self.tensor(*input).stats.is_finite()))
    }

    /// The names of the result's weights that will have a NaN or an infinity, because their sources do.
    pub fn non_finite(&self) -> Vec<String> {
        let tensors: IndexSet<usize> = self.with_non_finite_inputs().flat_map(|work| work.outputs.clone()).collect();
        self.plan.names.iter().filter(|(_, tensor)| tensors.contains(tensor)).map(|(name, _)| name.clone()).collect()
    }

    /// The result, from the parts that cover every work.
    pub fn assemble(&self, parts: &[Part]) -> Result<Manifest, ConvertError> {
        let made = parts.iter().flat_map(|part| &part.tensors);
        let digest = self.digest();
        if parts.iter().any(|part| part.plan != digest) || made.clone().count() != self.plan.tensors.len() {
            return Err(Self::plan_changed());
        }
        let mut manifest = Manifest::clone(&self.outline);
        for ((tensor, storage), made) in manifest.tensors.iter_mut().zip(&mut manifest.storages).zip(made) {
            tensor.digest = Digest::of_digests(&made.blocks);
            tensor.crc32 = made.crc32;
            tensor.stats = made.stats;
            storage.chunks = made.blocks.clone();
        }
        let inherited = IndexSet::<String>::from_iter(self.non_finite());
        let broken = manifest.non_finite().filter(|name| !self.is_cast && !inherited.contains(*name));
        refuse_any(broken, "non_finite", |names| {
            format!("finite sources would give NaN or infinite values in {names}; a wider `dtype` may hold them")
        })?;
        Ok(manifest)
    }

    /// `tasks` says where each part was made.
    pub fn report(&self, parts: &[Part], tasks: Vec<TaskInfo>) -> Report {
        let losses: BTreeMap<usize, Loss> = parts.iter().flat_map(|part| part.losses.clone()).collect();
        let has_losses = |work: &Work| matches!(work.method, Method::Run(Kernel::Cast(_) | Kernel::Quantize(_)));
        let loss_of =
            |work: usize| has_losses(&self.plan.works[work]).then(|| losses.get(&work).copied().unwrap_or_default());
        let describe = |(name, work): &(String, usize)| TensorLoss {
            name: name.clone(),
            from: self.plan.works[*work].inputs[0].dtype,
            to: self.plan.tensors[self.plan.works[*work].outputs.start].dtype,
            loss: loss_of(*work).map(Loss::info),
        };
        let converted: IndexSet<usize> = self.plan.converted.iter().map(|(_, work)| *work).collect();
        let total = converted.into_iter().filter_map(loss_of).fold(Loss::default(), Loss::merge);
        let distinct =
            |of: fn(&TaskInfo) -> &str| Vec::from_iter(IndexSet::<&str>::from_iter(tasks.iter().map(of))).join(", ");
        Report {
            device: distinct(|task| &task.device),
            backend: distinct(|task| &task.backend),
            total: self.plan.kind.is_lossy().then(|| total.info()),
            tensors: self.plan.converted.iter().map(describe).collect(),
            kept: self.plan.kept.clone(),
            warnings: self.plan.warnings.clone(),
            stage_ms: [("cast".into(), parts.iter().map(|part| part.kernel_ms).sum())].into(),
            tasks,
        }
    }
}
