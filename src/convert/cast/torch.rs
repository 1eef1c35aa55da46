//! The cast on libtorch: one kernel, unless it clamps.

use tch::{Kind, Tensor};

use super::Caster;
use crate::convert::torch::{Result, Torch, narrowed};
use crate::tensor::Dtype;

impl Caster {
    pub(in crate::convert) fn on_torch(&self, torch: &Torch, bytes: &[u8]) -> Result<Tensor> {
        let mut values = torch.send(self.from, bytes)?;
        if self.conversion.clamp {
            // The limit must be exact in the type that is clamped, and an f64 may lie beyond f32.
            let wide = values.f_to_kind(if self.from == Dtype::F64 { Kind::Double } else { Kind::Float })?;
            let limit = f64::from(self.conversion.largest());
            values = wide.f_clamp(-limit, limit)?.f_where_self(&wide.f_isfinite()?, &wide)?;
        }
        narrowed(&values, self.conversion.to)
    }
}
