//! Decides, from statistics alone, what a cast does to each tensor. So a refusal comes before any data moves.
//!
//! A tensor is converted or kept, never both, and a reason to keep one of its names keeps it under all of them. The
//! largest finite magnitude is enough to predict an overflow, because rounding keeps the order of values.

use std::collections::HashMap;

use super::{Conversion, convert};
use crate::convert::{ConvertError, Globs};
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
    pub fn plan(&self, subjects: &[Subject]) -> Result<CastPlan, ConvertError> {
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
                Overflow::Error => return Err(ConvertError::Overflow { to, names: overflowing }),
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

#[cfg(test)]
mod tests {
    use super::*;

    const TO_F16: Conversion = Conversion { to: Dtype::F16, clamp: false };

    fn weight(name: &str, id: u32) -> Subject<'_> {
        Subject { name, id, dtype: Dtype::F32, peak: 1.0, norm: false, quantized: false, master: false, wanted: true }
    }

    fn plan(target: Target, keep: &[&str], subjects: &[Subject]) -> CastPlan {
        let keep = keep.iter().map(|glob| glob.to_string()).collect();
        Recipe::new(target, keep, Overflow::Error).plan(subjects).unwrap()
    }

    fn plan_an_overflow(overflow: Overflow) -> Result<CastPlan, ConvertError> {
        let subjects = [weight("small", 0), Subject { peak: 1e5, ..weight("large", 1) }];
        Recipe::new(Target::Fp16, Vec::new(), overflow).plan(&subjects)
    }

    fn warnings(plan: &CastPlan) -> Vec<&str> {
        plan.warnings.iter().map(|warning| warning.code.as_str()).collect()
    }

    #[test]
    fn a_value_overflows_only_if_it_rounds_to_infinity() {
        assert!(!overflows(65519.0, Dtype::F16));
        assert!(overflows(65520.0, Dtype::F16));
        assert!(!overflows(3.39e38, Dtype::BF16));
        assert!(overflows(3.4e38, Dtype::BF16));
        assert!(!overflows(3.4e38, Dtype::F32));
        assert!(overflows(3.5e38, Dtype::F32));
    }

    #[test]
    fn only_floats_of_another_type_are_cast() {
        let subjects = [
            weight("single", 0),
            Subject { dtype: Dtype::F16, ..weight("half", 1) },
            Subject { dtype: Dtype::I64, ..weight("steps", 2) },
        ];
        let plan = plan(Target::Fp16, &[], &subjects);
        assert_eq!(plan.conversions, HashMap::from([(0, TO_F16)]));
        assert!(plan.kept.is_empty());
        assert!(plan.warnings.is_empty());
    }

    #[test]
    fn the_source_target_casts_nothing() {
        assert!(plan(Target::Source, &[], &[weight("w", 0)]).conversions.is_empty());
    }

    #[test]
    fn keeping_one_name_keeps_the_tensor_that_is_tied_to_it() {
        let subjects = [weight("embed.weight", 0), weight("body.weight", 1), weight("head.weight", 0)];
        let plan = plan(Target::Fp16, &["head.*"], &subjects);
        assert_eq!(plan.kept, HashMap::from([(0, Kept::Keep)]));
        assert_eq!(plan.conversions, HashMap::from([(1, TO_F16)]));
    }

    #[test]
    fn an_overflow_refuses_the_cast_and_names_the_tensor() {
        let error = plan_an_overflow(Overflow::Error).unwrap_err();
        assert!(matches!(error, ConvertError::Overflow { to: Dtype::F16, names } if names == ["large"]));
    }

    #[test]
    fn overflow_keep_leaves_only_the_overflowing_tensor() {
        let plan = plan_an_overflow(Overflow::Keep).unwrap();
        assert_eq!(plan.kept, HashMap::from([(1, Kept::Overflow)]));
        assert_eq!(plan.conversions, HashMap::from([(0, TO_F16)]));
        assert_eq!(warnings(&plan), ["overflow"]);
    }

    #[test]
    fn overflow_clamp_clamps_only_the_overflowing_tensor() {
        let plan = plan_an_overflow(Overflow::Clamp).unwrap();
        assert_eq!(plan.conversions, HashMap::from([(0, TO_F16), (1, Conversion { clamp: true, ..TO_F16 })]));
        assert!(plan.made_infinite.is_empty());
    }

    #[test]
    fn overflow_inf_lists_the_tensors_that_become_infinite() {
        let plan = plan_an_overflow(Overflow::Inf).unwrap();
        assert_eq!(plan.conversions, HashMap::from([(0, TO_F16), (1, TO_F16)]));
        assert_eq!(plan.made_infinite, ["large"]);
    }

    #[test]
    fn an_overflow_in_a_kept_or_unwanted_tensor_refuses_nothing() {
        let subjects =
            [Subject { peak: 1e5, ..weight("kept", 0) }, Subject { peak: 1e5, wanted: false, ..weight("unwanted", 1) }];
        let plan = plan(Target::Fp16, &["kept"], &subjects);
        assert!(plan.conversions.is_empty());
        assert!(plan.warnings.is_empty());
    }

    #[test]
    fn only_mixed16_keeps_normalization_layers() {
        let subjects = [weight("linear.weight", 0), Subject { norm: true, ..weight("norm.weight", 1) }];
        let mixed = plan(Target::Mixed16, &[], &subjects);
        assert_eq!(mixed.kept, HashMap::from([(1, Kept::Normalization)]));
        assert_eq!(mixed.conversions, HashMap::from([(0, TO_F16)]));
        assert!(plan(Target::Fp16, &[], &subjects).kept.is_empty());
    }

    #[test]
    fn master_parameters_are_widened_but_never_narrowed() {
        let narrowed = plan(Target::Bf16, &[], &[Subject { master: true, ..weight("w", 0) }]);
        assert_eq!(narrowed.kept, HashMap::from([(0, Kept::MasterParameters)]));
        assert_eq!(warnings(&narrowed), ["master_parameters"]);
        let widened = plan(Target::Fp32, &[], &[Subject { master: true, dtype: Dtype::F16, ..weight("w", 0) }]);
        assert_eq!(widened.conversions[&0].to, Dtype::F32);
    }

    #[test]
    fn the_scales_of_a_quantized_layer_are_not_even_widened() {
        let plan = plan(Target::Fp32, &[], &[Subject { quantized: true, dtype: Dtype::F16, ..weight("scales", 0) }]);
        assert_eq!(plan.kept, HashMap::from([(0, Kept::Quantized)]));
        assert_eq!(warnings(&plan), ["quantized"]);
    }

    #[test]
    fn a_cast_between_16_bit_types_is_made_with_a_warning() {
        let plan = plan(Target::Fp16, &[], &[Subject { dtype: Dtype::BF16, ..weight("w", 0) }]);
        assert_eq!(plan.conversions, HashMap::from([(0, TO_F16)]));
        assert_eq!(warnings(&plan), ["already_16_bit"]);
    }
}
