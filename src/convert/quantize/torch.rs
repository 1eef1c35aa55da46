//! Quantizing on libtorch. It multiplies by reciprocals, as the native kernel does: CUDA would turn a division by a
//! constant into that by itself, and the CPU would not.

use tch::{Kind, Tensor};

use super::{CANDIDATES, ERROR_UNITS, LEAST_IMPORTANCE, Quantizer};
use crate::convert::torch::{Result, Torch, kind};
use crate::records::Scheme;

impl Quantizer {
    /// The codes and the scales.
    pub(in crate::convert) fn on_torch(&self, torch: &Torch, bytes: &[u8]) -> Result<[Tensor; 2]> {
        let codes = self.codes;
        let (low, high) = codes.range();
        let mut values = torch.send(self.from, bytes)?.f_to_kind(Kind::Float)?.f_view([-1, codes.group as i64])?;
        let above = values.f_amax([1], true)?.f_mul_scalar_(f64::from(1.0 / high))?;
        let below = values.f_amin([1], true)?.f_mul_scalar_(f64::from(1.0 / low))?;
        let unclipped = above.f_maximum(&below)?;
        let scale_for = |part: f32| {
            let scale = unclipped.f_mul_scalar(f64::from(part))?.f_clamp_min_(f64::from(codes.least_scale()))?;
            scale.f_to_kind(kind(codes.scale))?.f_to_kind(Kind::Float)
        };
        let scales = match codes.scheme {
            Scheme::Int4 => search(&values, CANDIDATES.into_iter().map(scale_for).collect::<Result<_>>()?)?,
            _ => scale_for(1.0)?,
        };
        let mut exact = values.f_mul_(&scales.f_reciprocal()?)?.f_clamp_(f64::from(low), f64::from(high))?;
        let coded = match codes.scheme {
            Scheme::Fp8 => exact.f_to_kind(Kind::Float8e4m3fn)?,
            Scheme::Int8 => exact.f_round_()?.f_add_scalar_(128.0)?.f_to_kind(Kind::Uint8)?,
            Scheme::Int4 => {
                let pairs = exact.f_round_()?.f_add_scalar_(8.0)?.f_view([-1, 2])?;
                pairs.f_select(1, 1)?.f_mul_scalar(16.0)?.f_add_(&pairs.f_select(1, 0)?)?.f_to_kind(Kind::Uint8)?
            }
        };
        Ok([coded, scales.f_to_kind(kind(codes.scale))?])
    }
}

/// For each group, the int4 scale that loses least.
fn search(values: &Tensor, candidates: Vec<Tensor>) -> Result<Tensor> {
    let mut magnitudes = values.f_mul(&candidates[0].f_reciprocal()?)?.f_abs_()?;
    let importances = magnitudes.f_add_scalar_(f64::from(LEAST_IMPORTANCE))?.f_mul_scalar_(f64::from(ERROR_UNITS))?;
    let error = |scales: &Tensor| {
        let mut exact = values.f_mul(&scales.f_reciprocal()?)?;
        let mut gaps = exact.f_sub_(&exact.f_clamp(-8.0, 7.0)?.f_round_()?)?;
        let units = gaps.f_square_()?.f_mul_(&importances)?.f_round_()?;
        let sums = units.f_sum_dim_intlist([1].as_slice(), true, Kind::Float)?;
        sums.f_to_kind(Kind::Double)?.f_mul_(&scales.f_to_kind(Kind::Double)?.f_square_()?)
    };
    let errors: Vec<Tensor> = candidates.iter().map(error).collect::<Result<_>>()?;
    let best = Tensor::f_cat(&errors, 1)?.f_argmin(1, true)?;
    Tensor::f_cat(&candidates, 1)?.f_gather(1, &best, false)
}
