//! The average on libtorch. A product and a sum are separate kernels, because a fused one would round differently.

use tch::{Kind, Tensor};

use super::Averager;
use crate::convert::torch::{Result, Torch, narrowed};

impl Averager {
    pub(in crate::convert) fn on_torch(&self, torch: &Torch, inputs: &[&[u8]]) -> Result<Tensor> {
        let term = |index: usize| {
            let (dtype, weight) = self.terms[index];
            torch.send(dtype, inputs[index])?.f_to_kind(Kind::Double)?.f_mul_scalar_(weight)
        };
        let sum = (1..inputs.len()).try_fold(term(0)?, |mut sum, index| sum.f_add_(&term(index)?))?;
        narrowed(&sum, self.to)
    }
}
