//! What a manifest's statistics say of each tensor, and of the weights as a whole.

use serde::Serialize;
use utoipa::ToSchema;

use crate::convert::overflows;
use crate::manifest::{Item, Manifest, Tensor, Weight};
use crate::tensor::{Dtype, Opaque, Real};

/// A tensor and its statistics. `min`, `max`, `mean`, `std` (the population's) and `l2` cover the finite values,
/// and are null when there are none.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct TensorInfo {
    pub name: String,
    pub dtype: Option<Dtype>,
    pub shape: Option<Vec<u64>>,
    /// Set for an entry that is not a dense tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<Opaque>,
    pub min: Option<Real>,
    pub max: Option<Real>,
    pub mean: Option<Real>,
    pub std: Option<Real>,
    pub l2: Option<Real>,
    pub nan: u64,
    pub inf: u64,
    pub zeros: u64,
}

impl TensorInfo {
    pub fn new(manifest: &Manifest, weight: &Weight) -> Self {
        let name = weight.name.clone();
        let tensor = match weight.item {
            Item::Tensor(index) => &manifest.tensors[index as usize],
            Item::Opaque(kind) => return Self { name, kind: Some(kind), ..Self::default() },
        };
        let stats = tensor.stats;
        let [min, max, mean, std, l2] = [stats.min.0, stats.max.0, stats.mean.0, stats.std(), stats.l2()]
            .map(|x| (stats.finite > 0).then_some(Real(x)));
        Self {
            name,
            dtype: Some(tensor.layout.dtype()),
            shape: Some(tensor.layout.shape().to_vec()),
            kind: None,
            min,
            max,
            mean,
            std,
            l2,
            nan: stats.nan,
            inf: stats.inf,
            zeros: stats.zeros,
        }
    }
}

/// The state of a version's weights. Each list holds the first thousand names.
#[derive(Debug, Serialize, ToSchema)]
pub struct WeightHealth {
    pub nan: u64,
    pub inf: u64,
    pub non_finite_tensors: Vec<String>,
    pub all_zero_tensors: Vec<String>,
    /// Whether a cast to fp16 would make a finite value infinite.
    pub fp16_overflow: bool,
    pub fp16_overflow_tensors: Vec<String>,
}

impl WeightHealth {
    pub fn of(manifest: &Manifest) -> Self {
        let tensors: Vec<(&str, &Tensor)> = manifest.numeric().collect();
        let names = |test: fn(&Tensor) -> bool| {
            let found = tensors.iter().filter(|(_, tensor)| test(tensor));
            found.take(1000).map(|(name, _)| name.to_string()).collect::<Vec<_>>()
        };
        let overflowing =
            names(|tensor| tensor.layout.dtype().is_float() && overflows(tensor.stats.peak(), Dtype::F16));
        Self {
            nan: tensors.iter().map(|(_, tensor)| tensor.stats.nan).sum(),
            inf: tensors.iter().map(|(_, tensor)| tensor.stats.inf).sum(),
            non_finite_tensors: names(|tensor| tensor.stats.nan + tensor.stats.inf > 0),
            all_zero_tensors: names(|Tensor { stats, .. }| {
                stats.zeros > 0 && stats.zeros == stats.finite + stats.nan + stats.inf
            }),
            fp16_overflow: !overflowing.is_empty(),
            fp16_overflow_tensors: overflowing,
        }
    }
}
