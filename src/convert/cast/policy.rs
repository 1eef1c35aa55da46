//! Decides, from statistics alone, what a cast does to each tensor. So a refusal comes before any data moves.
//!
//! A tensor is converted or kept, never both, and a reason to keep one of its names keeps it under all of them. The
//! largest finite magnitude is enough to predict an overflow, because rounding keeps the order of values.

use std::collections::HashMap;

use super::{Conversion, convert};
use crate::convert::{CastError, Globs};
use crate::records::{Kept, Overflow, Recipe, Target, Warning, quoted};
use crate::tensor::{Dtype, widened};

/// One name of a tensor. Tied names share an `id`, and so one fate.
pub struct Subject<'a> {
    pub name: &'a str,
    pub id: u32,
    pub dtype: Dtype,
    /// The largest finite magnitude.
    pub peak: f64,
    pub norm: bool,
    pub quantized: bool,
    pub master: bool,
    /// Whether the caller wants it. An overflow elsewhere refuses nothing.
    pub wanted: bool,
}

#[derive(Debug, Default)]
pub struct CastPlan {
    pub conversions: HashMap<u32, Conversion>,
    pub kept: HashMap<u32, Kept>,
    /// Names of tensors that will hold new infinities.
    pub made_infinite: Vec<String>,
    pub warnings: Vec<Warning>,
}

/// Whether a finite value of this magnitude becomes infinite.
pub fn overflows(peak: f64, to: Dtype) -> bool {
    peak > 65504.0
        && widened(to, &convert(Dtype::F64, Conversion { to, clamp: false }, &peak.to_le_bytes()))[0].is_infinite()
}

impl Recipe {
    pub fn new(dtype: Target, mut keep: Vec<String>, overflow: Overflow) -> Self {
        keep.sort();
        keep.dedup();
        Self { dtype, keep, overflow }
    }

    pub fn plan(&self, subjects: &[Subject]) -> Result<CastPlan, CastError> {
        let mut plan = CastPlan::default();
        let Some(to) = self.dtype.dtype() else { return Ok(plan) };
        let keep = Globs::new("keep", &self.keep)?.matches(subjects.iter().map(|subject| subject.name))?;
        let castable = |subject: &&Subject| subject.dtype.is_float() && subject.dtype != to;
        for (subject, matched) in subjects.iter().zip(keep).filter(|(subject, _)| castable(subject)) {
            let reason = match () {
                _ if matched => Kept::Keep,
                _ if subject.quantized => Kept::Quantized,
                _ if subject.master && to.size() < subject.dtype.size() => Kept::MasterParameters,
                _ if subject.norm && self.dtype == Target::Mixed16 => Kept::Normalization,
                _ => continue,
            };
            plan.kept.entry(subject.id).or_insert(reason);
        }
        let mut overflowing = Vec::new();
        let mut narrowed = Vec::new();
        let cast: Vec<_> =
            subjects.iter().filter(castable).filter(|s| s.wanted && !plan.kept.contains_key(&s.id)).collect();
        for subject in cast {
            let over = overflows(subject.peak, to);
            if over {
                overflowing.push(subject.name.to_owned());
            }
            if over && self.overflow == Overflow::Keep {
                plan.kept.insert(subject.id, Kept::Overflow);
                continue;
            }
            if subject.dtype.size() == 2 && to.size() == 2 {
                narrowed.push(subject.name);
            }
            plan.conversions.insert(subject.id, Conversion { to, clamp: over && self.overflow == Overflow::Clamp });
        }
        if !overflowing.is_empty() {
            let outcome = match self.overflow {
                Overflow::Error => return Err(CastError::Overflow { to, names: overflowing }),
                Overflow::Keep => "those tensors were left as they are",
                Overflow::Clamp => "they were clamped",
                Overflow::Inf => "they became infinite",
            };
            let message = format!("values of {} overflow {to}; {outcome}", quoted(&overflowing));
            plan.warnings.push(Warning::new("overflow", message));
            if self.overflow == Overflow::Inf {
                plan.made_infinite = overflowing;
            }
        }
        if !narrowed.is_empty() {
            let message = format!(
                "already 16-bit, so casting to {to} loses range or precision and saves nothing: {}",
                quoted(narrowed)
            );
            plan.warnings.push(Warning::new("already_16_bit", message));
        }
        let quantized = subjects.iter().filter(|subject| plan.kept.get(&subject.id) == Some(&Kept::Quantized));
        let quantized = quoted(quantized.filter(|subject| subject.wanted).map(|subject| subject.name));
        if !quantized.is_empty() {
            let message = format!("the codes and scales of quantized layers are never cast: {quantized}");
            plan.warnings.push(Warning::new("quantized", message));
        }
        if plan.kept.values().any(|&reason| reason == Kept::MasterParameters) {
            plan.warnings.push(Warning::new("master_parameters", "master parameters are never narrowed at publish"));
        }
        Ok(plan)
    }
}
