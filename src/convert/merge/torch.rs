//! The merge on libtorch.

use tch::{Kind, Tensor};

use super::{Merger, TILE};
use crate::convert::Rows;
use crate::convert::torch::{Result, Torch, narrowed};
use crate::tensor::Dtype;

impl Merger {
    pub(in crate::convert) fn on_torch(&self, torch: &Torch, rows: &Rows) -> Result<Tensor> {
        let factors = &*self.factors;
        let rank = factors.rank as i64;
        let columns = factors.columns as i64;
        let doubles = |values: &[f64]| torch.send(Dtype::F64, bytemuck::cast_slice(values));
        let left = &factors.left[rows.range.start * factors.rank..rows.range.end * factors.rank];
        let left = torch.send(Dtype::F32, bytemuck::cast_slice(left))?.f_to_kind(Kind::Double)?.f_view([-1, rank])?;
        let tiles = doubles(factors.right.as_flattened())?.f_view([-1, rank, TILE as i64])?;
        let right = tiles.f_transpose(0, 1)?.f_reshape([rank, -1])?.f_narrow(1, 0, columns)?;
        let base = torch.send(self.from, rows.inputs[0])?.f_to_kind(Kind::Double)?.f_view([-1, columns])?;
        // Only the sign of a zero could still depend on the order of the sums, and adding zero settles that.
        let mut merged = left.f_mm(&right)?.f_add_scalar_(0.0)?.f_add_(&base)?;
        if let Some(gains) = &self.row_gains {
            merged = merged.f_mul_(&doubles(&gains[rows.range.clone()])?.f_view([-1, 1])?)?;
        }
        if let Some(gains) = &self.column_gains {
            merged = merged.f_mul_(&doubles(gains)?)?;
        }
        narrowed(&merged, self.to)
    }
}
