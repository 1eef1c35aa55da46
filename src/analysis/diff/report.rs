//! The report of a diff.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::layers::{LayerDiff, Layers};
use super::values::{Change, changes, flattened};
use super::{FileDiff, Pairing, Status};
use crate::analysis::diff::Difference;
use crate::manifest::{Manifest, Weight};
use crate::records::{Scheme, Version};
use crate::tensor::{Dtype, Real};

/// How to sort changed tensors: the largest change first, or by name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Order {
    #[default]
    RelativeL2,
    L2,
    MaxAbs,
    Name,
}

/// What to compare, and how to report it.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub tolerance: Option<f64>,
    pub order: Order,
    /// How many leading segments of a name make its module; by default, all but the last.
    pub depth: Option<usize>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Diff {
    #[schema(example = "resnet@1")]
    pub from: String,
    pub to: String,
    /// Whether the weights are the same, and no side file makes them another model.
    pub identical: bool,
    /// Whether the weights have the same digest, whatever the filters and the tolerance.
    pub same_weights: bool,
    pub summary: Counts,
    /// How many tensors have another dtype.
    pub dtype_changes: u64,
    /// How many values were compared. At 0, `total` says nothing.
    pub compared: u64,
    /// Over all tensors that have the same shape on both sides.
    pub total: Size,
    /// A page of the tensors that are not unchanged. Changes of structure come first.
    pub tensors: Vec<TensorDiff>,
    pub next: Option<String>,
    /// The modules in which something changed, in the same order; the first thousand.
    pub modules: Vec<ModuleDiff>,
    /// For the pages. Programs choose their own, with `depth`.
    #[serde(skip)]
    pub layers: Vec<LayerDiff>,
    pub metrics: BTreeMap<String, MetricChange>,
    /// Those that differ.
    pub tags: BTreeMap<String, Change>,
    /// The checkpoints' plain values that differ, by dotted key.
    pub hyperparameters: BTreeMap<String, Change>,
    /// The uploaded files that differ.
    pub files: Vec<FileDiff>,
}

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Counts {
    pub unchanged: u64,
    pub changed: u64,
    pub added: u64,
    pub removed: u64,
    pub reshaped: u64,
    pub renamed: u64,
}

/// The size of a change, over the places where both values are finite.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct Size {
    pub max_abs: Real,
    pub l2: Real,
    /// ‖to − from‖ / ‖from‖.
    pub relative_l2: Real,
    /// Null when either side is all zeros.
    pub cosine: Option<Real>,
    pub changed_fraction: f64,
    /// Changed places in which a value is NaN or infinite.
    pub non_finite: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct TensorDiff {
    pub name: String,
    pub status: Status,
    /// Absent where values cannot be compared: a change of structure, an entry that is not decoded, or codes.
    #[serde(flatten)]
    pub size: Option<Size>,
    pub from: Option<Side>,
    pub to: Option<Side>,
}

/// A tensor on one side. An entry that is not a dense tensor has only a name.
#[derive(Debug, Serialize, ToSchema)]
pub struct Side {
    pub name: String,
    pub dtype: Option<Dtype>,
    pub shape: Option<Vec<u64>>,
    pub nan: u64,
    pub inf: u64,
    /// Whether it holds the codes of a quantized layer, and not values.
    pub codes: bool,
    /// Present if it stands for the codes and scales of a `compressed-tensors` layer, whose values were compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub dequantized: Option<Scheme>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ModuleDiff {
    pub name: String,
    pub tensors: u64,
    /// How many of them are not unchanged.
    pub changed: u64,
    #[serde(flatten)]
    pub size: Size,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct MetricChange {
    pub from: Option<Real>,
    pub to: Option<Real>,
    pub delta: Option<Real>,
}

impl From<Difference> for Size {
    fn from(difference: Difference) -> Self {
        Self {
            max_abs: difference.max_abs,
            l2: Real(difference.l2()),
            relative_l2: Real(difference.relative_l2()),
            cosine: difference.cosine().map(Real),
            changed_fraction: difference.changed as f64 / difference.values.max(1) as f64,
            non_finite: difference.non_finite,
        }
    }
}

impl Order {
    /// Larger comes first. A new NaN is the largest change of all.
    fn weight(self, size: Option<Size>) -> f64 {
        match (self, size) {
            (_, None | Some(Size { non_finite: 1.., .. })) => f64::INFINITY,
            (Self::L2, Some(size)) => size.l2.0,
            (Self::MaxAbs, Some(size)) => size.max_abs.0,
            (_, Some(size)) => size.relative_l2.0,
        }
    }
}

impl Diff {
    /// `measured` follows the order of the pairing's `to_measure`.
    pub fn new(
        versions: [&Version; 2],
        manifests: [&Manifest; 2],
        pairing: &Pairing,
        measured: &[Difference],
        files: Vec<FileDiff>,
        scope: &Scope,
    ) -> Self {
        let mut summary = Counts::default();
        let mut dtype_changes = 0;
        let mut total = Difference::default();
        let mut tensors = Vec::new();
        let mut modules = IndexMap::<&str, (u64, u64, Difference)>::new();
        let mut layers = Layers::default();
        for pair in &pairing.pairs {
            let from = pair.from.as_ref().map(|weight| Side::of(manifests[0], weight, pair.codes[0], pair.schemes[0]));
            let to = pair.to.as_ref().map(|weight| Side::of(manifests[1], weight, pair.codes[1], pair.schemes[1]));
            let retyped = from.as_ref().zip(to.as_ref()).is_some_and(|(from, to)| from.stored_as() != to.stored_as());
            let difference = pair.values().and_then(|ids| {
                let read =
                    pairing.to_measure.get_index_of(&ids).map(|index| measured[index]).filter(|_| pair.must_be_read());
                let stats = manifests[0].tensors[ids.0 as usize].stats;
                let read =
                    read.or(matches!(pair.status, Status::Unchanged | Status::Renamed).then(Difference::default))?;
                Some(read.completed(stats.finite + stats.nan + stats.inf, stats.l2()))
            });
            let is_close = |difference: Difference| match scope.tolerance {
                Some(tolerance) => difference.non_finite == 0 && difference.max_abs.0 <= tolerance,
                None => difference.changed == 0 && !retyped,
            };
            let status = if pair.status == Status::Changed && difference.is_some_and(is_close) {
                Status::Unchanged
            } else {
                pair.status
            };
            *summary.of(status) += 1;
            dtype_changes += u64::from(retyped);
            total = total.merge(difference.unwrap_or_default());
            layers.add(pair.name(), module_of(pair.name(), None), difference.unwrap_or_default());
            let (count, changed, sum) = modules.entry(module_of(pair.name(), scope.depth)).or_default();
            *count += 1;
            *changed += u64::from(status != Status::Unchanged);
            *sum = sum.merge(difference.unwrap_or_default());
            if status != Status::Unchanged {
                let size = difference.filter(|_| status == Status::Changed).map(Size::from);
                tensors.push(TensorDiff { name: pair.name().into(), status, size, from, to });
            }
        }
        let modules = modules.into_iter().filter(|(_, (_, changed, _))| *changed > 0);
        let mut modules: Vec<ModuleDiff> = modules
            .map(|(name, (tensors, changed, sum))| ModuleDiff { name: name.into(), tensors, changed, size: sum.into() })
            .collect();
        let order = scope.order;
        if order == Order::Name {
            tensors.sort_by(|a, b| a.name.cmp(&b.name));
            modules.sort_by(|a, b| a.name.cmp(&b.name));
        } else {
            tensors.sort_by(|a, b| a.status.cmp(&b.status).then(order.weight(b.size).total_cmp(&order.weight(a.size))));
            modules.sort_by(|a, b| order.weight(Some(b.size)).total_cmp(&order.weight(Some(a.size))));
        }
        modules.truncate(1000);
        let [from, to] = versions;
        let metrics = from.metrics.keys().chain(to.metrics.keys()).map(|name| {
            let from = from.metrics.get(name).copied();
            let to = to.metrics.get(name).copied();
            (name.clone(), MetricChange { from, to, delta: from.zip(to).map(|(from, to)| Real(to.0 - from.0)) })
        });
        let same_weights = from.summary.weights.digest == to.summary.weights.digest;
        Self {
            from: from.at().to_string(),
            to: to.at().to_string(),
            identical: same_weights && !files.iter().any(FileDiff::changes_the_model),
            same_weights,
            summary,
            dtype_changes,
            compared: total.values,
            total: total.into(),
            tensors,
            next: None,
            modules,
            layers: layers.finish(),
            metrics: metrics.collect(),
            tags: changes(
                versions.map(|version| version.tags.iter().map(|(name, value)| (name.clone(), json!(value))).collect()),
            ),
            hyperparameters: changes(versions.map(plain_values)),
            files,
        }
    }
}

impl Diff {
    /// Why there are no figures, if tensors differ and yet no value was compared.
    pub fn nothing_compared(&self) -> Option<&'static str> {
        let reason = match self.summary.changed {
            0 => "no values were compared, because no tensor has the same name and shape in both versions",
            _ => "no values were compared, because the tensors that both versions have are not stored as plain values",
        };
        (self.compared == 0 && !self.tensors.is_empty()).then_some(reason)
    }

    /// The files worth a person's look: side files, and the checkpoint's own if its weights do not explain the change.
    pub fn notable_files(&self) -> impl Iterator<Item = &FileDiff> {
        self.files.iter().filter(|file| file.side || (self.same_weights && file.status == Status::Changed))
    }
}

impl Counts {
    fn of(&mut self, status: Status) -> &mut u64 {
        match status {
            Status::Unchanged => &mut self.unchanged,
            Status::Changed => &mut self.changed,
            Status::Added => &mut self.added,
            Status::Removed => &mut self.removed,
            Status::Reshaped => &mut self.reshaped,
            Status::Renamed => &mut self.renamed,
        }
    }
}

impl Side {
    pub fn stored_as(&self) -> Option<String> {
        self.dequantized.map(Scheme::name).or(self.dtype.map(|dtype| dtype.to_string()))
    }

    fn of(manifest: &Manifest, weight: &Weight, codes: bool, dequantized: Option<Scheme>) -> Self {
        let tensor = manifest.tensor(weight.item);
        let (dtype, shape) = tensor.map(|tensor| (tensor.layout.dtype(), tensor.layout.shape().to_vec())).unzip();
        let stats = tensor.filter(|_| !codes).map(|tensor| tensor.stats).unwrap_or_default();
        Self { name: weight.name.clone(), dtype, shape, nan: stats.nan, inf: stats.inf, codes, dequantized }
    }
}

fn module_of(name: &str, depth: Option<usize>) -> &str {
    let ends = name.match_indices(['.', '/']).map(|(end, _)| end).take(depth.unwrap_or(usize::MAX));
    &name[..ends.last().unwrap_or(name.len())]
}

/// A checkpoint's plain values by dotted key, without those that are reported as metrics.
fn plain_values(version: &Version) -> BTreeMap<String, Value> {
    let values = version
        .summary
        .provenance
        .values
        .iter()
        .filter(|(key, _)| !version.metrics.contains_key(*key) && *key != "metrics");
    flattened(values.map(|(key, value)| (key.clone(), value)))
}
